"""Apply an operation to many tensors with a few kernels. On a GPU, one launch per tensor would leave it idle."""

from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from stagewise.utils.torch_private import foreach


def _compatible_groups(*lists: Sequence[Tensor]) -> Iterator[tuple[list[int], list[list[Tensor]]]]:
    """Yield indices and tensors in groups that one kernel can process. One mismatch would force the slow path."""
    groups: dict[Hashable, list[int]] = {}
    for index, tensors in enumerate(zip(*lists, strict=True)):
        same_strides = not tensors[0].is_sparse and len({tensor.stride() for tensor in tensors}) == 1
        groups.setdefault((same_strides, *((tensor.device, tensor.dtype) for tensor in tensors)), []).append(index)
    for indices in groups.values():
        yield indices, [[tensors[index] for index in indices] for tensors in lists]


def copy_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for _, lists in _compatible_groups(targets, sources):
        foreach("copy_")(*lists)


def sub_(targets: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    for _, lists in _compatible_groups(targets, others):
        foreach("sub_")(*lists)


def mul_(tensors: Sequence[Tensor], factor: float) -> None:
    for _, lists in _compatible_groups(tensors):
        foreach("mul_")(*lists, factor)


def norms(tensors: Sequence[Tensor], order: float = 2) -> list[Tensor]:
    """Compute norms with the kernel that `clip_grad_norm_` uses. On a GPU, `vector_norm` rounds differently."""
    found: dict[int, Tensor] = {}
    for indices, lists in _compatible_groups(tensors):
        found |= zip(indices, foreach("norm")(*lists, order), strict=True)
    return [found[index] for index in range(len(tensors))]


def values(scalars: Sequence[Tensor]) -> list[float]:
    """Read tensors of one element, with one synchronization for each device."""
    found: dict[int, float] = {}
    for device in {scalar.device for scalar in scalars}:
        indices = [index for index, scalar in enumerate(scalars) if scalar.device == device]
        found |= zip(indices, torch.stack([scalars[index] for index in indices]).tolist(), strict=True)
    return [found[index] for index in range(len(scalars))]
