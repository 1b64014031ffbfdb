"""One forward pass of one chunk: replay the earlier chunks' calls, compute this chunk's, and stop."""

import contextlib
import functools
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stagewise.errors import PipelineError
from stagewise.model.chunk import BlockCall, Layer, SegmentContext
from stagewise.splitting.replay.absent import is_absent, make_absent, note_use
from stagewise.splitting.replay.calls import Kind, arguments_of, classify, is_constant_input
from stagewise.splitting.replay.program import BlockInfo, Program
from stagewise.splitting.replay.recompute import present_tensors, repeatable
from stagewise.splitting.replay.state import Snapshot, save_values
from stagewise.splitting.replay.structure import Cursor
from stagewise.splitting.replay.survey import REENTRANT, can_start_stage, is_same, version_of
from stagewise.splitting.replay.values import Values, is_placeholder
from stagewise.utils import torch_private
from stagewise.utils.sparse import from_dense_parts, to_dense_parts
from stagewise.utils.tree import flatten, map_tensors

_EXPANDED = "calls"  # in the log, in place of a block's result: its own calls follow
_SIMPLE = frozenset({Tensor, nn.Parameter, tuple, bool, int, float, str, type(None)})
_DIVERGED = (
    "the forward pass does not repeat what an earlier stage did: it {} where that stage {}. Every stage runs "
    "compute_loss from the top, so its code must not depend on the rank or the time, or on Python state that only "
    "later stages update. Pass such values in the micro-batch, or set them on all ranks between steps"
)


class Progress(NamedTuple):
    """What a chunk sends to the next."""

    log: str  # a line for each call: its name, a checksum of its arguments, and its results
    constants: list[Any]  # of the micro-batch
    numbers: list[int]
    activations: list[Tensor]


class Result(NamedTuple):
    loss: Any
    output: Any  # of the model's last call, if the caller wants it


class _Stop(BaseException):
    """Ends the forward pass. It is no `Exception`, so that the model's own handlers let it through."""


class _Arguments(NamedTuple):
    tensors: list[Tensor]
    weights: list[int]
    others: list[Tensor]  # weights and constants
    constants: list[int]  # positions
    words: list[Any]


class ForwardPass(TorchFunctionMode):
    """`call_layer` returns the layer that runs a call of a block. With `learns`, it records each activation's uses."""

    def __init__(
        self,
        program: Program,
        layers: Sequence[Layer],
        context: SegmentContext,
        call_layer: Callable[[Layer, BlockInfo, int], BlockCall],
        learns: bool = False,
    ) -> None:
        super().__init__()
        self._program, self._context, self._call_layer, self._learns = program, context, call_layer, learns
        self._layers, self._start, self._stop = layers, layers[0].index, layers[-1].index + 1
        self._weights = program.weights.numbers(without=program.structure.constants)
        self._values = Values(program.placeholders)
        self._cursor = Cursor(program.structure, program.rng, context.stream)
        self._hooks = torch_private.saved_tensor_hooks()
        self._log: list[str] = []
        self._pending: deque[str] = deque()  # lines that have yet to be replayed
        self._received: dict[int, Tensor] = {}
        self._constants: list[Any] = []
        self._flags: dict[int, bool] = {}  # `requires_grad` of the weights on which the pass has set it
        self._is_live = self._is_paused = self._is_in_block = False
        self._sent: Progress | None = None

    def run(self, value: Any) -> Progress | Result:
        """`value` is the micro-batch for the first chunk, and the previous chunk's result for the others."""
        program, outputs = self._program, list[Any]()
        with contextlib.ExitStack() as stack:
            for around in program.around:
                stack.enter_context(around())
            stack.enter_context(self._cleaning_up())
            if program.is_trial:
                stack.callback(save_values(program.state.holders))
            if self._context.options.returns_outputs:
                stack.enter_context(program.model.register_forward_hook(lambda *call: outputs.append(call[2])))
            batch = self._first_batch(value) if self._start == 0 else self._replayed_batch(value)
            del value
            with contextlib.suppress(_Stop):
                with self:
                    loss = program.compute_loss(program.model, batch)
                del batch
                if self._sent is None:
                    return self._finish(Result(loss, outputs.pop() if outputs else None))
        return self._sent  # type: ignore[return-value]

    @contextlib.contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        """Undo what the rest of the forward pass would have undone, and what only the replay has changed."""
        program, is_grad_enabled = self._program, torch.is_grad_enabled()
        state, owners, slots = program.state.snapshot(), program.structure.owners, program.structure.slots
        own = {layer.index % slots for layer in self._layers}
        others = (places for places, number in program.buffers if number in owners and own.isdisjoint(owners[number]))
        buffers = [(place.table, place.name, place.table[place.name]) for places in others for place in places]
        program.switch.handler = self
        try:
            yield
        finally:
            program.switch.handler = program.misses.layer = None
            torch.set_grad_enabled(is_grad_enabled)
            for table, name, buffer in buffers:
                table[name] = buffer
            if program.is_trial or self._stop < program.last_chunk_stop:
                state.restore()
            elif self._sent is not None:
                program.state.undo_temporary(state)
            for number, flag in self._flags.items() if self._sent is not None else ():
                program.weights[number].requires_grad = flag

    def _first_batch(self, batch: Any) -> Any:
        self._go_live(0)
        self._enter(0)
        flat = flatten(batch)
        self._constants = [to_dense_parts(tensor) for tensor in flat.tensors if is_constant_input(tensor)]
        # Copies, because the model may modify them, and later stages and a repeated step need the originals.
        tensors = [tensor.clone() for tensor in flat.tensors]
        constants, batch = [tensor for tensor in tensors if is_constant_input(tensor)], flat.build(tensors)
        self._log.append(f"input 0 {self._values.record('input', batch, constants, constants, ())}")
        return batch

    def _replayed_batch(self, progress: Progress) -> Any:
        self._log, self._constants = [progress.log], progress.constants
        self._pending.extend(progress.log.split("\n"))
        self._received = dict(zip(progress.numbers, progress.activations, strict=True))
        constants = [from_dense_parts(map_tensors(Tensor.clone, each)) for each in self._constants]
        return self._values.replay("input", self._next_line("input 0"), constants)

    def _finish(self, result: Result) -> Result:
        flat = flatten(result)
        for tensor in flat.tensors:
            if id(tensor) not in self._weights:
                self._values.number_of(tensor)
        self._move_to(self._program.structure.layers - 1, flat.tensors)
        self._use(flat.tensors)
        return result

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        name, kind = classify(func)
        if kind is Kind.METADATA or self._sent is not None or torch_private.is_transforming():
            return func(*args, **kwargs)
        if kind is Kind.AUTOGRAD and (number := self._weights.get(id(args[0]))) is not None:
            self._flags.setdefault(number, args[0].requires_grad)
            return func(*args, **kwargs)
        if kind is Kind.BACKWARD and not self._is_in_block:
            raise PipelineError(f"it calls {name}(), but a gradient cannot cross stages during the forward pass")
        arguments = self._read(*arguments_of(args, kwargs))
        is_local = len(arguments.constants) == len(arguments.tensors) and kind is not Kind.ONCE
        # Reading a constant from a GPU would make this stage's host wait for the previous stage.
        if is_local and (kind is not Kind.READ or args[0].is_cpu):
            return func(*args, **kwargs)
        return self._logged(name, func, args, kwargs, arguments)

    def call_sharded(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_paused or self._sent is not None:
            return call(*args, **kwargs)
        with self._paused():
            tensors, numbers = arguments_of(args, kwargs)
            arguments = self._read([*tensors, *module.parameters()], numbers)
            return self._logged(type(module).__name__, call, args, kwargs, arguments)

    def _read(self, tensors: list[Tensor], numbers: list[Any]) -> _Arguments:
        arguments = _Arguments(tensors, [], [], [], numbers)
        for position, tensor in enumerate(tensors):
            is_weight = id(tensor) in self._weights
            if (number := self._values.known(tensor) if is_weight else self._values.number_of(tensor)) is not None:
                numbers.append(("activation", number))
                continue
            arguments.others.append(tensor)
            if is_weight:
                arguments.weights.append(self._weights[id(tensor)])
                numbers.append(("weight", arguments.weights[-1]))
            else:
                arguments.constants.append(position)
                numbers.append(None if tensor.is_nested else tensor.shape)
        return arguments

    def _logged(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], arguments: _Arguments) -> Any:
        call, tensors = _describe(name, arguments), arguments.tensors
        for number in arguments.weights:
            if (layer := self._cursor.layer_of_weight(number)) != self._cursor.layer:
                if layer is None or self._is_in_block or not can_start_stage(self._hooks):
                    raise PipelineError(
                        f"it calls {name}() on {self._program.weights.name(number)!r} at a point where the example did "
                        "not, so that weight is in another layer. Give split an example that takes this path too"
                    )
                self._move_to(layer, tensors, self._program.weights.places[number][0].path)
                self._cursor.seed(layer)
        if not self._is_live:
            return self._values.replay(name, self._next_line(call), tensors)
        self._use(tensors)
        if name == "register_hook" and self._values.known(tensors[0]) in self._values.used_earlier - {None}:
            raise PipelineError(
                "it registers a hook on an activation that an earlier stage has used too, so the hook would see only a "
                "part of its gradient. Register it right after computing the tensor"
            )
        versions = [(at, version_of(tensors[at])) for at in self._writable(arguments)]
        if arguments.weights and not self._is_in_block and torch_private.saved_tensor_hooks() == self._hooks:
            with self._context.deferring():
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        self._record(call, name, result, arguments, versions)
        return result

    def _writable(self, arguments: _Arguments) -> list[int]:
        views = (at for at, tensor in enumerate(arguments.tensors) if self._values.is_view_of_constant(tensor))
        return [*arguments.constants, *views]

    def _record(self, call: str, name: str, result: Any, arguments: _Arguments, versions: list[Any]) -> None:
        written = [at for at, version in versions if version_of(arguments.tensors[at]) != version]
        if not set(written) <= set(arguments.constants):
            raise PipelineError(
                f"it calls {name}() on a view that was selected with an activation, which later stages cannot follow. "
                "Assign with one index, as in tensor[index] = value"
            )
        first = len(self._values.sites)
        text = self._values.record(name, result, arguments.tensors, arguments.others, written)
        self._log.append(f"{call} {text}")
        if self._program.is_trial:
            self._program.trial_calls.append(f"{name} {text}")
        for site in self._values.sites[first:] if self._learns else ():
            self._program.last_uses.setdefault(site, 0)

    def _use(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if (number := self._values.known(tensor)) is None:
                continue
            note_use(tensor)
            if self._learns:
                uses, site = self._program.last_uses, self._values.sites[number]
                uses[site] = max(uses.get(site, 0), self._cursor.layer)
            elif is_placeholder(tensor):
                raise PipelineError(
                    f"it uses a tensor of shape {list(tensor.shape)} that an earlier stage has computed, but cannot "
                    "send: one from an earlier micro-batch, or a view that an autograd function or an in-place "
                    "operation left behind. Return a clone from that function, or use an out-of-place operation"
                )

    def _next_line(self, call: str) -> str:
        """Return the logged results of a call, which must be the next in the log."""
        line = self._pending.popleft() if self._pending else ""
        if not line.startswith(f"{call} "):
            own, theirs = call.partition(" ")[0], line.partition(" ")[0]
            other = "passed other arguments" if own == theirs else f"called {theirs}" if line else "had stopped"
            raise PipelineError(_DIVERGED.format(f"calls {own} in layer {self._cursor.layer}", other))
        return line[len(call) + 1 :]

    def _move_to(self, layer: int, arguments: Sequence[Tensor], path: str | None = None) -> None:
        """Move on to the layer of a call in the module at `path`. This may start or end the chunk."""
        if layer == self._cursor.layer:
            return
        if not self._is_live and layer >= self._start:
            self._go_live(layer)
        if layer >= self._stop:
            _check_no_backward_hook(self._program.model, path)
            self._sent = self._progress(arguments)
            raise _Stop
        self._enter(layer)

    def _enter(self, layer: int) -> None:
        self._cursor.move_to(layer)
        self._values.enter(layer)
        if self._is_live:
            torch.clear_autocast_cache()  # which casts are shared must not depend on the split
            self._program.misses.layer = layer
            self._context.enter(self._layers[layer - self._start])

    def _go_live(self, layer: int) -> None:
        if self._pending:
            raise PipelineError(_DIVERGED.format(f"reaches layer {layer}", f"called {self._pending[0].split()[0]}"))
        misses, last = self._program.misses, self._stop - 1
        self._values.receive(
            self._received, lambda tensor, site: make_absent(tensor, functools.partial(misses.on_use, site, last))
        )
        self._is_live, self._received, self._program.trial_calls = True, {}, []
        self._context.start()

    def _progress(self, arguments: Sequence[Tensor]) -> Progress:
        """Collect the activations that the model still holds, except those that later layers are known not to use."""
        uses, sites, needed = self._program.last_uses, self._values.sites, set(map(id, arguments))
        sent = {
            number: tensor
            for number, tensor in self._values.alive()
            if (id(tensor) in needed or uses.get(sites[number], self._stop) >= self._stop)
            and not is_placeholder(tensor)
        }
        return Progress("\n".join(self._log), self._constants, list(sent), list(sent.values()))

    def call_block(self, path: str, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._sent is not None:
            raise _Stop
        if self._is_in_block:
            return forward(*args, **kwargs)
        if torch_private.is_in_autograd_function():
            raise PipelineError(REENTRANT.format(path))
        with self._paused():
            arguments, cursor = self._read(*arguments_of(args, kwargs)), self._cursor
            call = _describe(path.replace(" ", "_"), arguments)
            self._move_to(cursor.layer_of_block(path), arguments.tensors, path)
            branch, self._is_in_block = cursor.next_branch(), True
            try:
                if self._is_live:
                    result = self._compute_block(path, call, branch, forward, args, kwargs, arguments)
                elif (text := self._next_line(call)) != _EXPANDED:
                    result = self._values.replay("block", text, arguments.tensors)
                else:
                    cursor.seed(branch)
                    result = self._traced(forward, args, kwargs)
            finally:
                self._is_in_block = False
            cursor.seed(cursor.next_branch())
            return result

    def _compute_block(
        self, path: str, call: str, branch: int, forward: Any, args: Any, kwargs: dict[str, Any], arguments: _Arguments
    ) -> Any:
        program, layer = self._program, self._layers[self._cursor.layer - self._start]
        block, results = program.blocks[path], []
        # A hook inside the block may collect activations for later code.
        is_expanded = block.has_side_effects or any(block.hook_tables)
        forward = forward if is_expanded or block.compiled is None else block.compiled
        self._use(arguments.tensors)

        def first_call() -> Any:
            if is_expanded:
                results.append(self._traced(forward, args, kwargs))
            else:
                with _Uses(self._use) if self._learns else contextlib.nullcontext():
                    results.append(forward(*args, **kwargs))
            return present_tensors(results[0])

        mutable = [each for each in (*args, *kwargs.values()) if type(each) not in _SIMPLE]
        before = None if is_expanded else (Snapshot([*block.containers, *program.state.current()]), flatten(mutable))
        if is_expanded:
            self._log.append(f"{call} {_EXPANDED}")
        is_asked = self._context.recomputes(layer) or torch_private.is_in_checkpoint()
        runner = self._call_layer(layer, block, branch)
        if is_asked and block.can_recompute and torch.is_grad_enabled():
            flat = flatten((args, kwargs))
            tensors = [tensor for tensor in flat.tensors if not is_absent(tensor)]
            self._context.call(runner, (repeatable(program, block, first_call, forward, flat), *tensors), True)
        else:
            self._context.call(runner, (first_call,), False)
        self._context.enter(layer)
        if before is not None:
            if before[0].changed() or not is_same(before[1], flatten(mutable)):
                program.misses.side_effects.append(path)
                before[0].restore()  # the step will be repeated
            self._record(call, "block", results[0], arguments, [])
        return results.pop()

    def _traced(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._is_paused = False
        try:
            with contextlib.nullcontext() if torch_private.has_function_mode(self) else self:
                return forward(*args, **kwargs)
        finally:
            self._is_paused = True

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Stop tracing. The mode is also removed if it can be, since even a paused mode slows every call."""
        self._is_paused = True
        try:
            with torch_private.without_function_mode(self):
                yield
        finally:
            self._is_paused = False


class _Uses(TorchFunctionMode):
    def __init__(self, use: Callable[[list[Tensor]], None]) -> None:
        super().__init__()
        self._use = use

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if classify(func)[1] is not Kind.METADATA:
            self._use(arguments_of(args, kwargs or {})[0])
        return func(*args, **kwargs or {})


def _check_no_backward_hook(model: nn.Module, path: str | None) -> None:
    names = path.split(".") if path else []
    for prefix in (".".join(names[:count]) for count in range(len(names) + 1)):
        if torch_private.has_backward_hooks(model.get_submodule(prefix)):
            raise PipelineError(
                f"{prefix or 'the model'!r} has a backward hook, but the gradients of its inputs and of its outputs "
                "are on different stages. Register it on a module inside a block, or on a tensor"
            )


def _describe(name: str, arguments: _Arguments) -> str:
    return f"{name} {zlib.crc32(repr(arguments.words).encode()):x}"
