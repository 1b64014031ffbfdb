"""Move the tensors that one forward pass has saved to the host, and back before its backward pass.

Their storages are emptied and refilled in place, so the graph and the checkpointed blocks need not know.
"""

import weakref
from collections import Counter

import torch
from torch import Tensor

from stagewise.errors import PipelineError
from stagewise.runtime.offloading.link import Copy, HostLink, free_memory
from stagewise.utils import torch_private
from stagewise.utils.strides import is_ordinary


class SavedActivations:
    """A storage is moved only if this pass alone uses it. That leaves out weights, caches and what hooks have kept."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._aliases: list[weakref.ref[Tensor]] = []
        self._bare: list[weakref.ref[torch.UntypedStorage]] = []
        self._storages: list[torch.UntypedStorage] = []
        self._on_host: list[Tensor] = []
        self._copy: Copy | None = None

    def saving(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Return the hooks for the forward pass."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def _pack(self, tensor: Tensor) -> tuple[Tensor, int]:
        is_saved_as_is = tensor.grad_fn is None and not is_ordinary(tensor)
        return tensor if is_saved_as_is else self.alias(tensor), torch_private.version(tensor)

    def alias(self, tensor: Tensor) -> Tensor:
        """Return a detached tensor to keep in place of this one. The caller must not share it."""
        alias = tensor.detach()
        if is_ordinary(alias) and not torch_private.is_without_memory(alias):
            self._aliases.append(weakref.ref(alias))
        return alias

    def add_storage(self, storage: torch.UntypedStorage) -> None:
        self._bare.append(weakref.ref(storage))

    def _movable(self) -> list[torch.UntypedStorage]:
        owners = Counter({storage: 0 for each in self._bare if (storage := each()) is not None})
        owners.update(alias.untyped_storage() for each in self._aliases if (alias := each()) is not None)
        here = (storage for storage in owners if storage.device.type == self._device.type and storage.resizable())
        return [
            storage for storage in here if storage.nbytes() and torch_private.tensors_using(storage) == owners[storage]
        ]

    def discard(self) -> set[torch.UntypedStorage]:
        """Free what offloading would, and return the other storages. The backward pass must not run afterwards."""
        for storage in self._movable():
            free_memory(storage)
        return {alias.untyped_storage() for each in self._aliases if (alias := each()) is not None}

    def offload(self, link: HostLink) -> None:
        self._storages = self._movable()
        self._copy = link.offload([_as_bytes(storage) for storage in self._storages])

    def free(self) -> None:
        self._on_host = self._finish()
        for storage in self._storages:
            free_memory(storage)

    def fetch(self, link: HostLink) -> None:
        self._copy, self._on_host = link.fetch(self._on_host), []

    def make_ready(self) -> None:
        if self._copy is not None:
            for storage, fetched in zip(self._storages, self._finish(), strict=True):
                torch_private.swap_memory(storage, fetched.untyped_storage())
            self._storages = []

    def _finish(self) -> list[Tensor]:
        copy, self._copy = self._copy, None
        return [] if copy is None else copy.wait()


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (storage.nbytes(),), (1,))


def _unpack(saved: tuple[Tensor, int]) -> Tensor:
    if torch_private.version(saved[0]) != saved[1]:  # autograd leaves this check to the hooks
        raise PipelineError("a tensor needed for gradient computation was modified by an in-place operation")
    return saved[0]
