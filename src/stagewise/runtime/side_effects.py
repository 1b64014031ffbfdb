"""Detect side effects of layers that make pipelined training differ from single-process training."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.model.chunk import Layer, title_of
from stagewise.runtime.buffers import code_of
from stagewise.utils.references import reachable
from stagewise.utils.strides import is_ordinary, to_device
from stagewise.utils.torch_private import foreach

_LOSS_DEPTH, _LAYER_DEPTH = 6, 3


class SideOutputs:
    """Detects tensors with a graph that a forward pass stores where the loss can read them, or appends to a list."""

    def __init__(self, layers: Sequence[Layer], loss_fn: Any) -> None:
        self._layers, self._loss_fn = layers, loss_fn
        self._before = self._find()

    def _find(self) -> dict[int, Tensor]:
        found = list(reachable([self._loss_fn], _LOSS_DEPTH, only_named=True))
        for value in reachable(code_of(self._layers), _LAYER_DEPTH, only_named=True):
            if isinstance(value, list | deque) and value:
                found += reachable([value[-1]], 1)
        return {id(value): value for value in found if isinstance(value, Tensor) and value.grad_fn is not None}

    def problem(self) -> str | None:
        """Return a warning if such a tensor has appeared. Call this after the forward pass."""
        if self._find().keys() <= self._before.keys():
            return None
        return (
            f"{title_of(self._layers)} stored a tensor that requires grad in a list or an attribute, such as an "
            "auxiliary loss. It is not sent to later stages, so the loss will not include it. Return it with the "
            "layer's output, or detach it if it is only for logging."
        )


class WeightWrites:
    """Detects weights that change after a chunk's first forward pass, while its backward pass still needs them."""

    def __init__(self, layers: Sequence[Layer], device: torch.device) -> None:
        self._device = device
        self.weights = [
            (layer, f"{path}.{name}".lstrip("."), weight)
            for layer in layers
            if layer.module is not None
            for path, part in layer.module.named_modules()
            if not getattr(part, "max_norm", None) or not isinstance(part, nn.Embedding)  # its backward ignores weights
            for name, weight in part.named_parameters(recurse=False)
            if is_ordinary(weight) and weight.is_floating_point() and weight.element_size() > 1
        ]
        self._before = self._norms()

    def _norms(self) -> Tensor:
        """Weights are compared by value, because a write through `.data` does not change the version counter."""
        norms = foreach("norm")([weight.detach() for _, _, weight in self.weights], 1) if self.weights else []
        return torch.stack([to_device(norm, self._device) for norm in norms]) if norms else torch.empty(0)

    def unchanged(self) -> Tensor:
        """Return one flag per weight, on the device."""
        return torch.isclose(self._before, self._norms(), 0.0, 0.0, equal_nan=True)

    def problem(self, index: int) -> str:
        layer, name, _ = self.weights[index]
        return (
            f"{layer.title} writes into its parameter {name!r} during a pass. Other micro-batches or a recomputation "
            "run between a forward pass and its backward pass, so results differ from single-process training. Make "
            "it a buffer, or modify it between steps."
        )
