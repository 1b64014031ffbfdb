"""Copy tensors without changing how they lie in memory: strides and alignment choose the kernel, and so the bits."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

ALIGNMENT = 64


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is nothing more than strided memory."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of memory lie from the first to the last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def span(tensor: Tensor) -> Tensor:
    """The memory from the tensor's first element to its last, as a vector."""
    return tensor.as_strided((extent(tensor.shape, tensor.stride()),), (1,))


def misalignment(tensor: Tensor) -> int:
    """In elements."""
    return int(tensor.storage_offset()) % max(ALIGNMENT // tensor.element_size(), 1)


def without_repeats(tensor: Tensor) -> Tensor:
    """The view with each expanded dimension narrowed to one, which can be written to."""
    sizes = [min(size, 1) if stride == 0 else size for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(sizes, tensor.stride())


def empty_with(
    shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    memory = torch.empty(offset + extent(shape, strides), dtype=dtype, device=device)
    return memory.set_(memory.untyped_storage(), offset, tuple(shape), tuple(strides))


def faithful_copy(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if not is_ordinary(tensor) or (tensor.is_contiguous() and not misalignment(tensor)):
        return tensor.clone()
    copy = empty_with(tensor.shape, tensor.stride(), misalignment(tensor), tensor.dtype, tensor.device)
    without_repeats(copy).copy_(without_repeats(tensor))
    return copy
