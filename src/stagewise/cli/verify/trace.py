"""Record the tensors of a training step, and find the first that differs between two runs.

A fault spreads forward through the outputs and backward through the gradients. So the culprit is
the first layer whose output differs or, if none does, the last whose gradients do.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.model.chunk import Layer
from stagewise.model.parameter_index import Key
from stagewise.utils.averages import Mean
from stagewise.utils.torch_private import has_gradient_hooks
from stagewise.utils.tree import flatten

FORWARD, BACKWARD, STATE = range(3)


class Location(NamedTuple):
    """Where a tensor was recorded. The likeliest cause of a difference sorts first."""

    phase: int
    order: float
    layer: int
    what: str


class Trace(dict[Location, list[Tensor]]):
    def output(self, layer: Layer, number: int, value: Any) -> None:
        location = Location(FORWARD, layer.index + number / 2**20, layer.index, f"output in micro-batch {number}")
        if location not in self:  # skip the recomputation
            tensors = flatten(value).tensors
            self[location] = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
            for position, tensor in enumerate(tensors):
                if tensor.grad_fn is None:
                    continue
                # A hook that the layer has put on its own output runs before this one.
                is_own = has_gradient_hooks(tensor) and not hasattr(tensor, "_stagewise_traced")
                index, side = (layer.index, "output") if is_own else (layer.index + 1, "input")
                what = f"gradient for {side} {position} in micro-batch {number}"
                tensor.register_hook(functools.partial(self.add, Location(BACKWARD, -index, index, what)))
                vars(tensor)["_stagewise_traced"] = True

    def add(self, location: Location, tensor: Tensor | None) -> None:
        self[location] = [] if tensor is None else [tensor.detach().to("cpu", copy=True)]

    def weights(self, tensors: dict[Key, Tensor]) -> None:
        for (layer, name), tensor in tensors.items():
            if isinstance(tensor, torch.nn.Parameter):
                self.add(Location(BACKWARD, -layer, layer, f"gradient for {name!r}"), tensor.grad)
            else:
                self.add(Location(STATE, layer, layer, f"buffer {name!r}"), tensor)


class Average:
    """Backpropagates a plain loop's losses, so that the gradients are those of their average."""

    def __init__(self, micro_batches: int) -> None:
        self._micro_batches, self._counts, self._divisor = micro_batches, list[float](), 1.0

    def backward(self, loss: Any) -> None:
        is_mean = isinstance(loss, Mean)
        self._counts.append(float(loss.count) if is_mean else 1.0)
        # Like the engine, divide a Mean by a power of two, and correct the scale at the end.
        first = next(filter(None, self._counts), 1.0) * self._micro_batches
        self._divisor = 2.0 ** math.ceil(math.log2(first)) if is_mean else self._micro_batches
        # A micro-batch may take a path on which nothing trains.
        if (total := loss.total if is_mean else loss).requires_grad:
            (total / self._divisor).backward()

    def finish(self, tensors: dict[Key, Tensor]) -> None:
        for tensor in tensors.values():
            if tensor.grad is not None:
                tensor.grad *= self._divisor / sum(self._counts)


def differences(got: Trace, want: Trace) -> Iterator[tuple[Location, str]]:
    for location in got.keys() & want.keys():
        if [(t.shape, t.dtype) for t in got[location]] != [(t.shape, t.dtype) for t in want[location]]:
            yield location, "in shape or dtype"
            continue
        for ours, theirs in zip(got[location], want[location], strict=True):
            if theirs.numel():
                tolerance = torch.finfo(theirs.dtype).eps ** 0.5 / 4 if theirs.is_floating_point() else 0.0
                ours, theirs = (each.to_dense().to(torch.complex128) for each in (ours, theirs))
                size = float(theirs.abs().nan_to_num(0, 0, 0).max())
                if not torch.allclose(ours, theirs, rtol=0, atol=tolerance * size + 1e-9, equal_nan=True):
                    yield location, f"by {float((ours - theirs).abs().max()):.3g}, on values of up to {size:.3g}"
