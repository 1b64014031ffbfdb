"""The methods of `transformers.Trainer` that a pipeline overrides. Its loop, callbacks and logging stay as they are."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from stagewise.engine.engine import PipelineEngine
from stagewise.errors import CheckpointError
from stagewise.trainers.accelerator import PipelineAccelerator
from stagewise.trainers.options import Options, check_accelerator, check_arguments
from stagewise.trainers.pipeline import Pipeline, first_batch
from stagewise.utils.averages import MeanAccumulator

if TYPE_CHECKING:
    from transformers import Trainer as Base
else:
    Base = object  # the trainer comes next in the method resolution order

STATE = "stagewise"  # the tag, within a trainer's checkpoint, of the optimizer's and the scheduler's state


class Adapter(Base):  # type: ignore[misc]
    pipeline_options: ClassVar[Options]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = next((each for each in (*args, *kwargs.values()) if hasattr(each, "accelerator_config")), None)
        self._pipeline, self._reported = Pipeline(self, self.pipeline_options), dict[str, MeanAccumulator]()
        if given is not None:
            check_arguments(given)
            if hasattr(given, "model_init_kwargs") and isinstance(kwargs.get("model", args and args[0]), str):
                given.model_init_kwargs = {"device_map": None} | (given.model_init_kwargs or {})  # load on the host
        super().__init__(*args, **kwargs)
        self._pipeline.intercept(self.model)

    @property
    def engine(self) -> PipelineEngine:
        """The pipeline's engine. If the model is not split yet, all ranks must read this together."""
        return self._pipeline.engine()

    def create_accelerator_and_postprocess(self) -> None:
        args, device = self.args, self._pipeline.grid.comm.device
        check_arguments(args)
        if device.type == "cpu" and not args.use_cpu and dist.get_world_size() > 1:
            args.use_cpu = True  # otherwise Accelerate takes each rank for a job of its own
            args.__dict__.pop("_setup_devices", None)
        _ = args.device
        args._n_gpu, args.accelerator_config.dispatch_batches = min(args.n_gpu, 1), False
        super().create_accelerator_and_postprocess()
        check_accelerator(self.accelerator, device.type)
        self.accelerator.__class__ = PipelineAccelerator
        self.accelerator.pipeline, self.accelerator.scaler = self._pipeline, None  # the engine scales the loss
        gather: Any = self.accelerator.gather_for_metrics
        self.gather_function = functools.partial(gather, use_gather_object=args.eval_use_gather_object)

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """Each stage moves its own layers."""

    def is_world_process_zero(self) -> bool:
        return self.accelerator.is_main_process

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._train_batch_size * args.gradient_accumulation_steps * self.accelerator.num_processes

    def floating_point_ops(self, inputs: Any) -> int:
        """The trainer adds these up over all ranks."""
        grid = self._pipeline.grid
        return 0 if grid.stage_id or grid.get_slice_parallel_rank() else super().floating_point_ops(inputs)

    def _has_mixed_mesh_grads(self, model: Any) -> bool:
        return False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._pipeline.training():
            return super().train(*args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._pipeline.intercept(self.model)
        prepared = super()._prepare_for_training(*args, **kwargs)
        self._pipeline.start_training()
        return prepared

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """Record a micro-batch. After a step's last one, run them all and return the sum of their losses."""
        self.record_step(*args, **kwargs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        loss, logs = self._pipeline.forward_backward()
        for call in logs:
            super().log(*call[0], **call[1])
        for name, value in self.engine.metrics.items():
            self._reported.setdefault(name, MeanAccumulator()).add(value, name)
        return loss.to(self.args.device)

    def record_step(self, *args: Any, **kwargs: Any) -> None:
        """Internal: run the trainer's own `training_step` up to its backward pass."""
        with self._pipeline.recorder.recording():
            super().training_step(*args, **kwargs)

    def log(self, *args: Any, **kwargs: Any) -> None:
        if self._pipeline.loss.is_running:
            return self._pipeline.loss.log_later(args, kwargs)
        if args and "loss" in args[0]:
            args[0].update({name: sum(each.totals) / len(each.totals) for name, each in self._reported.items()})
            self._reported.clear()
        return super().log(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        def example() -> dict[str, Any]:
            inputs = self._prepare_inputs(first_batch(dataloader))
            has_labels = all(inputs.get(name) is not None for name in self.label_names)
            return {"args": (inputs,), "kwargs": {}, "weight": 1.0, "index": 0, "has_labels": has_labels}

        self._pipeline.engine(example if self.train_dataset is None else None)
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._pipeline.inference("prediction_step") as spmd:
            # A collator may draw random numbers, and so give each stage other inputs.
            inputs = spmd.broadcast("the inputs", self._prepare_input(inputs))
            return super().prediction_step(model, inputs, *args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self._pipeline.is_split:
            return super()._save(output_dir, state_dict)
        self.engine.save_pretrained(folder := output_dir or self.args.output_dir)
        with self.engine.grid.comm.propagate_errors("save_model"):
            if self.args.should_save:
                if (processor := self.processing_class or getattr(self.data_collator, "tokenizer", None)) is not None:
                    processor.save_pretrained(folder)
                torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))
        return None

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with _listing_placeholders(self.model):
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with _listing_placeholders(self.model):
            super()._load_best_model()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.engine.lr_scheduler = self.lr_scheduler
        self.engine.save_checkpoint(output_dir, STATE, save_latest=False, exclude_frozen_parameters=True)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if Path(checkpoint, STATE).is_dir():
            self._pipeline.start_training()
            self.engine.lr_scheduler = self.lr_scheduler
            self.engine.load_checkpoint(checkpoint, STATE)
        elif Path(checkpoint, OPTIMIZER_NAME).is_file():  # of a trainer without a pipeline
            if self._pipeline.is_split:
                raise CheckpointError(f"{checkpoint} was saved without a pipeline. Resume from it with a new trainer.")
            for owner, name in ((self.optimizer, OPTIMIZER_NAME), (self.lr_scheduler, SCHEDULER_NAME)):
                owner.load_state_dict(torch.load(Path(checkpoint, name), map_location="cpu", weights_only=True))


@contextlib.contextmanager
def _listing_placeholders(model: Any) -> Iterator[None]:
    """The trainer's loaders read the keys of the state dict. Other stages' weights ignore the writes that follow."""
    vars(model)["state_dict"] = functools.partial(model.state_dict, keep_vars=True)
    try:
        yield
    finally:
        del vars(model)["state_dict"]
