"""Clip by the whole model's gradient norm, with the same bits on any split.

Adding up each stage's squares would round differently for each split. So every rank gets every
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
    return dict(zip(gradients, torch.stack(multi_tensor.norms(values)).tolist(), strict=True)) if values else {}


def norm_table(norms: Mapping[Key, float], places: Mapping[Key, int]) -> list[float]:
    """This rank's part of a sum over all ranks: the square of each of the model's norms, then whether there is one.

    Shards add up as squares, and the root of one square is the very number that was squared.
    """
    table = [0.0] * (2 * len(places))
    for key, norm in norms.items():
        table[places[key]], table[len(places) + places[key]] = norm * norm, 1.0
    return table


def whole_norm(table: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor | None:
    """On the host, though summed on the device, whose order of summation a plain loop has."""
    count = len(table) // 2
    norms = [math.sqrt(square) for square, is_there in zip(table[:count], table[count:], strict=True) if is_there]
    if not norms:
        return None
    return torch.linalg.vector_norm(to_device(torch.tensor(norms, dtype=dtype, device="cpu"), device)).cpu()


def clip_factor(norm: Tensor, limit: float) -> Tensor | None:
    factor = limit / (norm + 1e-6)
    return factor if factor < 1.0 else None
