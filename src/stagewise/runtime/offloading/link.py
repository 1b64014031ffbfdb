"""Copy tensors between the device and pinned host memory, on streams of their own.

Device memory is allocated and freed on the compute stream, so its caching allocator can reuse it at once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stagewise.utils import torch_private
from stagewise.utils.strides import is_ordinary


class Copy(NamedTuple):
    """Copies in progress. This keeps their sources alive."""

    sources: Sequence[Tensor]
    targets: list[Tensor]
    done: torch.cuda.Event

    def wait(self) -> list[Tensor]:
        """Make later kernels wait, so that they may read the targets, or reuse the sources' memory."""
        torch.cuda.current_stream().wait_event(self.done)
        return self.targets


class HostLink:
    def __init__(self, device: torch.device) -> None:
        self.device, self._outward, self._inward = device, torch.cuda.Stream(device), torch.cuda.Stream(device)

    def offload(self, tensors: Sequence[Tensor]) -> Copy:
        return self._start(self._outward, tensors, torch.device("cpu"))

    def fetch(self, tensors: Sequence[Tensor]) -> Copy:
        return self._start(self._inward, tensors, self.device)

    def _start(self, stream: torch.cuda.Stream, sources: Sequence[Tensor], device: torch.device) -> Copy:
        targets = [
            torch.empty_like(each, device=device, pin_memory=device.type == "cpu")
            if is_ordinary(each)
            else each.to(device)
            for each in sources
        ]
        # Earlier kernels may still be writing the sources, or using the memory that the targets have taken over.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                if is_ordinary(source):
                    target.copy_(source, non_blocking=True)
        return Copy(sources, targets, stream.record_event())

    def abandon(self) -> None:
        """Make it safe to free the tensors of unfinished copies, after an error."""
        for stream in (self._outward, self._inward):
            torch.cuda.current_stream().wait_stream(stream)


def free_memory(storage: torch.UntypedStorage) -> None:
    """Empty a storage. Its tensors keep their shapes, and are valid again once it is refilled."""
    torch_private.swap_memory(storage, torch.empty(0, device=storage.device).untyped_storage())
