"""Values that are averaged over a step's micro-batches and replicas: the loss and the metrics."""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Real
from typing import cast

import torch
from torch import Tensor


@dataclass(frozen=True)
class Mean:
    """A sum and what it counts, such as tokens. The step's value is the sum of totals over the sum of counts."""

    total: Tensor | float
    count: Tensor | float


class MeanAccumulator:
    """Keeps tensors where they are until the step ends, since reading one would stall a GPU."""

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

    def sums(self) -> tuple[float, float]:
        return sum(map(float, self.totals)), sum(map(float, self.counts))


def read_tallies(tallies: Iterable[MeanAccumulator]) -> None:
    """Replace the tensors in the tallies by numbers, with one wait for the device."""
    lists = [values for tally in tallies for values in (tally.totals, tally.counts)]
    places = [(values, at) for values in lists for at, value in enumerate(values) if isinstance(value, Tensor)]
    if places:
        numbers = torch.stack([cast(Tensor, values[at]).reshape(()) for values, at in places]).tolist()
        for (values, at), number in zip(places, numbers, strict=True):
            values[at] = number


def _scalar(value: object, what: str) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return float(value.detach()) if value.is_cpu else value.detach().to(torch.float64, copy=True)  # it may change
    if isinstance(value, Real):
        return float(value)
    found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise TypeError(f"{what} must be one number or a stagewise.Mean, but is {found}")


# Layers have no handle on the engine that runs them, so the running step is found through the context.
_metrics: ContextVar[dict[str, MeanAccumulator] | None] = ContextVar("metrics", default=None)


def report(name: str, value: Mean | Tensor | float) -> None:
    """From a layer or the loss: add a value to `engine.metrics[name]`. Outside an engine this does nothing."""
    tallies = _metrics.get()
    if tallies is not None:
        tallies.setdefault(str(name), MeanAccumulator()).add(value, f"the metric {name!r}")


class reporting_to:  # a class, as a generator would cost each micro-batch more
    def __init__(self, tallies: dict[str, MeanAccumulator] | None) -> None:
        self._tallies = tallies

    def __enter__(self) -> None:
        self._token = _metrics.set(self._tallies)

    def __exit__(self, *_: object) -> None:
        _metrics.reset(self._token)
