"""Represent a sparse tensor by dense ones, which can be sent between ranks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Sparse(NamedTuple):
    indices: Tensor
    values: Tensor
    shape: torch.Size
    layout: torch.layout


def to_dense_parts(value: Any) -> Any:
    """Return any other value unchanged."""
    if not isinstance(value, Tensor) or value.layout is torch.strided:
        return value
    coo = value.to_sparse_coo().coalesce()
    return _Sparse(coo.indices(), coo.values(), value.shape, value.layout)


def from_dense_parts(value: Any) -> Any:
    if not isinstance(value, _Sparse):
        return value
    indices, values, shape, layout = value
    coo = torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)
    return coo.to_sparse(layout=layout)
