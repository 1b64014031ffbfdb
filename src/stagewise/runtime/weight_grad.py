"""Defer weight gradients to a time when the stage would otherwise be idle.

The backward pass returns each input gradient immediately and queues the weight gradient. One traversal of the graph
produces both, so a checkpointed block is recomputed only once. `OpInterceptor` fills the queue.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.errors import PipelineError
from stagewise.model.casting import gradient_dtype
from stagewise.runtime.boundary import Gradients, propagate
from stagewise.utils import torch_private


class WeightGradQueue:
    """The pending weight gradients of one backward pass."""

    def __init__(self) -> None:
        self.is_open = False  # true during the engine's backward pass
        self._queue: dict[tuple[int, ...], tuple[tuple[Any, ...], list[Callable[[], Gradients]]]] = {}
        self._gradients: list[tuple[Tensor, int]] = []

    def __bool__(self) -> bool:
        return bool(self._queue)

    def accepts(self) -> bool:
        """Return whether a gradient can be deferred. A layer's own `autograd.grad` call needs it immediately."""
        return self.is_open and not torch.is_grad_enabled() and torch_private.is_whole_backward()

    def add(self, parameters: tuple[Tensor | None, ...], gradient: Tensor, compute: Callable[[], Gradients]) -> None:
        self._queue.setdefault(tuple(map(id, parameters)), (parameters, []))[1].append(compute)
        self._gradients.append((gradient, torch_private.version(gradient)))

    def close(self, parameters: Iterable[Tensor]) -> None:
        """Stop accepting gradients, and clone each `.grad` that shares memory with a queued one.

        Autograd may use a view of a queued gradient as a `.grad`, and the next micro-batch would accumulate into
        it.
        """
        self.is_open = False
        queued = {torch_private.storage_address(gradient) for gradient, _ in self._gradients}
        for parameter in parameters if queued else ():
            grad = parameter.grad
            if type(grad) is Tensor and not grad.is_sparse and torch_private.storage_address(grad) in queued:
                parameter.grad = grad.clone()

    def flush(self) -> None:
        """Compute the queued gradients and accumulate them into their parameters."""
        if any(torch_private.version(gradient) != version for gradient, version in self._gradients):
            raise PipelineError('a backward function modified its gradient input in place. Use the "1f1b" schedule')
        self._gradients = []
        while self._queue:
            parameters, uses = self._queue.pop(next(iter(self._queue)))
            with torch.no_grad():
                sums = functools.reduce(_add, (_cast(compute(), parameters) for compute in uses))
            del uses
            propagate(parameters, sums)  # through autograd, so that hooks fire
            del sums


def _cast(gradients: Gradients, parameters: Sequence[Any]) -> list[Tensor | None]:
    """Cast the gradients of one use of the parameters, as autograd does before it sums them."""
    pairs = zip(gradients, parameters, strict=True)
    return [None if gradient is None else gradient.to(gradient_dtype(parameter)) for gradient, parameter in pairs]


def _add(first: Gradients, second: Gradients) -> list[Tensor | None]:
    return [None if one is None or other is None else one + other for one, other in zip(first, second, strict=True)]


class DeferredParameter(torch.autograd.Function):
    """Defers the gradient of a parameter whose operator runs unmodified.

    The gradient must still be accumulated after the queued gradients of earlier micro-batches.
    """

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, deferred: WeightGradQueue) -> Tensor:
        ctx.parameter, ctx.deferred = parameter, deferred
        ctx.set_materialize_grads(False)
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None or not ctx.deferred.accepts():
            return gradient, None
        ctx.deferred.add((ctx.parameter,), gradient, lambda: [gradient])
        return None, None
