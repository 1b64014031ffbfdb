"""Weights that stay on disk until a rank needs their layer."""

import itertools
import math
import weakref
from collections.abc import Callable, Collection
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from stagewise.errors import ConfigError
from stagewise.splitting.stubs import placeholder
from stagewise.utils.torch_private import own_buffers, own_parameters


class Quantized(Protocol):
    """A weight that has scales besides its data. Each method that returns data also gives the weight its scales."""

    def encode(self, values: Tensor) -> Tensor: ...
    def decode(self, data: Tensor) -> Tensor: ...
    def made_up(self, device: torch.device) -> Tensor: ...
    def clear(self) -> None: ...


class StoredWeights:
    """Loads weights on demand. An unloaded weight is NaN, so training on it cannot go unnoticed."""

    def __init__(self) -> None:
        self._getters: dict[Tensor, tuple[str, Callable[[], Tensor]]] = {}
        self.quantized: dict[Tensor, Quantized] = {}
        self._filled: set[Tensor] = set()
        self.on_progress: Callable[[str], None] = lambda _activity: None  # called while a download advances

    def add(self, tensor: Tensor, name: str, get: Callable[[], Tensor]) -> None:
        self._getters[tensor] = name, get
        make_empty(tensor)

    def add_copy(self, tensor: Tensor, original: Tensor) -> None:
        self.add(tensor, *self._getters[original])

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._getters

    def read(self, tensor: Tensor) -> Tensor:
        name, get = self._getters[tensor]
        if (found := get()).shape != tensor.shape:
            raise ConfigError(f"{name!r} has shape {[*found.shape]}, but the config needs {[*tensor.shape]}.")
        return found.to(tensor.dtype).contiguous()

    def getter(self, tensor: Tensor) -> Callable[[], Tensor]:
        return self._getters[tensor][1]

    def made_up(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Return harmless values for a trial run, without reading any."""
        if tensor in self.quantized:
            return self.quantized[tensor].made_up(device)
        value = 1 / max(math.prod(tensor.shape[1:]), 1) if tensor.is_floating_point() else 0
        return torch.full(tensor.shape, value, dtype=tensor.dtype, device=device)

    def unload(self, tensor: Tensor, device: Any = "cpu") -> None:
        make_empty(tensor, device)
        self._filled.discard(tensor)
        if tensor in self.quantized:
            self.quantized[tensor].clear()

    def fill(self, module: nn.Module) -> None:
        # Load the largest first, so that the temporary copy of a cast is made while little else is in memory.
        for tensor in sorted(self._own(module), key=Tensor.numel, reverse=True):
            if tensor not in self._filled:
                tensor.data = self.read(tensor)
                self._filled.add(tensor)

    def empty(self, module: nn.Module) -> None:
        for tensor in self._own(module):
            self.unload(tensor)

    def _own(self, module: nn.Module) -> list[Tensor]:
        return [tensor for tensor in itertools.chain(module.parameters(), module.buffers()) if tensor in self._getters]


def make_empty(tensor: Tensor, device: Any = "cpu", dtype: torch.dtype | None = None) -> None:
    tensor.data = placeholder(
        tensor.shape, dtype or tensor.dtype, device, math.nan if tensor.is_floating_point() else 0
    )


def leave_meta(
    model: nn.Module, tensors: Collection[Tensor], dtypes: Callable[[str], torch.dtype | None] = lambda _: None
) -> None:
    """Turn those of `tensors` that are on the meta device into placeholders on the CPU. Tied ones stay tied."""
    wanted, replaced = {id(tensor) for tensor in tensors if tensor.is_meta}, dict[int, Tensor]()
    for path, module in model.named_modules():
        for name, tensor in [*own_parameters(module).items(), *own_buffers(module).items()]:
            if tensor is None or id(tensor) not in wanted or not tensor.is_meta:
                continue
            if id(tensor) not in replaced:
                empty = placeholder(tensor.shape, dtypes(f"{path}.{name}".lstrip(".")) or tensor.dtype)
                empty = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
                vars(empty).update(vars(tensor))
                # Swapping keeps the script's references valid, but torch refuses it for an RNN's weights.
                if not weakref.getweakrefs(tensor):
                    torch.utils.swap_tensors(tensor, empty)
                    continue
                replaced[id(tensor)] = empty
            setattr(module, name, replaced[id(tensor)])
