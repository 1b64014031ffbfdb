"""Find the settings of this job that a checkpoint overrides, ignoring values that change during training."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from stagewise.optim.schedulers import RateSchedule

_PROGRESS = {"last_epoch", "last_batch_iteration", "step_count", "last_lr", "T_cur", "T_i", "verbose"}
_PROGRESS |= {"is_initial", "get_lr_called_within_step"}


class Change(NamedTuple):
    key: str
    wanted: Any
    saved: Any

    def __str__(self) -> str:
        name = "lr" if self.key == "initial_lr" else self.key
        return f"{name!r} is {_plain(self.saved)} in the checkpoint, not {_plain(self.wanted)}"


def group_changes(optimizer: Any, scheduler: Any, wanted: dict[str, Any], stage: Any, number: int) -> Iterator[Change]:
    """Compare ``wanted``, the initial settings of a group in this job, with group ``number`` of a saved stage."""
    saved, was_scheduled = stage["groups"][number], bool(stage["scheduler"])
    initial = dict(enumerate(stage.get("initial", ()))).get(number)  # not every checkpoint has them
    scheduled = set()
    if isinstance(scheduler, RateSchedule):  # the scheduler sets these from this job's config
        scheduled = {"lr", "initial_lr", *(["betas"] if scheduler.get_mom() else [])}
    elif ("initial_lr" in wanted and "initial_lr" in saved) or (initial is None and scheduler and was_scheduled):
        scheduled = {"lr", *(["betas", "momentum"] if "max_momentum" in saved else [])}
    if initial is None:
        settings = _arguments(optimizer) | {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"}
        initial = {key: value for key, value in saved.items() if key in settings}
        initial |= {"lr": saved["initial_lr"]} if "initial_lr" in saved else {}
    if was_scheduled and scheduler is None and "lr" in saved:  # the learning rate keeps its last scheduled value
        initial = {**initial, "lr": saved["lr"]}
    for key, value in wanted.items():
        is_replaced = key in saved and key in initial and key not in scheduled
        if is_replaced and _plain(value) not in (_plain(initial[key]), _plain(saved[key])):
            yield Change(key, value, initial[key])


def schedule_changes(scheduler: Any, saved: Any) -> Iterator[Change]:
    """Yield the scheduler settings that differ from the saved ones.

    A scheduler's state dict mixes settings with progress. For a class that is not built into torch, the keys that
    match constructor arguments are taken to be the settings.
    """
    is_builtin = type(scheduler).__module__.startswith("torch.optim.")
    settings, wanted = _arguments(scheduler) | {"base_lrs"}, scheduler.state_dict()
    if isinstance(wanted, dict) and isinstance(saved, dict):
        keys = [key for key in wanted if is_builtin or str(key).lstrip("_") in settings]
        yield from _differences("", {key: wanted[key] for key in keys}, saved)


def _differences(name: str, wanted: Any, saved: Any) -> Iterator[Change]:
    if type(wanted) is dict and type(saved) is dict:
        for key, value in wanted.items():
            if key in saved and (own := str(key).lstrip("_")) not in _PROGRESS:
                yield from _differences(own, value, saved[key])
    elif type(wanted) is list and type(saved) is list and any(type(each) is dict for each in wanted):
        for pair in zip(wanted, saved, strict=False):
            yield from _differences(name, *pair)
    elif name == "base_lrs":  # one per group, and a script may add groups during training
        pairs = zip(_plain(wanted), _plain(saved), strict=False)
        yield from (Change("initial_lr", *pair) for pair in pairs if pair[0] != pair[1])
    elif _plain(wanted) != _plain(saved):
        yield Change(name, wanted, saved)


def _arguments(value: Any) -> set[str]:
    kinds = [kind for kind in type(value).__mro__ if inspect.isfunction(vars(kind).get("__init__"))]
    return {name for kind in kinds for name in inspect.signature(vars(kind)["__init__"]).parameters}


def _plain(value: Any) -> Any:
    """Normalize a value for comparing and printing. JSON has no tuples, and a learning rate may be a tensor."""
    if isinstance(value, Tensor) or hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
