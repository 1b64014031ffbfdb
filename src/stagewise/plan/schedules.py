"""Schedules: small functions that put one stage's computations in order."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from stagewise.plan.actions import Action, Kind, Program
from stagewise.plan.layout import Layout


def gpipe(layout: Layout, stage: int, count: int) -> Iterator[Action]:
    for kind in (Kind.FORWARD, Kind.BACKWARD):
        for micro_batch in range(count):
            yield Action(kind, stage, micro_batch)


def one_f_one_b(layout: Layout, stage: int, count: int) -> Iterator[Action]:
    lead = layout.stages - stage - 1
    for turn in range(count + lead):
        yield Action(Kind.FORWARD, stage, turn)
        yield Action(Kind.BACKWARD, stage, turn - lead)


def forward_only(layout: Layout, stage: int, count: int) -> Iterator[Action]:
    """Evaluation: as many micro-batches as there are stages go through one lap of chunks at a time."""
    for first in range(0, count, layout.stages):
        for chunk in layout.chunks_of(stage):
            for micro_batch in range(first, first + layout.stages):
                yield Action(Kind.FORWARD, chunk, micro_batch)


class Schedule(NamedTuple):
    placement: str
    order: Callable[[Layout, int, int], Iterable[Action]]


SCHEDULES = {
    "1f1b": Schedule("line", one_f_one_b),
    "gpipe": Schedule("line", gpipe),
}


def computations(
    order: Callable[[Layout, int, int], Iterable[Action]], layout: Layout, count: int
) -> tuple[Program, ...]:
    """Every stage's computations for `count` micro-batches.

    A schedule may name micro-batches that do not exist. Dropping them leaves a sound order, which
    is how each one serves any count.
    """
    return tuple(
        tuple(action for action in order(layout, stage, count) if 0 <= action.micro_batch < count)
        for stage in range(layout.stages)
    )
