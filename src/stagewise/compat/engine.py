"""DeepSpeed's engine and `initialize`, where they differ from stagewise's own."""

import functools
import inspect
import os
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from torch import Tensor

import stagewise
from stagewise.checkpointer.directory import CheckpointDirectory
from stagewise.compat import optimizer as wrappers
from stagewise.compat import patches
from stagewise.compat.checkpointing import TRACKER
from stagewise.compat.layer_files import LayerFileDirectory
from stagewise.compat.module import PipelineModule
from stagewise.engine.initialize import resolve_config, resolve_optimizer
from stagewise.errors import ConfigError
from stagewise.model.definition import ModelDefinition
from stagewise.optim.optimizers import check_supports_sharding


@patches.guarded(
    patches.ENGINE_HOOKS, "_INSTRUCTION_MAP", "__init__", "_configure_optimizer", "forward", "backward", "step"
)
class PipelineEngine(stagewise.PipelineEngine):
    _INSTRUCTION_MAP: ClassVar[dict[Any, Any]] = {}

    def __init__(self, *_: Any, **__: Any) -> None:
        overridden = ", ".join(patches.patches_of(type(self))) or "DeepSpeed's internals"
        raise ConfigError(
            f"{type(self).__name__} cannot be built directly, since stagewise has no {overridden}. Call "
            "deepspeed.initialize, and use pipeline.schedule and stagewise.report in place of an engine of your own."
        )

    def _adopt(self, config: Any) -> None:
        self._wrapper: Any = None
        self._is_applied = self._has_overflowed = False
        self.agg_train_loss: Tensor | None = None
        self.agg_additional_losses: dict[str, Tensor] | None = None
        if isinstance(module := self.module, PipelineModule):
            self.config = config
            self._interval = self._parts.settings.pipeline.activation_checkpoint_interval
            self._interval = module.activation_checkpoint_interval = (
                self._interval or module.activation_checkpoint_interval
            )

    @property
    def optimizer(self) -> Any:
        settings = self._parts.settings
        if self._optimizer is None or not (settings.zero_stage or settings.precision.weights):
            return self._optimizer
        if self._wrapper is None or self._wrapper.optimizer is not self._optimizer:
            self._wrapper = wrappers.wrap(self._optimizer, self)
        return self._wrapper

    @optimizer.setter
    def optimizer(self, value: Any) -> None:
        self._optimizer = value.optimizer if value is not None and value is self._wrapper else value

    @property
    def basic_optimizer(self) -> Any:
        return self._optimizer

    def _configure_optimizer(self, client_optimizer: Any, model_parameters: Iterable[Any] | None) -> None:
        with self._comm.call("_configure_optimizer"):
            with self._comm.propagate_errors("_configure_optimizer"):
                self.optimizer = resolve_optimizer(
                    client_optimizer, self.module, model_parameters, self._parts.settings
                )
                check_supports_sharding(self._optimizer, self._parts.stage.parameter_index)
            self._parts.updater.adopt(self._optimizer)

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        module, steps, skipped = self.module, self.global_steps, self.skipped_steps
        patches.check(self, module)
        if isinstance(module, PipelineModule):
            module.train()
            if module.activation_checkpoint_interval != self._interval:
                self._interval = module.activation_checkpoint_interval
                self._parts.budget.follow_interval()
        with TRACKER.replaying():
            self.agg_train_loss = loss = super().train_batch(data_iter)
        self._has_overflowed = self.skipped_steps > skipped
        self._is_applied = self.global_steps > steps and not self._has_overflowed
        if isinstance(module, PipelineModule) and (module.get_additional_losses() is not None or self.metrics):
            self.agg_additional_losses = {name: loss.new_full((), value) for name, value in self.metrics.items()}
        return loss

    @functools.wraps(stagewise.PipelineEngine.eval_batch)
    def eval_batch(self, *args: Any, **kwargs: Any) -> Any:
        patches.check(self, self.module)
        return super().eval_batch(*args, **kwargs)

    def _checkpointing(self, call: str) -> Any:
        patches.check(self, self.module)
        return super()._checkpointing(call)

    def _directory(self, path: str | os.PathLike[str]) -> CheckpointDirectory:
        is_list = isinstance(self.module, PipelineModule) or type(self.module.pipeline_definition) is ModelDefinition
        return LayerFileDirectory(path) if is_list else super()._directory(path)

    def get_additional_losses(self) -> dict[str, Tensor] | None:
        return self.agg_additional_losses

    def was_step_applied(self) -> bool:
        return self._is_applied

    def has_overflowed(self) -> bool:
        return self._has_overflowed

    def wall_clock_breakdown(self) -> bool:
        return self._parts.settings.wall_clock_breakdown

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_partition_weights(self) -> bool:
        return False

    zero_optimization_partition_gradients = zero_optimization_partition_weights


_PUBLIC = {name: getattr(PipelineEngine, name) for name in ("load_checkpoint", "save_checkpoint")}


@functools.wraps(stagewise.initialize)
def initialize(*args: Any, **kwargs: Any) -> tuple[Any, Any, Any, Any]:
    given = inspect.signature(stagewise.initialize).bind(*args, **kwargs).arguments
    # A project's copy of one of these calls DeepSpeed's private methods, so it too can be waived.
    for name in _PUBLIC.keys() & {name.rpartition(".")[2] for name in patches.waived()}:
        if getattr(PipelineEngine, name) is not _PUBLIC[name]:
            setattr(PipelineEngine, name, _PUBLIC[name])
            patches.warn_of_waived([f"PipelineEngine.{name}"])
    patches.check(PipelineEngine, model if isinstance(model := given.get("model"), PipelineModule) else PipelineModule)
    engine: Any
    engine, _, loader, scheduler = stagewise.initialize(*args, **kwargs)
    engine.__class__ = PipelineEngine
    engine._adopt(resolve_config(*map(given.get, ("args", "config", "config_params"))))
    return engine, engine.optimizer, loader, scheduler
