"""The validated settings, and their defaults."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from stagewise.config.precision import Precision
from stagewise.plan import schedules

Budget = int | Literal["auto"]
SCHEDULES = ("auto", *schedules.SCHEDULES)


@dataclass(frozen=True)
class Batch:
    """``train_batch_size == micro_batch_size * micro_batches * replicas``. With `is_auto`, the size is one row."""

    train_batch_size: int
    micro_batch_size: int
    micro_batches: int
    is_auto: bool = False  # the engine groups the rows
    least_micro_batches: int | None = None  # with `is_auto`


@dataclass(frozen=True)
class Choice:
    """An optimizer or an LR scheduler, by name. Its builder checks the name and the parameters."""

    type: str
    params: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """The ``pipeline`` section. Each field has the name of its key."""

    activation_checkpoint_interval: int = 0
    """Layers per checkpointed block. 0 leaves the choice to the module's argument."""
    use_reentrant: bool = True
    schedule: str = "auto"
    memory_budget: Budget | tuple[Budget, ...] | None = None
    """Maximum number of bytes that a rank may hold in tensors, for all stages or for each."""
    offload: tuple[str, ...] = ()
    """What the planner may keep in host memory."""
    host_memory_budget: Budget = "auto"
    plan: Any = None
    """A plan, or the path of a saved one."""
    labels: Literal["first_stage", "last_stage"] = "first_stage"
    """The stage whose iterator supplies the labels."""
    shuffle: bool = False
    """Whether ``training_data`` is shuffled."""
    shuffle_seed: int | None = None
    timeout: float = 300
    """Seconds without a heartbeat from a rank before the job fails."""
    stall_timeout: float = 1800
    """Seconds in which no rank finishes an action before the job fails."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    batch: Batch
    gradient_clipping: float = 1.0
    """Maximum global gradient norm. 0 disables clipping."""
    clipping_is_default: bool = True
    optimizer: Choice | None = None
    scheduler: Choice | None = None
    steps_per_print: int | None = None
    dataloader_drop_last: bool = False
    pipeline: Pipeline = Pipeline()
    precision: Precision = field(default_factory=Precision)
    zero_stage: int = 0
    required_offload: tuple[str, ...] = ()
    """What DeepSpeed's keys offload, whether or not that is needed."""
    monitors: Mapping[str, Path] = field(default_factory=dict)
    """The output directory of each enabled monitor, keyed by its section name."""
    wandb: Mapping[str, str] | None = None
    """The arguments of `wandb.init`, if that monitor is enabled."""
    wall_clock_breakdown: bool = False
    reduce_bucket_bytes: int = 25 * 2**20

    def as_dict(self) -> dict[str, str]:
        """Map each setting's dotted key, as the user spells it, to text that is the same in every process."""
        tree = {
            "train_batch_size": self.batch.train_batch_size,
            "train_micro_batch_size_per_gpu": "auto" if self.batch.is_auto else self.batch.micro_batch_size,
            "gradient_accumulation_steps": self.batch.least_micro_batches or self.batch.micro_batches,
            "gradient_clipping": self.gradient_clipping,
            "optimizer": vars(self.optimizer) if self.optimizer else {"type": None},
            "scheduler": vars(self.scheduler) if self.scheduler else {"type": None},
            "steps_per_print": self.steps_per_print,
            "wall_clock_breakdown": self.wall_clock_breakdown,
            "dataloader_drop_last": self.dataloader_drop_last,
            "zero_optimization": {"stage": self.zero_stage, "offload_optimizer": "optimizer" in self.required_offload},
            "activation_checkpointing": {"cpu_checkpointing": "activations" in self.required_offload},
            "fp16": {"enabled": self.precision.weights is torch.float16, "loss_scale": self.precision.scaling},
            "bf16": {"enabled": self.precision.weights is torch.bfloat16},
            "torch_autocast": {"dtype": self.precision.autocast},
            "data_types": {"buffer_dtype": self.precision.buffers},
            "pipeline": vars(self.pipeline) | {"plan": self.pipeline.plan is not None},  # rank 0 alone reads it
        }
        return dict(sorted(_flatten(tree, "")))


def _flatten(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _stable_text(value)


def _stable_text(value: Any) -> str:
    if hasattr(value, "tolist"):  # A tensor's repr names its device, which differs by rank.
        value = value.tolist()
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_stable_text, value))}]"
    if isinstance(value, set | frozenset):
        return f"[{', '.join(sorted(map(_stable_text, value)))}]"
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
