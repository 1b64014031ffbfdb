"""An index of the whole model's parameters and buffers, which every rank has.

A tensor is identified by the layer and name of its first use, never by a rank or a position, so its key is the same for
any split.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise.distributed.shards import Sharding, local, sharding_of
from stagewise.errors import ConfigError
from stagewise.model.casting import can_offload, gradient_dtype, scale_bytes
from stagewise.model.chunk import Layer
from stagewise.model.layer_list import LayerList
from stagewise.model.names import uncompiled
from stagewise.model.sharding import TIE_ADVICE
from stagewise.model.specs import TiedLayerSpec
from stagewise.plan.profile import SharedWeight


class Key(NamedTuple):
    layer: int
    name: str

    def __str__(self) -> str:
        return f"{self.name!r} of layer {self.layer}"


class TensorRef(NamedTuple):
    """One use of a tensor, under one name. Uses that share any of their `marks` refer to the same tensor."""

    layer: int
    name: str
    stage: int
    is_parameter: bool
    trains: bool
    shape: list[int]  # of this rank's shard
    sharding: Sequence[int] | None
    dtype: str
    gradient_dtype: str
    marks: list[str]
    alias: str | None = None  # its name among the module's tied modules
    can_offload: bool = False
    scale_bytes: int = 0


@dataclass(frozen=True)
class TensorInfo:
    uses: tuple[TensorRef, ...]  # in model order

    @property
    def first(self) -> TensorRef:
        return self.uses[0]

    @property
    def key(self) -> Key:
        return Key(self.first.layer, self.first.name)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.first.dtype.removeprefix("torch."))

    @property
    def gradient_dtype(self) -> torch.dtype:
        return getattr(torch, self.first.gradient_dtype.removeprefix("torch."))

    @property
    def sharding(self) -> Sharding | None:
        return Sharding(*self.first.sharding) if self.first.sharding else None

    @property
    def full_shape(self) -> list[int]:
        return self.sharding.full_shape(self.first.shape) if self.sharding else self.first.shape

    @property
    def bytes(self) -> int:
        return math.prod(self.first.shape) * self.dtype.itemsize

    @property
    def gradient_bytes(self) -> int:
        return math.prod(self.first.shape) * self.gradient_dtype.itemsize * self.first.trains

    @property
    def stages(self) -> tuple[int, ...]:
        return tuple(sorted({use.stage for use in self.uses}))


def describe_uses(layers: Sequence[Layer], layer_list: LayerList, stage: int, shards: int) -> Iterator[TensorRef]:
    given = {identity: number for number, identity in enumerate(layer_list.given)}
    numbers: dict[int, int] = {}
    for layer in layers:
        if layer.module is None:
            continue
        entry = layer_list.entries[layer.index] if layer.index < len(layer_list.entries) else None
        tied = entry if isinstance(entry, TiedLayerSpec) else None
        named = layer_list.named_ties(layer.index, layer.module) if tied else {}
        for path, tensor in named_tensors(layer.module):
            name = uncompiled(path)
            marks = [f"stage {stage} object {numbers.setdefault(id(tensor), len(numbers))}"]
            if id(tensor) in given:
                marks.append(f"given {given[id(tensor)]}")
            if tied:
                marks.append(f"module {layer_list.origin(layer.index)} {name}")
                marks += [f"tie {tied.key!r} {attribute}" for attribute, weight in named.items() if weight is tensor]
            is_parameter = isinstance(tensor, nn.Parameter)
            grad_dtype = gradient_dtype(tensor) if is_parameter else tensor.dtype
            spec = list(local(tensor).shape), sharding_of(tensor, shards), str(tensor.dtype), str(grad_dtype)
            alias = f"tied_modules.{tied.key}.{name}" if tied else None
            memory = is_parameter and can_offload(tensor), scale_bytes(tensor)
            yield TensorRef(layer.index, name, stage, is_parameter, tensor.requires_grad, *spec, marks, alias, *memory)


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


class ParameterIndex:
    def __init__(self, uses: Sequence[Sequence[Any]]) -> None:
        """`uses` holds the `TensorRef` tuples of all stages, decoded from JSON."""
        ordered = sorted((TensorRef(*use) for use in uses), key=lambda use: use.layer)
        parent: dict[str, str] = {}

        def root(mark: str) -> str:
            while parent.setdefault(mark, mark) != mark:
                mark = parent[mark]
            return mark

        for use in ordered:
            for mark in use.marks[1:]:
                parent[root(mark)] = root(use.marks[0])
        tensors: dict[str, list[TensorRef]] = {}
        for use in ordered:
            tensors.setdefault(root(use.marks[0]), []).append(use)
        by_mark = {mark: TensorInfo(tuple(same)) for mark, same in tensors.items()}
        self._by_layer: dict[int, list[tuple[TensorRef, TensorInfo]]] = {}
        for use in (use for use in ordered if use.is_parameter):
            self._by_layer.setdefault(use.layer, []).append((use, by_mark[root(use.marks[0])]))
        self.parameters = [entry for entry in by_mark.values() if entry.first.is_parameter]
        self.buffers = [entry for entry in by_mark.values() if not entry.first.is_parameter]
        for entry in self.parameters:
            for use in entry.uses:
                key = Key(use.layer, use.name)
                if use.sharding != entry.first.sharding:
                    raise ConfigError(f"{key} is tied to {entry.key}, but they are sharded differently. {TIE_ADVICE}")
                if (use.shape, use.dtype) != (entry.first.shape, entry.first.dtype):
                    raise ConfigError(
                        f"{key} ({use.shape}, {use.dtype}) is tied to {entry.key} "
                        f"({entry.first.shape}, {entry.first.dtype}). Tied weights need the same shape and dtype."
                    )

    def uses_by(self, layer: int) -> list[tuple[TensorRef, TensorInfo]]:
        """Return a layer's uses of parameters, in the layer's own order."""
        return self._by_layer.get(layer, [])

    def layers_with_parameters(self) -> set[int]:
        return set(self._by_layer)

    def shared_weights(self) -> Iterator[SharedWeight]:
        for entry in (*self.parameters, *self.buffers):
            if len(layers := tuple(sorted({use.layer for use in entry.uses}))) > 1:
                yield SharedWeight(layers, entry.bytes, entry.gradient_bytes, entry.first.can_offload)
