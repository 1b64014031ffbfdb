"""Run the example once, to see which blocks and weights the forward pass uses, and in which order."""

import contextlib
import gc
import random
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stagewise.distributed import plain
from stagewise.errors import ConfigError
from stagewise.splitting.replay.blocks import Named, Switch
from stagewise.splitting.replay.calls import Kind, arguments_of, classify, is_constant_input
from stagewise.splitting.replay.reach import reach_of, tables_of
from stagewise.splitting.replay.state import PythonState, Snapshot, changed_keys, save_values
from stagewise.splitting.replay.weights import Weights
from stagewise.utils import torch_private
from stagewise.utils.averages import Mean
from stagewise.utils.references import names_in
from stagewise.utils.strides import is_ordinary
from stagewise.utils.tree import flatten, map_tensors

ComputeLoss = Callable[[Any, Any], Any]
_LARGE_BYTES = 1 << 26  # a larger plain tensor is taken for data, and is not copied
REENTRANT = (
    "{!r} is called inside a torch.autograd.Function, as a reentrant checkpoint does, so the model cannot be split "
    "there. Pass use_reentrant=False to the checkpoint, or name the modules around it in blocks="
)


@dataclass
class Findings:
    """What one run showed, as plain data that the ranks can exchange."""

    # A block's path, or the number of a weight that is used between blocks and whether a stage could start there.
    events: list[Any] = field(default_factory=list)
    used_inside: dict[str, list[int]] = field(default_factory=dict)  # weights of other modules, by block
    written: list[int] = field(default_factory=list)  # weights
    with_side_effects: list[str] = field(default_factory=list)
    with_hidden_inputs: list[str] = field(default_factory=list)  # they read activations that are not arguments
    fills_arguments: bool = False  # a block stores activations in an argument, such as a cache
    reads_them: bool = False
    starts_with_draw: bool = False  # Python code reads a random number before the first block


@dataclass
class _BlockCall:
    path: str
    inputs: set[int]  # ids
    created: list[weakref.ref[Tensor]] = field(default_factory=list)
    saved: list[Tensor] = field(default_factory=list)
    weights: set[int] = field(default_factory=set)
    writes_constant: bool = False
    unseen: str | None = None


@contextlib.contextmanager
def saving_into(saved: Callable[[], list[Tensor]]) -> Iterator[None]:
    """Keep the graph's saved tensors in a list, so that they can be freed while the graph lives."""

    def pack(tensor: Tensor) -> Any:
        saved().append(alias := tensor.detach())
        return weakref.ref(alias)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda reference: reference()):
        yield


class Survey(TorchFunctionMode):
    """One run, in which only the running block's weights are in memory. It leaves the model as it was."""

    def __init__(
        self, model: nn.Module, weights: Weights, blocks: Named, switch: Switch, begin: Callable[[str], None]
    ) -> None:
        super().__init__()
        self.findings, self.state = Findings(), PythonState()
        self._model, self._weights, self._blocks, self._switch, self._begin = model, weights, blocks, switch, begin
        self._numbers, self._borrowed = weights.numbers(), set[int]()
        self._activations = WeakIdKeyDictionary()  # each tensor's block call, or None
        self._drawn = WeakIdKeyDictionary()  # random scalars
        self._weight_views = WeakIdKeyDictionary()
        self._generators: dict[Any, int] = {}  # the number of block calls before each one's first use
        self._in_arguments = WeakIdKeyDictionary()
        self._call: _BlockCall | None = None
        self._is_paused = False
        self._hooks: object = None
        self._watched: list[Any] = []
        self._start = self._latest = Snapshot(())  # at the start, and after the latest block
        self._late_changes: list[tuple[Any, Any, int]] = []  # a dict, a key, and the number of block calls before
        self._written_plain: str | None = None

    def run(self, compute_loss: ComputeLoss, example: Any) -> None:
        weights, model = self._weights, self._model
        batch = map_tensors(lambda tensor: tensor.detach().clone(), example)
        self._activations.update((each, None) for each in flatten(batch).tensors if not is_constant_input(each))
        before = [weights[number] for number in range(len(weights))]
        tables = {id(place.table) for places in weights.places for place in places}
        reach = reach_of(model, compute_loss)
        containers = {id(each): each for each in (*reach.containers, *tables_of(model))}
        plain = [(each, version_of(each), save_values([each])) for each in reach.tensors if each.nbytes <= _LARGE_BYTES]
        restore_generators, self._plain = save_values(reach.generators), {id(each) for each, _, _ in plain}
        self._seed, self._host_rng = torch.initial_seed(), _host_rng_state()
        original, flags = Snapshot(containers.values()), [tensor.requires_grad for tensor in before]
        try:
            if not model.training:  # as train_batch does
                model.train()
            self._watched = [each for key, each in containers.items() if key not in tables]
            self._attributes = [each for each in self._watched if isinstance(each, dict) and dict.__len__(each)]
            self._start = Snapshot(self._watched)
            self._switch.handler = self
            with torch.enable_grad(), saving_into(lambda: self._call.saved if self._call else []):
                self._hooks = torch_private.saved_tensor_hooks()
                with _UnseenCalls(self._on_unseen), self:
                    loss = compute_loss(model, batch)
            self.state.note(self._start.changed(), is_final=True)
            self._end_gap()
            self._check_late_changes()
            places = ((number, own[0]) for number, own in enumerate(weights.places))
            self.findings.written += [at for at, place in places if place.table.get(place.name) is not before[at]]
        finally:
            self._switch.handler = None
            original.restore()
            restore_generators()
            written = [(each, restore) for each, version, restore in plain if version_of(each) != version]
            for _, restore in written:
                restore()
            self.state.holders = [*reach.generators, *(each for each, _ in written)]
            for tensor, flag in zip(before, flags, strict=True):
                tensor.requires_grad = flag
            self._give_back()
        total = loss.total if isinstance(loss, Mean) else loss
        if not isinstance(total, Tensor) or total.numel() != 1:
            found = f"a tensor of shape {list(total.shape)}" if isinstance(total, Tensor) else f"{total!r:.60}"
            raise ConfigError(f"compute_loss must return one number as a tensor, or a Mean, but returned {found}.")
        del loss, total, batch
        self._start = self._latest = Snapshot(())
        self._check_nothing_is_left()

    def _check_nothing_is_left(self) -> None:
        for generation in (1, 2, None):
            if not (left := [each for each in self._activations if each.grad_fn is not None]):
                return
            shape = list(left[0].shape)
            del left
            if generation is not None:
                gc.collect(generation)
        raise ConfigError(
            f"The forward pass leaves a tensor of shape {shape} with its graph in a place that split cannot find, and "
            "so cannot clean up on a stage that stops earlier. Keep it in an attribute of a module, or detach it."
        )

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, kind) = kwargs or {}, classify(func)
        if self._is_paused or kind is Kind.METADATA or kind is Kind.AUTOGRAD or torch_private.is_transforming():
            return func(*args, **kwargs)
        if kind is Kind.BACKWARD and self._call is None:
            raise ConfigError(
                f"compute_loss calls {name}(), but a gradient cannot cross stages during the forward pass. Return the "
                "loss: the engine runs the backward pass."
            )
        tensors = arguments_of(args, kwargs)[0]
        is_traced = [self._note_use(name, tensor) for tensor in tensors]
        self._check_generator(name, kwargs.get("generator"))
        versions = list(map(version_of, tensors))
        with self._paused():
            result = func(*args, **kwargs)
        call, is_written = self._call, [version_of(each) != old for each, old in zip(tensors, versions, strict=True)]
        is_written[:1] = [True] if name == "data" and result is None else is_written[:1]
        self._follow_weights(tensors, is_written, result)
        written = [each for each, *flags in zip(tensors, is_written, is_traced, strict=True) if flags == [True, False]]
        if call is not None and any(id(tensor) in call.inputs for tensor in written):
            call.writes_constant = True
        if call is None and not any(is_traced) and any(id(tensor) in self._plain for tensor in written):
            self._written_plain = name
        is_drawn = (kind is Kind.ONCE and not any(is_traced)) or any(tensor in self._drawn for tensor in tensors)
        if is_drawn and not any(isinstance(event, str) for event in self.findings.events):
            self.findings.starts_with_draw |= kind is Kind.READ
            self._drawn.update((each, None) for each in arguments_of((result,), {})[0] if each.numel() == 1)
        if any(is_traced) or kind is Kind.ONCE:
            known = set(map(id, tensors)) - set(map(id, written))
            for tensor in (each for each in (*arguments_of((result,), {})[0], *written) if id(each) not in known):
                self._activations[tensor] = call
                if call is not None and tensor not in self._weight_views:
                    call.created.append(weakref.ref(tensor))
        return result

    def _follow_weights(self, tensors: list[Tensor], is_written: list[bool], result: Any) -> None:
        """Note writes to weights, including those through `.data` and other views."""
        for tensor, has_changed in zip(tensors, is_written, strict=True):
            if (number := self._numbers.get(id(tensor), self._weight_views.get(tensor))) is None:
                continue
            if has_changed:
                self.findings.written.append(number)
            is_plain = type(result) is Tensor and is_ordinary(result) and is_ordinary(tensor.data)
            if is_plain and result.untyped_storage() is tensor.untyped_storage():
                self._weight_views[result] = number

    def _check_generator(self, name: str, generator: Any) -> None:
        place = sum(isinstance(event, str) for event in self.findings.events) if generator is not None else 0
        if generator is not None and self._generators.setdefault(generator, place) != place:
            raise ConfigError(
                f"{name}() draws from a torch.Generator that earlier blocks use too, but each stage has its own copy. "
                "Use the default generator, which the engine seeds, or one generator for each module."
            )

    def _note_use(self, name: str, tensor: Tensor) -> bool:
        """Return whether the tensor is a weight or an activation, which only one stage has."""
        call = self._call
        if (number := self._numbers.get(id(tensor))) is not None:
            self._borrow({number})
            if call is not None:
                call.weights.add(number)
            else:
                self.findings.events.append([number, can_start_stage(self._hooks)])
            return call is not None or self._weights.places[number][0].is_persistent
        if tensor in self._activations:
            self.findings.reads_them |= self._in_arguments.get(tensor, call) is not call
            if call is not None and self._activations[tensor] is not call and id(tensor) not in call.inputs:
                self.findings.with_hidden_inputs.append(call.path)
            return True
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad and torch.is_grad_enabled():
            raise ConfigError(
                f"compute_loss calls {name}() on a parameter of shape {list(tensor.shape)} that is not in the model, "
                "so it would not be trained. Put all modules and parameters in one nn.Module or nn.ModuleDict, and "
                "split that. Freeze those that should not train. If the model builds modules in its first forward "
                "pass, run one batch through it before split."
            )
        return tensor.grad_fn is not None

    def _on_unseen(self, func: Any, tensors: list[Tensor]) -> None:
        """Handle an operator that no traced function has called."""
        if self._is_paused:
            return
        with self._paused():
            weights = {self._numbers[id(each)] for each in tensors if id(each) in self._numbers}
            if not weights and not any(each in self._activations for each in tensors):
                return
            self._borrow(weights)
        if self._call is not None:
            self._call.unseen = str(func)
            return
        calls = [event for event in self.findings.events if isinstance(event, str)]
        raise ConfigError(_UNSEEN.format(func, f"after {calls[-1]!r}" if calls else "before the first block"))

    def call_sharded(self, _module: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return call(*args, **kwargs)

    def call_block(self, path: str, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._call is not None:
            return forward(*args, **kwargs)
        if torch_private.is_in_autograd_function():
            raise ConfigError(f"{REENTRANT.format(path)}.")
        self._begin(f"the example, at {path}")
        with self._paused():
            self.state.note(self._start.changed())
            self._end_gap()
            if self._written_plain:
                raise ConfigError(
                    f"The forward pass calls {self._written_plain}() on a tensor that outlives it, but is no buffer "
                    "of the model, so a stage with several chunks would do so twice. Register it as a buffer."
                )
            self.findings.events.append(path)
            self._give_back()
            self._borrow(own := self._weights.numbers_in(self._blocks[path]))
            before, inputs = Snapshot(self._watched), flatten((args, kwargs))
            call = self._call = _BlockCall(path, set(map(id, inputs.tensors)))
            call.weights = {self._numbers[key] for key in call.inputs & self._numbers.keys()}
        result = forward(*args, **kwargs)
        with self._paused():
            self._call = None
            call.saved.clear()
            self.findings.used_inside.setdefault(path, []).extend(call.weights - own)
            after = flatten((args, kwargs))
            for tensor in (each for each in after.tensors if id(each) not in call.inputs):
                self._in_arguments[tensor], self.findings.fills_arguments = call, True
            has_effects = call.writes_constant or bool(before.changed()) or not is_same(inputs, after)
            if has_effects or not _can_log(result, (*args, *kwargs.values())) or _leaks(call, result):
                if call.unseen:
                    raise ConfigError(_UNSEEN.format(call.unseen, f"in {path!r}, which has side effects"))
                self.findings.with_side_effects.append(path)
            self._give_back()
            self._latest = Snapshot(self._attributes)
        return result

    def _end_gap(self) -> None:
        """Note the numbers that the code after a block has changed, which that block's stage may never run."""
        calls = [event for event in self.findings.events if isinstance(event, str)]
        for now, then in self._latest.changed() if calls else ():
            for key in changed_keys(now, then):
                if all(type(dict.get(each, key)) in (int, float) for each in (now, then)):
                    self._late_changes.append((now, key, len(calls)))
        if not calls:
            self.findings.starts_with_draw |= _host_rng_state() != self._host_rng
        if torch.initial_seed() != self._seed:
            warnings.warn(
                "compute_loss seeds torch, but the engine seeds it again at each block, so that results do not depend "
                "on the split. Draw the numbers before the first block, or pass them in the micro-batch.",
                stacklevel=1,
            )

    def _check_late_changes(self) -> None:
        calls = [event for event in self.findings.events if isinstance(event, str)]
        start = {id(now): then for now, then in self._start.changed()}
        for table, key, position in self._late_changes:
            if id(table) not in start or key not in changed_keys(table, start[id(table)]):
                continue
            for path in sorted(set(calls[:position]) - set(calls[position:])):
                code = (each for part in self._blocks[path].modules() for each in vars(type(part)).values())
                is_named = any(key in names_in(each.__code__) for each in code if type(each) is types.FunctionType)
                if is_named and any(each is table for each in reach_of(self._blocks[path]).containers):
                    raise ConfigError(
                        f"compute_loss changes {key!r} after {path!r} has run, and that block reads it. Its stage "
                        "stops before that line, and would keep the old value. Change it on all ranks between steps."
                    )

    def _borrow(self, numbers: set[int]) -> None:
        if numbers := numbers - self._borrowed:
            with self._paused():
                self._weights.borrow(numbers)
            self._borrowed |= numbers

    def _give_back(self) -> None:
        self._weights.give_back(self._borrowed)
        self._borrowed = set()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused


_UNSEEN = (
    "The forward pass runs {} {}, in code that later stages cannot replay, such as torch.vmap, TorchScript or a "
    "compiled extension. Move that code into a module without side effects, and name the module in blocks=."
)


class _UnseenCalls(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, list[Tensor]], None]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.without_function_modes():
            if not getattr(func, "is_view", False):
                self._handle(func, arguments_of(args, kwargs or {})[0])
            return func(*args, **kwargs or {})


def _host_rng_state() -> Any:
    state: Any = np.random.get_state(legacy=False)["state"]
    return random.getstate(), state["pos"], state["key"].tobytes()


def can_start_stage(hooks: object) -> bool:
    """Return false inside an autograd function or a checkpoint, which has recorded its inputs on this stage."""
    return not torch_private.is_in_autograd_function() and torch_private.saved_tensor_hooks() == hooks


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version(tensor)


def is_same(one: Any, other: Any) -> bool:
    """Return whether two flattened values have the same structure and the same leaves."""
    pairs = zip((*one.tensors, *one.others), (*other.tensors, *other.others), strict=False)
    return one.structure == other.structure and all(a is b or type(a) is types.MethodType for a, b in pairs)


def _can_log(result: Any, arguments: tuple[Any, ...]) -> bool:
    """Return false if a copy of the result would not do, because it holds functions or a mutable argument."""
    parts = result if isinstance(result, tuple | list) else result.values() if isinstance(result, dict) else ()
    mutable = [each for each in arguments if isinstance(each, MutableMapping | MutableSequence) or _is_record(each)]
    is_argument = any(part is each for part in (result, *parts) for each in mutable)
    return not is_argument and all(map(plain.is_plain, flatten(result).others))


def _is_record(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, Tensor | tuple)


def _leaks(call: _BlockCall, result: Any) -> bool:
    """Return whether an activation of the block outlives it, other than as a result."""
    outputs = flatten(result).tensors
    returned = {id(each) for output in outputs for each in (output, torch_private.base_of(output))}

    def has_survivor() -> bool:
        return any((tensor := reference()) is not None and id(tensor) not in returned for reference in call.created)

    if has_survivor():
        gc.collect(1)
    return has_survivor()
