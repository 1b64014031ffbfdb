"""Clip by the whole model's gradient norm, with the same bits on any split.

Adding up each stage's squares would round differently for each split. So every rank gets every
parameter's norm, in model order, and takes the norm of that vector, as `clip_grad_norm_` does.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stagewise.torch_private import norms_of


def norm_table(gradients: Mapping[int, Tensor], count: int) -> list[float]:
    """This rank's part of a sum over all ranks: each of the model's `count` norms, then whether there is one.

    `gradients` are those that this rank answers for, by their place in the model.
    """
    table = [0.0] * (2 * count)
    if gradients:
        values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients.values()]
        for place, norm in zip(gradients, torch.stack(norms_of(values)).tolist(), strict=True):
            table[place], table[count + place] = norm, 1.0
    return table


def whole_norm(table: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor | None:
    count = len(table) // 2
    norms = [norm for norm, is_there in zip(table[:count], table[count:], strict=True) if is_there]
    return torch.linalg.vector_norm(torch.tensor(norms, dtype=dtype, device=device)) if norms else None


def clip_factor(norm: Tensor, limit: float) -> Tensor | None:
    factor = limit / (norm + 1e-6)
    return factor if factor < 1.0 else None
