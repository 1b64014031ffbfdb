"""A model as a list of layers, of which each rank holds its own stage's."""

import bisect
import contextlib
import copy
import itertools
import operator
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stagewise.cluster.grid import PipelineParallelGrid
from stagewise.cluster.joining import init_distributed
from stagewise.config import Precision
from stagewise.config.section import Section
from stagewise.errors import ConfigError, PipelineError
from stagewise.model.blueprint import Blueprint, seed_everything
from stagewise.model.casting import cast_inputs, cast_layer, move_layer
from stagewise.model.catalog import Catalog, Entry, Key, Use, describe_uses
from stagewise.model.chunk import Chunk, Context, Layer
from stagewise.model.names import uncompiled
from stagewise.model.partition import choose_bounds
from stagewise.model.sharding import Sharder, replacement
from stagewise.model.specs import TiedLayerSpec
from stagewise.plan.balance import Bounds
from stagewise.plan.layout import PLACEMENTS, Layout
from stagewise.streams import Streams
from stagewise.topology import PipeDataParallelTopology, ProcessTopology


class PipelineModule(nn.Module):
    """Every rank makes one, with the same arguments. Each layer takes what the layer before it returned."""

    def __init__(
        self,
        layers: Iterable[Any],
        num_stages: int | None = None,
        topology: ProcessTopology | None = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        seed_layers: bool = False,
        seed_fn: Callable[[int], Any] | None = None,
        base_seed: int = 1234,
        partition_method: str | Sequence[int] = "parameters",
        activation_checkpoint_interval: int = 0,
        activation_checkpoint_func: Callable[..., Any] | None = None,
        checkpointable_layers: Sequence[str] | None = None,
        dynamic_shape: bool = False,  # shapes may always change
        *,
        placement: str | None = None,
        chunks_per_stage: int | None = None,
        example: Any = None,
        tensor_parallel: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if hasattr(self, "_partition_layers"):
            raise ConfigError("DeepSpeed's _partition_layers is not called here. Pass partition_method a list of cuts.")
        init_distributed()
        self._grid = PipelineParallelGrid(topology or _plain_topology(num_stages))
        self.stage_id, self.num_stages = self._grid.stage_id, self._grid.pipe_parallel_size
        self.global_rank, self.world_size = self._grid.global_rank, self._grid.world_size
        self.activation_checkpoint_interval = activation_checkpoint_interval
        self.activation_checkpoint_func = activation_checkpoint_func
        self.checkpointable_layers = checkpointable_layers
        self.tied_modules = nn.ModuleDict()
        self._running: list[tuple[Sequence[Layer], Context]] = []
        self._is_placed, self._example = False, example
        self._precision = Precision()
        self.loss_fn = loss_fn

        cluster = self._grid.cluster
        with cluster.call("PipelineModule"):
            seed = cluster.exchange(int(base_seed) if seed_layers else torch.initial_seed())[0]
            self._streams, self._is_seeded = Streams(seed, cluster.device), bool(seed_layers)
            with cluster.together("PipelineModule"):
                if num_stages not in (None, self.num_stages):
                    raise ConfigError(f"num_stages is {num_stages}, but the topology has {self.num_stages} stages.")
                blueprint = self._draw_up(
                    layers, loss_fn, self._streams, (seed_fn or seed_everything) if seed_layers else None
                )
                self._sharder = Sharder(tensor_parallel, self._grid)
                is_auto = isinstance(partition_method, str) and partition_method.strip().lower() == "auto"
                self._wanted_layout = placement, chunks = _check_layout(placement, chunks_per_stage, is_auto)
                layout = Layout(
                    self.num_stages, placement or "line", chunks or (1 if placement in (None, "line") else 2)
                )
            self._blueprint: Blueprint | None = blueprint
            self._layer_names = blueprint.names
            cluster.require_agreement(
                {
                    "the number of layers": str(len(blueprint.names)),
                    "seed_layers": str(seed_layers),
                    "tensor_parallel's patterns": str(list(self._sharder.styles)),
                    "placement and chunks_per_stage": str(self._wanted_layout),
                    'whether partition_method is "auto"': str(is_auto),
                }
            )
            with cluster.together("PipelineModule"):
                if len(blueprint.names) < layout.chunks:
                    parts = "stages" if layout.chunks_per_stage == 1 else "chunks"
                    raise ConfigError(
                        f"{len(blueprint.names)} layers cannot fill {layout.chunks} {parts}. Use fewer {parts}, or "
                        "split the model into more layers."
                    )
                if not is_auto:
                    bounds = choose_bounds(partition_method, blueprint.names, layout.chunks, blueprint.count_parameters)
            if not is_auto:
                self._place(layout, bounds)

    def _place(self, layout: Layout, bounds: Bounds) -> None:
        cluster, blueprint = self._grid.cluster, self._blueprint
        if blueprint is None:
            raise PipelineError("The layers are already placed.")
        cluster.require_agreement({"the cuts": str(list(bounds[1:-1]))})
        self._layout, self.parts, self._is_placed = layout, list(bounds), True
        with cluster.together("PipelineModule"):
            ranges = {chunk: range(bounds[chunk], bounds[chunk + 1]) for chunk in layout.chunks_of(self.stage_id)}
            self._layers = {layer.index: layer for layer in blueprint.build(itertools.chain(*ranges.values()))}
            self.forward_funcs = [layer.function for layer in self._layers.values()]
            self._chunks: dict[int, Chunk] = {
                chunk: _Part(self, [self._layers[index] for index in indices]) for chunk, indices in ranges.items()
            }
        self._sharder.require_matches(list(self._layers.values()))
        with cluster.together("PipelineModule"):
            self._sharder.apply(list(self._layers.values()))
            blueprint.given = {id(tensor): tensor for tensor in map(replacement, blueprint.given.values())}
        self._take_stock(blueprint)

    def _settle(self) -> None:
        """Called by `initialize`. Until then, the user may add adapters to the layers, or set another loss."""
        if self._blueprint is not None:
            self._take_stock(self._blueprint)
            self._blueprint = self._example = None  # so that the other stages' layers can be freed

    def _take_stock(self, blueprint: Blueprint) -> None:
        cluster = self._grid.cluster
        with cluster.together("PipelineModule"):
            blueprint.set_loss(self.loss_fn)
            self._loss = blueprint.loss() if self._layout.stage_of[-1] == self.stage_id else None
            self._layers.pop(self.parts[-1], None)
            self._modules.pop("loss_fn", None)
            if self._loss is not None:
                self._layers[self._loss.index] = self._loss
            self._register(blueprint)
            for layer in self._layers.values():
                cast_layer(layer, self._precision)
                move_layer(layer, cluster.device)
            shards = self._grid.slice_parallel_size
            uses = list(describe_uses(list(self._layers.values()), blueprint, self.stage_id, shards))
            held = {id(parameter) for parameter in self.parameters()}
            self._foreign = [
                weakref.ref(tensor)
                for tensor in blueprint.given.values()
                if isinstance(tensor, nn.Parameter) and id(tensor) not in held
            ]
        everyone = cluster.exchange(uses)
        with cluster.together("PipelineModule"):
            _check_replica(everyone[cluster.rank], everyone[self._grid.dp_group[0]])
            self._catalog = Catalog([use for rank in self._grid.pp_group for use in everyone[rank]])

    def _register(self, blueprint: Blueprint) -> None:
        for layer in self._layers.values():
            if layer.module is None:
                continue
            self._modules[self._prefix(layer.index)] = layer.module
            spec = None if layer is self._loss else blueprint.entries[layer.index]
            if isinstance(spec, TiedLayerSpec) and str(spec.key) not in self.tied_modules:
                self.tied_modules._modules[str(spec.key)] = layer.module

    def forward(self, value: Any) -> Any:
        """Run this stage's layers on a value. The engine calls this, so a subclass can wrap it."""
        if self._running:
            layers, context = self._running[-1]
            return context.run(layers, value)
        self._require_placement()
        if self._layout.chunks_per_stage > 1:
            raise PipelineError("This stage's layers do not follow one another. Use engine.eval_batch().")
        for function in self.forward_funcs:
            value = function(value)
        return value

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        self._require_placement()
        return super().named_parameters(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._require_placement()
        return super().state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._require_placement()  # a cast would otherwise be lost without a word
        return super()._apply(*args, **kwargs)

    def _require_placement(self) -> None:
        if not self._is_placed:
            raise ConfigError(
                'With partition_method="auto", the layers are placed by initialize(), so this rank has no parameters '
                "before then. Name the optimizer in the config, or pass initialize() a function that makes it, as "
                "in optimizer=lambda parameters: torch.optim.AdamW(parameters)."
            )

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile each of this stage's layers on its own, since the engine works between them."""
        self._require_placement()
        for layer in self._layers.values():
            if layer.module is not None:
                layer.module.compile(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "loss_fn":
            return super().__setattr__(name, value)
        if vars(self).get("_blueprint", True) is None:
            raise ConfigError("loss_fn cannot be replaced after initialize(). Give it a switch of its own instead.")
        # Not through nn.Module, which would make a loss with weights part of every stage.
        return object.__setattr__(self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PipelineModule":
        """A copy of this stage's layers, as for an average of the weights. It stays a part of the same job."""
        memo[id(self)] = made = object.__new__(type(self))
        memo.update({id(shared): shared for shared in (self._grid, self._grid.cluster, self._streams, self._sharder)})
        vars(made).update(copy.deepcopy(vars(self), memo))
        if made._blueprint is not None:
            made._blueprint.given = {id(tensor): tensor for tensor in made._blueprint.given.values()}
        return made

    def mark_updated(self) -> None:
        """Internal: the engine has changed the weights of some stage."""

    def topology(self) -> ProcessTopology:
        return self._grid.topology()

    def partitions(self) -> list[int]:
        return self.parts

    def stage_owner(self, layer_idx: int) -> int:
        return self._layout.stage_of[bisect.bisect_right(self.parts[1:-1], layer_idx)]

    def num_pipeline_stages(self) -> int:
        return self.num_stages

    def mpu(self) -> PipelineParallelGrid:
        return self._grid

    # What the engine asks of a model. A model that is more than a list of layers answers in its own way.

    _averages_outputs = True  # in eval_batch, as DeepSpeed does

    def _draw_up(self, layers: Iterable[Any], *arguments: Any) -> Blueprint:
        return Blueprint(layers, *arguments)

    def _set_precision(self, precision: Precision) -> None:
        self._precision = precision

    def _showing_outputs(self) -> contextlib.AbstractContextManager[Callable[[Any], Any]]:
        """Around an evaluation that returns outputs: a function from the last layer's result to those."""
        return contextlib.nullcontext(lambda output: output)

    def _ends_in_loss(self) -> bool:
        """Whether the last layer is known to do the loss's work."""
        return False

    def _loss_slices(self) -> tuple[int, ...]:
        """In how many slices the last layer can work, to save memory. The fastest first."""
        return (1,)

    def _least_loss_bytes(self, inputs: Any, slices: int) -> int:
        """What the last layer is known to need for these inputs, without running it."""
        return 0

    def _slice_loss(self, slices: int) -> None:
        """Choose one of `_loss_slices`."""

    def _save_pretrained(self, folder: str | os.PathLike[str], gather: Callable[[Collection[str]], Any]) -> None:
        raise self._grid.cluster.everywhere(
            ConfigError("save_pretrained is for a split Hugging Face model. Use save_checkpoint or full_state_dict.")
        )

    @property
    def _has_loss(self) -> bool:
        return self.loss_fn is not None

    def _split_item(self, item: Any) -> tuple[Any, Any]:
        """An item from the data as (inputs, labels)."""
        if isinstance(item, tuple | list) and len(item) >= (2 if self._has_loss else 1):
            return cast_inputs(item[0], self._precision), (item[1] if len(item) > 1 else None)
        found = f"has {len(item)} parts" if isinstance(item, tuple | list) else f"is a {type(item).__name__}"
        raise TypeError(f"a micro-batch must be a pair (inputs, labels), but this one {found}")

    def _prefix(self, index: int) -> str:
        return str(index) if index < len(self._layer_names) else "loss_fn"

    def _name_of(self, key: Key) -> str:
        """As the whole model names it."""
        return f"{self._prefix(key.layer)}.{key.name}"

    def _state_of(self, layer: Layer) -> Mapping[str, Any]:
        """A layer's part of the whole model's state dict. A loss is part of the model only if it has weights."""
        if layer.module is None or (layer is self._loss and not list(layer.module.parameters())):
            return {}
        state = layer.module.state_dict(prefix=self._name_of(Key(layer.index, "")), keep_vars=True)
        return {uncompiled(name): value for name, value in state.items()}

    def _tensor(self, entry: Entry) -> Tensor:
        """This stage's copy."""
        use = next(use for use in entry.uses if use.stage == self.stage_id)
        return operator.attrgetter(use.name)(self._layers[use.layer].module)


@dataclass(frozen=True, eq=False)
class _Part:
    module: PipelineModule
    layers: Sequence[Layer]

    def __call__(self, carried: Any, context: Context) -> Any:
        self.module._running.append((self.layers, context))
        try:
            return self.module(carried)
        finally:
            self.module._running.pop()


def _check_layout(placement: str | None, chunks: int | None, is_auto: bool) -> tuple[str | None, int | None]:
    arguments = Section({"placement": placement, "chunks_per_stage": chunks})
    placement = arguments.one_of("placement", "", PLACEMENTS) or None
    chunks = arguments.integer("chunks_per_stage", None, minimum=1)
    if (chunks or 1) > 1 and (placement == "line" or (placement is None and not is_auto)):
        raise ConfigError(f'A line has one chunk on each stage, not {chunks}. Pass placement="loop" or "v".')
    return placement, chunks


def _plain_topology(num_stages: int | None) -> ProcessTopology:
    ranks = dist.get_world_size()
    if num_stages is None:
        raise ConfigError(f"Give PipelineModule num_stages (here at most {ranks}), or a topology.")
    if isinstance(num_stages, bool) or not hasattr(num_stages, "__index__") or num_stages < 1:
        raise ConfigError(f"num_stages is {num_stages!r}, but must be a whole number, 1 or more.")
    if ranks % num_stages:
        raise ConfigError(
            f"num_stages is {num_stages}, but the job has {ranks} rank{'s' * (ranks > 1)}, which is no multiple of "
            f"it. Start the script with 'stagewise run --ranks {num_stages}', or change num_stages."
        )
    return PipeDataParallelTopology(int(num_stages), ranks // int(num_stages))


def _check_replica(own: list[Any], first: list[Any]) -> None:
    def parameters(uses: list[Any]) -> list[str]:
        return [
            f"{use.name!r} of layer {use.layer}, {use.shape} {use.dtype}"
            for use in itertools.starmap(Use, uses)
            if use.is_parameter
        ]

    for mine, theirs in itertools.zip_longest(parameters(own), parameters(first), fillvalue="nothing"):
        if mine != theirs:
            raise ConfigError(f"It has {mine}, where the first replica has {theirs}. Give every rank the same layers.")
