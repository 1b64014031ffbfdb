"""Detect writes to tensors by value, since a write through `.data` does not change the version counter.

A norm would miss a change of sign or order, and a small change to a large tensor. Instead, the bits are read as
integers, weighted by position and summed modulo 2**64. This is exact, and takes a few kernels per bucket.
"""

import functools
import itertools
import random
from collections.abc import Hashable, Iterator, Mapping

import torch
from torch import Tensor

from stagewise.optim.buckets import bucketed
from stagewise.utils.strides import span, to_device

_ROW_WORDS = 512
_ROW_BYTES = 8 * _ROW_WORDS
_HOST_BUCKET_BYTES = 2**18  # stays in the cache
_LEAST_BUCKET_BYTES = 2**20


class Fingerprints:
    """Checksums of the tensors' current values. They stay on the device until `read` is called."""

    def __init__(self, tensors: Mapping[Hashable, Tensor], device: torch.device, bucket_bytes: int) -> None:
        """The tensors may be on `device` or on the host."""
        by_dtype = sorted(tensors.items(), key=lambda item: str(item[1].dtype))  # so that buckets keep this order
        self._starts: list[dict[Hashable, int]] = []
        self.sums: list[Tensor] = []
        for place in {tensor.device for tensor in tensors.values() if tensor.numel()}:
            memory = {name: span(tensor) for name, tensor in by_dtype if tensor.numel() and tensor.device == place}
            starts = list(itertools.accumulate(map(_rows, memory.values()), initial=0))
            # A bucket and its temporary take at most half as much as the tensors, and so less than their gradients.
            limit = min(bucket_bytes, max(starts[-1] * _ROW_BYTES // 4, _LEAST_BUCKET_BYTES))
            limit = max((_HOST_BUCKET_BYTES if place.type == "cpu" else limit) // _ROW_BYTES, 1) * _ROW_BYTES
            self._starts.append(dict(zip(memory, starts, strict=False)))
            self.sums.append(to_device(_running_sums(list(memory.values()), place, limit), device))

    def values(self, rows: Iterator[list[int]]) -> dict[Hashable, int]:
        """Consume the rows of `sums`. Positions count from each tensor's start, so other tensors have no effect."""
        return {
            name: (2 * (after[1] - before[1]) + (1 - 2 * start) * (after[0] - before[0])) % 2**64
            for starts in self._starts
            for (name, start), (before, after) in zip(
                starts.items(), itertools.pairwise([[0, 0], *itertools.islice(rows, len(starts))]), strict=True
            )
        }


def read(*taken: Fingerprints) -> list[dict[Hashable, int]]:
    """Return the values of several sets of fingerprints, with one device synchronization."""
    sums = [part for each in taken for part in each.sums]
    rows = iter(torch.cat(sums).tolist() if sums else ())
    return [each.values(rows) for each in taken]


def _rows(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ROW_BYTES)


def _running_sums(vectors: list[Tensor], device: torch.device, limit: int) -> Tensor:
    """Return two running sums at the end of each vector: of all rows so far, and of each row times its index."""
    ends = list(itertools.accumulate(map(_rows, vectors)))
    rows, done = torch.empty(ends[-1], dtype=torch.int64, device=device), 0
    for dtype, alike in itertools.groupby(vectors, lambda vector: vector.dtype):
        zeros = torch.zeros(_ROW_BYTES // dtype.itemsize, dtype=dtype, device=device)
        pieces = [piece for vector in alike for piece in vector.split(limit // dtype.itemsize)]
        for indices in bucketed([None] * len(pieces), [_rows(piece) * _ROW_BYTES for piece in pieces], limit):
            padded = (part for i in indices for part in (pieces[i], zeros[: -pieces[i].numel() % zeros.numel()]))
            words = torch.cat(list(padded)).view(torch.int64).view(-1, _ROW_WORDS)
            words ^= words >> 29  # otherwise changes to the sign and exponent bits could cancel in pairs
            torch.sum(words.mul_(_multipliers(device)), 1, out=rows[done : done + len(words)])
            done += len(words)
            del words
    sums = torch.stack([rows, rows * torch.arange(len(rows), device=device)]).cumsum_(1)
    return sums.index_select(1, to_device(torch.tensor(ends, device="cpu") - 1, device)).t()


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    """Return random odd multipliers, so that a change to any single word changes the sum."""
    generator = random.Random(0)
    return to_device(torch.tensor([generator.getrandbits(63) | 1 for _ in range(_ROW_WORDS)], device="cpu"), device)
