"""The layers that one rank holds once the model is split."""

import bisect
import itertools
import operator
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from stagewise.errors import ConfigError
from stagewise.model.casting import can_offload, cast_layer, move_layer
from stagewise.model.chunk import Layer
from stagewise.model.definition import ModelDefinition
from stagewise.model.layer_list import LayerList
from stagewise.model.names import uncompiled
from stagewise.model.parameter_index import Key, ParameterIndex, TensorInfo, TensorRef, describe_uses
from stagewise.model.sharding import replacement
from stagewise.plan.balance import Bounds
from stagewise.plan.layout import Layout
from stagewise.utils.strides import host_copy

_LASTING = frozenset({"optimizer", "weights"})


class PipelineStage:
    """One rank's part of the model. All ranks build theirs together. `module` is the user's `PipelineModule`."""

    def __init__(
        self,
        definition: ModelDefinition,
        layer_list: LayerList,
        layout: Layout,
        bounds: Bounds,
        module: nn.Module,
        offload: Collection[str] = (),
    ) -> None:
        """`offload` is that of the plan, since weights that it keeps on the host may not fit the device."""
        self.offloaded = frozenset(offload) & _LASTING if "weights" in offload else frozenset()
        self.spmd: Any = None  # set while code runs on the whole model, as in generation
        self._on_host: dict[nn.Parameter, None] = {}
        self.definition, self.layout, self.bounds, self.module = definition, layout, list(bounds), module
        self.grid, self.id, self.fqn = definition.grid, definition.grid.stage_id, definition.fqn
        comm = self.grid.comm
        comm.require_agreement({"the split points": str(list(bounds[1:-1]))})
        with comm.propagate_errors("PipelineModule"):
            ranges = {chunk: range(bounds[chunk], bounds[chunk + 1]) for chunk in layout.chunks_of(self.id)}
            layer_list.claim(indices := list(itertools.chain(*ranges.values())), bounds)
            self.layers = {layer.index: layer for layer in layer_list.build(indices)}
            self.chunks = {chunk: definition.build_chunk([self.layers[i] for i in ranges[chunk]]) for chunk in ranges}
        definition.sharder.require_matches(list(self.layers.values()))
        with comm.propagate_errors("PipelineModule"):
            definition.sharder.apply(list(self.layers.values()))
            layer_list.given = {id(tensor): tensor for tensor in map(replacement, layer_list.given.values())}
        self.refresh(layer_list)

    def refresh(self, layer_list: LayerList) -> None:
        """Cast, move and index the layers as they are now: the user may have added adapters or set another loss."""
        comm = self.grid.comm
        with comm.propagate_errors("PipelineModule"):
            layer_list.set_loss(self.definition.loss_fn)
            self.loss = layer_list.loss() if self.layout.stage_of[-1] == self.id else None
            self.layers.pop(self.bounds[-1], None)
            if self.loss is not None:
                self.layers[self.loss.index] = self.loss
            for layer in self.layers.values():
                cast_layer(layer, self.definition.precision)
                move_layer(layer, comm.device)
                self._move_to_host(layer)
            uses = list(describe_uses(list(self.layers.values()), layer_list, self.id, self.grid.slice_parallel_size))
            held = {id(parameter) for layer in self.layers.values() for parameter in layer.parameters()}
            given = (tensor for tensor in layer_list.given.values() if isinstance(tensor, nn.Parameter))
            # Parameters of other stages that also exist in this process.
            self.foreign = [weakref.ref(parameter) for parameter in given if id(parameter) not in held]
        gathered = comm.all_gather_json(uses)
        with comm.propagate_errors("PipelineModule"):
            _check_replica(gathered[comm.rank], gathered[self.grid.dp_group[0]])
            self.parameter_index = ParameterIndex([use for rank in self.grid.pp_group for use in gathered[rank]])

    def offload(self, kinds: Collection[str]) -> None:
        """Apply a plan's `offload`. Weights and optimizer state never move back, so later plans offload them too."""
        self.offloaded |= _LASTING.intersection(kinds)
        for layer in self.layers.values():
            self._move_to_host(layer)

    def _move_to_host(self, layer: Layer) -> None:
        """A weight that trains is kept where its optimizer runs."""
        for weight in layer.parameters() if "weights" in self.offloaded else ():
            if can_offload(weight) and (not weight.requires_grad or "optimizer" in self.offloaded):
                self._on_host[weight] = None
                _pin(weight)

    def host_weights(self) -> Iterable[nn.Parameter]:
        """Return the parameters that live in pinned host memory. Any that the script has moved is put back."""
        for weight in self._on_host:
            _pin(weight)
        return self._on_host.keys()

    def owner_of(self, layer: int) -> int:
        """Return the stage that holds a layer."""
        return self.layout.stage_of[bisect.bisect_right(self.bounds[1:-1], layer)]

    def state_of(self, layer: Layer) -> Mapping[str, Any]:
        """Return a layer's part of the whole model's state dict. The loss has a part only if it has parameters."""
        if layer.module is None or (layer is self.loss and not list(layer.module.parameters())):
            return {}
        state = layer.module.state_dict(prefix=self.fqn(Key(layer.index, "")), keep_vars=True)
        return {uncompiled(name): value for name, value in state.items()}

    def tensor(self, entry: TensorInfo) -> Tensor:
        """Return this stage's copy of a parameter or buffer."""
        use = next(use for use in entry.uses if use.stage == self.id)
        return operator.attrgetter(use.name)(self.layers[use.layer].module)


def _pin(weight: nn.Parameter) -> None:
    if not (weight.is_cpu and (weight.data.is_pinned() or not weight.numel())):
        weight.grad, weight.data = None, host_copy(weight.data)


def _check_replica(own: list[Any], first: list[Any]) -> None:
    def parameters(uses: list[Any]) -> list[str]:
        refs = itertools.starmap(TensorRef, uses)
        return [f"{ref.name!r} of layer {ref.layer}, {ref.shape} {ref.dtype}" for ref in refs if ref.is_parameter]

    for mine, theirs in itertools.zip_longest(parameters(own), parameters(first), fillvalue="nothing"):
        if mine != theirs:
            raise ConfigError(f"This rank has {mine}, but replica 0 has {theirs}. Use the same layers on every rank.")
