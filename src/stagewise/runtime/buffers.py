"""Let a micro-batch see the buffers as they were when it went forward.

In a plain loop, a backward pass follows its own forward pass. In a pipeline other micro-batches
come between them and move the buffers on, and recomputation would move them on a second time.
Values are written back in place, since a graph or a layer may hold on to the very tensor.
"""

import bisect
import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stagewise import torch_private
from stagewise.errors import PipelineError
from stagewise.model.chunk import Layer
from stagewise.model.module import PipelineModule
from stagewise.values.strides import is_ordinary, span

Slot = tuple[nn.Module, str]
_LARGE_BYTES = 1 << 18  # above this a buffer is most likely a constant table, which is copied only if written


def _modules_of(layers: Iterable[Layer]) -> Iterable[nn.Module]:
    return dict.fromkeys(part for layer in layers if layer.module is not None for part in layer.module.modules())


def slots_of(layers: Iterable[Layer]) -> list[Slot]:
    return [(module, name) for module in _modules_of(layers) for name in torch_private.own_buffers(module)]


class Recorded(NamedTuple):
    tensor: Tensor | None
    memory: Tensor | None = None  # where the tensor lay, since `.data` can be assigned
    copy: Tensor | None = None
    version: int = 0

    def is_intact(self, may_wait: bool = False) -> bool:
        """Unless the host `may_wait` for it, a device's tensor counts as changed once it has been written at all."""
        if self.memory is None or self.copy is None:
            return True
        if torch_private.storage_address(self.memory) == torch_private.storage_address(self.copy):
            return True
        can_compare = self.memory.is_cpu or may_wait
        return can_compare and torch.equal(span(self.memory).view(torch.uint8), self.copy.view(torch.uint8))

    def restore(self) -> None:
        if self.tensor is None or self.memory is None or self.copy is None:
            return
        if not _is_copied_on_write(self.memory) or not self.is_intact():
            span(self.memory).copy_(self.copy)
        self.tensor.data = self.memory
        torch_private.set_version(self.tensor, self.version)


def _is_copied_on_write(tensor: Tensor) -> bool:
    """On a GPU, that is also how a write shows without a comparison, for which the host would have to wait."""
    return tensor.nbytes > _LARGE_BYTES or not tensor.is_cpu


def record(tensor: Tensor | None) -> Recorded:
    if tensor is None or not is_ordinary(tensor) or tensor.is_inference() or tensor.grad_fn is not None:
        return Recorded(tensor)
    memory = tensor.data
    copy = torch_private.lazy_copy(span(memory)) if _is_copied_on_write(memory) else span(memory).clone()
    return Recorded(tensor, memory, copy, torch_private.version(tensor))


class Snapshot:
    def __init__(self, slots: Iterable[Slot]) -> None:
        self._values = {slot: record(torch_private.own_buffers(slot[0]).get(slot[1])) for slot in slots}

    def changed(self, may_wait: bool = False) -> list[Slot]:
        return [
            (module, name)
            for (module, name), value in self._values.items()
            if torch_private.own_buffers(module).get(name) is not value.tensor
            or (value.tensor is not None and value.memory is not None and not value.tensor.is_set_to(value.memory))
            or not value.is_intact(may_wait)
        ]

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
    generators: list[torch.Generator]

    @classmethod
    def of(cls, layers: Collection[Layer]) -> "Stateful":
        values = (value for module in _modules_of(layers) for value in vars(module).values())
        return cls(slots_of(layers), [value for value in values if type(value) is torch.Generator])


class LayerState:
    """Buffers, the layers' own generators, and the plain attributes of modules that have buffers.

    Such attributes describe the buffers, as a cached table's length does. Old buffers with new
    attributes would be a state that never was.
    """

    def __init__(self, parts: Stateful) -> None:
        self._parts, self.buffers = parts, Snapshot(parts.slots)
        self._attributes = {module: vars(module).copy() for module in {module for module, _ in parts.slots}}
        self._draws = [generator.get_state() for generator in parts.generators]

    def restore(self) -> None:
        for module, attributes in self._attributes.items():
            vars(module).update(attributes)
        for generator, state in zip(self._parts.generators, self._draws, strict=True):
            generator.set_state(state)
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


class BufferHistory:
    """One chunk's buffers during one step."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._slots = [slot for slot in slots_of(layers) if not torch_private.is_batch_norm(slot[0])]
        self._latest = Snapshot(())
        self._moving: set[Slot] = set()

    def before_forward(self) -> None:
        if self._slots:
            self._latest = Snapshot(self._slots)

    def after_forward(self) -> Snapshot | None:
        if not self._slots:
            return None
        if changed := self._latest.changed():
            self._moving.update(changed)
            return Snapshot(self._slots)
        return self._latest

    def as_of(self, snapshot: Snapshot | None) -> contextlib.AbstractContextManager[None]:
        """Only buffers that a forward pass moves: a backward pass may keep its own counts in the others."""
        return snapshot.restored(self._moving) if snapshot and self._moving else contextlib.nullcontext()


class BufferWatch:
    """A whole stage's buffers, from the start of a step."""

    def __init__(self, module: PipelineModule) -> None:
        self._module = module
        self._start = LayerState(Stateful.of(module._layers.values()))

    def undo(self) -> None:
        self._start.restore()

    def refuse_shared_changes(self) -> None:
        """Chunks take their turns in another order than a plain loop's, so they cannot share a moving buffer."""
        module, cuts = self._module, self._module.parts[1:-1]
        shared = [
            entry
            for entry in module._catalog.buffers
            if module.stage_id in entry.stages and len({bisect.bisect_right(cuts, use.layer) for use in entry.uses}) > 1
        ]
        slots = self._start.buffers.changed(may_wait=True) if shared else ()
        changed = {id(torch_private.own_buffers(owner)[name]) for owner, name in slots}
        for entry in shared:
            if id(module._tensor(entry)) in changed:
                raise PipelineError(
                    f"The buffer {entry.key} changes in training, and layer {entry.uses[-1].layer} uses it across a "
                    "cut. Give each layer its own, or cut the model so that they lie together."
                )
