"""Average the loss and the metrics over a step's micro-batches and replicas."""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor

from stagewise.utils.once import runs_once


@dataclass(frozen=True)
class Mean:
    """A sum and a count, for a loss or a metric whose micro-batches have unequal weights.

    The step's value is the sum of all totals divided by the sum of all counts, over micro-batches and replicas.

    Args:
        total: Sum over the micro-batch, as a number or a tensor with one element.
        count: Number of items in that sum, such as the tokens that are not padding.

    Example:
        >>> def loss_fn(logits, labels):
        ...     return Mean(F.cross_entropy(logits, labels, reduction="sum"), (labels != -100).sum())
    """

    total: Tensor | float
    count: Tensor | float


class MeanAccumulator:
    """Collects totals and counts. Tensors stay on their device until the step ends, since reading one stalls a GPU."""

    def __init__(self) -> None:
        self.totals: list[Tensor | float] = []
        self.counts: list[Tensor | float] = []

    def add(self, value: Mean | Tensor | float, what: str) -> None:
        if isinstance(value, Mean):
            total, count = _scalar(value.total, what), _scalar(value.count, f"the count of {what}")
        else:
            total, count = _scalar(value, what), 1.0
        self.totals.append(total)
        self.counts.append(count)

    def copy(self) -> "MeanAccumulator":
        other = MeanAccumulator()
        other.totals, other.counts = list(self.totals), list(self.counts)
        return other

    def sums(self) -> tuple[float, float]:
        return sum(map(float, self.totals)), sum(map(float, self.counts))


def synchronize_means(accumulators: Iterable[MeanAccumulator]) -> None:
    """Replace the accumulators' tensors by numbers, with a single device synchronization."""
    lists = [values for each in accumulators for values in (each.totals, each.counts)]
    places = [(values, at) for values in lists for at, value in enumerate(values) if isinstance(value, Tensor)]
    if places:
        numbers = torch.stack([cast(Tensor, values[at]).reshape(()) for values, at in places]).tolist()
        for (values, at), number in zip(places, numbers, strict=True):
            values[at] = number


def _scalar(value: object, what: str) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        # Copied, since the caller may modify it before the step ends.
        return float(value.detach()) if value.is_cpu else value.detach().to(torch.float64, copy=True)
    if isinstance(value, Real):
        return float(value)
    found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise TypeError(f"{what} must be one number or a stagewise.Mean, but is {found}")


# Layers have no reference to the engine, so they find the current step through a context variable.
_metrics: ContextVar[dict[str, MeanAccumulator] | None] = ContextVar("metrics", default=None)


def report(name: str, value: Mean | Tensor | float) -> None:
    """Record a metric from a layer or the loss function.

    The average over the step's micro-batches and replicas appears in `engine.metrics[name]`. Outside `train_batch` and
    `eval_batch`, this does nothing.

    Args:
        name: Name of the metric.
        value: A number, a tensor with one element, or a `Mean`.

    Raises:
        TypeError: If `value` is anything else.
    """
    record_metric(name, *((value.total, value.count) if isinstance(value, Mean) else (value,)))


def is_in_step() -> bool:
    """Return whether a step's forward pass is running, and no trial such as the profiler's."""
    return _metrics.get() is not None


@runs_once
def record_metric(name: str, *parts: Any) -> None:
    accumulators, value = _metrics.get(), Mean(*parts) if parts[1:] else parts[0]
    if accumulators is not None:
        accumulators.setdefault(str(name), MeanAccumulator()).add(value, f"the metric {name!r}")


class reporting_to:  # a class, since `contextmanager` would add overhead to every micro-batch
    def __init__(self, accumulators: dict[str, MeanAccumulator] | None) -> None:
        self._accumulators = accumulators

    def __enter__(self) -> None:
        self._token = _metrics.set(self._accumulators)

    def __exit__(self, *_: object) -> None:
        _metrics.reset(self._token)
