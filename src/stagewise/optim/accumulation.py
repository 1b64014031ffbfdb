"""Accumulate a half-precision gradient into its fp32 sum with one kernel.

With `grad_dtype` set, autograd casts each gradient and then adds it, which takes two kernels and a temporary.
Without it, autograd adds to the fp32 sum directly, with a bitwise identical result. However, it would then sum
multiple uses of a weight within one pass in half precision, so such weights keep the cast.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from stagewise.utils.strides import is_ordinary
from stagewise.utils.torch_private import has_gradient_hooks


@contextlib.contextmanager
def fused_accumulation(parameters: Iterable[Tensor], roots: list[Any]) -> Iterator[None]:
    """Fuse the accumulation during the backward pass that starts at the autograd nodes ``roots``."""
    fused = [p for p in parameters if p.grad is not None and not p.grad.is_sparse and _is_cast(p)]
    uses = _count_uses(roots if fused else [])
    fused = [parameter for parameter in fused if uses[id(parameter)] == 1]
    for parameter in fused:
        parameter.grad_dtype = None
    try:
        yield
    finally:
        for parameter in fused:
            parameter.grad_dtype = torch.float32


def _is_cast(parameter: Tensor) -> bool:
    """Return whether the gradient has a cast that can be skipped. A hook expects the gradient in fp32."""
    is_wider = parameter.grad_dtype is torch.float32 and parameter.dtype is not torch.float32
    return is_wider and is_ordinary(parameter) and not has_gradient_hooks(parameter)


def _count_uses(roots: list[Any]) -> Counter[int]:
    """Count the autograd graph's edges into each leaf tensor, keyed by the tensor's id."""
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
