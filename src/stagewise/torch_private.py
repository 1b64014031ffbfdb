"""Every use of torch's private API, so that a new torch release needs one file read."""

import torch
from torch import Tensor, nn


def version(tensor: Tensor) -> int:
    """Rises with each write that autograd knows of."""
    return tensor._version


def set_version(tensor: Tensor, value: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (value,))


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The live table, with its empty entries. Writing to it runs no registration hook."""
    return module._buffers


def is_batch_norm(module: nn.Module) -> bool:
    """Torch's own normalisation, whose backward pass in training never reads the running statistics."""
    return type(module).forward in (nn.modules.batchnorm._BatchNorm.forward, nn.SyncBatchNorm.forward)


def lazy_copy(tensor: Tensor) -> Tensor:
    """A copy that takes no memory until either side is written."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # memory that torch does not own, such as a mapped file
        return tensor.clone()


def storage_address(tensor: Tensor) -> int:
    """Unlike `data_ptr`, this does not count as a write to a lazy copy."""
    return torch._C._data_address(tensor)  # type: ignore[attr-defined]


def norms_of(tensors: list[Tensor]) -> list[Tensor]:
    """By the kernel that `clip_grad_norm_` uses, whose bits on a GPU are not those of `vector_norm`."""
    return list(torch._foreach_norm(tensors))
