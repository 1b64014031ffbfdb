"""A trainer's `compute_loss` as the function that `split` needs, and what it changes in the trainer."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stagewise.distributed import plain
from stagewise.distributed.broadcast import Broadcaster
from stagewise.errors import ConfigError
from stagewise.splitting.replay.values import is_placeholder
from stagewise.utils.averages import is_in_step
from stagewise.utils.changes import Change, Changes
from stagewise.utils.references import names_in
from stagewise.utils.strides import is_ordinary
from stagewise.utils.tree import flatten

# These are large or differ between ranks, and no loss keeps figures in them.
_NOT_WATCHED = "args", "accelerator", "callback_handler", "train_dataset", "eval_dataset", "optimizer", "lr_scheduler"
_OF_ADAPTER = "_pipeline", "_reported", "gather_function"


class TrainerLoss:
    def __init__(self, trainer: Any) -> None:
        self.is_running = False
        self.is_checking = False  # whether collectives over all ranks are refused
        self._trainer = trainer
        self._logs: list[Any] = []  # of the running pass
        self._finished: dict[int, list[Any]] = {}  # by micro-batch

    def names(self) -> frozenset[str]:
        """Return the attribute names in `compute_loss`, and in the trainer's methods that it names."""
        tables = [vars(self._trainer), *map(vars, type(self._trainer).__mro__)]
        found, pending = set[str](), {"compute_loss"}
        while pending:
            found |= pending
            methods = (
                inspect.unwrap(table[name])
                for table in tables
                for name in pending & table.keys()
                if inspect.isroutine(table[name])
            )
            pending = {
                name for each in methods if hasattr(each, "__code__") for name in names_in(each.__code__)
            } - found
            pending -= {"log", "train", "evaluate", "predict"}  # they are not part of the loss
        return frozenset(found)

    def auxiliaries(self) -> dict[str, nn.Module]:
        """Return the other modules with weights that the loss may use, such as a reference model."""
        own, names = set(self._trainer.model.modules()), self.names()
        found = {name: each for name, each in vars(self._trainer).items() if isinstance(each, nn.Module)}
        return {
            name: each for name, each in found.items() if name in names and each not in own and list(each.parameters())
        }

    def function(self, has_labels: bool) -> Callable[[Any, Any], Any]:
        """The splitter finds the trainer's state through the arguments of the partial, and undoes its trial runs."""
        trainer, skipped = self._trainer, self._skipped()
        state = [each for each in vars(trainer).values() if id(each) not in skipped and not isinstance(each, nn.Module)]
        return functools.partial(self._run, trainer.compute_loss if has_labels else _sum_of_outputs, state)

    def _run(self, compute_loss: Callable[..., Any], _state: list[Any], _root: nn.Module, batch: Any) -> Any:
        with self._running():
            loss = compute_loss(self._trainer.model, *batch["args"], **batch["kwargs"])
        if is_in_step():
            self._finished[batch["index"]] = self._logs
        return loss * batch["weight"] if isinstance(loss, Tensor) else loss

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        trainer, self._logs = self._trainer, []
        state, is_first = trainer.state, trainer.state.is_world_process_zero
        # All stages of the first replica must take the branches of rank 0.
        self.is_running, state.is_world_process_zero = True, trainer.accelerator.process_index == 0
        try:
            # Accelerate has put autocast on the model's forward pass, and the rest of the loss runs without.
            with (
                torch.autocast(trainer.args.device.type, enabled=False),
                _NoGlobalCollectives() if self.is_checking else contextlib.nullcontext(),
            ):
                yield
        finally:
            self.is_running, state.is_world_process_zero = False, is_first

    def log_later(self, *call: Any) -> None:
        self._logs.append(flatten(call).build())

    def snapshot(self) -> Changes:
        skipped = self._skipped()
        return Changes(vars(self._trainer), lambda value: id(value) in skipped)

    def _skipped(self) -> set[int]:
        return {id(vars(self._trainer).get(name)) for name in (*_NOT_WATCHED, *_OF_ADAPTER)}

    def share(self, before: Changes, link: Broadcaster, source: int, is_source: bool) -> list[Any]:
        """Give all stages the state of the one that ran the loss to its end. Return the loss's calls of `log`."""
        logs, self._finished = [call for _, calls in sorted(self._finished.items()) for call in calls], {}
        own = (list(_sendable(before.found())), logs) if is_source else None
        if any(map(is_placeholder, flatten(logs).tensors)):
            raise ConfigError("compute_loss logs a tensor that an earlier stage has computed. Log its item() instead.")
        changes, logs = link.broadcast("the trainer's state", source, own)
        if not is_source:
            before.apply(changes)
        return logs


def _sendable(changes: list[Change]) -> Iterator[Change]:
    """Objects such as a lazily built loss module stay on the stage that uses them."""
    for change in changes:
        if isinstance(change.values, Tensor):
            yield from [change] * _can_send(change.path, change.values)
        else:
            values = {
                key: each for key, each in change.values.items() if _can_send(f"{change.path}[{key!r}]", (key, each))
            }
            yield change._replace(values=values)


def _can_send(path: str, value: Any) -> bool:
    flat = flatten(value)
    if any(map(is_placeholder, flat.tensors)):
        warnings.warn(
            f"compute_loss stores a tensor in the trainer, at {path}, that an earlier stage has computed. Its value "
            "does not reach the trainer's log or callbacks. Store its item() instead.",
            stacklevel=1,
        )
        return False
    return all(map(is_ordinary, flat.tensors)) and all(map(plain.is_plain, flat.others))


def _sum_of_outputs(model: nn.Module, inputs: Any, **_: Any) -> Tensor:
    """Stands for the loss if a model without labels is split only to predict."""
    return next(each for each in flatten(model(**inputs)).tensors if each.is_floating_point()).sum()


class _NoGlobalCollectives(TorchFunctionMode):
    """Only one stage of each pipeline makes each call in the loss, so a collective over all ranks would hang."""

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if str(getattr(func, "__module__", "")).endswith("distributed_c10d") and kwargs.get("group") in (
            None,
            dist.group.WORLD,
        ):
            raise ConfigError(
                f"compute_loss calls {func.__name__}() on all ranks, but only one stage runs each line of it. Use "
                "self.accelerator.gather or self.accelerator.reduce, which span the replicas."
            )
        return func(*args, **kwargs)
