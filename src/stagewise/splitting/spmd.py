"""Run any code on a split model without gradients, in single-program, multiple-data (SPMD) style.

Every stage runs the code, such as a generation loop, with real activations. Only the stage that holds a module calls
it, and broadcasts the result together with what the call has changed in its arguments. Any other operation on a weight
runs where the weight is, and one that draws random numbers runs on the first stage. Large tensors that a module stores
in a cache stay on its stage. The others get meta tensors, from which the code can read lengths.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stagewise.distributed.broadcast import Broadcaster, StagesDiffer
from stagewise.errors import PipelineError
from stagewise.model.names import uncompiled
from stagewise.model.parameter_index import named_tensors
from stagewise.model.stage import PipelineStage
from stagewise.splitting.replay.calls import Kind, arguments_of, classify, is_random
from stagewise.utils import torch_private
from stagewise.utils.changes import Change, Changes
from stagewise.utils.tree import Flat, flatten

_ADDRESSES = "data_ptr", "untyped_storage", "numpy", "__array__"


class WholeModel(NamedTuple):
    """A model with its own code, in which other stages' weights are placeholders."""

    module: nn.Module
    layers: Mapping[str, set[int]]  # that hold each tensor, by name. Every stage has the tensors that are left out.
    # Takes a module and the arguments of its call, and returns the objects in which it may cache tensors.
    caches: Callable[[nn.Module, list[Any]], list[Any]]
    collectors: Callable[[], Any]  # returns the containers in which hooks collect activations


class _Argument(NamedTuple):
    position: int


class Spmd(TorchFunctionMode):
    def __init__(self, stage: PipelineStage, whole: WholeModel) -> None:
        super().__init__()
        self._whole, self._link = whole, Broadcaster(stage.grid)
        self._stage, self._comm = stage, stage.grid.comm
        self._units: dict[nn.Module, tuple[str, int]] = {}  # the path and stage of each module within one layer
        for path, module in whole.module.named_modules():
            names = (uncompiled(f"{path}.{name}").lstrip(".") for name, _ in named_tensors(module))
            found = [whole.layers[name] for name in names if name in whole.layers]
            if found and (layers := set.intersection(*found)):
                self._units[module] = path, stage.owner_of(min(layers))
        self._holders: dict[int, set[int]] = {}  # the stages that hold each weight, by its id
        self._weights: list[Tensor] = []  # keeps those ids valid
        self._on_host: set[int] = set()
        self._is_paused = False

    @contextlib.contextmanager
    def running(self, call: str) -> Iterator[None]:
        """Enter this within a collective call. The stages of a pipeline must then run the same code."""
        comm, grid = self._comm, self._stage.grid
        try:
            with self._intercepting():
                yield
            self._link.agree(f"the end of {call}")
        except Exception as error:
            if not isinstance(error, StagesDiffer) and comm.watchdog.failure is None:
                self._link.fail(error)
            if grid.world_size == grid.pipe_parallel_size:  # otherwise the other pipelines must be stopped
                comm.mark_collective(error)
            raise

    @contextlib.contextmanager
    def _intercepting(self) -> Iterator[None]:
        stage, layers = self._stage, self._whole.layers
        named = [(uncompiled(name), tensor) for name, tensor in named_tensors(self._whole.module)]
        self._weights, self._on_host = [tensor for _, tensor in named], set(map(id, stage.host_weights()))
        self._holders = {id(each): set(map(stage.owner_of, layers[name])) for name, each in named if name in layers}
        with contextlib.ExitStack() as stack:
            for module in self._units:
                stack.enter_context(torch_private.wrapping_call(module, self._call_module))
            stage.spmd = self
            stack.callback(setattr, stage, "spmd", None)
            # Inference mode would hide in-place changes, which the other stages need.
            with torch.inference_mode(False), torch.no_grad(), self:
                yield

    def agree(self, what: str) -> None:
        """Raise unless all stages give the same description."""
        with self._paused():
            self._link.agree(what)

    def broadcast(self, what: str, value: Any) -> Any:
        """Return the first stage's value."""
        with self._paused():
            return self._link.broadcast(what, 0, value)

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, kind) = kwargs or {}, classify(func)
        if self._is_paused:
            return func(*args, **kwargs)
        if name in ("device", "is_cuda", "is_cpu") and id(args[0]) in self._on_host:
            return func(torch.empty(0, device=self._comm.device))
        if kind in (Kind.METADATA, Kind.AUTOGRAD):
            return func(*args, **kwargs)
        weights = [each for each in arguments_of(args, kwargs)[0] if id(each) in self._holders]
        if not weights and not is_random(name):
            return func(*args, **kwargs)
        stages = set.intersection(*(self._holders[id(each)] for each in weights)) if weights else {0}
        if not stages or name in _ADDRESSES:
            problem = "weights of several stages" if not stages else "a weight that only one stage holds"
            raise PipelineError(f"The code calls {name}() on {problem}. Move that code into the weight's module.")
        with self._paused():
            return self._run_on(min(stages), f"{name}()", func, args, kwargs, weights, [])

    def _call_module(self, module: nn.Module, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_paused:
            return call(*args, **kwargs)
        path, source = self._units[module]
        with self._paused():
            weights = list[Tensor](module.parameters()) if self._on_host else []
            caches = self._whole.caches(module, [*args, *kwargs.values()])
            return self._run_on(source, f"a call of {path!r}", call, args, kwargs, weights, caches)

    def _run_on(
        self, source: int, what: str, call: Any, args: Any, kwargs: Any, weights: list[Tensor], caches: list[Any]
    ) -> Any:
        self._comm.begin(what)
        given, skipped = [*args, *kwargs.values()], self._holders.keys() | set(map(id, caches))
        what += f" on {[list(each.shape) for each in given if type(each) is Tensor and id(each) not in skipped]}"
        shared = Changes((given, self._whole.collectors()), lambda value: id(value) in skipped)
        cached = Changes(caches, lambda value: id(value) in self._holders)
        if source != self._stage.id:
            result, changes, cache_changes = self._link.broadcast(what, source)
            shared.apply(changes)
            cached.apply([change._replace(values=self._restored(change.values)) for change in cache_changes])
            return _map_parts(lambda part: given[part.position] if type(part) is _Argument else part, result)
        with self._fetched(weights):
            result = call(*args, **kwargs)
        positions = {id(each): at for at, each in enumerate(given) if hasattr(each, "__dict__")}
        sent = _map_parts(lambda part: _Argument(positions[id(part)]) if id(part) in positions else part, result)
        if any(tensor.is_meta for tensor in flatten(sent).tensors):
            raise PipelineError(f"The result of {what} depends on the cache of another stage. Pass use_cache=False.")
        self._link.broadcast(what, source, (sent, shared.found(), list(_without_large_tensors(cached.found()))))
        # The other stages have a copy of a weight that is returned, and do not treat it as a weight.
        is_weight = self._holders.keys() - positions.keys()
        return _map_parts(lambda part: part.detach().to(self._comm.device) if id(part) in is_weight else part, result)

    def _restored(self, values: Any) -> Any:
        """Undo `_without_large_tensors`, with meta tensors and with this rank's device in place of the sender's."""
        if isinstance(values, Tensor):
            return values
        value, shapes = values
        flat, device = flatten(value), self._comm.device
        pairs = zip(flat.tensors, shapes, strict=True)
        tensors = [each if shape is None else each.new_empty(shape, device="meta") for each, shape in pairs]
        others = [device if type(each) is torch.device and each.type != "cpu" else each for each in flat.others]
        return Flat(flat.structure, tensors, others).build()

    @contextlib.contextmanager
    def _fetched(self, weights: list[Tensor]) -> Iterator[None]:
        """Copy offloaded weights to the device for one call."""
        on_host = {weight: weight.data for weight in weights if id(weight) in self._on_host}
        try:
            for weight, value in on_host.items():
                weight.data = value.to(self._comm.device)
            yield
        finally:
            for weight, value in on_host.items():
                weight.data = value

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            with torch_private.without_function_mode(self):
                yield
        finally:
            self._is_paused = False


def _map_parts(function: Callable[[Any], Any], result: Any) -> Any:
    return tuple(map(function, result)) if type(result) is tuple else function(result)


def _is_large(tensor: Tensor) -> bool:
    """Keys, values and recurrent states are large; lengths and positions are not."""
    return tensor.dim() > 1 and tensor.is_floating_point()


def _without_large_tensors(changes: list[Change]) -> Iterator[Change]:
    for change in changes:
        if not isinstance(change.values, Tensor):
            flat = flatten(change.values)
            emptied = [each.new_empty(0, device="cpu") if _is_large(each) else each for each in flat.tensors]
            shapes = [list(each.shape) if _is_large(each) else None for each in flat.tensors]
            yield change._replace(values=(flat.build(emptied), shapes))
        elif not _is_large(change.values):
            yield change
