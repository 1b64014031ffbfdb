"""Start a new autograd graph at given tensors and collect the gradients that reach them.

Leaf tensors are not suitable: a layer cannot modify a leaf in place, a leaf keeps its data alive until the end of
the backward pass, and its `.grad` is a copy with different strides.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from stagewise.utils.torch_private import apply_directly, run_backward

Gradients = Sequence[Tensor | None]


def mark() -> Tensor:
    """Return a dummy input that makes autograd call a function's backward even if no real input requires grad."""
    return torch.empty(0, requires_grad=True)


class GraphInputs:
    """The start of an autograd graph, which collects the gradients of its inputs."""

    def __init__(self) -> None:
        self.gradients: list[Tensor | None] = []  # one per input that requires grad; None if it received none

    def attach(self, tensors: Sequence[Tensor], requires_grad: Sequence[bool]) -> list[Tensor]:
        """Return `tensors`, which must have no graph, as the inputs of a new graph."""
        if not any(requires_grad) or not torch.is_grad_enabled():
            return list(tensors)
        wanted = select(tensors, requires_grad)
        self.gradients += [None] * len(wanted)
        return merge(tensors, requires_grad, apply_directly(_Admit, self.gradients, mark(), wanted))


class GraphOutputs:
    """The end of an autograd graph. It holds no reference to the outputs, so their memory can be freed."""

    def __init__(self, outputs: Sequence[Tensor], frees_gradients: bool) -> None:
        """With `frees_gradients`, each gradient is freed after its use instead of at the end of the backward pass."""
        self.gradients: list[Tensor | None] = []  # one for each output
        self.edges = list(map(get_gradient_edge, outputs))
        self._root = apply_directly(_Release, self.gradients, *outputs) if frees_gradients and outputs else None

    def propagate(self) -> None:
        if self._root is None or any(gradient is None for gradient in self.gradients):
            propagate(self.edges, self.gradients)
        else:
            propagate([self._root], [self._root.detach()])
        self.gradients.clear()


def aliases(tensors: Sequence[Tensor], make: Callable[[Tensor], Tensor] = Tensor.detach) -> list[Tensor]:
    """Return tensors that pass their gradients to `tensors`, and whose history a layer can safely rewrite."""
    requires_grad = [tensor.requires_grad for tensor in tensors]
    wanted = select(tensors, requires_grad)
    others = [tensor if tensor.requires_grad or make is Tensor.detach else make(tensor) for tensor in tensors]
    return merge(others, requires_grad, _Alias.apply(make, *wanted) if wanted else ())


def propagate(roots: Sequence[Tensor | GradientEdge], gradients: Gradients) -> None:
    """Backpropagate from the roots that have a gradient.

    A missing gradient is not treated as zero, because the parameters behind it must keep `grad=None`.
    """
    pairs = [(root, gradient) for root, gradient in zip(roots, gradients, strict=True) if gradient is not None]
    if pairs:
        run_backward(*zip(*pairs, strict=True))


def select(tensors: Sequence[Tensor], flags: Sequence[bool]) -> list[Tensor]:
    return list(itertools.compress(tensors, flags))


def merge(tensors: Sequence[Tensor], flags: Sequence[bool], replacements: Sequence[Tensor]) -> list[Tensor]:
    """Replace the flagged tensors with `replacements`. This is the inverse of `select`."""
    fresh = iter(replacements)
    return [next(fresh) if flag else tensor for tensor, flag in zip(tensors, flags, strict=True)]


class _Admit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sink: list[Tensor | None], _mark: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.sink = sink
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        for index, (old, new) in enumerate(zip(ctx.sink, gradients, strict=True)):
            if new is not None:
                ctx.sink[index] = new if old is None else old + new
        return None, None, None


class _Release(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.empty(0, device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, _gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(ctx.gradients)
        ctx.gradients.clear()
        return None, *gradients


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, make: Callable[[Tensor], Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(map(make, tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *gradients
