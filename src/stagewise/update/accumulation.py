"""Add a half-precision gradient to its fp32 sum in one kernel.

With `grad_dtype` set, autograd casts each gradient and then adds it, which takes two kernels and a
temporary. Without it, autograd adds to the fp32 sum directly, with the same bits. But it would then
sum a weight's several uses within a pass in half precision, so those keep their cast.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from stagewise.torch_private import has_gradient_hooks
from stagewise.values.strides import is_ordinary


class FusedAccumulation:
    def __init__(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._parameters = parameters
        self._waiting: dict[int, list[Tensor]] = {}  # by chunk: used once, but with no sum yet
        self._fused: list[Tensor] = []

    def before_backward(self, chunk: int, roots: list[Any]) -> None:
        """A chunk's first backward pass in a step shows how often each weight is used."""
        if chunk not in self._waiting:
            uses = _count_uses(roots)
            self._waiting[chunk] = [p for p in self._parameters() if uses[id(p)] == 1 and _is_cast(p)]
        for parameter in self._waiting[chunk]:
            if parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad_dtype = None
                self._fused.append(parameter)
        self._waiting[chunk] = [parameter for parameter in self._waiting[chunk] if parameter.grad is None]

    def reset(self) -> None:
        for parameter in self._fused:
            parameter.grad_dtype = torch.float32
        self._waiting, self._fused = {}, []


def _is_cast(parameter: Tensor) -> bool:
    """A hook expects the gradient in fp32."""
    is_wider = parameter.grad_dtype is torch.float32 and parameter.dtype is not torch.float32
    return is_wider and is_ordinary(parameter) and not has_gradient_hooks(parameter)


def _count_uses(roots: list[Any]) -> Counter[int]:
    """The graph's edges into each leaf tensor, by its id."""
    uses, pending = Counter[int](), [root for root in roots if root is not None]
    seen = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if hasattr(node, "variable"):
                uses[id(node.variable)] += 1
            elif node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    return uses
