"""Measure what does not depend on the layers: the links, the optimizer and the free memory."""

import contextlib
import functools
import math
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stagewise.distributed.grid import PipelineParallelGrid
from stagewise.distributed.p2p import P2P
from stagewise.optim.optimizers import fused_on_host
from stagewise.plan.costs import Link
from stagewise.plan.profile import OptimizerCost
from stagewise.profiling.meters import MemoryMeter, Stopwatch
from stagewise.utils.tree import flatten

_PROBE_BYTES = 1 << 16, 1 << 22  # a link is probed with the largest message size, clamped to this range
_TRIPS = 7, 3  # round trips of an empty message and of a large one
_HOST_PROBE_BYTES = 1 << 25
_PROBE_PARAMETERS = 8
# Below the upper limit, an optimizer step measures kernel launches on a GPU, and the cache on a CPU.
_OPTIMIZER_PROBE_BYTES = {"cpu": (1 << 17, 1 << 25), "cuda": (1 << 17, 1 << 28)}


def measure_links(grid: PipelineParallelGrid, p2p: P2P, message_bytes: int) -> dict[tuple[int, int], Link]:
    """Measure the links between adjacent stages, and from the last to the first. All ranks must call this.

    Each figure is the worst among the replicas.
    """
    comm = grid.comm
    size = min(max(message_bytes, _PROBE_BYTES[0]), _PROBE_BYTES[1])
    own = []
    for low, high in (pair for pair in grid.adjacent_stages() if grid.stage_id in pair):
        comm.begin(f"the profiling of the link from stage {low} to stage {high}")
        trip = functools.partial(_round_trips, p2p, low + high - grid.stage_id, grid.stage_id == low, comm.device)
        (empty, overhead, envelope), (large, _, _) = trip(0, _TRIPS[0]), trip(size, _TRIPS[1])
        if grid.stage_id == low:
            own.append([low, high, max(empty - 2 * overhead, 0.0), max(large - empty, 0.0) / size, overhead, envelope])
    links: dict[tuple[int, int], Link] = {}
    for low, high, *figures in (row for rows in comm.all_gather_json(own) for row in rows):
        links[low, high] = Link(*map(max, figures, links.get((low, high), Link())))
    return links


def _round_trips(p2p: P2P, peer: int, leads: bool, device: torch.device, size: int, trips: int) -> list[float]:
    """Return the seconds for a one-way trip, for packing and sending, and for sending alone."""
    message = flatten((torch.zeros(size, dtype=torch.uint8, device=device), None))
    p2p.expect({peer: trips + 1})
    whole, both, sending = [], [], []
    for _ in range(trips + 1):
        watch = Stopwatch(device)
        for is_mine in (leads, not leads):
            if is_mine:
                start = time.perf_counter()
                p2p.put("probe", message)
                packed = time.perf_counter()
                p2p.send("probe", peer)
                both.append(time.perf_counter() - start)
                sending.append(time.perf_counter() - packed)
            else:
                p2p.receive("probe", peer)
                p2p.take("probe")
        watch.end_phase("trip")
        whole.append(watch.seconds["trip"] / 2)
    p2p.finish()
    return [statistics.median(seconds[1:]) for seconds in (whole, both, sending)]


def measure_host_link(device: torch.device, most_bytes: int) -> float:
    """Return the seconds that a byte takes between pinned memory and the device, in the slower direction."""
    size = max(min(_HOST_PROBE_BYTES, most_bytes), 1)
    ends = [torch.zeros(size, dtype=torch.uint8, device=place, pin_memory=place == "cpu") for place in ("cpu", device)]
    seconds = []
    for target, source in (ends, ends[::-1]):
        watch = Stopwatch(device)
        for trip in range(_TRIPS[1]):
            target.copy_(source, non_blocking=True)
            watch.end_phase(str(trip))
        seconds.append(min(watch.seconds.values()))
    return max(seconds) / size


def measure_optimizer(
    make: Callable[[list[Any]], Any], device: torch.device, stepped_bytes: float, is_offloaded: bool = False
) -> OptimizerCost:
    """Measure an optimizer from `make` on dummy parameters. If that fails, assume Adam's costs.

    The parameters are half the size of those that a rank updates, so they fit beside its weights under any plan.
    """
    least, most = _OPTIMIZER_PROBE_BYTES[device.type]
    side = 16 * math.isqrt(int(min(max(stepped_bytes / 2, least), most)) // (4 * _PROBE_PARAMETERS * 16**2))
    memory, size = MemoryMeter(device), 4 * side**2

    def step(optimizer: Any) -> None:
        with fused_on_host(optimizer) if is_offloaded else contextlib.nullcontext():
            optimizer.step()

    try:
        parameters = [nn.Parameter(torch.ones(side, side, device=device).float()) for _ in range(_PROBE_PARAMETERS)]
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        with memory.running():
            optimizer = make(parameters)
            step(optimizer)
            memory.end_phase("first")
            step(optimizer)
            memory.end_phase("second")
            optimizer = None
        optimizer = make(parameters)
        step(optimizer)
        watch = Stopwatch(device)
        step(optimizer)
        watch.end_phase("step")
    except Exception:
        return OptimizerCost()
    total, state = size * _PROBE_PARAMETERS, memory.usage["second"].end
    temporaries = memory.usage["second"].peak - state
    # An optimizer that loops over the parameters needs a few times the largest, however many there are.
    at_once = temporaries >= 0.9 * total
    per_byte, per_largest = (temporaries / total, 0.0) if at_once else (0.0, temporaries / size)
    return OptimizerCost(state / total, per_byte, per_largest, watch.seconds["step"] / total)


def open_communicators(grid: PipelineParallelGrid) -> None:
    """Make NCCL allocate its buffers, which it does at the first message of a group or pair. All ranks call this."""
    measure_links(grid, P2P(grid), 0)
    for group in (grid.get_slice_parallel_group(), grid.get_data_parallel_group()):
        grid.comm.all_reduce(torch.zeros(1, device=grid.comm.device), group).item()


def free_bytes(device: torch.device, sharers: int, held: int) -> int:
    """Return the bytes available for this rank's tensors, including `held`. `sharers` ranks use the device."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // sharers + torch.cuda.memory_reserved(device)
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError):
        free = 1024 * int(re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[0])
    with contextlib.suppress(OSError, ValueError):  # a container's limit; "max" if it has none
        limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in ("memory.max", "memory.current"))
        cache = re.findall(r"^inactive_file (\d+)", Path("/sys/fs/cgroup/memory.stat").read_text(), re.MULTILINE)
        free = min(free, limit - used + sum(map(int, cache)))
    return free // sharers + held
