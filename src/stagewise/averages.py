"""Values that are averaged over a step's micro-batches and replicas: the loss and the metrics."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Real

from torch import Tensor


@dataclass(frozen=True)
class Mean:
    """A sum and what it counts, such as tokens. The step's value is the sum of totals over the sum of counts."""

    total: Tensor | float
    count: Tensor | float


class Tally:
    """Keeps tensors where they are until the step ends, since reading one would stall a GPU."""

    def __init__(self) -> None:
        self.totals: list[Tensor | float] = []
        self.counts: list[Tensor | float] = []

    def add(self, value: Mean | Tensor | float, what: str) -> None:
        total, count = (value.total, value.count) if isinstance(value, Mean) else (value, 1)
        total, count = _scalar(total, what), _scalar(count, f"the count of {what}")
        self.totals.append(total)
        self.counts.append(count)

    def sums(self) -> tuple[float, float]:
        return _sum(self.totals), _sum(self.counts)


def _scalar(value: object, what: str) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().clone()  # the caller may go on to change it
    if isinstance(value, Real):
        return float(value)
    found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise TypeError(f"{what} must be one number or a stagewise.Mean, but is {found}")


def _sum(values: list[Tensor | float]) -> float:
    return sum(float(value) for value in values)


# Layers have no handle on the engine that runs them, so the running step is found through the context.
_metrics: ContextVar[dict[str, Tally] | None] = ContextVar("metrics", default=None)


def report(name: str, value: Mean | Tensor | float) -> None:
    """From a layer or the loss: add a value to `engine.metrics[name]`. Outside an engine this does nothing."""
    tallies = _metrics.get()
    if tallies is not None:
        tallies.setdefault(str(name), Tally()).add(value, f"the metric {name!r}")


@contextlib.contextmanager
def reporting_to(tallies: dict[str, Tally] | None) -> Iterator[None]:
    token = _metrics.set(tallies)
    try:
        yield
    finally:
        _metrics.reset(token)
