"""The engine's public methods. Each checks its arguments and hands the work to the engine's parts."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from stagewise.checkpointer.deepspeed.checkpoint import open_deepspeed
from stagewise.checkpointer.directory import CheckpointDirectory
from stagewise.checkpointer.gather import gather_state
from stagewise.checkpointer.loading import CheckpointLoader
from stagewise.checkpointer.opening import open_on_all_ranks
from stagewise.checkpointer.saving import Options
from stagewise.checkpointer.train_state import TrainState
from stagewise.config.section import Section
from stagewise.engine.evaluation import Evaluation, evaluation_mode
from stagewise.engine.generation import generate
from stagewise.engine.parts import EngineParts
from stagewise.engine.timing import StepTimer
from stagewise.engine.training import TrainingStep
from stagewise.errors import CheckpointError, ConfigError, PipelineError
from stagewise.model.module import PipelineModule
from stagewise.plan.plan import Plan
from stagewise.reporting.tracing import Trace

logger = logging.getLogger(__name__)


class PipelineEngine(nn.Module):
    """Trains, evaluates and saves a `PipelineModule`. `initialize` creates it.

    Every rank must make the same calls to it, in the same order.

    Attributes:
        module: The `PipelineModule`.
        lr_scheduler: Stepped after each update. It may be assigned.
        metrics: The averages of the values passed to `report` in the last step or evaluation.
        grid: This rank's coordinates and process groups.
    """

    def __init__(
        self, module: PipelineModule, parts: EngineParts, plan: Plan, optimizer: Any, lr_scheduler: Any
    ) -> None:
        super().__init__()
        self.module, self._optimizer, self.lr_scheduler = module, optimizer, lr_scheduler
        self.training_dataloader, batch = parts.data.iterator, parts.settings.batch
        self.micro_batches, self.micro_batch_size = batch.micro_batches, batch.micro_batch_size
        self.grid = self.mpu = grid = module.mpu()
        self.device, self.global_rank = grid.comm.device, grid.global_rank
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.world_size, self.dp_world_size = grid.world_size, grid.data_parallel_size
        self.stage_id, self.num_stages = grid.stage_id, grid.pipe_parallel_size
        self.is_pipe_parallel, self.is_data_parallel = self.num_stages > 1, grid.data_parallel_size > 1
        self.communication_data_type = torch.float32  # scripts assign it; gradients are summed as they are kept
        self.metrics: dict[str, float] = {}
        self._parts, self._plan, self._comm = parts, plan, grid.comm
        self._timer = StepTimer(grid.comm)

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        """Run one step's forward and backward passes, then step the optimizer and the LR scheduler.

        Args:
            data_iter: Yields this replica's micro-batches as `(inputs, labels)`, and is kept for later calls. By
                default, the last iterator or `training_data`.

        Returns:
            The step's mean loss, on every rank.

        Raises:
            EndOfData: If any replica's data ends. The step then changes nothing.
            PipelineError: If a layer, the loss or the loader raises, or another rank fails.
            ConfigError: If there is no optimizer or no data.
        """
        with self._comm.call("train_batch"):
            if self._optimizer is None:
                raise self._comm.mark_collective(
                    ConfigError("train_batch needs an optimizer. Name one in the config, or pass initialize() one.")
                )
            if not torch.is_grad_enabled():
                raise PipelineError("train_batch was called with gradients switched off. Use eval_batch there.")
            if data_iter is not None:
                self.data_iterator = data_iter
            if not self.module.training:
                self.train()
            with self.stepping() as step:
                step.clip(self.gradient_clipping())
                step.optimizer_step(self.lr_scheduler)
        step.log(self.get_lr)
        return step.outcome.loss

    def stepping(self) -> contextlib.AbstractContextManager[TrainingStep]:
        """Internal: run a step's forward and backward passes. The caller clips the gradients and steps."""
        # The data is fetched here, since a generator would turn `EndOfData` into a RuntimeError.
        step = TrainingStep(self._parts, self._optimizer, self._plan, self.micro_batches, self.train_batch_size())
        return self._running(step)

    @contextlib.contextmanager
    def _running(self, step: TrainingStep) -> Iterator[TrainingStep]:
        for plan in step.replan(self._plan):
            self._plan = plan
        with self._timer.timing(self._plan), step.running(self._plan):
            step.forward_backward(self._plan)
            self.metrics = step.outcome.metrics
            yield step

    def eval_batch(
        self,
        data_iter: Iterator[Any] | None,
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
    ) -> Any:
        """Run micro-batches forward, in evaluation mode and without gradients.

        Args:
            data_iter: Yields this replica's micro-batches.
            return_logits: Whether to return `(result, outputs of the last micro-batch)`.
            compute_loss: If false, the last stage returns the model's outputs and the others return None.
            reduce_output: `"avg"` averages over micro-batches and replicas. None gives a list for this replica.
            bcast_loss: If false, only the last stage returns the loss.
            num_micro_batches: Number that each replica reads. By default, as many as in a training step.

        Returns:
            By default, the mean loss, on every rank.

        Raises:
            EndOfData: If any replica's data ends.
            PipelineError: If a layer, the loss or the loader raises, or another rank fails.
        """
        with self._comm.call("eval_batch"), torch.no_grad(), evaluation_mode(self.module):
            options = Section({"reduce_output": reduce_output, "num_micro_batches": num_micro_batches})
            with self._comm.propagate_errors("eval_batch"):
                averages = options.one_of("reduce_output", "", ("avg",)) == "avg"
                count = options.integer("num_micro_batches", self.micro_batches, minimum=1)
            self._comm.require_agreement(
                {"eval_batch's options": str((bool(compute_loss), averages, bool(bcast_loss)))}
            )
            self.synchronize_weights()
            run = Evaluation(self._parts, count, compute_loss, averages, return_logits)
            outcome = run.run(self._plan, self._optimizer, data_iter)
            self.metrics, result = outcome.metrics, run.result(outcome, bcast_loss)
            return (result, run.last_output) if return_logits else result

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model's own `generate` through the stages, each of which keeps its part of the key-value cache.

        All ranks must call this. The stages of a pipeline must pass the same arguments; replicas may pass others.

        Args:
            *args: Passed to `generate`. Tensors are moved to this rank's device.
            **kwargs: Passed to `generate`, such as `input_ids`, `attention_mask` and `max_new_tokens`.

        Returns:
            The result of `generate`, on every rank. Sampling uses the random numbers of rank 0.

        Raises:
            ConfigError: If the model has no `generate`.
            PipelineError: If `generate` raises, or the stages' inputs differ. Training can continue afterwards.

        Example:
            >>> tokens = engine.generate(**tokenizer(["To be"], return_tensors="pt"), max_new_tokens=20)
        """
        with self._comm.call("generate"), evaluation_mode(self.module):
            self._comm.check_same_call("generate")
            self.synchronize_weights()
            return generate(self._parts.stage, args, kwargs)

    def synchronize_weights(self) -> None:
        """Internal: copy what the script has written to a weight to its tied and master copies."""
        self._parts.updater.synchronize(self._optimizer)

    def trace(self, path: str | os.PathLike[str]) -> Trace:
        """Record the training steps inside a `with` block, on all ranks, in one Chrome trace.

        Args:
            path: File that rank 0 writes.

        Returns:
            A context manager. Afterwards, its `verdict` names the slowest stage and the idle time.
        """
        return Trace(self._parts.tracer, Path(path))

    def full_state_dict(self) -> dict[str, Any] | None:
        """Gather the whole model's state dict. All ranks must call this.

        Returns:
            A copy on the CPU on rank 0, and None on the other ranks.
        """
        with self._comm.call("full_state_dict"):
            self._comm.check_same_call("full_state_dict")
            self.synchronize_weights()
            return gather_state(self._parts.stage, self._parts.executor.p2p)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Save a model from `split` or `from_pretrained` as safetensors files, in the form that its library loads.

        Args:
            folder: Directory that all ranks can write to.

        Raises:
            CheckpointError: If the files cannot be written.
            ConfigError: If the model is a list of layers.
        """
        with self._checkpointing("save_pretrained") as (stage, *_):
            gather = functools.partial(gather_state, stage, self._parts.executor.p2p)
            stage.definition.save_pretrained(stage, folder, gather)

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
        """Save the weights, the optimizer, the LR scheduler and the position in the data.

        Args:
            save_dir: Directory that all ranks can write to.
            tag: Name of the checkpoint's subdirectory. By default, `global_step` and the step's number.
            client_state: Tensors and plain values to save with it.
            save_latest: Whether to make this the checkpoint that is loaded by default.
            exclude_frozen_parameters: Whether to leave out parameters that do not require gradients.
            keep: If given, all but this many of the newest checkpoints are removed.
            background: Whether to write the files while training continues.

        Returns:
            True.

        Raises:
            CheckpointError: If saving fails. Earlier checkpoints stay intact.
        """
        with self._checkpointing("save_checkpoint") as run:
            if not self._parts.budget.allows_background_save(self._plan, self._optimizer) and background:
                background = False
                if self.global_rank == 0:
                    logger.info("stagewise: saving in the foreground, since a copy would not fit the budget")
            options = Options(bool(save_latest), bool(exclude_frozen_parameters), keep, bool(background))
            tag = f"global_step{self.global_steps}" if tag is None else tag
            self._parts.saver.save(run, functools.partial(self._directory, save_dir), tag, client_state or {}, options)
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
        """Load a checkpoint, which may have been saved with other numbers of stages, replicas or shards.

        Args:
            load_dir: Directory that was given to `save_checkpoint`.
            tag: Checkpoint to load. By default, the latest.
            load_module_strict: Whether missing and unexpected keys are errors.
            load_optimizer_states: Whether to load the optimizer's state.
            load_lr_scheduler_states: Whether to load the LR scheduler's state.
            load_module_only: Whether to load nothing but the model.
            custom_load_fn: Not supported; it must be None.

        Returns:
            The manifest's path and the client state, or `(None, None)` if the directory has no checkpoint.

        Raises:
            CheckpointError: If the checkpoint is damaged or does not match the job. Nothing is loaded then.
        """
        with self._checkpointing("load_checkpoint") as run:
            if custom_load_fn is not None:
                raise CheckpointError("A pipeline takes no custom_load_fn. Change the weights after loading them.")
            wanted = load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only
            self._comm.require_agreement({"the checkpoint's tag": str(tag), "what to load": str([*map(bool, wanted)])})
            if (found := open_on_all_ranks(self._comm, CheckpointDirectory(load_dir), tag)) is None:
                return None, None
            with_optimizer = load_optimizer_states and not load_module_only
            saved = (
                open_deepspeed(found, run, with_optimizer, self.train_batch_size())
                if isinstance(found, Path)
                else found
            )
            client_state = CheckpointLoader(run, saved).load(*wanted)
            self.module.mark_updated()
            return str(saved.path), client_state

    def _directory(self, path: str | os.PathLike[str]) -> CheckpointDirectory:
        return CheckpointDirectory(path)

    def wait_for_checkpoint(self) -> None:
        """Wait for a background save to finish.

        Raises:
            CheckpointError: If it failed.
        """
        self._parts.saver.wait()

    @contextlib.contextmanager
    def _checkpointing(self, call: str) -> Iterator[TrainState]:
        with self._comm.call(call):
            self._comm.check_same_call(call)
            self.synchronize_weights()
            try:
                parts = self._parts
                parts.saver.wait()
                yield TrainState(
                    parts.stage, self._optimizer, self.lr_scheduler, parts.updater, parts.progress, parts.data
                )
            except CheckpointError as error:
                raise self._comm.mark_collective(error) from error.__cause__

    def destroy(self) -> None:
        """Free the process groups and the watchdog of this engine and its module."""
        try:
            self._parts.saver.wait()
        finally:
            self._comm.close()

    @property
    def optimizer(self) -> Any:
        """The optimizer of this rank's parameters. It may be assigned."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, value: Any) -> None:
        self._optimizer = value

    @property
    def plan(self) -> Plan:
        """The current plan. It prints as a table, and has `save(path)`."""
        return self._timer.corrected(self._plan)

    @property
    def global_steps(self) -> int:
        """The number of steps so far, skipped ones included."""
        return self._parts.progress.steps

    @global_steps.setter
    def global_steps(self, value: int) -> None:
        self._parts.progress.steps = value

    @property
    def global_samples(self) -> int:
        """The number of samples so far."""
        return self._parts.progress.samples

    @global_samples.setter
    def global_samples(self, value: int) -> None:
        self._parts.progress.samples = value

    @property
    def skipped_steps(self) -> int:
        """The number of steps whose gradient was not finite."""
        return self._parts.progress.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, value: int) -> None:
        self._parts.progress.skipped_steps = value

    @property
    def data_iterator(self) -> Any:
        """The iterator that `train_batch` uses by default."""
        return self._parts.data.iterator

    @data_iterator.setter
    def data_iterator(self, value: Any) -> None:
        self._parts.data.iterator = value

    def __getattr__(self, name: str) -> Any:
        """As in DeepSpeed, the module's attributes are available on the engine."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "module" and not name.startswith("_") and hasattr(self.module, name):
                return getattr(self.module, name)
            hint = "If it is DeepSpeed's, stagewise does not offer it: see 'Moving from DeepSpeed' in the manual."
            raise AttributeError(f"The engine has no {name!r}. {hint}") from None

    @property
    def loss_scale(self) -> float:
        """The factor by which the loss is multiplied in fp16."""
        return self._parts.updater.scaler.state.scale

    def set_dataiterator(self, iterator: Iterator[Any] | None) -> None:
        """Set the data that `train_batch` uses by default.

        Args:
            iterator: Yields this replica's micro-batches.
        """
        self.data_iterator = iterator

    def set_dataloader(self, loader: Iterable[Any] | None) -> None:
        """Set the data that `train_batch` uses by default.

        Args:
            loader: An iterable of this replica's micro-batches.
        """
        self.training_dataloader, self.data_iterator = loader, None if loader is None else iter(loader)

    def set_batch_fn(self, fn: Callable[[Any], Any] | None) -> None:
        """Transform each item of the data.

        Args:
            fn: Takes an item, and returns `(inputs, labels)`.
        """
        self._parts.fetcher.batch_fn = fn

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of micro-batches in a step.

        Args:
            train_batch_size: Samples in a step, over all replicas.

        Raises:
            ConfigError: If it is not a multiple of the micro-batch size times the number of replicas.
        """
        rows = self.micro_batch_size * self.dp_world_size
        if train_batch_size < rows or train_batch_size % rows:
            raise ConfigError(f"The batch size must be a multiple of {rows}, the micro-batch size × the replicas.")
        self.micro_batches = train_batch_size // rows

    def reset_activation_shape(self) -> None:
        """Do nothing. DeepSpeed needs this call when shapes change; here they always may."""

    def set_has_attention_mask(self, value: bool) -> None:
        """Do nothing. DeepSpeed needs this call to send a mask; here any tensor can be sent."""

    def is_first_stage(self) -> bool:
        """Return whether this rank reads the inputs."""
        return self.stage_id == 0

    def is_last_stage(self) -> bool:
        """Return whether this rank computes the loss."""
        return self.stage_id == self.plan.layout.stage_of[-1]

    def get_pipeline_parallel_rank(self) -> int:
        """Return this rank's stage."""
        return self.stage_id

    def train_batch_size(self) -> int:
        """Return the number of samples in a step, over all replicas."""
        return self.micro_batch_size * self.micro_batches * self.dp_world_size

    def train_micro_batch_size_per_gpu(self) -> int:
        """Return the number of samples in a micro-batch."""
        return self.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        """Return the number of micro-batches in a step, on each replica."""
        return self.micro_batches

    def gradient_clipping(self) -> float:
        """Return the largest gradient norm, or 0 if gradients are not clipped."""
        return self._parts.settings.gradient_clipping

    def steps_per_print(self) -> int | None:
        """Return the number of steps between progress messages."""
        return self._parts.settings.steps_per_print

    def fp16_enabled(self) -> bool:
        """Return whether the weights are in fp16."""
        return self._parts.settings.precision.weights is torch.float16

    def bfloat16_enabled(self) -> bool:
        """Return whether the weights are in bf16."""
        return self._parts.settings.precision.weights is torch.bfloat16

    def zero_optimization_stage(self) -> int:
        """Return the ZeRO stage, 0 or 1."""
        return self._parts.settings.zero_stage

    def get_lr(self) -> list[float]:
        """Return each parameter group's learning rate."""
        return [group.get("lr", 0.0) for group in self._optimizer.param_groups] if self._optimizer else []

    def get_global_grad_norm(self) -> float | None:
        """Return the norm of the last step's gradient, before clipping."""
        return self._parts.updater.norm

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PipelineError("A pipeline has no forward(), backward() or step(). Use train_batch() or eval_batch().")

    backward = step = forward
