"""The front that joins a model, a plan, the executor and the update."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stagewise.accessors import Accessors
from stagewise.config import Settings
from stagewise.config.section import Section
from stagewise.errors import CheckpointError, ConfigError, EndOfData, OutOfMemory, PipelineError
from stagewise.model.module import PipelineModule
from stagewise.monitors import Monitors
from stagewise.plan.plan import Plan, evaluation
from stagewise.runtime.buffers import BufferWatch
from stagewise.runtime.evaluation import Evaluation
from stagewise.runtime.executor import Executor, Step
from stagewise.runtime.gather import gather_state
from stagewise.runtime.losses import Losses
from stagewise.runtime.runner import Runner
from stagewise.storage.deepspeed.checkpoint import open_deepspeeds
from stagewise.storage.folder import Folder
from stagewise.storage.loading import Loading
from stagewise.storage.opening import open_together
from stagewise.storage.run import Run
from stagewise.storage.saving import Options, Saver
from stagewise.tracing import Trace, Tracer
from stagewise.tuning.budget import BudgetGuard
from stagewise.tuning.planning import Planning


class PipelineEngine(Accessors):
    """Made by `initialize`. Every rank must make the same calls to it, in the same order."""

    def __init__(
        self,
        module: PipelineModule,
        settings: Settings,
        planning: Planning,
        optimizer: Any,
        lr_scheduler: Any,
        loader: Any,
    ) -> None:
        super().__init__(module, settings, optimizer, lr_scheduler, loader)
        grid = self.grid
        self.metrics: dict[str, float] = {}
        self._cluster, self._planning, self._saver = grid.cluster, planning, Saver(grid.cluster)
        self._budget = BudgetGuard(module, planning)
        self._runner = Runner(module, warns=grid.data_parallel_id == grid.get_slice_parallel_rank() == 0)
        self._executor = Executor(grid, module._layout, module._chunks, module._loss, self._runner)
        self._tracer = Tracer(grid, (settings.steps_per_print or 10) if settings.wall_clock_breakdown else None)
        with self._cluster.together("initialize"):
            self._monitors = Monitors(settings.monitors if self.global_rank == 0 else {})
        self._updater.make_copies_equal()
        self._updater.adopt(optimizer)

    @property
    def plan(self) -> Plan:
        return self._planning.plan

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        """Take one optimizer step. Every rank gets the mean loss."""
        with self._cluster.call("train_batch"):
            if self.optimizer is None:
                raise self._cluster.everywhere(
                    ConfigError("train_batch needs an optimizer. Name one in the config, or pass initialize() one.")
                )
            if not torch.is_grad_enabled():
                raise PipelineError("train_batch was called with gradients switched off. Use eval_batch there.")
            if data_iter is not None:
                self.data_iterator = data_iter
            if not self.module.training:
                self.train()
            batches, has_own_labels = self._feed.fetch("train_batch", self._data.current(), self.micro_batches)
            self._updater.synchronize(self.optimizer)
            self._planning.prepare(batches, has_own_labels, self.micro_batches)
            losses = Losses(self.grid, self.micro_batches, self.loss_scale)
            step = Step(
                (self.global_steps,),
                losses.metrics,
                batches,
                has_own_labels,
                conclude=lambda _, loss: losses.share(loss()),
                completing=self._updater.replica_sums.completing if self.is_data_parallel else None,
                around_backward=self._updater.accumulating(),
            )
            self._updater.clear_gradients(self.optimizer)
            with self._budget.watching("train_batch", self.optimizer, batches):
                try:
                    with self.module._streams.borrowed(), self._tracer.step(self.plan):
                        loss = self._train(step, losses)
                except (PipelineError, torch.OutOfMemoryError) as error:
                    if not isinstance(error.__cause__ or error, torch.OutOfMemoryError):
                        raise
                    raise OutOfMemory(f"{error}\n{self._planning.memory_advice()}") from error.__cause__ or error
                finally:
                    self._updater.clear_gradients(self.optimizer)
        self._report(loss)
        return loss

    def _train(self, step: Step, losses: Losses) -> Tensor:
        buffers = BufferWatch(self.module)
        self._executor.run(self.plan.programs[self.stage_id], step, self.plan.bundle)
        buffers.refuse_shared_changes()
        self._cluster.begin("the optimizer step")
        outcome = losses.settle(self._updater.sum_gradients(self.optimizer))
        self.metrics = outcome.metrics
        if not outcome.rescale:
            buffers.undo()
            return outcome.loss
        if not self._updater.step(self.optimizer, outcome.sums, outcome.rescale, self.global_steps):
            self.skipped_steps += 1
            buffers.undo()
        elif self.lr_scheduler is not None:
            self.lr_scheduler.step()
        del buffers  # NCCL would not wait for the delayed copy of a buffer that is copied on write
        self._updater.share_buffers()
        self.global_steps += 1
        self.global_samples += self.train_batch_size()
        self._counts.evaluations = 0
        return outcome.loss

    def _report(self, loss: Tensor) -> None:
        scale = {"loss_scale": self.loss_scale} if self.fp16_enabled() else {}
        self._monitors.write(self.global_samples, lambda: {"train_loss": float(loss), "lr": self.get_lr()[0], **scale})
        every = self._settings.steps_per_print
        if every and self.global_rank == 0 and self.global_steps % every == 0:
            figures = {"loss": float(loss), "lr": self.get_lr()[0], **self.metrics}
            print(f"step {self.global_steps}:", *(f"{name} {value:.4g}" for name, value in figures.items()), flush=True)

    def eval_batch(
        self,
        data_iter: Iterator[Any] | None,
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
    ) -> Any:
        """Run micro-batches forward in evaluation mode. By default every rank gets the mean loss."""
        showing = self.module._showing_outputs() if return_logits or not compute_loss else contextlib.nullcontext()
        with self._cluster.call("eval_batch"), torch.no_grad(), self._evaluating(), showing as shown:
            options = Section({"reduce_output": reduce_output, "num_micro_batches": num_micro_batches})
            with self._cluster.together("eval_batch"):
                averages = options.one_of("reduce_output", "", ("avg",)) == "avg"
                count = options.integer("num_micro_batches", self.micro_batches, minimum=1)
            self._cluster.require_agreement(
                {"eval_batch's options": str((bool(compute_loss), averages, bool(bcast_loss)))}
            )
            self._updater.synchronize(self.optimizer)
            averages = averages and (compute_loss or self.module._averages_outputs)
            losses = Losses(self.grid, count)
            results = Evaluation(losses, compute_loss, averages, shown)
            key = "evaluation", self.global_steps, self._counts.evaluations
            step = Step(key, losses.metrics, (), False, results.conclude)
            portion = self._budget.evaluation_portion(count)
            for first in range(0, count, portion):
                self._evaluate(step, data_iter, range(first, min(first + portion, count)), count, compute_loss)
            self._counts.evaluations += 1
            outcome = losses.settle()
            self.metrics = outcome.metrics

            if compute_loss:
                self._monitors.write(self.global_samples, lambda: {"eval_loss": float(outcome.loss)})
            result: Any = None
            if not compute_loss:
                result = results.outputs(self.grid) if self.is_last_stage() else None
            elif bcast_loss or self.is_last_stage():
                source = self.grid.pp_group[self.plan.layout.stage_of[-1]] if bcast_loss else None
                result = outcome.loss if averages else results.each_loss(self.grid, source)
            return (result, results.last_output) if return_logits else result

    def _evaluate(self, step: Step, data: Iterator[Any] | None, numbers: range, count: int, needs_labels: bool) -> None:
        """Some of an evaluation's `count` micro-batches. Each keeps its number, and so its random stream."""
        try:
            batches, has_own_labels = self._feed.fetch("eval_batch", data, len(numbers), needs_labels=needs_labels)
        except EndOfData as error:
            if len(numbers) < count:
                error.args = (f"{error} Before those, eval_batch had read {numbers.start} of its {count}.",)
            raise
        self._budget.check_evaluation(self.optimizer, batches)
        program = evaluation(self.plan.layout, len(numbers))[self.stage_id]
        program = tuple(action._replace(micro_batch=numbers[action.micro_batch]) for action in program)
        step = dataclasses.replace(step, batches=batches[:1] * numbers.start + batches, has_own_labels=has_own_labels)
        with self._budget.watching("eval_batch", self.optimizer, batches), self.module._streams.borrowed():
            self._executor.run(program, step)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Each module gets its own mode back, so one that the user keeps in evaluation mode stays there."""
        modes = [(module, module.training) for module in self.module.modules()]
        self.module.eval()
        try:
            yield
        finally:
            self.module.train(modes[0][1])  # for modules that do more in train() than set the flag
            for module, training in modes:
                module.training = training

    def trace(self, path: str | os.PathLike[str]) -> Trace:
        """For a `with` on all ranks: record the steps inside it in one Chrome trace, and print a verdict."""
        return Trace(self._tracer, Path(path))

    def full_state_dict(self) -> dict[str, Any] | None:
        """Rank 0 gets a copy of the whole model's state on the CPU. The other ranks get None."""
        with self._cluster.call("full_state_dict"):
            self._cluster.meet("full_state_dict")
            self._updater.synchronize(self.optimizer)
            return gather_state(self.module, self._executor.wire)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a split model, or its adapter, for Transformers or PEFT to load."""
        with self._checkpointing("save_pretrained"):
            self.module._save_pretrained(folder, functools.partial(gather_state, self.module, self._executor.wire))

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        keep: int | None = None,
        background: bool = False,
    ) -> bool:
        """Save all that a run needs to go on. `keep` removes all but the newest so many tags."""
        with self._checkpointing("save_checkpoint") as run:
            if not self._budget.allows_background_save(self.optimizer) and background:
                background = False
                if self.global_rank == 0:
                    print("stagewise: saving in the foreground, since a copy would not fit the budget", flush=True)
            options = Options(bool(save_latest), bool(exclude_frozen_parameters), keep, bool(background))
            tag = f"global_step{self.global_steps}" if tag is None else tag
            self._saver.save(run, save_dir, tag, client_state or {}, options)
        return True

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: None = None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Return the manifest's path and the client state, or (None, None) if nothing was ever saved there."""
        with self._checkpointing("load_checkpoint") as run:
            if custom_load_fn is not None:
                raise CheckpointError("A pipeline takes no custom_load_fn. Change the weights after loading them.")
            wanted = load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only
            self._cluster.require_agreement(
                {"the checkpoint's tag": str(tag), "what to load": str([*map(bool, wanted)])}
            )
            if (found := open_together(self._cluster, Folder(load_dir), tag)) is None:
                return None, None
            with_optimizer = load_optimizer_states and not load_module_only
            saved = open_deepspeeds(found, run, with_optimizer) if isinstance(found, Path) else found
            client_state = Loading(run, saved).load(*wanted)
            self.module.mark_updated()
            return str(saved.path), client_state

    def wait_for_checkpoint(self) -> None:
        """Return once a save in the background is complete, or raise its failure."""
        self._saver.wait()

    @contextlib.contextmanager
    def _checkpointing(self, call: str) -> Iterator[Run]:
        with self._cluster.call(call):
            self._cluster.meet(call)
            self._updater.synchronize(self.optimizer)
            try:
                self._saver.wait()
                yield Run(self.module, self.optimizer, self.lr_scheduler, self._updater, self._counts, self._data)
            except CheckpointError as error:
                raise self._cluster.everywhere(error) from error.__cause__

    def destroy(self) -> None:
        """Free the process groups and the watchdog of this engine and its module."""
        try:
            self._saver.wait()
        finally:
            self._cluster.close()
