"""The orders of work that the planner tries."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stagewise.plan.actions import Program
from stagewise.plan.layout import Layout
from stagewise.plan.schedules import SCHEDULES, computations


class Variant(NamedTuple):
    layout: Layout
    schedule: str
    defer: bool = True
    depth: int = 1  # on a line: forwards ahead for each later stage
    bundle: int = 1  # micro-batches that go through the schedule as one

    def title(self) -> str:
        notes = ["no deferred weight gradients"] * (not self.defer)
        notes += [f"{self.depth}× as many forwards ahead"] * (self.depth > 1)
        notes += [f"in bundles of {self.bundle}"] * (self.bundle > 1)
        return f"{self.schedule} ({', '.join(notes)})" if notes else self.schedule

    def computations(self, count: int) -> tuple[Program, ...]:
        """For `count` bundles."""
        order = SCHEDULES[self.schedule].order
        order = functools.partial(order, depth=self.depth) if self.depth > 1 else order  # type: ignore[call-arg]
        return computations(order, self.layout, count, defer=self.defer)


def variants_of(layout: Layout, schedule: str, frugal: bool, bundles: Sequence[int]) -> Iterator[Variant]:
    """The plainest first. A schedule that the user names is left as it is.

    `frugal` leaves out what buys time with memory, for a user who checkpoints and has named no budget.
    """
    if schedule != "auto":
        yield from [Variant(layout, schedule)] * (SCHEDULES[schedule].placement == layout.placement)
    elif layout.placement == "loop":
        yield Variant(layout, "interleaved")
    elif layout.placement == "v":
        for defer in (False,) if frugal else (False, True):
            yield from (Variant(layout, name, defer) for name in ("dualpipev", "zb-v", "v-half"))
    elif frugal or layout.stages == 1:
        yield Variant(layout, "1f1b")
    else:
        for name in ("1f1b", "zb-h1"):
            yield from (Variant(layout, name, depth=depth) for depth in (1, 2, 3))
        yield Variant(layout, "gpipe")
        yield from (Variant(layout, "1f1b", depth=depth, bundle=size) for size in bundles for depth in (1, 2, 3))
