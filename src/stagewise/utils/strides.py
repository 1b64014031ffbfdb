"""Copy tensors with their memory layout. Strides and alignment select the kernel, which affects bitwise results."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.utils.torch_private import storage_address

ALIGNMENT = 64
_PLAIN_TYPES = Tensor, nn.Parameter


def is_ordinary(tensor: Tensor) -> bool:
    """Return whether it is a plain dense tensor with real memory."""
    is_strided = type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided
    return is_strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the number of storage elements from a tensor's first element to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def span(tensor: Tensor) -> Tensor:
    """Return the storage from the tensor's first element to its last, as a 1-D tensor."""
    return tensor.as_strided((extent(tensor.shape, tensor.stride()),), (1,))


def misalignment(tensor: Tensor) -> int:
    """Return the tensor's offset from the previous alignment boundary, in elements."""
    offset = int(tensor.storage_offset())
    return offset and offset % max(ALIGNMENT // tensor.element_size(), 1)


def unexpanded(tensor: Tensor) -> Tensor:
    """Return a writable view in which each expanded dimension has size 1."""
    sizes = [min(size, 1) if stride == 0 else size for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(sizes, tensor.stride())


def empty_with(
    shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype, device: Any, pinned: bool = False
) -> Tensor:
    strides = _narrow_gaps(shape, strides)
    memory = torch.empty(offset + extent(shape, strides), dtype=dtype, device=device, pin_memory=pinned)
    return memory.set_(memory.untyped_storage(), offset, tuple(shape), tuple(strides))


def strided_copy(tensor: Tensor) -> Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if not is_ordinary(tensor) or (tensor.is_contiguous() and not misalignment(tensor)):
        return tensor.clone()
    copy = empty_with(tensor.shape, tensor.stride(), misalignment(tensor), tensor.dtype, tensor.device)
    unexpanded(copy).copy_(unexpanded(tensor))
    return copy


def pinned_copy(tensor: Tensor) -> Tensor:
    """Return a copy in pinned memory. A copy from the device is complete only after its stream is synchronized."""
    tensor = tensor.detach()
    if not is_ordinary(tensor):
        return tensor.to("cpu", copy=True)
    copy = empty_with(tensor.shape, tensor.stride(), misalignment(tensor), tensor.dtype, "cpu", pinned=True)
    unexpanded(copy).copy_(unexpanded(tensor), non_blocking=True)
    return copy


def host_copy(tensor: Tensor, dtype: torch.dtype | None = None, pinned: bool = True) -> Tensor:
    """Return a complete copy in host memory, with no gaps."""
    if not is_ordinary(tensor):
        return tensor.to("cpu", dtype, copy=True)
    return torch.empty_like(tensor, dtype=dtype, device="cpu", pin_memory=pinned).copy_(tensor)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without blocking the host, which a copy from pageable memory may do."""
    if device.type != "cpu" and tensor.is_cpu and is_ordinary(tensor) and not tensor.is_pinned():
        tensor = pinned_copy(tensor)
    return tensor.to(device, non_blocking=device.type != "cpu")


def _narrow_gaps(shape: Sequence[int], strides: Sequence[int]) -> Sequence[int]:
    """Shrink the gaps between rows, so that a copy of a few columns does not take the whole matrix's memory.

    Gaps are never closed completely, and rows keep their alignment.
    """
    narrowed, old_end, new_end = list(strides), 1, 1
    axes = (axis for axis, size in enumerate(shape) if size > 1 and strides[axis])
    for axis in sorted(axes, key=strides.__getitem__):
        gap = strides[axis] - old_end
        if gap < 0:
            return strides
        narrowed[axis] = new_end + (gap and ((strides[axis] - new_end) % ALIGNMENT or ALIGNMENT))
        old_end, new_end = strides[axis] * shape[axis], narrowed[axis] * shape[axis]
    return narrowed


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """Return the indices of the tensors that share an element with another."""
    if len(tensors) < 2:
        return set()
    by_memory: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if is_ordinary(tensor) and tensor.numel():
            by_memory.setdefault(storage_address(tensor), []).append(index)
    pairs = (pair for indices in by_memory.values() for pair in itertools.combinations(indices, 2))
    return {index for pair in pairs if _overlap(*(_footprint(tensors[each]) for each in pair)) for index in pair}


_Footprint = tuple[tuple[int, ...], tuple[int, ...], int, int]  # shape, strides, offset, bytes of an element


def _footprint(tensor: Tensor) -> _Footprint:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.element_size()


@functools.lru_cache(1024)
def _overlap(one: _Footprint, other: _Footprint) -> bool:
    starts = [offset * size for _, _, offset, size in (one, other)]
    ends = [(offset + extent(shape, strides)) * size for shape, strides, offset, size in (one, other)]
    if max(starts) >= min(ends) or one[3] != other[3]:
        return max(starts) < min(ends)
    low = min(one[2], other[2])
    marks = torch.zeros(max(ends) // one[3] - low, dtype=torch.bool, device="cpu")
    marks.as_strided(one[0], one[1], one[2] - low).fill_(True)
    return bool(marks.as_strided(other[0], other[1], other[2] - low).any())
