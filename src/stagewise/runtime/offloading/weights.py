"""Bring weights that live in host memory to the device for their passes, and send their gradients back.

Between steps such a parameter is an ordinary tensor on the host. During a step it is on the device: fetched, or else a
placeholder. A graph may hold views of a fetched weight, so the storage is emptied and refilled in place.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stagewise.model.chunk import Layer
from stagewise.model.stage import PipelineStage
from stagewise.runtime.offloading.link import Copy, HostLink, free_memory
from stagewise.utils import torch_private

_Part = tuple[Copy, int]  # one tensor of a copy


@dataclass(eq=False, slots=True)
class _Weight:
    parameter: nn.Parameter
    on_host: Tensor
    users: int = 0  # the fetched chunks that have it
    on_device: Tensor | None = None
    version: int = 0
    arriving: _Part | None = None
    gradient: Tensor | None = None  # on the host
    gradient_leaving: _Part | None = None
    gradient_arriving: _Part | None = None


class HostWeights:
    """The methods take the layers of a chunk, and must be called inside `running`."""

    def __init__(self, stage: PipelineStage, link: HostLink) -> None:
        self._stage, self._link = stage, link
        self._weights: dict[Tensor, _Weight] = {}
        self._of = functools.cache(self._weights_of)
        self._scalars: dict[torch.dtype, Tensor] = {}

    def _weights_of(self, layers: tuple[Layer, ...]) -> list[_Weight]:
        parameters = dict.fromkeys(parameter for layer in layers for parameter in layer.parameters())
        return [self._weights[parameter] for parameter in parameters if parameter in self._weights]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._weights = {parameter: _Weight(parameter, parameter.data) for parameter in self._stage.host_weights()}
        weights, gradients = list(self._weights.values()), {}
        try:
            for weight in weights:
                weight.parameter.grad, weight.parameter.data = None, self._placeholder(weight.on_host)
            yield
            self._offload_gradients(weights)  # of weights that were unfrozen after the plan was made
            self._free_gradients(weights)
            if weights:  # the host is about to read the gradients, and to update the weights
                torch.cuda.current_stream().synchronize()
            gradients = {weight: weight.gradient for weight in weights}
        finally:
            self._weights, self._scalars = {}, {}
            self._of.cache_clear()
            for weight in weights:
                weight.parameter.grad, weight.parameter.data = None, weight.on_host
                weight.parameter.grad = gradients.get(weight)

    def _placeholder(self, like: Tensor) -> Tensor:
        """NaN, so that a use outside the weight's own layers cannot go unnoticed."""
        if like.dtype not in self._scalars:
            value = math.nan if like.is_floating_point() else 0
            self._scalars[like.dtype] = torch.full((), value, dtype=like.dtype, device=self._link.device)
        return self._scalars[like.dtype].expand(like.shape)

    def fetch(self, layers: tuple[Layer, ...]) -> None:
        absent = [weight for weight in self._of(layers) if not weight.users]
        copy = self._link.fetch([weight.on_host for weight in absent])
        for position, weight in enumerate(absent):
            weight.arriving = copy, position
        for weight in self._of(layers):
            weight.users += 1

    def make_ready(self, layers: tuple[Layer, ...], with_gradients: bool) -> None:
        weights = self._of(layers)
        for weight, fetched in _finished([(each, each.arriving) for each in weights]):
            if weight.on_device is None:
                weight.on_device = fetched
            else:
                torch_private.swap_memory(weight.on_device.untyped_storage(), fetched.untyped_storage())
            weight.parameter.data, weight.arriving = weight.on_device, None
            weight.version = torch_private.version(weight.parameter)
        if with_gradients:
            self.fetch_gradients(layers)  # of a weight that is tied to another chunk's
            self._install_gradients(weights)

    def _install_gradients(self, weights: Sequence[_Weight]) -> None:
        for weight, fetched in _finished([(each, each.gradient_arriving) for each in weights]):
            weight.parameter.grad, weight.gradient_arriving = fetched, None

    def free(self, layers: tuple[Layer, ...]) -> None:
        self.make_ready(layers, with_gradients=False)
        for weight in self._of(layers):
            weight.users -= 1
            if not weight.users and weight.on_device is not None:
                if torch_private.version(weight.parameter) != weight.version:  # as by an Embedding with max_norm
                    weight.on_host.copy_(weight.on_device)
                weight.parameter.data = self._placeholder(weight.on_host)
                free_memory(weight.on_device.untyped_storage())

    @contextlib.contextmanager
    def holding(self, layer: Layer) -> Iterator[None]:
        self.fetch((layer,))
        self.make_ready((layer,), with_gradients=False)
        try:
            yield
        finally:
            for weight in self._of((layer,)):  # discard any write
                weight.version = torch_private.version(weight.parameter)
            self.free((layer,))

    def offload_gradients(self, layers: tuple[Layer, ...]) -> None:
        self._offload_gradients(self._of(layers))

    def _offload_gradients(self, weights: Sequence[_Weight]) -> None:
        if gradients := {each: gradient for each in weights if (gradient := each.parameter.grad) is not None}:
            copy = self._link.offload(list(gradients.values()))
            for position, weight in enumerate(gradients):
                weight.parameter.grad, weight.gradient_leaving = None, (copy, position)

    def free_gradients(self, layers: tuple[Layer, ...]) -> None:
        self._free_gradients(self._of(layers))

    def _free_gradients(self, weights: Sequence[_Weight]) -> None:
        for weight, gradient in _finished([(each, each.gradient_leaving) for each in weights]):
            weight.gradient, weight.gradient_leaving = gradient, None

    def fetch_gradients(self, layers: tuple[Layer, ...]) -> None:
        """Later micro-batches accumulate into the earlier sum, which rounds as in one process."""
        self.free_gradients(layers)
        if gradients := {each: each.gradient for each in self._of(layers) if each.gradient is not None}:
            copy = self._link.fetch(list(gradients.values()))
            for position, weight in enumerate(gradients):
                weight.gradient, weight.gradient_arriving = None, (copy, position)


def _finished(parts: Sequence[tuple[_Weight, _Part | None]]) -> list[tuple[_Weight, Tensor]]:
    """Wait once for each copy, and return each weight with its tensor."""
    started = [(weight, *part) for weight, part in parts if part is not None]
    for copy in {id(copy): copy for _, copy, _ in started}.values():
        copy.wait()
    return [(weight, copy.targets[position]) for weight, copy, position in started]
