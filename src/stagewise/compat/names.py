"""The supported DeepSpeed modules, and the object behind each of their names."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import stagewise
from stagewise.compat import checkpointing, hosts
from stagewise.compat.accelerator import get_accelerator
from stagewise.compat.engine import PipelineEngine, initialize
from stagewise.compat.module import PipelineModule, partition_balanced, partition_uniform
from stagewise.compat.unsupported import refuse
from stagewise.config import Choice
from stagewise.errors import ConfigError
from stagewise.model.layer_list import seed_everything
from stagewise.optim.algorithms import DeepSpeedCPUAdam, FusedAdam, Lamb, Lion
from stagewise.optim.schedulers import build_scheduler
from stagewise.utils.text import format_bytes

_COLLECTIVES = """
ProcessGroup ReduceOp all_gather all_gather_into_tensor all_gather_object all_reduce all_to_all all_to_all_single
barrier broadcast broadcast_object_list destroy_process_group gather get_global_rank get_rank get_world_size irecv
is_available is_initialized isend monitored_barrier new_group recv reduce reduce_scatter reduce_scatter_tensor scatter
send
"""
_SCHEDULERS = {  # with their arguments in order
    "WarmupLR": "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type",
    "WarmupDecayLR": "total_num_steps warmup_min_lr warmup_max_lr warmup_num_steps warmup_type",
    "WarmupCosineLR": "total_num_steps warmup_min_ratio warmup_num_steps cos_min_ratio warmup_type",
    "LRRangeTest": "lr_range_test_min_lr lr_range_test_step_size lr_range_test_step_rate lr_range_test_staircase",
    "OneCycle": "cycle_min_lr cycle_max_lr decay_lr_rate cycle_first_step_size cycle_second_step_size "
    "cycle_first_stair_count cycle_second_stair_count decay_step_size cycle_momentum cycle_min_mom cycle_max_mom "
    "decay_mom_rate",
}


def _logger() -> logging.Logger:
    logger, handler = logging.getLogger("DeepSpeed"), logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("[%(asctime)s] [%(levelname)s] %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    return logger


logger = _logger()


def log_dist(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    if not dist.is_initialized() or {-1, dist.get_rank()} & set(ranks or ()):
        logger.log(level, message)


def set_log_level_from_string(log_level_str: str, custom_logger: logging.Logger | None = None) -> None:
    if log_level_str.upper() not in logging.getLevelNamesMapping():
        raise ConfigError(f"{log_level_str!r} is not a log level. Use debug, info, warning, error or critical.")
    (custom_logger or logger).setLevel(log_level_str.upper())


def see_memory_usage(message: str, force: bool = False) -> None:
    if force:
        device = get_accelerator()
        now, peak = format_bytes(device.memory_allocated()), format_bytes(device.max_memory_allocated())
        log_dist(f"{message}: {now} allocated on the GPU, and {peak} at the peak", ranks=[0])


class _Init(contextlib.nullcontext[None], contextlib.ContextDecorator):
    """`zero.Init`, which projects enter in every run, and enable only for ZeRO-3."""

    def __init__(self, *_: Any, enabled: bool = True, **__: Any) -> None:
        if enabled:
            refuse("deepspeed.zero.Init(enabled=True)")
        super().__init__()


def _gathered_parameters(*_: Any, **__: Any) -> contextlib.AbstractContextManager[None]:
    """Without ZeRO-3, every parameter is whole already."""
    return contextlib.nullcontext()


def set_random_seed(seed: int) -> None:
    seed_everything(seed)
    torch.manual_seed(seed)


def _build_scheduler(name: str, optimizer: Any, *args: Any, **params: Any) -> Any:
    keys = [*_SCHEDULERS[name].split(), "last_batch_iteration"][: len(args)]
    return build_scheduler(Choice(name, dict(**dict(zip(keys, args, strict=True)), **params)), optimizer)


def _launch(args: Sequence[str] | None = None) -> None:
    """Replace this process with the launcher, which changes the environment."""
    os.environ[hosts.MORE_PREFIXES] = " ".join(sys.modules["deepspeed.launcher.runner"].EXPORT_ENVS)
    arguments = sys.argv[1:] if args is None else args
    os.execv(sys.executable, [sys.executable, "-m", "stagewise", "deepspeed", *arguments])


def _pick(source: Any, names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(source, name) for name in names.split()}


_LAYERS = {"PipelineModule": PipelineModule, **_pick(stagewise, "LayerSpec TiedLayerSpec")}
_TOPOLOGY = _pick(
    stagewise, "ProcessTopology PipeDataParallelTopology PipeModelDataParallelTopology PipelineParallelGrid"
)
_COMM = _pick(dist, _COLLECTIVES) | {
    "init_distributed": stagewise.init_distributed,
    "get_world_group": lambda: dist.group.WORLD,
    "get_local_rank": lambda: int(os.environ.get("LOCAL_RANK", 0)),
}
_CHECKPOINTING = checkpointing.NAMES
_LOGGING = {"logger": logger, "log_dist": log_dist, "set_log_level_from_string": set_log_level_from_string}
_ENGINE = {"DeepSpeedEngine": PipelineEngine}
_ZERO: dict[str, Any] = {"Init": _Init, "GatheredParameters": _gathered_parameters}
_RUNNER = {"main": _launch, "DLTS_HOSTFILE": hosts.DEFAULT_HOSTFILE, "EXPORT_ENVS": list(hosts.FORWARDED_PREFIXES)}
_UTILS = {"set_random_seed": set_random_seed, "see_memory_usage": see_memory_usage}

_SUBMODULES: dict[str, dict[str, Any]] = {
    "accelerator": {"get_accelerator": get_accelerator},
    "accelerator.real_accelerator": {"get_accelerator": get_accelerator},
    "checkpointing": _CHECKPOINTING,
    "comm": _COMM,
    "comm.comm": _COMM,
    "launcher": {},
    "launcher.runner": _RUNNER | _pick(hosts, "fetch_hostfile parse_inclusion_exclusion"),
    "ops": {},
    "ops.adam": {"FusedAdam": FusedAdam, "DeepSpeedCPUAdam": DeepSpeedCPUAdam},
    "ops.adam.cpu_adam": {"DeepSpeedCPUAdam": DeepSpeedCPUAdam},
    "ops.adam.fused_adam": {"FusedAdam": FusedAdam},
    "ops.lamb": {"FusedLamb": Lamb},
    "ops.lion": {"FusedLion": Lion},
    "pipe": _LAYERS,
    "runtime": {},
    "runtime.activation_checkpointing": {},
    "runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "runtime.dataloader": _pick(stagewise, "RepeatingLoader"),
    "runtime.engine": _ENGINE,
    "runtime.lr_schedules": {name: functools.partial(_build_scheduler, name) for name in _SCHEDULERS},
    "runtime.pipe": _LAYERS | _pick(stagewise, "ProcessTopology"),
    "runtime.pipe.engine": {"PipelineEngine": PipelineEngine, "PipelineError": stagewise.PipelineError, **_ENGINE},
    "runtime.pipe.module": _LAYERS | _pick(stagewise, "PipelineError"),
    "runtime.pipe.topology": _TOPOLOGY,
    "runtime.utils": _UTILS | {"partition_uniform": partition_uniform, "partition_balanced": partition_balanced},
    "runtime.zero": _ZERO,
    "runtime.zero.partition_parameters": _ZERO,
    "utils": _pick(stagewise, "RepeatingLoader") | _LOGGING,
    "utils.logging": _LOGGING,
    "zero": _ZERO,
}
_TOP = _pick(stagewise, "init_distributed add_config_arguments")
_TOP |= {"initialize": initialize, "PipelineEngine": PipelineEngine, "PipelineModule": PipelineModule}
NAMES: dict[str, dict[str, Any]] = {
    "deepspeed": {
        **_TOP,
        **_ENGINE,
        **_LOGGING,
        "get_accelerator": get_accelerator,
        **dict.fromkeys(("__version__", "version"), "0.20.3"),
    },
    **{f"deepspeed.{path}": names for path, names in _SUBMODULES.items()},
}
