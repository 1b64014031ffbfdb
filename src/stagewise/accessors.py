"""The engine's getters and setters, under DeepSpeed's names."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from stagewise.config import Settings
from stagewise.data.feed import Feed
from stagewise.data.position import DataPosition
from stagewise.errors import ConfigError, PipelineError
from stagewise.model.module import PipelineModule
from stagewise.storage.run import Counts
from stagewise.update.updater import Updater


def _kept_in(owner: str, name: str) -> Any:
    """An attribute that scripts read and assign, and that a part of the engine holds."""
    return property(
        lambda self: getattr(getattr(self, owner), name), lambda self, value: setattr(getattr(self, owner), name, value)
    )


class Accessors(nn.Module):
    global_steps: int = _kept_in("_counts", "steps")
    global_samples: int = _kept_in("_counts", "samples")
    skipped_steps: int = _kept_in("_counts", "skipped_steps")
    data_iterator: Any = _kept_in("_data", "iterator")

    def __init__(self, module: PipelineModule, settings: Settings, optimizer: Any, scheduler: Any, loader: Any) -> None:
        super().__init__()
        self.module, self.optimizer, self.lr_scheduler = module, optimizer, scheduler
        self.training_dataloader = loader
        self.micro_batches, self.micro_batch_size = settings.batch.micro_batches, settings.batch.micro_batch_size
        self.grid = self.mpu = grid = module.mpu()
        self.device, self.global_rank = grid.cluster.device, grid.global_rank
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.world_size, self.dp_world_size = grid.world_size, grid.data_parallel_size
        self.stage_id, self.num_stages = grid.stage_id, grid.pipe_parallel_size
        self.is_pipe_parallel, self.is_data_parallel = self.num_stages > 1, grid.data_parallel_size > 1
        self.communication_data_type = torch.float32  # scripts assign it; gradients are summed as they are kept
        self._settings, self._counts, self._data = settings, Counts(), DataPosition(module, loader)
        self._feed = Feed(module, settings.pipeline.labels == "last_stage")
        self._updater = Updater(module, settings)

    def __getattr__(self, name: str) -> Any:
        """As in DeepSpeed, the engine also answers for its module."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "module" and not name.startswith("_") and hasattr(self.module, name):
                return getattr(self.module, name)
            hint = "If it is DeepSpeed's, stagewise does not offer it: see 'Moving from DeepSpeed' in the manual."
            raise AttributeError(f"The engine has no {name!r}. {hint}") from None

    @property
    def loss_scale(self) -> float:
        return self._updater.scaler.state.scale

    def set_dataiterator(self, iterator: Iterator[Any] | None) -> None:
        self.data_iterator = iterator

    def set_dataloader(self, loader: Iterable[Any] | None) -> None:
        self.training_dataloader, self.data_iterator = loader, None if loader is None else iter(loader)

    def set_batch_fn(self, fn: Callable[[Any], Any] | None) -> None:
        """Pass each item of the data through `fn`, which returns (inputs, labels)."""
        self._feed.batch_fn = fn

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of micro-batches in a step."""
        rows = self.micro_batch_size * self.dp_world_size
        if train_batch_size < rows or train_batch_size % rows:
            raise ConfigError(f"The batch size must be a multiple of {rows}, the micro-batch size × the replicas.")
        self.micro_batches = train_batch_size // rows

    def reset_activation_shape(self) -> None:
        """DeepSpeed needs this when shapes change. Here every message describes itself."""

    def set_has_attention_mask(self, value: bool) -> None:
        """DeepSpeed needs this to send a mask. Here any tensor can cross."""

    def is_first_stage(self) -> bool:
        return self.stage_id == 0

    def is_last_stage(self) -> bool:
        """Whether this rank computes the loss."""
        return self.stage_id == self.module._layout.stage_of[-1]

    def get_pipeline_parallel_rank(self) -> int:
        return self.stage_id

    def train_batch_size(self) -> int:
        return self.micro_batch_size * self.micro_batches * self.dp_world_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self.micro_batches

    def gradient_clipping(self) -> float:
        return self._settings.gradient_clipping

    def steps_per_print(self) -> int | None:
        return self._settings.steps_per_print

    def fp16_enabled(self) -> bool:
        return self._settings.precision.weights is torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._settings.precision.weights is torch.bfloat16

    def zero_optimization_stage(self) -> int:
        return self._settings.zero_stage

    def get_lr(self) -> list[float]:
        return [group.get("lr", 0.0) for group in self.optimizer.param_groups] if self.optimizer else []

    def get_global_grad_norm(self) -> float | None:
        """Of the last step's gradient, before clipping."""
        return self._updater.norm

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PipelineError("A pipeline has no forward(), backward() or step(). Use train_batch() or eval_batch().")

    backward = step = forward
