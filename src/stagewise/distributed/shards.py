"""Locate a rank's shard in the full tensor, whether DTensor or the layer itself did the sharding."""

from typing import Any, NamedTuple

from torch import Tensor

from stagewise.errors import ConfigError


class Span(NamedTuple):
    start: int  # in the whole tensor
    offset: int  # in the shard
    length: int


class Sharding(NamedTuple):
    dim: int
    length: int  # of the whole tensor along `dim`
    stride: int = 1  # number of fused blocks, such as q, k and v; each shard has a part of every block

    def spans(self, shard: int, shards: int) -> list[Span]:
        block = self.length // self.stride
        most = -(-block // shards)
        start = min(shard * most, block)
        length = min(most, block - start)
        return [Span(each * block + start, each * length, length) for each in range(self.stride)]

    def full_shape(self, shape: Any) -> list[int]:
        return [self.length if dim == self.dim else size for dim, size in enumerate(shape)]


def is_distributed(tensor: Tensor) -> bool:
    """Return whether it is a DTensor, without importing that module, which is slow to import."""
    return type(tensor) is not Tensor and hasattr(tensor, "placements")


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of the tensor, detached."""
    plain: Any = tensor.detach()
    return plain.to_local() if is_distributed(plain) else plain


def sharding_of(tensor: Any, shards: int) -> Sharding | None:
    """Return how a tensor is sharded, or None if it is replicated along the model axis."""
    if shards == 1:
        return None
    if is_distributed(tensor):
        placement = tensor.placements[0]
        if len(tensor.placements) > 1 or not (placement.is_replicate() or placement.is_shard()):
            raise ConfigError(f"A parameter is placed as {tensor.placements}. Use one Shard or Replicate.")
        if placement.is_replicate():
            return None
        return Sharding(placement.dim, tensor.shape[placement.dim], getattr(placement, "split_factor", 1))
    if not (getattr(tensor, "tensor_model_parallel", False) or getattr(tensor, "model_parallel", False)):
        return None
    dim, stride = getattr(tensor, "partition_dim", 0), getattr(tensor, "partition_stride", 1)
    if not -tensor.dim() <= dim < tensor.dim() or stride < 1 or tensor.shape[dim] % stride:
        raise ConfigError(
            f"A parameter of shape {list(tensor.shape)} has partition_dim {dim} and partition_stride {stride}. Use "
            "the sharded dimension, and a stride that divides its size."
        )
    return Sharding(dim % tensor.dim(), tensor.shape[dim] * shards, stride)


def sees_one_shard(parameter: Tensor) -> bool:
    """Return whether a replicated weight is applied to sharded values, so its gradient needs a sum over shards."""
    return bool(getattr(parameter, "sequence_parallel", False))
