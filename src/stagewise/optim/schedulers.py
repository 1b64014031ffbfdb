"""Build the LR scheduler that a config names: one of DeepSpeed's five, or one of torch's.

Each of DeepSpeed's is a pure function of a counter that starts at -1 and is incremented after every update, so the
first two updates of a warm-up both use its initial learning rate. The formulas keep DeepSpeed's order of operations,
because a learning rate that differs in its last bit would give a migrated job different weights.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer, lr_scheduler

from stagewise.config import Choice
from stagewise.config.arguments import checked_arguments, construct
from stagewise.config.section import Section, suggest
from stagewise.errors import ConfigError

_START = "last_batch_iteration"
_WARMUP_KEYS = ("warmup_num_steps", "warmup_type", _START)


class Curves(NamedTuple):
    """Functions from the counter to one value per parameter group."""

    lrs: Callable[[int], list[float]]
    momenta: Callable[[int], list[float]] | None = None


class RateSchedule:
    """An LR scheduler that follows `Curves`. Its only state is the counter. Checkpoints store this class's name."""

    def __init__(self, optimizer: Optimizer, curves: Curves, last_batch_iteration: int = -1) -> None:
        self.optimizer = optimizer
        self._curves = curves
        self.step(last_batch_iteration)

    def step(self, last_batch_iteration: int | None = None) -> None:
        """Advance by one update, or jump to a given value of the counter."""
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        # A group added after the schedule was built keeps its own values, hence no strict zip.
        groups = self.optimizer.param_groups
        for group, lr in zip(groups, self.get_lr(), strict=False):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(lr)  # A compiled or captured step holds on to this tensor.
            else:
                group["lr"] = lr
        for group, momentum in zip(groups, self.get_mom() or (), strict=False):
            group["betas"] = momentum

    def get_lr(self) -> list[float]:
        """Return each group's learning rate for the next update."""
        return self._curves.lrs(self.last_batch_iteration)

    def get_last_lr(self) -> list[float]:
        return self.get_lr()

    def get_mom(self) -> list[tuple[float, float]] | None:
        """Return each group's betas for the next update, if the schedule sets them."""
        if self._curves.momenta is None:
            return None
        return [(beta, 0.99) for beta in self._curves.momenta(self.last_batch_iteration)]

    def state_dict(self) -> dict[str, Any]:
        return {_START: self.last_batch_iteration}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step(state[_START])


def build_scheduler(choice: Choice, optimizer: Optimizer) -> RateSchedule | lr_scheduler.LRScheduler:
    """Build a scheduler that is stepped, with no argument, after every update."""
    params = Section(choice.params, "scheduler.params")
    deepspeed = {
        "WarmupLR": _warmup,
        "WarmupDecayLR": _warmup_decay,
        "WarmupCosineLR": _warmup_cosine,
        "LRRangeTest": _range_test,
        "OneCycle": _one_cycle,
    }
    builtin = {
        name: kind
        for name, kind in vars(lr_scheduler).items()
        if isinstance(kind, type) and lr_scheduler.LRScheduler in kind.__mro__[1:] and not name.startswith("_")
    }
    name = next((name for name in (*deepspeed, *builtin) if name.lower() == choice.type.lower()), None)
    if name is None:
        hint = suggest(choice.type, (*deepspeed, *builtin))
        raise ConfigError(f"'scheduler.type' is '{choice.type}', which is not a known schedule. {hint}")
    if name in deepspeed:
        return RateSchedule(optimizer, deepspeed[name](params, optimizer), params.integer(_START, -1, minimum=-1))
    if name == "ReduceLROnPlateau":
        raise ConfigError(
            f"'scheduler.type' is '{name}', which needs a metric at each step. "
            "Build it on the optimizer that initialize returns, and step it yourself."
        )
    if name in ("SequentialLR", "ChainedScheduler"):
        raise ConfigError(
            f"'scheduler.type' is '{name}', which is made of other schedulers. "
            "Pass a function of the optimizer to initialize(lr_scheduler=...)."
        )
    return construct(builtin[name], optimizer, checked_arguments(builtin[name], params), params)


def _per_group(params: Section, key: str, optimizer: Optimizer, default: float | None) -> list[float]:
    """Read a number, or a list with one for each group. A default of None means the group's own ``lr``."""
    groups = optimizer.param_groups
    value = params.values.get(key)
    if not isinstance(value, list | tuple):
        number = params.number(key, default)
        return [float(group["lr"]) if number is None else number for group in groups]
    # A stage with no parameters has one empty group, however many the others have.
    if value and not any(group["params"] for group in groups):
        value = [value[min(i, len(value) - 1)] for i in range(len(groups))]
    if len(value) != len(groups) or None in value:
        raise params.wrong(key, f"a number, or a list with one for each parameter group ({len(groups)} here)")
    return [Section({key: item}, params.name).number(key, 0.0) for item in value]


def _ramp(params: Section) -> tuple[int, Callable[[int], float]]:
    """Return the warm-up's length, and its progress from 0 to 1."""
    length = max(2, params.integer("warmup_num_steps", 1000))
    if params.one_of("warmup_type", "log", ("log", "linear")) == "linear":
        return length, lambda i: i / length
    return length, lambda i: 1.0 / math.log(length) * math.log(i + 1)


def _total_steps(params: Section, warmup_length: int) -> int:
    params.require("total_num_steps")
    total = params.integer("total_num_steps", 0, minimum=1)
    if total < warmup_length:
        warnings.warn(
            f"'{params.path('total_num_steps')}' is {total}, but the warm-up takes {warmup_length} steps, "
            "so the learning rate never reaches its peak. Lower 'warmup_num_steps'.",
            stacklevel=4,
        )
    return total


def _between(lows: list[float], highs: list[float], fraction: float) -> list[float]:
    return [low + (high - low) * fraction for low, high in zip(lows, highs, strict=True)]


def _warmup(params: Section, optimizer: Optimizer) -> Curves:
    params.allow_only(("warmup_min_lr", "warmup_max_lr", *_WARMUP_KEYS))
    lows = _per_group(params, "warmup_min_lr", optimizer, 0.0)
    highs = _per_group(params, "warmup_max_lr", optimizer, None)
    length, ramp = _ramp(params)
    return Curves(lambda i: _between(lows, highs, ramp(max(i, 0)) if i < length else 1.0))


def _warmup_decay(params: Section, optimizer: Optimizer) -> Curves:
    params.allow_only(("total_num_steps", "warmup_min_lr", "warmup_max_lr", *_WARMUP_KEYS))
    lows = _per_group(params, "warmup_min_lr", optimizer, 0.0)
    highs = _per_group(params, "warmup_max_lr", optimizer, 0.001)
    length, ramp = _ramp(params)
    total = _total_steps(params, length)

    def lrs(i: int) -> list[float]:
        fraction = ramp(max(i, 0)) if i < length else max(0, total - i) / max(1, total - length)
        return _between(lows, highs, fraction)

    return Curves(lrs)


def _warmup_cosine(params: Section, optimizer: Optimizer) -> Curves:
    params.allow_only(("total_num_steps", "warmup_min_ratio", "cos_min_ratio", *_WARMUP_KEYS))
    peaks = [float(group["lr"]) for group in optimizer.param_groups]
    start, end = params.number("warmup_min_ratio", 0.0), params.number("cos_min_ratio", 1e-4)
    length, ramp = _ramp(params)
    total = _total_steps(params, length)

    def fraction(i: int) -> float:
        if i < 0:
            return 0.0
        if i < length:
            return start + (1 - start) * ramp(i)
        progress = min(1.0, (i - length + 1) / max(1, total - length))
        return end + (1 - end) * ((1 + math.cos(math.pi * progress)) / 2)

    return Curves(lambda i: [peak * fraction(i) for peak in peaks])


def _range_test(params: Section, optimizer: Optimizer) -> Curves:
    params.allow_only((*(f"lr_range_test_{key}" for key in ("min_lr", "step_size", "step_rate", "staircase")), _START))
    lows = _per_group(params, "lr_range_test_min_lr", optimizer, 1e-3)
    size = params.integer("lr_range_test_step_size", 2000, minimum=1)
    growth = params.number("lr_range_test_step_rate", 1.0)
    staircase = params.flag("lr_range_test_staircase", False)

    def lrs(i: int) -> list[float]:
        intervals = (i + 1) // size if staircase else (i + 1) / size
        return [low * (1 + growth * intervals) for low in lows]

    return Curves(lrs)


def _triangle(params: Section) -> tuple[float, Callable[[int], float]]:
    """Return the cycle's length, and its height from 0 up to 1 and back."""
    up = params.number("cycle_first_step_size", 2000.0, positive=True)
    down = params.number("cycle_second_step_size", up)
    stairs_up = params.integer("cycle_first_stair_count", 0)
    stairs_down = params.integer("cycle_second_stair_count", stairs_up)
    length = up + down
    peak = up / length

    def height(i: int) -> float:
        phase = (1 + (i + 1) / length) % 1
        stairs = stairs_up if phase <= peak else stairs_down
        if not stairs:
            return phase / peak if phase <= peak else (1 - phase) / (1 - peak)
        # Count in steps, since rounding in the phase could drop a stair at its edge.
        done = (i + 1) % length
        return math.floor(done * stairs / up if done <= up else (length - done) * stairs / down) / stairs

    return length, height


def _one_cycle(params: Section, optimizer: Optimizer) -> Curves:
    halves = [f"cycle_{half}_{key}" for half in ("first", "second") for key in ("step_size", "stair_count")]
    ranges = [f"cycle_{end}_{key}" for key in ("lr", "mom") for end in ("min", "max")]
    decays = "decay_step_size", "decay_lr_rate", "decay_mom_rate"
    params.allow_only((*ranges, *halves, "cycle_momentum", *decays, _START))
    params.require("cycle_min_lr", "cycle_max_lr")
    lows, highs = (_per_group(params, key, optimizer, None) for key in ("cycle_min_lr", "cycle_max_lr"))
    low_betas = _per_group(params, "cycle_min_mom", optimizer, 0.8)
    high_betas = _per_group(params, "cycle_max_mom", optimizer, 0.9)
    interval = params.number("decay_step_size", 0.0)
    rate_decay, beta_growth = params.number("decay_lr_rate", 0.0), params.number("decay_mom_rate", 0.0)
    length, height = _triangle(params)

    def intervals_after_cycle(i: int) -> float:
        return (i - length + 1) / interval if interval else 0.0

    def lrs(i: int) -> list[float]:
        if i < length:
            return _between(lows, highs, height(i))
        return [low / (1 + rate_decay * intervals_after_cycle(i)) for low in lows]

    def momenta(i: int) -> list[float]:
        if i < 0:  # DeepSpeed's first update uses the low end, though the cycle starts from the high one.
            return list(low_betas)
        if i < length:
            return _between(high_betas, low_betas, height(i))
        return [beta * (1 + beta_growth * intervals_after_cycle(i)) for beta in high_betas]

    if "betas" not in optimizer.defaults and params.flag("cycle_momentum", False):
        warnings.warn(f"'cycle_momentum' has no effect: {type(optimizer).__name__} has no betas.", stacklevel=3)
    return Curves(lrs, momenta if params.flag("cycle_momentum", True) and "betas" in optimizer.defaults else None)
