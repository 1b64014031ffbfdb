"""Validate a config and convert it to settings."""

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from stagewise.config.batch import BATCH_KEYS, read_batch
from stagewise.config.files import read_file
from stagewise.config.foreign import FOREIGN_KEYS, check_unsupported_features, is_enabled, unsupported_monitor_warnings
from stagewise.config.offload import read_offload, read_required_offload
from stagewise.config.precision import PRECISION_KEYS, read_precision
from stagewise.config.section import Section, as_float, nearest, wrong_value
from stagewise.config.settings import SCHEDULES, Choice, Pipeline, Settings
from stagewise.config.sizes import read_budget, read_budgets
from stagewise.config.zero import read_zero_stage
from stagewise.errors import ConfigError
from stagewise.plan.plan import Plan

_MONITORS = "csv_monitor", "tensorboard"
_TOP_KEYS = (
    *BATCH_KEYS,
    "gradient_clipping",
    "optimizer",
    "scheduler",
    "steps_per_print",
    "dataloader_drop_last",
    "pipeline",
    "zero_optimization",
    "wall_clock_breakdown",
    *_MONITORS,
    "wandb",
    *PRECISION_KEYS,
)
_PIPELINE_KEYS = tuple(field.name for field in fields(Pipeline))
# DeepSpeed ignores the first three as well; the others only change how it sends activations.
_IGNORED_PIPELINE_KEYS = ("stages", "partition", "seed_layers", "pipe_partitioned", "grad_partitioned")
_COMMON_OPTIMIZER_PARAMS = ("lr", "betas", "eps", "weight_decay", "momentum")


def load_settings(config: Mapping[str, Any] | str | os.PathLike[str], replicas: int) -> Settings:
    """Validate a config and return its settings.

    Args:
        config: A dict, or the path of a JSON or Hjson file.
        replicas: Number of data-parallel replicas in the job.

    Raises:
        ConfigError: If the file cannot be read, or a setting is invalid or unsupported.
    """
    if isinstance(config, str | os.PathLike):
        config = read_file(config)
    if not isinstance(config, Mapping):
        raise wrong_value("config", config, "a dict or the path of a JSON file")
    if replicas < 1:
        raise ConfigError(f"A job needs at least one data-parallel replica, not {replicas}.")
    top = Section(config)

    # Warn first: a misspelt key is often the cause of the error that follows.
    for message in (*_unknown_keys(top), *unsupported_monitor_warnings(top)):
        warnings.warn(message, stacklevel=2)
    check_unsupported_features(top)
    return Settings(
        pipeline=_read_pipeline(top.section("pipeline")),
        optimizer=_read_choice(top.section("optimizer"), ignored=("legacy_fusion",)),
        scheduler=_read_choice(top.section("scheduler")),
        precision=read_precision(top),
        zero_stage=read_zero_stage(top),
        required_offload=read_required_offload(top),
        gradient_clipping=_read_clipping(top),
        clipping_is_default=not top.has("gradient_clipping"),
        steps_per_print=_read_steps_per_print(top),
        dataloader_drop_last=top.flag("dataloader_drop_last", False),
        monitors={name: folder for name in _MONITORS if (folder := _read_monitor(top.section(name)))},
        wandb=_read_wandb(top),
        wall_clock_breakdown=top.flag("wall_clock_breakdown", False),
        batch=read_batch(top, replicas),
    )


def _key_locations() -> dict[str, str]:
    """Map each key to the section that it belongs in, for errors about misplaced keys."""
    return {
        **dict.fromkeys((*_TOP_KEYS, *FOREIGN_KEYS), "at the top level"),
        **{key: f"in the 'pipeline' section, as 'pipeline.{key}'" for key in _PIPELINE_KEYS},
        **{key: f"in the optimizer's 'params', as 'optimizer.params.{key}'" for key in _COMMON_OPTIMIZER_PARAMS},
    }


def _unknown_keys(top: Section) -> list[str]:
    """Return a warning for each unknown key. They are not errors, since scripts keep their own settings here."""
    known, locations = (*_TOP_KEYS, *FOREIGN_KEYS), _key_locations()
    messages = []
    for key in top.values:
        if key in known:
            continue
        name = str(key).rpartition(".")[2]
        near = nearest(name, locations, cutoff=0.75)
        if near is None:
            hint = ""
        elif near in known:
            hint = f" Did you mean '{near}'?"
        elif near == name:
            hint = f" It belongs {locations[near]}."
        else:
            hint = f" Did you mean '{near}'? That belongs {locations[near]}."
        messages.append(f"The config key {key!r} is not known at the top level, and is ignored.{hint}")
    return messages


def _read_clipping(top: Section) -> float:
    value = top.values.get("gradient_clipping", Settings.gradient_clipping)
    # Unlike elsewhere, None is an error: whoever writes it expects no clipping, and the default clips.
    if not as_float(value) >= 0:
        raise top.wrong("gradient_clipping", "the largest gradient norm, such as 1.0, or 0 for no clipping")
    return as_float(value)


def _read_steps_per_print(top: Section) -> int | None:
    if as_float(top.values.get("steps_per_print")) == math.inf:  # How DeepSpeed scripts say "never".
        return None
    return top.integer("steps_per_print", None, minimum=1)


def _read_monitor(section: Section) -> Path | None:
    section.allow_only(("enabled", "output_path", "job_name"))
    parts = {"output_path": "", "job_name": "DeepSpeedJobName"}
    for key in filter(section.has, parts):
        if not isinstance(section.values[key], str | os.PathLike):
            raise section.wrong(key, "text")
        parts[key] = section.values[key]
    return Path(*parts.values()).expanduser() if section.flag("enabled", False) else None


def _read_wandb(top: Section) -> dict[str, str] | None:
    """Return the arguments of `wandb.init`. Earlier releases ignored this section, so its mistakes are warnings."""
    if not is_enabled(top, "wandb"):
        return None
    given = top.values["wandb"] if isinstance(top.values["wandb"], Mapping) else {}
    names = {"project": "project", "group": "group", "team": "entity", "name": "name", "output_path": "dir"}
    for key in given.keys() - {"enabled", *names}:
        warnings.warn(f"'wandb.{key}' is not known, and is ignored. The keys are {', '.join(names)}.", stacklevel=3)
    return {name: str(given[key]) for key, name in names.items() if given.get(key) is not None}


def _read_pipeline(section: Section) -> Pipeline:
    section.allow_only((*_PIPELINE_KEYS, *_IGNORED_PIPELINE_KEYS), _key_locations())
    default = Pipeline()
    interval = section.integer("activation_checkpoint_interval", default.activation_checkpoint_interval)
    pipeline = Pipeline(
        activation_checkpoint_interval=interval,
        use_reentrant=section.flag("use_reentrant", default.use_reentrant),
        schedule=section.one_of("schedule", default.schedule, SCHEDULES),
        memory_budget=read_budgets(section, "memory_budget"),
        offload=read_offload(section),
        host_memory_budget=read_budget(section, "host_memory_budget") or default.host_memory_budget,
        plan=_read_plan(section),
        labels=section.one_of("labels", default.labels, ("first_stage", "last_stage")),
        shuffle=section.flag("shuffle", default.shuffle),
        shuffle_seed=section.integer("shuffle_seed", default.shuffle_seed),
        timeout=section.number("timeout", default.timeout, positive=True),
        stall_timeout=section.number("stall_timeout", default.stall_timeout, positive=True),
    )
    if pipeline.shuffle_seed is not None and not section.has("shuffle"):
        warnings.warn("'pipeline.shuffle_seed' has no effect unless 'pipeline.shuffle' is true.", stacklevel=3)
    return pipeline


def _read_plan(section: Section) -> Any:
    plan = section.values.get("plan")
    if plan is not None and not isinstance(plan, str | os.PathLike | Plan):
        raise section.wrong("plan", "the path of a saved plan, or an engine's plan")
    return plan


def _read_choice(section: Section, ignored: tuple[str, ...] = ()) -> Choice | None:
    if not section.values:
        return None
    inside = dict.fromkeys(_COMMON_OPTIMIZER_PARAMS, f"inside '{section.path('params')}'")
    section.allow_only(("type", "params", *ignored), _key_locations() | inside)
    section.require("type")
    params = section.section("params")
    return Choice(section.text("type", ""), _copy_param(params.values, params.name))


def _copy_param(value: Any, path: str) -> Any:
    """Copy containers, so that neither side's later edits reach the other."""
    if isinstance(value, Mapping):
        return {key: _copy_param(item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_copy_param(item, f"{path}[{index}]") for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str) and value.strip().lower() in ("auto", "true", "false"):
        raise wrong_value(path, value, "a real value")
    return value
