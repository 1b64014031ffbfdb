"""`initialize`: check the config, choose the plan, and make the engine and all that goes with it."""

import argparse
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from stagewise.checkpointer.saving import Saver
from stagewise.checkpointer.train_state import Progress
from stagewise.config import Settings, load_settings
from stagewise.data.fetcher import BatchFetcher
from stagewise.data.loaders import TrainingLoader
from stagewise.data.position import DataPosition
from stagewise.engine.automatic import AutomaticBatches
from stagewise.engine.budget import BudgetGuard
from stagewise.engine.engine import PipelineEngine
from stagewise.engine.limits import with_implied_budget
from stagewise.engine.parts import EngineParts
from stagewise.engine.planning import Planner
from stagewise.errors import ConfigError
from stagewise.model.intervals import blocks_by_interval
from stagewise.model.module import PipelineModule
from stagewise.optim.optimizers import build_optimizer, check_supports_sharding
from stagewise.optim.schedulers import build_scheduler
from stagewise.optim.updater import Updater
from stagewise.plan.plan import Plan
from stagewise.profiling.profiler import Example
from stagewise.reporting.monitors import Monitors
from stagewise.reporting.summary import summarize
from stagewise.reporting.tracing import Tracer
from stagewise.runtime.executor import Executor
from stagewise.runtime.runner import Runner, Watcher

logger = logging.getLogger(__name__)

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
    """Plan the pipeline, and create the engine that trains it. Every rank must call this.

    Args:
        args: Parsed command line, whose `deepspeed_config` may name the config.
        model: The model, from `PipelineModule`, `split` or `from_pretrained`.
        optimizer: An optimizer, or a function from the parameters to one. It overrides the config's.
        model_parameters: Parameters or parameter groups to optimize. By default, all of this stage's.
        training_data: Dataset of `(input, label)` samples for `train_batch` to use by default.
        lr_scheduler: An LR scheduler, or a function from the optimizer to one. It overrides the config's.
        distributed_port: Accepted for DeepSpeed scripts. The model has already initialized the process group.
        mpu: Must be None or `model.mpu()`.
        dist_init_required: Accepted for DeepSpeed scripts.
        collate_fn: Joins samples of `training_data` into a micro-batch. With `"auto"` micro-batches, rows with
            `input_ids` need none.
        config: Settings, as a dict or the path of a JSON file.
        mesh_param: Not supported; it must be None.
        config_params: Another name for `config`.

    Returns:
        The engine, the optimizer, the data loader and the LR scheduler. Those that do not exist are None.

    Raises:
        ConfigError: If a setting is invalid, the ranks disagree on one, or no plan fits the memory budget.

    Example:
        >>> config = {"train_batch_size": 32, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = initialize(model=model, training_data=dataset, config=config)
        >>> loss = engine.train_batch()
    """
    if not isinstance(model, PipelineModule):
        raise ConfigError(
            f"initialize(model=...) takes a PipelineModule, but got {type(model).__name__}. List the model's "
            "layers in one, as in PipelineModule(layers, num_stages=2, loss_fn=...). For a Hugging Face model or an "
            "nn.Sequential, stagewise.split(model, num_stages=2) makes one."
        )
    grid, definition, comm = model.mpu(), model.pipeline_definition, model.mpu().comm
    with comm.call("initialize"):
        with comm.propagate_errors("initialize"):
            if mpu not in (None, grid) or mesh_param is not None:
                raise ConfigError("Leave 'mpu' and 'mesh_param' out: the PipelineModule's topology assigns the ranks.")
            settings = load_settings(resolve_config(args, config, config_params), grid.data_parallel_size)
            settings = with_implied_budget(settings, comm.device)
            definition.set_precision(settings.precision)
            if definition.layer_list is not None:
                definition.layer_list.set_loss(model.loss_fn)
            blocks_by_interval(model, settings.pipeline, ())  # raises for invalid arguments
            automatic = AutomaticBatches(definition, settings, collate_fn) if settings.batch.is_auto else None
            loader = None
            if training_data is not None:
                place, collate = (
                    (grid.data_parallel_id, grid.data_parallel_size),
                    automatic.collator if automatic else collate_fn,
                )
                loader = TrainingLoader(training_data, collate, settings, definition.rng, *place)
            if automatic and loader is not None:
                automatic.read_sample(loader)
            example = _the_example(model, settings, None if automatic else loader)
        comm.require_agreement(_facts(model, settings, optimizer))
        comm.watchdog.set_timeouts(settings.pipeline.timeout, settings.pipeline.stall_timeout)

        # Profile and plan, if the split points are still open.
        planner, count = Planner(model, settings), settings.batch.micro_batches
        has_rows = automatic is not None and _has_rows(model, loader is not None)
        if automatic is not None:
            automatic.use(planner, example)
        plan = planner.load(None if automatic else count) if planner.is_fixed else None
        # A function may name the placed parameters, so until they exist it is taken for Adam.
        is_final = plan is not None or optimizer is None or hasattr(optimizer, "param_groups")
        if plan is None and model.pipeline_stage is None:
            with comm.propagate_errors("initialize"):
                if example is None and not has_rows:
                    raise ConfigError(
                        'partition_method="auto" measures the layers on one micro-batch. Pass PipelineModule '
                        "example=(inputs, labels), or initialize() training_data."
                    )
            planner.measurements.set_optimizer(optimizer if is_final else torch.optim.AdamW([{"params": []}]))
            if automatic is not None and has_rows:
                plan = automatic.plan(is_strict=is_final)
            else:
                planner.measurements.add_example(example)
                plan = planner.compute(count, is_strict=is_final)

        # Build the stage and the optimizer.
        stage = model.finalize_stage(plan)
        with comm.propagate_errors("initialize"):
            optimizer = resolve_optimizer(optimizer, model, model_parameters, settings)
            check_supports_sharding(optimizer, stage.parameter_index)
            lr_scheduler = _the_scheduler(lr_scheduler, optimizer, settings)

        # Plan for them as they are, and build the engine.
        if automatic is not None and has_rows and (plan is None or planner.is_fixed):
            planner.measurements.set_optimizer(optimizer)
            plan = automatic.plan()
        elif plan is None or not is_final:
            if plan is None and planner.budget is not None and all(comm.all_gather_json(example is not None)):
                planner.measurements.add_example(example)
            planner.measurements.set_optimizer(optimizer)
            plan = planner.compute(count if plan is None else plan.micro_batches)
        loader = loader if stage.id in (0, stage.layout.stage_of[-1]) else None
        engine = build_engine(model, settings, planner, plan, optimizer, lr_scheduler, loader, automatic=automatic)
        summary = summarize(stage, settings, plan, planner.limits.budgets)
        if comm.rank == 0:
            logger.info("%s", summary)
    return engine, optimizer, loader, lr_scheduler


def build_engine(
    model: PipelineModule,
    settings: Settings,
    planner: Planner,
    plan: Plan,
    optimizer: Any,
    lr_scheduler: Any = None,
    loader: TrainingLoader | None = None,
    watcher: Watcher | None = None,
    automatic: AutomaticBatches | None = None,
) -> PipelineEngine:
    stage, grid = model.finalize_stage(plan), model.mpu()
    with grid.comm.propagate_errors("initialize"):
        stage.offload(plan.offload)
        monitors = Monitors(settings.monitors, settings.wandb) if grid.global_rank == 0 else Monitors({}, None)
    parts = EngineParts(
        stage=stage,
        settings=settings,
        progress=Progress(),
        data=DataPosition(stage, loader),
        fetcher=BatchFetcher(stage, settings.pipeline.labels == "last_stage"),
        automatic=automatic,
        updater=Updater(stage, settings),
        executor=Executor(stage, Runner(stage.definition, model.activation_checkpoint_func, True, watcher)),
        budget=BudgetGuard(stage, planner, plan),
        saver=Saver(grid.comm),
        tracer=Tracer(grid, (settings.steps_per_print or 10) if settings.wall_clock_breakdown else None),
        monitors=monitors,
    )
    parts.updater.make_copies_equal()
    parts.updater.adopt(optimizer)
    if automatic is not None:
        parts.fetcher.collate_row = automatic.collator
        if grid.comm.broadcast_json(automatic.sample is not None):
            automatic.check(parts, plan)
    return PipelineEngine(model, parts, plan, optimizer, lr_scheduler)


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add DeepSpeed's `--deepspeed` and `--deepspeed_config` flags.

    Args:
        parser: The script's parser.

    Returns:
        The same parser.
    """
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    group.add_argument("--deepspeed_config", help="the config file, for initialize(args=...)")
    return parser


def _has_rows(model: PipelineModule, has_loader: bool) -> bool:
    """Return whether the ranks that profile an example have `training_data`."""
    is_needed = model.pipeline_stage is None or model.stage_id == 0
    found = model.mpu().comm.all_gather_json(has_loader if is_needed else None)
    if len({each for each in found if each is not None}) > 1:
        raise model.mpu().comm.mark_collective(
            ConfigError("Only some ranks got training_data. Pass it on all of them.")
        )
    return bool(found[0])


def _facts(model: PipelineModule, settings: Settings, optimizer: Any) -> dict[str, str]:
    """What the ranks must agree on."""
    kind = "the config's" if optimizer is None else "an object" if hasattr(optimizer, "param_groups") else "a function"
    return {f"'{key}'": value for key, value in settings.as_dict().items()} | {
        "activation_checkpoint_interval": str(model.activation_checkpoint_interval),
        "checkpointable_layers": str(sorted(model.checkpointable_layers or ())),
        "the kind of optimizer": kind,
        "whether there is a loss_fn": str(model.pipeline_definition.has_loss),
    }


def _the_example(model: PipelineModule, settings: Settings, loader: TrainingLoader | None) -> Example | None:
    """One micro-batch to profile, if anything is to be profiled."""
    pipeline = settings.pipeline
    if (model.pipeline_stage and pipeline.memory_budget is None) or pipeline.plan is not None:
        return None
    definition = model.pipeline_definition
    item = loader.peek() if definition.example is None and loader is not None else definition.example
    return None if item is None else Example.of(definition, item, pipeline.labels == "first_stage")


def resolve_config(args: Any, config: Config | None, config_params: Config | None) -> Config:
    sources = {"config": config, "config_params": config_params}
    sources["args.deepspeed_config"] = getattr(args, "deepspeed_config", None)
    given = {name: value for name, value in sources.items() if value is not None}
    if not given:
        raise ConfigError("initialize() needs a config: a dict or the path of a JSON file, as config=...")
    if len(given) > 1:
        raise ConfigError(f"initialize() got a config twice, as {' and '.join(given)}. Pass one.")
    return next(iter(given.values()))


def resolve_optimizer(given: Any, model: PipelineModule, chosen: Iterable[Any] | None, settings: Settings) -> Any:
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
        raise ConfigError("An LR scheduler needs an optimizer. Name one in the config, or pass initialize() one.")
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
