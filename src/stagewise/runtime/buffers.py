"""Give each micro-batch's backward pass the buffer values of its own forward pass.

In single-process training, a backward pass directly follows its forward pass. In a pipeline, other micro-batches
run in between and update the buffers, and recomputation would update them a second time. Values are restored in
place, because a graph or a layer may hold a reference to the tensor.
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
_LARGE_BYTES = 1 << 12  # larger buffers are copied on write
_SEARCH_DEPTH = 2  # how deep to search for generators: an attribute, global or closure, and its contents


def _modules_of(layers: Iterable[Layer]) -> Iterable[nn.Module]:
    return dict.fromkeys(part for layer in layers if layer.module is not None for part in layer.module.modules())


def code_of(layers: Collection[Layer]) -> list[Any]:
    """Return the layers' functions and all their modules."""
    return [*(layer.function for layer in layers), *_modules_of(layers)]


def slots_of(layers: Iterable[Layer]) -> list[Slot]:
    return [(module, name) for module in _modules_of(layers) for name in torch_private.own_buffers(module)]


def _buffer(slot: Slot) -> Tensor | None:
    return torch_private.own_buffers(slot[0]).get(slot[1])


class Recorded(NamedTuple):
    tensor: Tensor | None
    memory: Tensor | None = None  # the tensor's original memory, since `.data` can be reassigned
    copy: Tensor | None = None
    version: int = 0

    def differs(self) -> bool | Tensor:
        """Return whether the tensor changed. A result on the device stays there, so the caller can batch reads."""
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
    """Record a tensor's value.

    A large or constant tensor is copied on write, so the absence of a write is detected without a GPU
    synchronization.
    """
    if tensor is None or not is_ordinary(tensor) or tensor.is_inference() or tensor.grad_fn is not None:
        return Recorded(tensor)
    memory = tensor.data
    is_lazy = is_constant is not False and memory.nbytes > _LARGE_BYTES
    if memory.is_cpu:  # a write reallocates the tensor, which would leave a NumPy view of it stale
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
        """Return the slots whose buffers changed, with at most one device synchronization."""
        values = {slot: self._values[slot] for slot in among}
        found = {slot: _buffer(slot) is not value.tensor or value.differs() for slot, value in values.items()}
        if unread := {slot: flag for slot, flag in found.items() if isinstance(flag, Tensor)}:
            found |= zip(unread, torch.stack(list(unread.values())).tolist(), strict=True)
        return {slot for slot, has_changed in found.items() if has_changed}

    def restore_within(self, stack: contextlib.ExitStack, only: Collection[Slot]) -> None:
        """Restore the buffers in `only` until `stack` exits."""
        slots = [slot for slot in self._values if slot in only]
        stack.callback(Snapshot(slots).restore)
        self.restore(slots)

    def restore(self, slots: Iterable[Slot] | None = None) -> None:
        for module, name in self._values if slots is None else slots:
            value = self._values[module, name]
            torch_private.own_buffers(module)[name] = value.tensor
            value.restore()


class Stateful(NamedTuple):
    """The buffers and generators that a forward pass of some layers may update."""

    slots: list[Slot]
    generators: list[Any]

    @classmethod
    def of(cls, layers: Collection[Layer]) -> "Stateful":
        found = reachable(code_of(layers), _SEARCH_DEPTH)
        return cls(slots_of(layers), [value for value in found if type(value) in generators.GENERATORS])


class LayerState:
    """A snapshot of buffers, the layers' own generators, and the plain attributes of modules with buffers.

    Such attributes can describe the buffers, for example the length of a cached table. Old buffers with new
    attributes would be an inconsistent state.
    """

    def __init__(self, parts: Stateful) -> None:
        self._parts, self.buffers = parts, Snapshot(parts.slots)
        self._attributes = {module: vars(module).copy() for module in {module for module, _ in parts.slots}}
        self._generator_states = list(map(generators.get_state, parts.generators))

    def restore(self) -> None:
        for module, attributes in self._attributes.items():
            vars(module).update(attributes)
        for generator, state in zip(self._parts.generators, self._generator_states, strict=True):
            generators.set_state(generator, state)
        self.buffers.restore()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Restore the snapshot temporarily. Changes made inside the context are discarded."""
        present = LayerState(self._parts)
        self.restore()
        try:
            yield
        finally:
            present.restore()


class _Statistics:
    """Batch norm running statistics, which a backward pass reads if its forward pass used them.

    A model can have hundreds and all of them change, so they are copied with foreach kernels and never compared.
    """

    def __init__(self, slots: Iterable[Slot]) -> None:
        self._memory = [buffer.data for slot in slots if (buffer := _buffer(slot)) is not None and is_ordinary(buffer)]
        self._values = self._copies()

    def _copies(self) -> Sequence[Tensor]:
        return torch_private.foreach("mul")(self._memory, 1) if self._memory else ()

    def restore_within(self, stack: contextlib.ExitStack) -> None:
        """Restore the statistics until `stack` exits."""
        stack.callback(self._write, self._copies())
        self._write(self._values)

    def _write(self, values: Sequence[Tensor]) -> None:
        if self._memory:
            torch_private.foreach("copy_")(self._memory, values)


class BufferValues(NamedTuple):
    """The buffer values after one forward pass."""

    snapshot: Snapshot
    statistics: _Statistics


class BufferHistory:
    """Tracks the buffers of one chunk during one step."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        slots = slots_of(layers)
        self._slots = [slot for slot in slots if not torch_private.is_batch_norm(slot[0])]
        self._norms = [slot for slot in slots if torch_private.is_batch_norm(slot[0]) and "running_" in slot[1]]
        self._latest = Snapshot(())
        self._mutated: set[Slot] = set()
        self._constant: set[Slot] = set()  # so far in this step

    def before_forward(self) -> None:
        if self._slots:
            self._latest = Snapshot((slot for slot in self._slots if slot not in self._mutated), self._constant)

    def after_forward(self) -> BufferValues | None:
        if not (self._slots or self._norms):
            return None
        self._mutated |= self._latest.changed(slot for slot in self._slots if slot not in self._mutated)
        self._constant = set(self._slots) - self._mutated
        snapshot, self._latest = Snapshot(self._slots, self._constant) if self._mutated else self._latest, Snapshot(())
        return BufferValues(snapshot, _Statistics(self._norms))

    def as_of(self, values: BufferValues | None) -> contextlib.AbstractContextManager[Any]:
        """Restore `values` temporarily.

        Only buffers that a forward pass modifies are restored, since a backward pass may keep counters in the
        others.
        """
        stack = contextlib.ExitStack()
        if values is not None:
            values.snapshot.restore_within(stack, self._mutated)
            values.statistics.restore_within(stack)
        return stack


class BufferWatch:
    """A snapshot of all of a stage's buffers at the start of a step."""

    def __init__(self, stage: PipelineStage, generators: list[Any] | None = None) -> None:
        """The search for the layers' own generators is slow, so an earlier watch's `generators` may be reused."""
        self._stage, layers = stage, stage.layers.values()
        parts = Stateful.of(layers) if generators is None else Stateful(slots_of(layers), generators)
        self.generators = parts.generators
        self._start, self._slots = LayerState(parts), parts.slots

    def undo(self) -> None:
        self._start.restore()

    def check_shared_buffers(self) -> None:
        """Raise if a buffer shared by chunks changed, since chunks run in a different order than in one process."""
        stage, splits = self._stage, self._stage.bounds[1:-1]
        local = [entry for entry in stage.parameter_index.buffers if stage.id in entry.stages]
        shared = [entry for entry in local if len({bisect.bisect_right(splits, use.layer) for use in entry.uses}) > 1]
        tensors = {id(stage.tensor(entry)) for entry in shared}
        slots = [slot for slot in self._slots if id(_buffer(slot)) in tensors]
        changed = {id(_buffer(slot)) for slot in self._start.buffers.changed(slots)}
        for entry in shared:
            if id(stage.tensor(entry)) in changed:
                raise PipelineError(
                    f"The buffer {entry.key} changes during training, and layer {entry.uses[-1].layer} shares it with "
                    "another chunk. Give each layer its own buffer, or split the model so that they are in one chunk."
                )
