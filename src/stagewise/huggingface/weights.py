"""Weights that stay on disk until a rank needs their layer."""

import itertools
import math
from collections.abc import Callable

from torch import Tensor, nn

from stagewise.errors import ConfigError
from stagewise.huggingface.companions import Source
from stagewise.splitting.stubs import placeholder

REPLACES_EMBEDDINGS = "_stagewise_replaces_embeddings"  # set on a PEFT model whose adapter includes embeddings


class StoredWeights:
    """Loads weights on demand. An unloaded weight is NaN, so training on it cannot go unnoticed."""

    def __init__(self) -> None:
        self._getters: dict[Tensor, tuple[str, Callable[[], Tensor]]] = {}
        self._filled: set[Tensor] = set()
        self.sources: list[Source] = []  # the adapter's source comes before the base model's
        self.on_progress: Callable[[str], None] = lambda _activity: None  # called while a download advances

    def add(self, tensor: Tensor, name: str, get: Callable[[], Tensor]) -> None:
        self._getters[tensor] = name, get
        _empty(tensor)

    def add_copy(self, tensor: Tensor, original: Tensor) -> None:
        self.add(tensor, *self._getters[original])

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._getters

    def fill(self, module: nn.Module) -> None:
        # Load the largest first, so that the temporary copy of a cast is made while little else is in memory.
        for tensor in sorted(self._own(module), key=Tensor.numel, reverse=True):
            name, get = self._getters[tensor]
            if tensor not in self._filled:
                if (found := get()).shape != tensor.shape:
                    raise ConfigError(f"{name!r} has shape {[*found.shape]}, but the config needs {[*tensor.shape]}.")
                tensor.data = found.to(tensor.dtype).contiguous()
                self._filled.add(tensor)
                del found

    def empty(self, module: nn.Module) -> None:
        for tensor in self._own(module):
            _empty(tensor)
            self._filled.discard(tensor)

    def _own(self, module: nn.Module) -> list[Tensor]:
        return [tensor for tensor in itertools.chain(module.parameters(), module.buffers()) if tensor in self._getters]


def _empty(tensor: Tensor) -> None:
    tensor.data = placeholder(tensor.shape, tensor.dtype, value=math.nan if tensor.is_floating_point() else 0)
