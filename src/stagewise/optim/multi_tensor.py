"""Apply an operation to many tensors in a few kernels. On a GPU, a launch for each would leave the device idle."""

from collections.abc import Hashable, Iterator, Sequence

from torch import Tensor

from stagewise.utils.torch_private import foreach


def _alike(*lists: Sequence[Tensor]) -> Iterator[tuple[list[int], list[list[Tensor]]]]:
    """Indices and tensors in groups that one kernel can take. One odd tensor would slow a whole list down."""
    groups: dict[Hashable, list[int]] = {}
    for index, tensors in enumerate(zip(*lists, strict=True)):
        lie_alike = not tensors[0].is_sparse and len({tensor.stride() for tensor in tensors}) == 1
        groups.setdefault((lie_alike, *((tensor.device, tensor.dtype) for tensor in tensors)), []).append(index)
    for indices in groups.values():
        yield indices, [[tensors[index] for index in indices] for tensors in lists]


def copy_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for _, lists in _alike(targets, sources):
        foreach("copy_")(*lists)


def sub_(targets: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    for _, lists in _alike(targets, others):
        foreach("sub_")(*lists)


def mul_(tensors: Sequence[Tensor], factor: float) -> None:
    for _, lists in _alike(tensors):
        foreach("mul_")(*lists, factor)


def norms(tensors: Sequence[Tensor], order: float = 2) -> list[Tensor]:
    """By the kernel that `clip_grad_norm_` uses, whose bits on a GPU are not those of `vector_norm`."""
    found: dict[int, Tensor] = {}
    for indices, lists in _alike(tensors):
        found |= zip(indices, foreach("norm")(*lists, order), strict=True)
    return [found[index] for index in range(len(tensors))]
