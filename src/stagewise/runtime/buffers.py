"""Let a micro-batch see the buffers as they were when it went forward.

In a plain loop, a backward pass follows its own forward pass. In a pipeline other micro-batches
come between them and move the buffers on, and recomputation would move them on a second time.
Values are written back in place, since a graph or a layer may hold on to the very tensor.
"""

import bisect
import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise.errors import PipelineError
from stagewise.model.chunk import Layer
from stagewise.model.stage import PipelineStage
from stagewise.utils import generators, torch_private
from stagewise.utils.references import reachable
from stagewise.utils.strides import is_ordinary, span

Slot = tuple[nn.Module, str]
_LARGE_BYTES = 1 << 12  # above this a buffer is copied only if it is written
_SEARCH_DEPTH = 2  # for generators: an attribute, a global or a closure, and what that holds


def _modules_of(layers: Iterable[Layer]) -> Iterable[nn.Module]:
    return dict.fromkeys(part for layer in layers if layer.module is not None for part in layer.module.modules())


def code_of(layers: Collection[Layer]) -> list[Any]:
    """The layers' functions and all their modules."""
    return [*(layer.function for layer in layers), *_modules_of(layers)]


def slots_of(layers: Iterable[Layer]) -> list[Slot]:
    return [(module, name) for module in _modules_of(layers) for name in torch_private.own_buffers(module)]


def _buffer(slot: Slot) -> Tensor | None:
    return torch_private.own_buffers(slot[0]).get(slot[1])


class Recorded(NamedTuple):
    tensor: Tensor | None
    memory: Tensor | None = None  # where the tensor lay, since `.data` can be assigned
    copy: Tensor | None = None
    version: int = 0

    def differs(self) -> bool | Tensor:
        """A tensor where only the device can tell, so that the caller can read many at once."""
        if self.tensor is None or self.memory is None or self.copy is None:
            return False
        if not self.tensor.is_set_to(self.memory):
            return True
        if _is_same_memory(self.memory, self.copy):
            return False
        now, then = span(self.memory).view(torch.uint8), self.copy.view(torch.uint8)
        if now.is_cpu:
            return not torch.equal(now, then)
        return torch_private.version(self.tensor) != self.version or (now != then).any()

    def restore(self) -> None:
        if self.tensor is None or self.memory is None or self.copy is None:
            return
        if not _is_same_memory(self.memory, self.copy):
            span(self.memory).copy_(self.copy)
        self.tensor.data = self.memory
        torch_private.set_version(self.tensor, self.version)


def _is_same_memory(one: Tensor, other: Tensor) -> bool:
    return torch_private.storage_address(one) == torch_private.storage_address(other)


def record(tensor: Tensor | None, is_constant: bool | None = None) -> Recorded:
    """One that is large or known to be constant is copied on write. No write then shows with no wait for a GPU."""
    if tensor is None or not is_ordinary(tensor) or tensor.is_inference() or tensor.grad_fn is not None:
        return Recorded(tensor)
    memory = tensor.data
    is_lazy = is_constant is not False and memory.nbytes > _LARGE_BYTES
    if memory.is_cpu:  # a write moves the tensor, which would leave a NumPy view of it behind
        is_lazy = is_lazy and memory.untyped_storage().resizable()
    else:  # torch makes the delayed copy on the default stream, which other streams do not wait for
        is_lazy = bool(is_lazy or is_constant) and torch.cuda.current_stream() == torch.cuda.default_stream()
    copy = torch_private.lazy_copy(span(memory)) if is_lazy else span(memory).clone()
    return Recorded(tensor, memory, copy, torch_private.version(tensor))


def _is_constant(slot: Slot, constant: Collection[Slot]) -> bool | None:
    return True if slot in constant else False if torch_private.is_batch_norm(slot[0]) else None


class Snapshot:
    def __init__(self, slots: Iterable[Slot], constant: Collection[Slot] = ()) -> None:
        self._values = {slot: record(_buffer(slot), _is_constant(slot, constant)) for slot in slots}

    def changed(self, among: Iterable[Slot]) -> set[Slot]:
        """With at most one wait for the device."""
        values = {slot: self._values[slot] for slot in among}
        found = {slot: _buffer(slot) is not value.tensor or value.differs() for slot, value in values.items()}
        if unread := {slot: flag for slot, flag in found.items() if isinstance(flag, Tensor)}:
            found |= zip(unread, torch.stack(list(unread.values())).tolist(), strict=True)
        return {slot for slot, has_changed in found.items() if has_changed}

    @contextlib.contextmanager
    def restored(self, only: Collection[Slot]) -> Iterator[None]:
        slots = [slot for slot in self._values if slot in only]
        present = Snapshot(slots)
        self._apply(slots)
        try:
            yield
        finally:
            present._apply(slots)

    def restore(self) -> None:
        self._apply(list(self._values))

    def _apply(self, slots: Sequence[Slot]) -> None:
        for module, name in slots:
            value = self._values[module, name]
            torch_private.own_buffers(module)[name] = value.tensor
            value.restore()


class Stateful(NamedTuple):
    """What a forward pass may move on in some layers."""

    slots: list[Slot]
    generators: list[Any]

    @classmethod
    def of(cls, layers: Collection[Layer]) -> "Stateful":
        found = reachable(code_of(layers), _SEARCH_DEPTH)
        return cls(slots_of(layers), [value for value in found if type(value) in generators.GENERATORS])


class LayerState:
    """Buffers, the layers' own generators, and the plain attributes of modules that have buffers.

    Such attributes describe the buffers, as a cached table's length does. Old buffers with new
    attributes would be a state that never was.
    """

    def __init__(self, parts: Stateful) -> None:
        self._parts, self.buffers = parts, Snapshot(parts.slots)
        self._attributes = {module: vars(module).copy() for module in {module for module, _ in parts.slots}}
        self._draws = list(map(generators.get_state, parts.generators))

    def restore(self) -> None:
        for module, attributes in self._attributes.items():
            vars(module).update(attributes)
        for generator, state in zip(self._parts.generators, self._draws, strict=True):
            generators.set_state(generator, state)
        self.buffers.restore()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, the layers are as they were. Afterwards nothing that happened inside shows."""
        present = LayerState(self._parts)
        self.restore()
        try:
            yield
        finally:
            present.restore()


class _Statistics:
    """Batch norms' running statistics, which a backward pass reads if its forward pass used them.

    A model has hundreds, and all of them move, so they are copied with foreach kernels and never compared.
    """

    def __init__(self, slots: Iterable[Slot]) -> None:
        self._memory = [buffer.data for slot in slots if (buffer := _buffer(slot)) is not None and is_ordinary(buffer)]
        self._values = self._copies()

    def _copies(self) -> Sequence[Tensor]:
        return torch_private.foreach("mul")(self._memory, 1) if self._memory else ()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        present = self._copies()
        self._write(self._values)
        try:
            yield
        finally:
            self._write(present)

    def _write(self, values: Sequence[Tensor]) -> None:
        if self._memory:
            torch_private.foreach("copy_")(self._memory, values)


class BufferValues(NamedTuple):
    """As one forward pass left them."""

    snapshot: Snapshot
    statistics: _Statistics


class BufferHistory:
    """One chunk's buffers during one step."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        slots = slots_of(layers)
        self._slots = [slot for slot in slots if not torch_private.is_batch_norm(slot[0])]
        self._norms = [slot for slot in slots if torch_private.is_batch_norm(slot[0]) and "running_" in slot[1]]
        self._latest = Snapshot(())
        self._moving: set[Slot] = set()
        self._constant: set[Slot] = set()  # so far in this step

    def before_forward(self) -> None:
        if self._slots:
            self._latest = Snapshot((slot for slot in self._slots if slot not in self._moving), self._constant)

    def after_forward(self) -> BufferValues | None:
        if not (self._slots or self._norms):
            return None
        self._moving |= self._latest.changed(slot for slot in self._slots if slot not in self._moving)
        self._constant = set(self._slots) - self._moving
        snapshot, self._latest = Snapshot(self._slots, self._constant) if self._moving else self._latest, Snapshot(())
        return BufferValues(snapshot, _Statistics(self._norms))

    def as_of(self, values: BufferValues | None) -> contextlib.AbstractContextManager[Any]:
        """Only buffers that a forward pass moves: a backward pass may keep its own counts in the others."""
        stack = contextlib.ExitStack()
        if values is not None:
            stack.enter_context(values.snapshot.restored(self._moving))
            stack.enter_context(values.statistics.restored())
        return stack


class BufferWatch:
    """A whole stage's buffers, from the start of a step."""

    def __init__(self, stage: PipelineStage) -> None:
        self._stage = stage
        parts = Stateful.of(stage.layers.values())
        self._start, self._slots = LayerState(parts), parts.slots

    def undo(self) -> None:
        self._start.restore()

    def refuse_shared_changes(self) -> None:
        """Chunks take their turns in another order than a plain loop's, so they cannot share a moving buffer."""
        stage, cuts = self._stage, self._stage.bounds[1:-1]
        shared = [
            entry
            for entry in stage.parameter_index.buffers
            if stage.id in entry.stages and len({bisect.bisect_right(cuts, use.layer) for use in entry.uses}) > 1
        ]
        tensors = {id(stage.tensor(entry)) for entry in shared}
        slots = [slot for slot in self._slots if id(_buffer(slot)) in tensors]
        changed = {id(_buffer(slot)) for slot in self._start.buffers.changed(slots)}
        for entry in shared:
            if id(stage.tensor(entry)) in changed:
                raise PipelineError(
                    f"The buffer {entry.key} changes in training, and layer {entry.uses[-1].layer} uses it across a "
                    "cut. Give each layer its own, or cut the model so that they lie together."
                )
