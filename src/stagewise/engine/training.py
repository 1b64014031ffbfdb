"""The phases of one training step, which `train_batch` or another training loop calls in order."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stagewise.engine.losses import Losses, Outcome
from stagewise.engine.parts import EngineParts
from stagewise.errors import OutOfMemory, PipelineError
from stagewise.model.chunk import StepOptions
from stagewise.plan.costs import backlog_for
from stagewise.plan.plan import Plan
from stagewise.runtime.executor import Step

logger = logging.getLogger(__name__)


class TrainingStep:
    """Creating one fetches its micro-batches. Call the next three phases inside `running`."""

    outcome: Outcome  # the averages of the loss and the metrics over all ranks

    def __init__(self, parts: EngineParts, optimizer: Any, plan: Plan, count: int, samples: int) -> None:
        """With automatic micro-batches, `count` is a number of rows. `samples` counts all replicas."""
        self._samples, self._is_finite = samples, False
        self._parts, self._optimizer, self._count, self._has_own_labels = parts, optimizer, count, False
        if parts.automatic is None:
            self._batches, self._has_own_labels = parts.fetcher.fetch("train_batch", parts.data.current(), count)
        else:
            self._count, self._batches = parts.automatic.fetch(parts, plan, count)
        parts.updater.synchronize(optimizer)

    def replan(self, plan: Plan) -> Iterator[Plan]:
        return self._parts.budget.replan(plan, self._batches, self._has_own_labels, self._count)

    @contextlib.contextmanager
    def running(self, plan: Plan) -> Iterator[None]:
        parts, optimizer = self._parts, self._optimizer
        parts.updater.clear_gradients(optimizer)
        parts.updater.follow_offloading(optimizer)
        with parts.budget.watching("train_batch", plan, optimizer, self._batches):
            try:
                with parts.stage.definition.rng.fork_rng(), parts.tracer.step(plan):
                    yield
            except (PipelineError, torch.OutOfMemoryError) as error:
                if not isinstance(error.__cause__ or error, torch.OutOfMemoryError):
                    raise
                raise OutOfMemory(f"{error}\n{parts.budget.memory_advice()}") from error.__cause__ or error
            finally:
                parts.updater.clear_gradients(optimizer)

    def forward_backward(self, plan: Plan) -> None:
        """Run the micro-batches, and sum the gradients over all ranks."""
        parts, stage = self._parts, self._parts.stage
        while True:
            stage.definition.start_step()
            self._losses = Losses(stage.grid, self._count, parts.updater.scaler.state.scale)
            self._run_program(plan)
            stage.grid.comm.begin("the optimizer step")
            norms = parts.updater.sum_gradients(self._optimizer)
            if not stage.definition.must_repeat():
                self.outcome = self._losses.all_reduce(norms)
                return
            parts.updater.clear_gradients(self._optimizer)
            self._buffers.undo()

    def _run_program(self, plan: Plan) -> None:
        stage, updater, losses = self._parts.stage, self._parts.updater, self._losses
        passes = self._count * stage.grid.data_parallel_size

        def conclude(_output: Any, loss: Callable[[], Any]) -> Any:
            root = losses.backward_root(loss())
            stage.definition.after_loss()
            return root

        step = Step(
            (self._parts.progress.steps,),
            training=True,
            options=StepOptions(plan.slices, loss_scale=updater.scaler.state.scale / passes),
            metrics=losses.metrics,
            batches=self._batches,
            has_own_labels=self._has_own_labels,
            conclude=conclude,
            completing=updater.replica_sums.completing if stage.grid.data_parallel_size > 1 else None,
            around_backward=updater.accumulating(),
        )
        self._buffers = self._parts.executor.watch_buffers()
        self._parts.executor.run(plan.programs[stage.id], step, plan.bundle, backlog_for(plan.offload))
        self._buffers.check_shared_buffers()

    def clip(self, limit: float) -> None:
        """Unscale the gradients, and clip their norm unless `limit` is 0."""
        if rescale := self.outcome.rescale:
            self._is_finite = self._parts.updater.clip(self.outcome.sums, rescale, limit, self._parts.progress.steps)

    def optimizer_step(self, scheduler: Any = None) -> bool:
        """Return whether the optimizer stepped."""
        updater, progress, samples = self._parts.updater, self._parts.progress, self._samples
        if not self.outcome.rescale:
            self._buffers.undo()
            return False
        if self._is_finite:
            updater.step(self._optimizer, progress.steps)
            if scheduler is not None:
                scheduler.step()
        else:
            progress.skipped_steps += 1
            self._buffers.undo()
        del self._buffers  # NCCL would not wait for the delayed copy of a buffer that is copied on write
        updater.share_buffers()
        progress.steps, progress.samples, progress.evaluations = progress.steps + 1, progress.samples + samples, 0
        return self._is_finite

    def log(self, get_lr: Callable[[], list[float]]) -> None:
        outcome = self.outcome
        parts, steps, every = self._parts, self._parts.progress.steps, self._parts.settings.steps_per_print
        is_fp16 = parts.settings.precision.weights is torch.float16
        scale = {"loss_scale": parts.updater.scaler.state.scale} if is_fp16 else {}
        parts.monitors.write(
            parts.progress.samples, lambda: {"train_loss": float(outcome.loss), "lr": get_lr()[0], **scale}
        )
        if every and parts.stage.grid.global_rank == 0 and steps % every == 0:
            figures = {"loss": float(outcome.loss), "lr": get_lr()[0], **outcome.metrics}
            logger.info("step %d: %s", steps, " ".join(f"{name} {value:.4g}" for name, value in figures.items()))
