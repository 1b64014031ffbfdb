"""Time the links between ranks, and check the bytes: faulty peer-to-peer access can corrupt them with no error."""

import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_SIZES = (8, 64 << 10, 32 << 20)  # NCCL chooses its protocol by a message's size
_LATENCY_TRIPS, _BANDWIDTH_TRIPS = 20, 2
_SUMMANDS = 1 << 20


class Measurement(NamedTuple):
    latency: float  # seconds, one way
    bandwidth: float  # bytes a second, one way
    wrong_bytes: int  # among those that this rank received


def rounds(ranks: int) -> list[list[tuple[int, int]]]:
    """Return every pair of ranks once, in rounds of disjoint pairs, as in a round-robin tournament."""
    seats = list(range(ranks + ranks % 2))
    result = []
    for _ in seats[1:]:
        pairs = (sorted((seats[place], seats[-1 - place])) for place in range(len(seats) // 2))
        result.append(sorted((low, high) for low, high in pairs if high < ranks))
        seats.insert(1, seats.pop())
    return sorted(result)


def measure(peer: int, group: dist.ProcessGroup | None, device: torch.device) -> Measurement:
    """Measure a link. Both ranks call this. It uses unbatched sends and receives, as a pipeline does."""
    rank, wrong = dist.get_rank(), 0
    for size in _SIZES:
        for sender in sorted((rank, peer)):
            expected = _random_bytes(size, seed=sender)
            if sender == rank:
                dist.send(expected.to(device), peer, group)
            else:
                received = torch.zeros(size, dtype=torch.uint8, device=device)
                dist.recv(received, peer, group)
                wrong += int((received.cpu() != expected).count_nonzero())
    latency = _one_way_seconds(_SIZES[0], _LATENCY_TRIPS, peer, group, device)
    return Measurement(latency, _SIZES[-1] / _one_way_seconds(_SIZES[-1], _BANDWIDTH_TRIPS, peer, group, device), wrong)


def _one_way_seconds(size: int, trips: int, peer: int, group: dist.ProcessGroup | None, device: torch.device) -> float:
    buffer = torch.zeros(size, dtype=torch.uint8, device=device)

    def round_trips(message: Tensor, count: int) -> float:
        for _ in range(count):
            if dist.get_rank() < peer:
                dist.send(message, peer, group)
            dist.recv(message, peer, group)
            if dist.get_rank() > peer:
                dist.send(message, peer, group)
        if device.type == "cuda":
            torch.cuda.synchronize()  # NCCL's calls only queue the work
        return time.perf_counter()

    start = round_trips(buffer[: _SIZES[0]], 1)  # so that both ends start together
    return (round_trips(buffer, trips) - start) / (2 * trips)


def _random_bytes(size: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.empty(size // 8, dtype=torch.int64).random_(-(2**63), None, generator=generator).view(torch.uint8)


def count_wrong_sums(group: dist.ProcessGroup | None, device: torch.device) -> int:
    """Run an all-reduce, as replicas do. Collectives take other paths through NCCL than sends."""
    ranks, values = dist.get_world_size(), torch.arange(_SUMMANDS)
    total = (values * (dist.get_rank() + 1)).to(device)
    dist.all_reduce(total, group=group)
    return int((total.cpu() != values * (ranks * (ranks + 1) // 2)).count_nonzero())
