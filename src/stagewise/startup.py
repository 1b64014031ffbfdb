"""`initialize`: check the config, choose the plan, and make the engine and all that goes with it."""

import argparse
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from stagewise.config import Settings, load_settings
from stagewise.data.loaders import TrainingLoader
from stagewise.engine import PipelineEngine
from stagewise.errors import ConfigError
from stagewise.model.intervals import blocks_by_interval
from stagewise.model.module import PipelineModule
from stagewise.summary import summarize
from stagewise.tuning.planning import Planning
from stagewise.tuning.profiling import Example
from stagewise.update.optimizers import build_optimizer, refuse_on_shards
from stagewise.update.schedulers import build_scheduler

Config = Mapping[str, Any] | str | os.PathLike[str]


def initialize(
    args: Any = None,
    model: PipelineModule | None = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: Config | None = None,
    mesh_param: Any = None,
    config_params: Config | None = None,
) -> tuple[PipelineEngine, Any, Any, Any]:
    """Return (engine, optimizer, loader, scheduler), with None for what there is not. Every rank calls this.

    The model has already joined the job, so `distributed_port` and `dist_init_required` have no effect.
    """
    if not isinstance(model, PipelineModule):
        raise ConfigError(
            f"initialize(model=...) takes a PipelineModule, but got {type(model).__name__}. List the model's "
            "layers in one, as in PipelineModule(layers, num_stages=2, loss_fn=...). For a Hugging Face model or an "
            "nn.Sequential, stagewise.split(model, num_stages=2) makes one."
        )
    grid = model.mpu()
    cluster = grid.cluster
    with cluster.call("initialize"):
        with cluster.together("initialize"):
            if mpu not in (None, grid) or mesh_param is not None:
                raise ConfigError("Leave 'mpu' and 'mesh_param' out: the PipelineModule's topology says who does what.")
            settings = load_settings(_the_config(args, config, config_params), grid.data_parallel_size)
            model._set_precision(settings.precision)
            blocks_by_interval(model, settings.pipeline, ())  # refuses bad arguments
            loader = None
            if training_data is not None:
                place = grid.data_parallel_id, grid.data_parallel_size
                loader = TrainingLoader(training_data, collate_fn, settings, model._streams, *place)
            example = _the_example(model, settings, loader)
        cluster.require_agreement(_facts(model, settings, optimizer))
        cluster.watchdog.timeout = settings.pipeline.timeout
        cluster.watchdog.stall_timeout = settings.pipeline.stall_timeout

        planning = Planning(model, settings)
        planning.place(example, optimizer)
        with cluster.together("initialize"):
            optimizer = _the_optimizer(optimizer, model, model_parameters, settings)
            refuse_on_shards(optimizer, model._catalog)
            lr_scheduler = _the_scheduler(lr_scheduler, optimizer, settings)
        if grid.stage_id not in (0, model._layout.stage_of[-1]):
            loader = None
        planning.settle(example, optimizer)
        engine = PipelineEngine(model, settings, planning, optimizer, lr_scheduler, loader)
        summary = summarize(model, settings, planning.plan, planning.budget)
        if cluster.rank == 0:
            print(summary, flush=True)
    return engine, optimizer, loader, lr_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags with which DeepSpeed's scripts name their config."""
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    group.add_argument("--deepspeed_config", help="the config file, for initialize(args=...)")
    return parser


def _facts(model: PipelineModule, settings: Settings, optimizer: Any) -> dict[str, str]:
    """What the ranks must agree on."""
    kind = "the config's" if optimizer is None else "an object" if hasattr(optimizer, "param_groups") else "a function"
    return {f"'{key}'": value for key, value in settings.as_dict().items()} | {
        "activation_checkpoint_interval": str(model.activation_checkpoint_interval),
        "checkpointable_layers": str(sorted(model.checkpointable_layers or ())),
        "the kind of optimizer": kind,
        "whether there is a loss_fn": str(model._has_loss),
    }


def _the_example(model: PipelineModule, settings: Settings, loader: TrainingLoader | None) -> Example | None:
    """One micro-batch to profile, if anything is to be profiled."""
    pipeline = settings.pipeline
    if (model._is_placed and pipeline.memory_budget is None) or pipeline.plan is not None:
        return None
    item = loader.peek() if model._example is None and loader is not None else model._example
    return None if item is None else Example.of(model, item, pipeline.labels == "first_stage")


def _the_config(args: Any, config: Config | None, config_params: Config | None) -> Config:
    sources = {"config": config, "config_params": config_params}
    sources["args.deepspeed_config"] = getattr(args, "deepspeed_config", None)
    given = {name: value for name, value in sources.items() if value is not None}
    if not given:
        raise ConfigError("initialize() needs a config: a dict or the path of a JSON file, as config=...")
    if len(given) > 1:
        raise ConfigError(f"initialize() got a config twice, as {' and '.join(given)}. Pass one.")
    return next(iter(given.values()))


def _the_optimizer(given: Any, model: PipelineModule, chosen: Iterable[Any] | None, settings: Settings) -> Any:
    if hasattr(given, "param_groups"):
        return given
    parameters = list(model.parameters() if chosen is None else chosen)
    if given is None:
        names = {parameter: name for name, parameter in model.named_parameters()}
        return None if settings.optimizer is None else build_optimizer(settings.optimizer, parameters, names)
    # Torch's optimizers refuse an empty list, and a stage may well have no parameters.
    made = given(parameters or [nn.Parameter(torch.empty(0))]) if callable(given) else given
    if not hasattr(made, "param_groups"):
        raise ConfigError(
            f"'optimizer' must be an optimizer, or a function of the parameters that returns one, but it "
            f"{'returned' if callable(given) else 'is'} {type(made).__name__}."
        )
    return made


def _the_scheduler(given: Any, optimizer: Any, settings: Settings) -> Any:
    if given is None and settings.scheduler is None:
        return None
    if optimizer is None:
        raise ConfigError("A rate scheduler needs an optimizer. Name one in the config, or pass initialize() one.")
    if given is None and settings.scheduler is not None:
        return build_scheduler(settings.scheduler, optimizer)
    made = given(optimizer) if isinstance(given, type) or (callable(given) and not hasattr(given, "step")) else given
    if not hasattr(made, "step"):
        raise ConfigError("'lr_scheduler' must have a step(), or be a function of the optimizer that returns one.")
    if isinstance(made, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise ConfigError(
            "ReduceLROnPlateau needs a metric at each step. Keep it out of initialize(), and step it yourself."
        )
    if getattr(made, "optimizer", optimizer) is not optimizer:
        raise ConfigError("'lr_scheduler' was made for another optimizer. Pass that one too, or a function of it.")
    return made
