"""Non-reentrant recomputation: keep a block's graph, free its saved tensors, and recompute them when needed.

The graph stays as the layers built it, so it does not matter which inputs require grad. `torch.utils.checkpoint`
works the same way. It is reimplemented here because the plan decides when to recompute, and because the
recomputation must see the containers and buffers of the forward pass.
"""

import weakref

import torch
from torch import Tensor

from stagewise.errors import PipelineError
from stagewise.runtime.activations.replay import Replay
from stagewise.utils import torch_private

_NOT_REPEATABLE = (
    "the block behaved differently when it was recomputed ({}). Keep its state in buffers and use the default "
    "random number generators, or exclude it from activation checkpointing"
)


class RecomputationDone(Exception):
    """Stops a recomputation early, because the rest of the block saves no tensors."""


class _Slot:
    """What the graph stores in place of a saved tensor. The tensor is freed when its node no longer needs it."""

    __slots__ = ("__weakref__", "frame", "tensor", "was_modified")

    def __init__(self, frame: "Frame", tensor: Tensor) -> None:
        self.frame = frame
        self.tensor: Tensor | None = tensor
        self.was_modified = False


class Frame:
    """The tensors that one checkpointed block saves for its backward pass."""

    def __init__(self) -> None:
        self._replay: Replay | None = None
        self._is_recomputing = False
        self._slots: list[tuple[weakref.ref[_Slot], int, torch.Size, torch.dtype]] = []
        self._recomputed: list[Tensor] = []
        # Indices of the tensors to check: only those with a graph, since a kernel's auxiliary outputs may be
        # uninitialized.
        self._checked: list[int] = []

    def recording(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Return the hooks for the forward pass. Call `release_tensors` or `keep_tensors` afterwards."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def keep_tensors(self) -> None:
        for reference, *_ in self._slots:
            if (slot := reference()) and slot.tensor is not None:
                slot.tensor = slot.tensor.detach()  # an output saved by its own graph would never be freed

    def release_tensors(self, replay: Replay) -> None:
        """Free the saved tensors. This waits for the block's end, so a layer can compute gradients in `forward`."""
        self._replay = replay
        if replay.check is not None:
            live = {at: slot.tensor for at, entry in enumerate(self._slots) if (slot := entry[0]())}
            checked = {at: tensor for at, tensor in live.items() if tensor is not None and tensor.grad_fn is not None}
            self._checked = list(checked)
            replay.check.record(checked.values())
        for reference, version, _, _ in self._slots:
            if (slot := reference()) and slot.tensor is not None:
                slot.was_modified = torch_private.version(slot.tensor) != version
                slot.tensor = None

    def _pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot(self, tensor)
        self._slots.append((weakref.ref(slot), torch_private.version(tensor), tensor.shape, tensor.dtype))
        return slot

    def recompute(self) -> None:
        replay, self._replay = self._replay, None
        del self._slots[self.saved() :]
        if replay is None or not self._slots:
            return
        self._is_recomputing = True
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack_recomputed, lambda tensor: tensor):
                replay()
        except Exception:
            # TorchScript or a layer's exception handler may have converted RecomputationDone to another exception.
            if self._missing():
                raise
        if self._missing():
            difference = f"it saved {len(self._recomputed)} of {len(self._slots)} tensors"
            raise PipelineError(_NOT_REPEATABLE.format(difference))
        for (reference, _, shape, dtype), tensor in zip(self._slots, self._recomputed, strict=True):
            if (tensor.shape, tensor.dtype) != (shape, dtype):
                difference = f"{list(shape)} {dtype} became {list(tensor.shape)} {tensor.dtype}"
                raise PipelineError(_NOT_REPEATABLE.format(difference))
            if slot := reference():
                slot.tensor = tensor
        if replay.check is not None and all(index < len(self._recomputed) for index in self._checked):
            replay.check.compare(self._recomputed[index] for index in self._checked)
        self._slots, self._recomputed = [], []

    def saved(self) -> int:
        """Return how many tensors the forward pass has saved, up to the last one that is still needed."""
        count = len(self._slots)
        while count and self._slots[count - 1][0]() is None:
            count -= 1
        return count

    def ends_with(self, saves: int) -> bool:
        """Return whether a recomputation is running and will end after saving `saves` more tensors."""
        return self._is_recomputing and self._missing() <= saves

    def _missing(self) -> int:
        """Return how many tensors the recomputation has yet to save."""
        return len(self._slots) - len(self._recomputed)

    def _pack_recomputed(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if missing := self._missing():
            self._recomputed.append(tensor)
        if missing <= 1:
            raise RecomputationDone
        return tensor


FrameRef = weakref.ref[Frame] | None


def _unpack(slot: _Slot) -> Tensor:
    if slot.was_modified:
        raise PipelineError("a tensor needed for gradient computation was modified by an in-place operation")
    if slot.tensor is None:
        slot.frame.recompute()
    if slot.tensor is None:
        raise PipelineError("the block's recomputation has already failed")
    return slot.tensor
