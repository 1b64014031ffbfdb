"""The public class for a model. Other packages use its `ModelDefinition` and `PipelineStage` instead."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stagewise.config.section import Section
from stagewise.distributed.grid import PipelineParallelGrid
from stagewise.distributed.init import init_distributed
from stagewise.distributed.topology import PipeDataParallelTopology, ProcessTopology
from stagewise.errors import ConfigError, PipelineError
from stagewise.model.chunk import Context, Layer
from stagewise.model.definition import ModelDefinition
from stagewise.model.layer_list import LayerList, seed_everything
from stagewise.model.partition import choose_bounds
from stagewise.model.sharding import Sharder
from stagewise.model.specs import TiedLayerSpec
from stagewise.model.stage import PipelineStage
from stagewise.plan.balance import Bounds, repeated
from stagewise.plan.layout import PLACEMENTS, Layout
from stagewise.plan.plan import Plan
from stagewise.utils.rng import RNG
from stagewise.utils.torch_private import own_children


class PipelineModule(nn.Module):
    """A sequence of layers, split into pipeline stages.

    Every rank creates one, with the same arguments. The constructor initializes the process group if there is none,
    and moves this rank's layers to its device. A subclass may wrap `forward`.

    Args:
        layers: Modules, functions or `LayerSpec` objects. Each is called with the previous one's output.
        num_stages: Number of stages. It must divide the number of ranks; the quotient is the number of replicas.
        topology: Layout of the ranks, in place of `num_stages`.
        loss_fn: Called as `loss_fn(outputs, labels)`; returns a scalar or a `Mean`. Without it, the last layer must
            return the loss.
        seed_layers: Whether to seed with `base_seed` plus the layer's index before building each `LayerSpec`.
        seed_fn: Function that sets that seed. By default, torch, NumPy and Python are seeded.
        base_seed: See `seed_layers`.
        partition_method: `"parameters"`, `"uniform"`, `"type:REGEX"`, a list of split points, or `"auto"` to let the
            planner choose in `initialize`.
        activation_checkpoint_interval: Number of layers in each checkpointed block. 0 disables checkpointing.
        activation_checkpoint_func: Checkpoint function to use in the reentrant mode.
        checkpointable_layers: Class names of the layers that may be checkpointed.
        dynamic_shape: Accepted for DeepSpeed scripts. Shapes may always change.
        placement: `"line"`, `"loop"` or `"v"`: how chunks of layers are assigned to stages.
        chunks_per_stage: Number of chunks on each stage.
        example: One micro-batch, as `(inputs, labels)`, for the planner to profile.
        tensor_parallel: Maps patterns of submodule names to sharding styles.

    Raises:
        ConfigError: If an argument is invalid, or the ranks disagree on one.

    Example:
        >>> model = PipelineModule([nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)], num_stages=2, loss_fn=nn.MSELoss())
    """

    _MORE_LAYERS = "split the model into more layers"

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
        dynamic_shape: bool = False,
        *,
        placement: str | None = None,
        chunks_per_stage: int | None = None,
        example: Any = None,
        tensor_parallel: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._check_overrides()
        init_distributed()
        self._grid = PipelineParallelGrid(topology or default_topology(num_stages))
        self.stage_id, self.num_stages = self._grid.stage_id, self._grid.pipe_parallel_size
        self.global_rank, self.world_size = self._grid.global_rank, self._grid.world_size
        self.activation_checkpoint_interval = activation_checkpoint_interval
        self.activation_checkpoint_func = activation_checkpoint_func
        self.checkpointable_layers = checkpointable_layers
        self.tied_modules = nn.ModuleDict()
        self._running: list[tuple[Sequence[Layer], Context]] = []
        self.pipeline_stage: PipelineStage | None = None
        self.loss_fn = loss_fn

        comm = self._grid.comm
        with comm.call("PipelineModule"):
            seed = comm.all_gather_json(int(base_seed) if seed_layers else torch.initial_seed())[0]
            rng = RNG(seed, comm.device)
            with comm.propagate_errors("PipelineModule"):
                if num_stages not in (None, self.num_stages):
                    raise ConfigError(f"num_stages is {num_stages}, but the topology has {self.num_stages} stages.")
                sharder = Sharder(tensor_parallel, self._grid)
                is_auto = isinstance(partition_method, str) and partition_method.strip().lower() == "auto"
                requested = _check_layout(placement, chunks_per_stage, is_auto)
            self._prepare(rng, sharder)
            with comm.propagate_errors("PipelineModule"):
                seed_fn = (seed_fn or seed_everything) if seed_layers else None
                layer_list = self._list_layers(layers, loss_fn, rng, seed_fn)
                rounds = layer_list.rounds if self.num_stages > 1 else 1
                requested = _layout_for_rounds(rounds, *requested)
            self.pipeline_definition = self._define(
                grid=self._grid,
                rng=rng,
                is_seeded=bool(seed_layers),
                sharder=sharder,
                requested_layout=requested,
                rounds=rounds,
                forward=self._run_chunk,
                loss_fn=loss_fn,
                layer_names=layer_list.names,
                layer_list=layer_list,
                example=example,
            )
            arguments = {
                "the number of layers": str(len(layer_list.names)),
                "seed_layers": str(seed_layers),
                "tensor_parallel's patterns": str(list(sharder.styles)),
                "placement and chunks_per_stage": str(requested),
                'whether partition_method is "auto"': str(is_auto),
            }
            comm.require_agreement(arguments)
            layout, names = Layout.of(self.num_stages, *requested), layer_list.names
            with comm.propagate_errors("PipelineModule"):
                chunks = layout.chunks // rounds
                if len(names) < layout.chunks:
                    parts = "stages" if chunks == layout.stages else "chunks"
                    fix = f"Use fewer {parts}, or {self._MORE_LAYERS}."
                    raise ConfigError(f"{len(names) // rounds} layers cannot fill {chunks} {parts}. {fix}")
            if not is_auto:
                bounds = repeated(self._choose_bounds(partition_method, layer_list, chunks), rounds)
                self._adopt(PipelineStage(self.pipeline_definition, layer_list, layout, bounds, self), layer_list)

    def _check_overrides(self) -> None:
        if hasattr(self, "_partition_layers"):
            raise ConfigError(
                "_partition_layers is called only under 'stagewise deepspeed'. Pass a list of split points as "
                "partition_method."
            )

    def _prepare(self, rng: RNG, sharder: Sharder) -> None:
        """Do any work that all ranks must do together before the layers can be listed."""

    def _list_layers(self, layers: Iterable[Any], *arguments: Any) -> LayerList:
        return LayerList(layers, *arguments)

    def _choose_bounds(self, method: Any, layer_list: LayerList, chunks: int) -> Bounds:
        """Split the layers of one round. All ranks call this together."""
        names = layer_list.names[: len(layer_list.names) // self.pipeline_definition.rounds]
        with self._grid.comm.propagate_errors("PipelineModule"):
            return choose_bounds(method, names, chunks, lambda: layer_list.count_parameters()[: len(names)])

    def _define(self, **fields: Any) -> ModelDefinition:
        return ModelDefinition(**fields)

    def finalize_stage(self, plan: Plan | None) -> PipelineStage:
        """Internal: build the stage from `plan` unless it exists, and free the other stages' layers."""
        definition = self.pipeline_definition
        if (layer_list := definition.layer_list) is not None:
            if self.pipeline_stage is None and plan is not None:
                stage = PipelineStage(definition, layer_list, plan.layout, plan.bounds, self, plan.offload)
            else:
                (stage := self._placed()).refresh(layer_list)
            self._adopt(stage, layer_list)
            definition.layer_list = definition.example = None
        return self._placed()

    def _adopt(self, stage: PipelineStage, layer_list: LayerList) -> None:
        """Register the stage's layers as children."""
        if self.pipeline_stage is None:
            self.forward_funcs = [layer.function for layer in stage.layers.values() if layer is not stage.loss]
        self.pipeline_stage, self.parts = stage, stage.bounds
        self._modules.pop("loss_fn", None)
        for layer in stage.layers.values():
            if layer.module is None:
                continue
            self._modules[stage.definition.prefix(layer.index)] = layer.module
            spec = None if layer is stage.loss else layer_list.entries[layer.index]
            if isinstance(spec, TiedLayerSpec):
                own_children(self.tied_modules).setdefault(str(spec.key), layer.module)

    def _run_chunk(self, layers: Sequence[Layer], value: Any, context: Context) -> Any:
        self._running.append((layers, context))
        try:
            return self(value)
        finally:
            self._running.pop()

    def forward(self, value: Any) -> Any:
        """Run this stage's layers. The engine calls this for each of the stage's chunks.

        Args:
            value: Input of the first layer.

        Returns:
            The output of the last layer.

        Raises:
            PipelineError: If called outside the engine on a stage that has several chunks.
        """
        if self._running:
            layers, context = self._running[-1]
            return context.run(layers, value)
        if self._placed().layout.chunks_per_stage > 1:
            raise PipelineError("This stage's layers are not consecutive. Use engine.eval_batch().")
        for function in self.forward_funcs:
            value = function(value)
        return value

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Iterate over this stage's parameters.

        Args:
            *args: Passed to `torch.nn.Module.named_parameters`.
            **kwargs: Passed to `torch.nn.Module.named_parameters`.

        Returns:
            An iterator of `(name, parameter)` pairs.

        Raises:
            ConfigError: If `partition_method` is `"auto"` and `initialize` has not placed the layers yet.
        """
        self._placed()
        return super().named_parameters(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the state of this stage's layers. For the whole model, use `engine.full_state_dict`.

        Args:
            *args: Passed to `torch.nn.Module.state_dict`.
            **kwargs: Passed to `torch.nn.Module.state_dict`.

        Returns:
            This stage's parameters and buffers, by name.

        Raises:
            ConfigError: If `partition_method` is `"auto"` and `initialize` has not placed the layers yet.
        """
        self._placed()
        return super().state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._placed()  # otherwise a cast would be silently lost
        return super()._apply(*args, **kwargs)

    def _placed(self) -> PipelineStage:
        if self.pipeline_stage is None:
            raise ConfigError(
                'With partition_method="auto", the layers are placed by initialize(), so this rank has no parameters '
                "before then. Name the optimizer in the config, or pass initialize() a function that creates it, "
                "as in optimizer=lambda parameters: torch.optim.AdamW(parameters)."
            )
        return self.pipeline_stage

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile each of this stage's layers separately, since the engine runs between them.

        Args:
            *args: Passed to `torch.compile`.
            **kwargs: Passed to `torch.compile`.

        Raises:
            ConfigError: If `partition_method` is `"auto"` and `initialize` has not placed the layers yet.
        """
        for layer in self._placed().layers.values():
            if layer.module is not None:
                layer.module.compile(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "loss_fn":
            return super().__setattr__(name, value)
        if (definition := vars(self).get("pipeline_definition")) is not None:
            if definition.layer_list is None:
                raise ConfigError("loss_fn cannot be replaced after initialize(). Switch losses inside it instead.")
            definition.loss_fn = value
        # Not through nn.Module, which would make a loss with weights part of every stage.
        return object.__setattr__(self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PipelineModule":
        """Copy this stage's layers, for example to average the weights. The copy shares the process groups."""
        memo[id(self)] = clone = object.__new__(type(self))
        definition = self.pipeline_definition
        memo.update({id(each): each for each in (self._grid, self._grid.comm, definition.rng, definition.sharder)})
        vars(clone).update(copy.deepcopy(vars(self), memo))
        if (layer_list := clone.pipeline_definition.layer_list) is not None:
            layer_list.given = {id(tensor): tensor for tensor in layer_list.given.values()}
        return clone

    def all_modules(self) -> Iterator[nn.Module]:
        """Internal: iterate over the modules whose code runs on this rank, this one first."""
        return self.modules()

    def mark_updated(self) -> None:
        """Internal: the engine has changed the weights of some stage."""

    def topology(self) -> ProcessTopology:
        """Return the layout of the ranks."""
        return self._grid.topology()

    def partitions(self) -> list[int]:
        """Return the index of each chunk's first layer, followed by the number of layers."""
        return self.parts

    def stage_owner(self, layer_idx: int) -> int:
        """Find the stage that holds a layer.

        Args:
            layer_idx: Index of the layer in the whole model.

        Returns:
            The index of its stage.

        Raises:
            ConfigError: If `partition_method` is `"auto"` and `initialize` has not placed the layers yet.
        """
        return self._placed().owner_of(layer_idx)

    def num_pipeline_stages(self) -> int:
        """Return the number of stages."""
        return self.num_stages

    def mpu(self) -> PipelineParallelGrid:
        """Return the grid, which has this rank's coordinates and process groups."""
        return self._grid


def _check_layout(placement: str | None, chunks: int | None, is_auto: bool) -> tuple[str | None, int | None]:
    arguments = Section({"placement": placement, "chunks_per_stage": chunks})
    placement = arguments.one_of("placement", "", PLACEMENTS) or None
    chunks = arguments.integer("chunks_per_stage", None, minimum=1)
    if (chunks or 1) > 1 and (placement == "line" or (placement is None and not is_auto)):
        raise ConfigError(f'placement="line" has one chunk per stage, not {chunks}. Pass placement="loop" or "v".')
    return placement, chunks


def _layout_for_rounds(rounds: int, placement: str | None, chunks: int | None) -> tuple[str | None, int | None]:
    if rounds > 1 and (placement not in (None, "loop") or chunks not in (None, rounds)):
        raise ConfigError(
            f'The forward pass goes through the blocks {rounds} times, which needs placement="loop" with {rounds} '
            "chunks on each stage. Leave placement and chunks_per_stage out."
        )
    return ("loop", rounds) if rounds > 1 else (placement, chunks)


def default_topology(num_stages: int | None) -> ProcessTopology:
    ranks = dist.get_world_size()
    if num_stages is None:
        raise ConfigError(f"PipelineModule needs num_stages (here at most {ranks}) or a topology.")
    if isinstance(num_stages, bool) or not hasattr(num_stages, "__index__") or num_stages < 1:
        raise ConfigError(f"num_stages is {num_stages!r}, but must be a positive integer.")
    if ranks % num_stages:
        raise ConfigError(
            f"num_stages is {num_stages}, but the job has {ranks} rank{'s' * (ranks > 1)}, which is not a multiple "
            f"of it. Start the script with 'stagewise run --ranks {num_stages}', or change num_stages."
        )
    return PipeDataParallelTopology(int(num_stages), ranks // int(num_stages))
