"""Measure the tensor memory that a stage holds for its backward passes.

The CPU's allocator keeps no statistics, and saved-tensor hooks would miss the inputs that
checkpointing keeps. So the meter tracks every new storage and sums those that are still alive.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, UntypedStorage

from stagewise.utils.torch_private import TorchDispatchMode
from stagewise.utils.tree import flatten


class ActivationMeter(TorchDispatchMode):
    """Count the storages allocated while active. This excludes weights and earlier optimizer state."""

    def __init__(self) -> None:
        super().__init__()
        self.most_bytes = 0
        self.parameters: list[Tensor] = []  # their gradients are not activations
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A view, or an operation in place, returns a storage that it was given.
        self._made |= _storages(flatten(result).tensors) - _storages(flatten((args, kwargs)).tensors)
        return result

    def take_reading(self, value: Any) -> Any:
        """An identity layer. Placed last in a stage, it measures what each forward pass keeps alive."""
        gradients = _storages(parameter.grad for parameter in self.parameters if parameter.grad is not None)
        self.most_bytes = max(self.most_bytes, sum(storage.nbytes() for storage in set(self._made) - gradients))
        return value


def _storages(tensors: Iterable[Tensor]) -> set[UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors}
