"""Run a collective over many tensors using a few large messages."""

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stagewise.distributed.context import DistributedContext
from stagewise.distributed.serialization import aligned
from stagewise.model.parameter_index import Key
from stagewise.optim import multi_tensor
from stagewise.utils.torch_private import is_sole_owner

_IN_FLIGHT = 2  # one bucket is filled while another is being sent


def bucketed(kinds: Sequence[Hashable], sizes: Sequence[int], limit: int) -> Iterator[list[int]]:
    """Group indices into buckets of one kind and at most ``limit`` bytes. A larger item gets its own bucket."""
    open_buckets: dict[Hashable, tuple[list[int], int]] = {}
    for index, (kind, own) in enumerate(zip(kinds, sizes, strict=True)):
        indices, size = open_buckets.get(kind, ([], 0))
        if indices and size + own > limit:
            yield indices
            indices, size = [], 0
        indices.append(index)
        open_buckets[kind] = indices, size + own
    yield from (indices for indices, _ in open_buckets.values())


class PendingSum:
    """A gradient reduction in progress. The bucket replaces the gradients, so it needs no extra memory once filled."""

    def __init__(
        self,
        comm: DistributedContext,
        terms: dict[Key, tuple[Tensor, Tensor | None]],  # each weight, and this rank's gradient
        dtype: torch.dtype,
        start: Callable[[Tensor], Any],
        is_kept: bool,
    ) -> None:
        sizes = [aligned(weight.numel() * dtype.itemsize) // dtype.itemsize for weight, _ in terms.values()]
        weight, only = next(iter(terms.values()))
        is_alone = len(terms) == 1 and weight.is_contiguous()
        # Autograd may have adopted a gradient that is still being propagated to earlier layers.
        if is_alone and only is not None and not only.is_sparse and only.is_contiguous() and is_sole_owner(only):
            flat, sums = only.view(-1), dict.fromkeys(terms, only)
        else:
            flat, sums = torch.zeros(sum(sizes), dtype=dtype, device=weight.device), {}
            present: dict[Key, Tensor] = {}
            for key, offset in zip(list(terms), itertools.accumulate(sizes, initial=0), strict=False):
                weight, gradient = terms.pop(key)
                # Fused optimizers need a gradient with the same strides as its weight.
                sums[key] = flat.as_strided(weight.shape, torch.empty_like(weight, device="meta").stride(), offset)
                if gradient is not None:
                    present[key] = gradient.to_dense()
            multi_tensor.copy_([sums[key] for key in present], list(present.values()))
        self._comm, self._sums = comm, sums if is_kept else {}
        self._work = start(flat[: sum(sizes[:-1]) + weight.numel()])

    def result(self) -> dict[Key, Tensor]:
        self._comm.wait(self._work)
        return self._sums


def broadcast(
    comm: DistributedContext,
    tensors: Sequence[Tensor],
    source: int,
    group: dist.ProcessGroup,
    device: torch.device,
    limit: int,
) -> None:
    pending: deque[tuple[list[Tensor], Tensor, Any]] = deque()

    def finish() -> None:
        members, flat, work = pending.popleft()
        comm.wait(work)
        if comm.rank != source and flat.data_ptr() != members[0].data_ptr():
            parts = zip(flat.split([member.numel() for member in members]), members, strict=True)
            multi_tensor.copy_(members, [part.view(member.shape) for part, member in parts])

    tensors = tensors if group.size() > 1 else ()
    for indices in bucketed([tensor.dtype for tensor in tensors], [tensor.nbytes for tensor in tensors], limit):
        members = [tensors[index] for index in indices]
        parts = [member.reshape(-1) for member in members]
        flat = (parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)).to(device)
        if flat.numel():
            # Sent as bytes, since NCCL does not support every dtype.
            pending.append((members, flat, dist.broadcast(flat.view(torch.uint8), source, group, async_op=True)))
        if len(pending) == _IN_FLIGHT:
            finish()
    while pending:
        finish()
