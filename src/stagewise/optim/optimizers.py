"""Build the optimizer that a config names, using torch's classes with DeepSpeed's semantics.

The two differ on Adam: DeepSpeed's Adam decouples weight decay, as torch's AdamW does, and DeepSpeed's AdamW has no
weight decay by default, whereas torch's uses 0.01.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from stagewise.config import Choice
from stagewise.config.arguments import checked_arguments, construct
from stagewise.config.section import Section, suggest
from stagewise.errors import ConfigError
from stagewise.model.parameter_index import ParameterIndex
from stagewise.optim.algorithms import DeepSpeedCPUAdam, FusedAdam, Lamb, Lion, Muon

_DEEPSPEED_ONLY = ("MuAdam", "MuAdamW", "MuSGD", "OneBitAdam", "OneBitLamb", "ZeroOneAdam")
_MATRIX_WISE = torch.optim.Adafactor, torch.optim.Muon, Lamb, Muon
_ADAMS = torch.optim.Adam, torch.optim.AdamW, FusedAdam, DeepSpeedCPUAdam
_ADAM_KEYS = ("adam_w_mode", "torch_adam", "bias_correction", "set_grad_none", "fp32_optimizer_states")


def build_optimizer(choice: Choice, parameters: list[Any], names: Mapping[Any, str] | None = None) -> Optimizer:
    """Build an optimizer over tensors or group dicts. A stage without parameters gets one empty group."""
    kind = _find(choice.type)
    params = Section(choice.params, "optimizer.params")
    if "max_grad_norm" in params.values:
        raise ConfigError("'optimizer.params.max_grad_norm' is not supported. Set 'gradient_clipping' instead.")
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        kind, arguments = _adam(kind, params)
    elif kind is Muon:
        arguments = checked_arguments(kind, params, ("torch_adam",))
        return construct(functools.partial(Muon, names=names), parameters, arguments, params)
    else:
        arguments = checked_arguments(kind, params)
    return construct(kind, list(parameters) or [{"params": []}], arguments, params)


def check_supports_sharding(optimizer: Any, parameter_index: ParameterIndex) -> None:
    """Reject matrix-wise optimizers under tensor parallelism, where they would treat a shard as a full tensor."""
    if isinstance(optimizer, _MATRIX_WISE) and any(entry.sharding for entry in parameter_index.parameters):
        raise ConfigError(
            f"{type(optimizer).__name__} operates on whole matrices, so under tensor parallelism its results would "
            "differ from a single process's. Use an element-wise optimizer, such as AdamW."
        )


def _find(name: str) -> type[Optimizer]:
    if name.lower() in map(str.lower, _DEEPSPEED_ONLY):
        raise ConfigError(
            f"'optimizer.type' is '{name}', a DeepSpeed optimizer that stagewise does not support. "
            "Choose another, or pass your own to initialize(optimizer=...)."
        )
    if name.lower() == "lbfgs":
        raise ConfigError(
            f"'optimizer.type' is '{name}', which needs a closure to run the model again within a step. "
            "A pipeline step runs the model only once. Choose another optimizer."
        )
    kinds = {
        key: kind
        for key, kind in vars(torch.optim).items()
        if isinstance(kind, type) and issubclass(kind, Optimizer) and key not in ("Optimizer", "LBFGS")
    } | {"Lamb": Lamb, "Lion": Lion, "Muon": Muon}  # DeepSpeed's Muon, unlike torch's, takes all parameters
    for key, kind in kinds.items():
        if key.lower() == name.lower():
            return kind
    raise ConfigError(f"'optimizer.type' is '{name}', which is not a known optimizer. {suggest(name, sorted(kinds))}")


def _adam(kind: type[Optimizer], params: Section) -> tuple[type[Optimizer], dict[str, Any]]:
    arguments = checked_arguments(torch.optim.Adam, params, _ADAM_KEYS)
    for key in ("bias_correction", "fp32_optimizer_states"):
        if not params.flag(key, True):
            raise ConfigError(f"'{params.path(key)}' is false, which stagewise does not support. Remove it.")
    if not params.flag("torch_adam", False):
        arguments.setdefault("weight_decay", 0.0)

    # torch's name for the same option, which its AdamW does not accept.
    decoupled = arguments.pop("decoupled_weight_decay", None)
    mode = params.flag("adam_w_mode", decoupled is not False)
    if decoupled not in (None, mode):
        raise ConfigError("'adam_w_mode' and 'decoupled_weight_decay' in 'optimizer.params' disagree. Keep one.")
    if decoupled is False and kind is torch.optim.AdamW:
        raise ConfigError("'optimizer.params.decoupled_weight_decay' is false, but AdamW always decouples. Use Adam.")
    return (torch.optim.AdamW if mode else kind), arguments


@contextlib.contextmanager
def fused_on_host(optimizer: Any) -> Iterator[None]:
    """Step Adam's groups on the host with torch's fused kernel. The settings are restored, since they are saved."""
    groups = optimizer.param_groups if type(optimizer) in _ADAMS else ()
    groups = [group for group in groups if all(each.is_cpu and each.is_floating_point() for each in group["params"])]
    changes = {"fused": True, "foreach": None, "capturable": False}
    before = [{key: group[key] for key in changes} for group in groups]
    for group in groups:
        group.update(changes)
    try:
        yield
    finally:
        for group, settings in zip(groups, before, strict=True):
            group.update(settings)
