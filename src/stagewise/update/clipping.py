"""Clip by the whole model's gradient norm, with the same bits on any split.

Adding up each stage's squares would round differently for each split. So every rank gets every
parameter's norm, in model order, and takes the norm of that vector, as `clip_grad_norm_` does.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from stagewise.cluster.cluster import Cluster
from stagewise.torch_private import norms_of


def whole_norm(cluster: Cluster, gradients: Mapping[int, Tensor], count: int, dtype: torch.dtype) -> Tensor | None:
    """`gradients` are those that this rank answers for, by their place among the model's `count` parameters."""
    table = torch.zeros(2, count, dtype=torch.float64, device="cpu")
    if gradients:
        values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients.values()]
        places = torch.tensor(list(gradients), device="cpu")
        table[0, places] = torch.stack(norms_of(values)).to("cpu", torch.float64)
        table[1, places] = 1.0
    norms, present = cluster.all_reduce(table)
    norms = norms[present > 0]
    return torch.linalg.vector_norm(norms.to(cluster.device, dtype)) if len(norms) else None


def clip(gradients: list[Tensor], norm: Tensor, limit: float) -> None:
    factor = limit / (norm + 1e-6)
    if factor < 1.0:
        for gradient in gradients:
            gradient.mul_(factor)
