"""Measure time or memory over the phases of one run."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from stagewise.utils import torch_private
from stagewise.utils.garbage import collection_paused

_LABEL = "stagewise phase"
_MATRIX_SIZE = 256


class Stopwatch:
    def __init__(self, device: torch.device, clock: Callable[[], float] = time.perf_counter) -> None:
        self.seconds: dict[str, float] = {}
        self._device, self._clock, self._last = device, clock, clock()

    def end_phase(self, name: str) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        now = self._clock()
        self.seconds[name], self._last = now - self._last, now


class Calibration:
    """Repeatedly times a fixed workload, which serves as the unit of time.

    A shared CPU's speed drifts by a third within seconds, so layers that are timed one after another
    can be compared only against this.
    """

    rounds = 4, 15  # the minimum and maximum number of timed runs of a layer

    def __init__(self, device: torch.device) -> None:
        self.samples: list[float] = []
        self._device = device
        self._matrix = torch.ones(_MATRIX_SIZE, _MATRIX_SIZE, device=device) if device.type == "cpu" else None

    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self._device)

    def sample(self) -> None:
        if self._matrix is None:
            return self.samples.append(1.0)
        start = time.perf_counter()
        self._matrix @ self._matrix
        return self.samples.append(time.perf_counter() - start)


class Usage(NamedTuple):
    """Bytes above the level at which the meter started."""

    peak: int
    end: int


class MemoryMeter:
    """Reads the allocator, so it also sees a kernel's workspace, which can be larger than its result."""

    def __init__(self, device: torch.device) -> None:
        self.usage: dict[str, Usage] = {}
        self.operations: set[str] = set()  # that ran, on the CPU
        self._device, self._base = device, 0
        self._names: list[str] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with collection_paused(), self._reading():  # freeing unrelated garbage would lower the measured peak
            yield

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        if self._device.type == "cuda":
            self._base = torch.cuda.memory_allocated(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
            yield
            return
        # The CPU's allocator keeps no statistics, but it reports to the profiler.
        with _quiet_profiler(), torch.autograd.profiler.profile(profile_memory=True) as profile:
            yield
        names, level, peak = iter(self._names), 0, 0
        for event in torch_private.allocations_and_labels(profile):
            if isinstance(event, int):
                level += event
                peak = max(peak, level)
            elif event == _LABEL:
                self.usage[next(names)], peak = Usage(peak, level), level
            else:
                self.operations.add(event)

    def end_phase(self, name: str) -> None:
        if self._device.type == "cuda":
            peak, end = torch.cuda.max_memory_allocated(self._device), torch.cuda.memory_allocated(self._device)
            self.usage[name] = Usage(peak - self._base, end - self._base)
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            self._names.append(name)
            with torch.autograd.profiler.record_function(_LABEL):
                pass


@contextlib.contextmanager
def _quiet_profiler() -> Iterator[None]:
    """Silence torch's profiler, which otherwise prints a line each time it starts or stops."""
    is_ours = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        yield
    finally:
        if is_ours:
            del os.environ["KINETO_LOG_LEVEL"]
