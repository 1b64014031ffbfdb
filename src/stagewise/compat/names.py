"""The supported DeepSpeed modules, and the object behind each of their names."""

import functools
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import stagewise
from stagewise import checkpointing
from stagewise.compat.accelerator import get_accelerator
from stagewise.config import Choice
from stagewise.model.layer_list import seed_everything
from stagewise.optim.algorithms import FusedAdam, Lamb, Lion
from stagewise.optim.schedulers import build_scheduler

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


def set_random_seed(seed: int) -> None:
    seed_everything(seed)
    torch.manual_seed(seed)


def _build_scheduler(name: str, optimizer: Any, *args: Any, **params: Any) -> Any:
    keys = [*_SCHEDULERS[name].split(), "last_batch_iteration"][: len(args)]
    return build_scheduler(Choice(name, dict(**dict(zip(keys, args, strict=True)), **params)), optimizer)


def _launch(args: Sequence[str] | None = None) -> None:
    """Replace this process with the launcher, which changes the environment."""
    arguments = sys.argv[1:] if args is None else args
    os.execv(sys.executable, [sys.executable, "-m", "stagewise", "deepspeed", *arguments])


def _pick(source: Any, names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(source, name) for name in names.split()}


_LAYERS = _pick(stagewise, "PipelineModule LayerSpec TiedLayerSpec")
_TOPOLOGY = _pick(
    stagewise, "ProcessTopology PipeDataParallelTopology PipeModelDataParallelTopology PipelineParallelGrid"
)
_COMM = _pick(dist, _COLLECTIVES) | {
    "init_distributed": stagewise.init_distributed,
    "get_world_group": lambda: dist.group.WORLD,
    "get_local_rank": lambda: int(os.environ.get("LOCAL_RANK", 0)),
}
_CHECKPOINTING = _pick(checkpointing, " ".join(checkpointing.__all__))
_LOGGING = {"logger": logger, "log_dist": log_dist}
_ENGINE = {"DeepSpeedEngine": stagewise.PipelineEngine}

_SUBMODULES: dict[str, dict[str, Any]] = {
    "accelerator": {"get_accelerator": get_accelerator},
    "checkpointing": _CHECKPOINTING,
    "comm": _COMM,
    "comm.comm": _COMM,
    "launcher": {},
    "launcher.runner": {"main": _launch},
    "ops": {},
    "ops.adam": {"FusedAdam": FusedAdam},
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
    "runtime.pipe.engine": _pick(stagewise, "PipelineEngine PipelineError"),
    "runtime.pipe.module": _LAYERS | _pick(stagewise, "PipelineError"),
    "runtime.pipe.topology": _TOPOLOGY,
    "runtime.utils": {"set_random_seed": set_random_seed},
    "utils": _pick(stagewise, "RepeatingLoader") | _LOGGING,
    "utils.logging": _LOGGING,
}
_TOP = _pick(stagewise, "initialize init_distributed add_config_arguments PipelineEngine PipelineModule")
NAMES: dict[str, dict[str, Any]] = {
    "deepspeed": {**_TOP, **_ENGINE, **_LOGGING, "get_accelerator": get_accelerator, "__version__": "0.20.3"},
    **{f"deepspeed.{path}": names for path, names in _SUBMODULES.items()},
}
