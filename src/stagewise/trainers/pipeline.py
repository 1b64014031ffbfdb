"""The engine of one trainer. The model is split when it is first needed, which is usually in the first step."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.api import split
from stagewise.distributed.broadcast import Broadcaster
from stagewise.distributed.grid import PipelineParallelGrid
from stagewise.distributed.init import init_distributed
from stagewise.engine.engine import PipelineEngine
from stagewise.engine.initialize import initialize
from stagewise.engine.training import TrainingStep
from stagewise.errors import ConfigError
from stagewise.huggingface.general import WithAuxiliaries
from stagewise.huggingface.preparing import prepare
from stagewise.model.module import default_topology
from stagewise.splitting.replay.absent import is_absent
from stagewise.splitting.spmd import Spmd
from stagewise.trainers.deferred import Recorder
from stagewise.trainers.loss import TrainerLoss
from stagewise.trainers.options import Options
from stagewise.utils.rng import RNG

_WRAPPED = "_stagewise_wrapped"


class Pipeline:
    def __init__(self, trainer: Any, options: Options) -> None:
        init_distributed()
        self._trainer, self._options = trainer, options
        # The trainer's loader needs the replica's number before the split.
        self.grid = PipelineParallelGrid(
            options.split_arguments.get("topology") or default_topology(options.num_stages)
        )
        self.recorder, self.loss = Recorder(trainer), TrainerLoss(trainer)
        self._engine: PipelineEngine | None = None
        self._model: nn.Module | None = None  # that was split
        self._step: TrainingStep | None = None
        self._is_clipped = self._is_splitting = False
        self._open_step = contextlib.ExitStack()

    @property
    def is_split(self) -> bool:
        """`model_init` gives the trainer a new model for each run."""
        return self._model is self._trainer.model

    def engine(self, example: Callable[[], Any] | None = None) -> PipelineEngine:
        """Return the engine, after splitting the model if necessary. All ranks must call this."""
        if self._engine is None or not self.is_split:
            with RNG(0, self.grid.comm.device).fork_rng():
                self._engine = self._split((example or self.training_example)())
        return self._engine

    def training_example(self) -> dict[str, Any]:
        """Record the first micro-batch, and leave the trainer as it was."""
        trainer, state = self._trainer, self.loss.snapshot()
        inputs, modes = first_batch(trainer.get_train_dataloader()), _modes(trainer.model)
        recorded = self.recorder.batches
        try:
            self.recorder.batches, trainer.current_gradient_accumulation_steps = [], 1
            trainer.record_step(
                trainer.model, inputs, trainer.get_batch_samples(iter([inputs]), 1, trainer.args.device)[1]
            )
            return self.recorder.batches[0]
        finally:
            self.recorder.clear()
            self.recorder.batches = recorded
            state.undo()
            _restore(modes)

    def _split(self, example: dict[str, Any]) -> PipelineEngine:
        trainer, options, has_labels = self._trainer, self._options, example.pop("has_labels", True)
        model, others = trainer.accelerator.prepare_model(trainer.model), self.loss.auxiliaries()
        if trainer.optimizer is None and trainer.train_dataset is not None:
            trainer.create_optimizer()
        optimizer = unwrapped(trainer.optimizer)
        trained = {id(each) for group in getattr(optimizer, "param_groups", ()) for each in group["params"]}
        trained |= set(map(id, model.parameters()))
        for parameter in (each for other in others.values() for each in other.parameters() if id(each) not in trained):
            parameter.requires_grad_(False)
        root = WithAuxiliaries({"model": model, **others}) if others else model
        arguments: dict[str, Any] = (
            {"activation_checkpoint_interval": 1} if trainer.args.activation_checkpointing else {}
        )
        arguments |= options.split_arguments
        if others and isinstance(blocks := arguments.get("blocks"), list | tuple):
            named = [each for each in blocks if isinstance(each, str)]
            arguments["blocks"] = [f"*.{each}" for each in named] + [each for each in blocks if each not in named]
        config = options.engine_config(trainer.args, trainer.accelerator.mixed_precision)
        modes, state = _modes(model), self.loss.snapshot()
        vars(trainer).setdefault("current_gradient_accumulation_steps", 1)
        self._is_splitting, self.loss.is_checking = True, self.grid.pipe_parallel_size > 1
        try:
            model.train()
            function = self.loss.function(has_labels)
            module = split(root, self.grid.pipe_parallel_size, example=example, compute_loss=function, **arguments)
            self.loss.is_checking = False
            make = None if optimizer is None else lambda _: keep_own_parameters(optimizer)
            engine = initialize(model=module, optimizer=make, config=config)[0]
        finally:
            self._is_splitting = self.loss.is_checking = False
            state.undo()
            _restore(modes)
        self.grid.comm.close()
        self.grid, self._model, self._root, self._names = engine.grid, model, root, self.loss.names()
        stage = module.finalize_stage(None)
        self._spmd, self._link = Spmd(stage, stage.definition.whole_model(stage)), Broadcaster(self.grid)
        engine.global_steps = trainer.state.global_step
        if hasattr(model, "save_pretrained"):
            vars(model)["save_pretrained"] = self._save_pretrained
        self.intercept(model, *others.values())
        return engine

    def _save_pretrained(self, save_directory: Any, **options: Any) -> None:
        """Each layer has one safetensors file, and all ranks write, so three of the usual options have no effect."""
        for name in options.keys() - {"safe_serialization", "max_shard_size", "is_main_process"}:
            raise ConfigError(f"The save_pretrained of a pipelined trainer's model takes no {name}=.")
        self.engine().save_pretrained(save_directory)

    def start_training(self) -> None:
        """Follow what `train` has done to a model that is split already."""
        if self.is_split:
            prepare(self._root, {})
            self.engine().optimizer = keep_own_parameters(unwrapped(self._trainer.optimizer))

    def intercept(self, *models: nn.Module) -> None:
        """Run the calls that callbacks and other code outside the loss make through the stages."""
        for model in models:
            if vars(model).get(_WRAPPED) is not self:
                vars(model)[_WRAPPED] = self
                for name in ("forward", "generate"):
                    if callable(method := getattr(model, name, None)):
                        vars(model)[name] = types.MethodType(self._wrapper(model, name, method), model)

    def _wrapper(self, model: nn.Module, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        function = getattr(method, "__func__", None) if getattr(method, "__self__", None) is model else None

        @functools.wraps(function or getattr(type(model), name, method))
        def wrapper(own: nn.Module, *args: Any, **kwargs: Any) -> Any:
            call = method if function is None else types.MethodType(function, own)
            if own is not model or vars(model)[_WRAPPED] is not self or self.loss.is_running or self._is_splitting:
                return call(*args, **kwargs)
            if self.recorder.is_active:
                self.recorder.refuse(f"calls the model's {name}() outside compute_loss")
            with self.inference(f"model.{name}"):
                return call(*args, **kwargs)

        return wrapper

    @contextlib.contextmanager
    def inference(self, call: str) -> Iterator[Spmd]:
        """Run the code in the `with` block through the stages, without gradients."""
        engine, comm = self.engine(), self.grid.comm
        if (running := engine.module.finalize_stage(None).spmd) is not None:
            yield running
            return
        with comm.call(call):
            comm.check_same_call(call)
            engine.synchronize_weights()
            with self._spmd.running(call):
                yield self._spmd

    def forward_backward(self) -> tuple[Tensor, list[Any]]:
        """Run the recorded micro-batches. Return the sum of their losses, and their calls of `log`."""
        engine = self.engine(lambda: dict(self.recorder.batches[0]))
        batches, state, last = self.recorder.take(self._names), self.loss.snapshot(), engine.plan.layout.stage_of[-1]
        engine.micro_batches, engine.data_iterator = len(batches), iter(batches)
        self._open_step.enter_context(self.grid.comm.call("training_step"))
        self._step, self._is_clipped = self._open_step.enter_context(engine.stepping()), False
        engine.data_iterator = None
        return self._step.outcome.loss, self.loss.share(state, self._link, last, engine.is_last_stage())

    def clip(self, limit: float) -> float:
        """Return the norm of the gradients before clipping."""
        if self._step is None or self._is_clipped:
            raise ConfigError("A pipelined trainer clips its gradients once, after a step's last training_step.")
        self._step.clip(limit)
        self._is_clipped = True
        return self.engine().get_global_grad_norm() or 0.0

    def optimizer_step(self) -> bool:
        """Return whether the optimizer stepped."""
        if (step := self._step) is None:
            raise ConfigError("A pipelined trainer steps its optimizer once, after a step's last training_step.")
        if not self._is_clipped:
            self.clip(0.0)
        has_stepped, self._step = step.optimizer_step(), None
        self._open_step.close()
        step.log(self.engine().get_lr)
        return has_stepped

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """A step stays open from its last micro-batch to the optimizer step. An error in between must reach it."""
        self.recorder.clear()
        try:
            with self._open_step:
                yield
        finally:
            self._step = None

    def __deepcopy__(self, _memo: Any) -> "Pipeline":
        return self


def first_batch(loader: Any) -> Any:
    """Read past Accelerate's wrapper, which would take this for the start of an epoch."""
    for batch in getattr(loader, "base_dataloader", loader):
        return batch
    raise ConfigError("The trainer's data set is empty.")


def unwrapped(optimizer: Any) -> Any:
    return optimizer.optimizer if getattr(optimizer, "_is_accelerate_prepared", False) else optimizer


def keep_own_parameters(optimizer: Any) -> Any:
    """Remove other stages' parameters from an optimizer that was made for the whole model."""
    has_removed = False
    for group in optimizer.param_groups:
        is_own = [not is_absent(parameter) for parameter in group["params"]]
        for parameter in filter(is_absent, group["params"]):
            optimizer.state.pop(parameter, None)
            has_removed = True
        for key in group.keys() & {"params", "param_names"}:
            group[key] = [each for each, keeps in zip(group[key], is_own, strict=True) if keeps]
    if optimizer.state and (has_removed or torch.cuda.is_available()):
        optimizer.load_state_dict(optimizer.state_dict())  # moves the state to its parameters
    return optimizer


def _modes(model: nn.Module) -> dict[nn.Module, bool]:
    return {module: module.training for module in model.modules()}


def _restore(modes: dict[nn.Module, bool]) -> None:
    for module, training in modes.items():
        module.training = training
