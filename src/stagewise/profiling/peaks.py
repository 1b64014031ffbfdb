"""Read a running step's peak memory from the allocator, without synchronizing or resetting its statistics.

A peak is given as its height above the level at the end, when everything the engine holds can be counted. So
other memory in the process, such as cuBLAS's workspace or another model, cancels out.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.distributed.shards import local
from stagewise.utils import torch_private
from stagewise.utils.strides import is_ordinary
from stagewise.utils.tree import flatten


class Peak:
    def __init__(self, device: torch.device) -> None:
        self.height: int | None = None  # None if the allocator did not report a new peak
        self._device = device

    @contextlib.contextmanager
    def watching(self, on_cpu: bool) -> Iterator[None]:
        """The CPU's allocator keeps no statistics. Recording its calls is slower, so it is done only if `on_cpu`."""
        if self._device.type == "cuda":
            before = self._statistics()["peak"]
            yield
            after = self._statistics()
            self.height = after["peak"] - after["current"] if after["peak"] > before else None
        elif on_cpu and not torch_private.is_profiling():
            with torch_private.recording_allocations() as sizes:
                yield
            self.height = max(itertools.accumulate(sizes, initial=0)) - sum(sizes)
        else:
            yield

    def _statistics(self) -> dict[str, int]:
        return torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]


def state_bytes(module: nn.Module, optimizer: Any, device: torch.device) -> int:
    """Return the size of the weights, master weights, buffers and optimizer state."""
    stepped = [tensor for group in getattr(optimizer, "param_groups", ()) for tensor in group["params"]]
    state = flatten(list(getattr(optimizer, "state", {}).values())).tensors
    own = *module.parameters(), *module.buffers(), *state
    return tensor_bytes((*own, *(tensor for tensor in stepped if tensor in getattr(optimizer, "state", ()))), device)


def tensor_bytes(tensors: Iterable[Tensor], device: torch.device) -> int:
    here = (tensor for tensor in map(local, tensors) if tensor.device == device and is_ordinary(tensor))
    sizes = {torch_private.storage_address(tensor) + tensor.storage_offset(): tensor.nbytes for tensor in here}
    return sum(sizes.values())
