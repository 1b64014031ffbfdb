"""Clip by the full model's gradient norm, with a bitwise identical result on any split.

Adding up each stage's sum of squares would round differently for each split. Instead, every rank gets every
parameter's norm, in model order, and takes the norm of that vector, as `clip_grad_norm_` does.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stagewise.model.parameter_index import Key
from stagewise.optim import multi_tensor
from stagewise.utils.strides import to_device


def each_norm(gradients: Mapping[Key, Tensor]) -> dict[Key, float]:
    values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients.values()]
    return dict(zip(gradients, multi_tensor.values(multi_tensor.norms(values)), strict=True))


def norm_table(norms: Mapping[Key, float], positions: Mapping[Key, int]) -> list[float]:
    """Return this rank's term of an all-reduce: each parameter's squared norm, then a flag for each that has one.

    Shards add up as squares, and the square root of a single square recovers the original norm exactly.
    """
    table = [0.0] * (2 * len(positions))
    for key, norm in norms.items():
        table[positions[key]], table[len(positions) + positions[key]] = norm * norm, 1.0
    return table


def total_norm(table: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor | None:
    """Return the total norm on the CPU. It is computed on the device, to match a plain loop's summation order."""
    count = len(table) // 2
    norms = [math.sqrt(square) for square, is_present in zip(table[:count], table[count:], strict=True) if is_present]
    if not norms:
        return None
    return torch.linalg.vector_norm(to_device(torch.tensor(norms, dtype=dtype, device="cpu"), device)).cpu()


def clip_factor(norm: Tensor, limit: float) -> Tensor | None:
    factor = limit / (norm + 1e-6)
    return factor if factor < 1.0 else None
