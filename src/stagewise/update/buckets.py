"""Run a collective over many tensors in a few large messages."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stagewise.cluster.cluster import Cluster

_IN_FLIGHT = 2  # one bucket is filled while another travels


def bucketed(tensors: Sequence[Tensor], limit: int) -> Iterator[list[int]]:
    """The tensors' indices, in lists of one dtype and at most `limit` bytes, unless one tensor is larger."""
    open_buckets: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        indices, size = open_buckets.get(tensor.dtype, ([], 0))
        if indices and size + tensor.nbytes > limit:
            yield indices
            indices, size = [], 0
        indices.append(index)
        open_buckets[tensor.dtype] = indices, size + tensor.nbytes
    yield from (indices for indices, _ in open_buckets.values())


def in_buckets(cluster: Cluster, tensors: Sequence[Tensor], limit: int, start: Callable[[Tensor], Any]) -> None:
    """Replace each tensor's values with the result of the collective that `start` begins on a flat copy."""
    pending: deque[tuple[list[Tensor], Tensor, Any]] = deque()

    def finish() -> None:
        members, flat, work = pending.popleft()
        cluster.wait(work)
        for member, part in zip(members, flat.split([member.numel() for member in members]), strict=True):
            if part.data_ptr() != member.data_ptr():
                member.copy_(part.view(member.shape))

    for indices in bucketed(tensors, limit):
        members = [tensors[index].detach() for index in indices]
        parts = [member.reshape(-1) for member in members]
        flat = (parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)).to(cluster.device)
        if flat.numel():
            pending.append((members, flat, start(flat)))
        if len(pending) == _IN_FLIGHT:
            finish()
    while pending:
        finish()


def broadcast(cluster: Cluster, tensors: Sequence[Tensor], source: int, group: dist.ProcessGroup, limit: int) -> None:
    if group.size() > 1:
        # As bytes, since NCCL lacks some dtypes.
        in_buckets(cluster, tensors, limit, lambda flat: dist.broadcast(flat.view(torch.uint8), source, group, True))
