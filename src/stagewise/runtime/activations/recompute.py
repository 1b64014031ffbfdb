"""Non-reentrant recomputation: keep a block's graph, but empty it of tensors, and refill it when they are needed.

The graph stays as the layers built it, so it does not matter which inputs need a gradient. This is
torch's method too. It is done here because the plan says when to refill, and because the second
pass must see the first one's containers and buffers.
"""

import weakref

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


class _Place:
    """What the graph holds where it would hold a tensor. The tensor goes when the graph's node is done with it."""

    __slots__ = ("__weakref__", "frame", "spoiled", "tensor")

    def __init__(self, frame: "Frame", tensor: Tensor) -> None:
        self.frame = frame
        self.tensor: Tensor | None = tensor
        self.spoiled = False


class Frame:
    def __init__(self) -> None:
        self._replay: Replay | None = None
        self._is_refilling = False
        self._places: list[tuple[weakref.ref[_Place], int, torch.Size, torch.dtype]] = []
        self._found: list[Tensor] = []
        self._telling: list[int] = []  # results on the way to the loss: a kernel's spare outputs may hold anything

    def filling(self) -> torch.autograd.graph.saved_tensors_hooks:
        """For the first pass, after which comes `empty` or `stay_full`."""
        return torch.autograd.graph.saved_tensors_hooks(self._save, _load)

    def stay_full(self) -> None:
        for reference, *_ in self._places:
            if (place := reference()) and place.tensor is not None:
                place.tensor = place.tensor.detach()  # a result that its own graph holds would never be freed

    def empty(self, replay: Replay) -> None:
        """Not until the block has ended, so that a layer can take gradients inside its own forward."""
        self._replay = replay
        if replay.check is not None:
            live = {at: place.tensor for at, entry in enumerate(self._places) if (place := entry[0]())}
            telling = {at: tensor for at, tensor in live.items() if tensor is not None and tensor.grad_fn is not None}
            self._telling = list(telling)
            replay.check.record(telling.values())
        for reference, version, _, _ in self._places:
            if (place := reference()) and place.tensor is not None:
                place.spoiled = torch_private.version(place.tensor) != version
                place.tensor = None

    def _save(self, tensor: Tensor) -> _Place:
        place = _Place(self, tensor)
        self._places.append((weakref.ref(place), torch_private.version(tensor), tensor.shape, tensor.dtype))
        return place

    def recompute(self) -> None:
        replay, self._replay = self._replay, None
        del self._places[self.saved() :]
        if replay is None or not self._places:
            return
        self._is_refilling = True
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._find, lambda tensor: tensor):
                replay()
        except Exception:
            # TorchScript, or a layer's own handler, may have turned Refilled into something else.
            if self._missing():
                raise
        if self._missing():
            raise PipelineError(_NOT_REPEATABLE.format(f"it saved {len(self._found)} of {len(self._places)} tensors"))
        for (reference, _, shape, dtype), tensor in zip(self._places, self._found, strict=True):
            if (tensor.shape, tensor.dtype) != (shape, dtype):
                difference = f"{list(shape)} {dtype} became {list(tensor.shape)} {tensor.dtype}"
                raise PipelineError(_NOT_REPEATABLE.format(difference))
            if place := reference():
                place.tensor = tensor
        if replay.check is not None and all(index < len(self._found) for index in self._telling):
            replay.check.compare(self._found[index] for index in self._telling)
        self._places, self._found = [], []

    def saved(self) -> int:
        """How many tensors the first pass has saved, up to the last that is still needed."""
        count = len(self._places)
        while count and self._places[count - 1][0]() is None:
            count -= 1
        return count

    def ends_with(self, saves: int) -> bool:
        """Whether a second pass is under way that is over once it has saved so many more tensors."""
        return self._is_refilling and self._missing() <= saves

    def _missing(self) -> int:
        """How many tensors the second pass has yet to save."""
        return len(self._places) - len(self._found)

    def _find(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        missing = self._missing()
        if missing:
            self._found.append(tensor)
        if missing <= 1:
            raise RecomputationDone
        return tensor


def _load(place: _Place) -> Tensor:
    if place.spoiled:
        raise PipelineError("a tensor needed for the gradient was changed by an in-place operation after it was used")
    if place.tensor is None:
        place.frame.recompute()
    if place.tensor is None:
        raise PipelineError("the block's recomputation has already failed")
    return place.tensor
