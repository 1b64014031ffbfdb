"""Non-reentrant recomputation: keep a block's graph, but release_tensors it of tensors, and refill it when they are needed.

The graph stays as the layers built it, so it does not matter which inputs need a gradient. This is
torch's method too. It is done here because the plan says when to refill, and because the second
pass must see the first one's containers and buffers.
"""

import weakref
from collections import deque

import torch
from torch import Tensor

from stagewise.errors import PipelineError
from stagewise.runtime.activations.replay import Replay
from stagewise.utils import torch_private

_NOT_REPEATABLE = (
    "the block did not do the same when it was recomputed ({}). Keep its state in buffers and draw random "
    "numbers from the default generators, or leave it out of checkpointing"
)


class RecomputationDone(Exception):
    """Ends the second pass early: the rest of the block saves nothing."""


class _Slot:
    """What the graph holds where it would hold a tensor. The tensor goes when the graph's node is done with it."""

    __slots__ = ("__weakref__", "frame", "was_modified", "tensor")

    def __init__(self, frame: "Frame", tensor: Tensor) -> None:
        self.frame = frame
        self.tensor: Tensor | None = tensor
        self.was_modified = False


class Frame:
    def __init__(self) -> None:
        self._replay: Replay | None = None
        self._is_recomputing = False
        self._slots: list[tuple[weakref.ref[_Slot], int, torch.Size, torch.dtype]] = []
        self._recomputed: list[Tensor] = []
        self._checked: list[int] = []  # results on the way to the loss: a kernel's spare outputs may hold anything

    def recording(self) -> torch.autograd.graph.saved_tensors_hooks:
        """For the first pass, after which comes `release_tensors` or `keep_tensors`."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def keep_tensors(self) -> None:
        for reference, *_ in self._slots:
            if (slot := reference()) and slot.tensor is not None:
                slot.tensor = slot.tensor.detach()  # a result that its own graph holds would never be freed

    def release_tensors(self, replay: Replay) -> None:
        """Not until the block has ended, so that a layer can take gradients inside its own forward."""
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
            # TorchScript, or a layer's own handler, may have turned Refilled into something else.
            if self._missing():
                raise
        if self._missing():
            raise PipelineError(
                _NOT_REPEATABLE.format(f"it saved {len(self._recomputed)} of {len(self._slots)} tensors")
            )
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
        """How many tensors the first pass has saved, up to the last that is still needed."""
        count = len(self._slots)
        while count and self._slots[count - 1][0]() is None:
            count -= 1
        return count

    def ends_with(self, saves: int) -> bool:
        """Whether a second pass is under way that is over once it has saved so many more tensors."""
        return self._is_recomputing and self._missing() <= saves

    def _missing(self) -> int:
        """How many tensors the second pass has yet to save."""
        return len(self._slots) - len(self._recomputed)

    def _pack_recomputed(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        missing = self._missing()
        if missing:
            self._recomputed.append(tensor)
        if missing <= 1:
            raise RecomputationDone
        return tensor


FrameRef = weakref.ref[Frame] | None


class SavedOutputs:
    """The results of one block's products, from its first pass to its second."""

    def __init__(self) -> None:
        self._results: deque[tuple[Tensor, int, int] | None] = deque()

    def add(self, result: Tensor, saved_so_far: int) -> None:
        self._results.append((result.detach(), torch_private.version(result), saved_so_far))

    def prune(self, total_saved: int) -> None:
        """Let go of what the block has written into, and of what comes after the second pass's end."""
        self._results = deque(
            entry if entry and torch_private.version(entry[0]) == entry[1] and entry[2] < total_saved else None
            for entry in self._results
        )

    def take(self) -> Tensor | None:
        entry = self._results.popleft() if self._results else None
        return entry[0] if entry and torch_private.version(entry[0]) == entry[1] else None


def _unpack(slot: _Slot) -> Tensor:
    if slot.was_modified:
        raise PipelineError("a tensor needed for the gradient was changed by an in-slot operation after it was used")
    if slot.tensor is None:
        slot.frame.recompute()
    if slot.tensor is None:
        raise PipelineError("the block's recomputation has already failed")
    return slot.tensor
