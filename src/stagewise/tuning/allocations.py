"""Record the CPU allocator's calls, and nothing else that a profiler would."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def recording_allocations() -> Iterator[list[int]]:
    """Afterwards the list has the bytes of each allocation in order, negative for a release."""
    # The legacy profiler starts in microseconds, and does not disturb a scheduled torch.profiler that is waiting.
    autograd: Any = torch.autograd
    api, sizes = torch._C._profiler, list[int]()
    config = api.ProfilerConfig(api.ProfilerState.CPU, False, True, False, False, False, api._ExperimentalConfig())
    autograd._enable_profiler_legacy(config)
    autograd._enable_record_function(False)
    try:
        yield sizes
    finally:
        autograd._enable_record_function(True)
        threads = autograd._disable_profiler_legacy()
    sizes += [event.cpu_memory_usage() for event in max(threads, key=len, default=[])]
