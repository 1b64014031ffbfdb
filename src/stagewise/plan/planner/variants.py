"""The schedule variants that the planner tries."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from stagewise.plan.actions import Program
from stagewise.plan.layout import Layout
from stagewise.plan.schedules import SCHEDULES, breadth_first, computations
from stagewise.plan.transfers import with_activation_transfers, with_weight_transfers


class Variant(NamedTuple):
    layout: Layout
    schedule: str
    defer: bool = True
    depth: int = 1  # for placement "line": warmup forward passes per later stage
    bundle: int = 1  # micro-batches that go through the schedule as one
    group: int = 0  # if weights are offloaded: the micro-batches that one fetch of a chunk serves
    overlaps: bool = True  # whether it is fetched while the previous chunk computes

    def is_usual(self) -> bool:
        """Return whether it is one of the few that between them come close to the best, in time and in memory."""
        return self.depth == self.bundle == 1 and self.defer and self.schedule in ("1f1b", "zb-h1", "zb-v", "v-half")

    def title(self) -> str:
        notes = ["no deferred weight gradients"] * (not self.defer)
        notes += [f"{self.depth}× as many forwards ahead"] * (self.depth > 1)
        notes += [f"in bundles of {self.bundle}"] * (self.bundle > 1)
        notes += [f"in groups of {self.group}"] * bool(self.group) + ["no prefetching"] * (not self.overlaps)
        return f"{self.schedule} ({', '.join(notes)})" if notes else self.schedule

    def computations(self, count: int, offload: Collection[str] = ()) -> tuple[Program, ...]:
        """Return every stage's computations and transfers for `count` bundles."""
        order: Any = (
            functools.partial(breadth_first, group=self.group) if self.group else SCHEDULES[self.schedule].order
        )
        order = functools.partial(order, depth=self.depth) if self.depth > 1 else order
        programs = computations(order, self.layout, count, defer=self.defer)
        if self.group:
            programs = tuple(with_weight_transfers(each, self.overlaps, "optimizer" in offload) for each in programs)
        return tuple(map(with_activation_transfers, programs)) if "activations" in offload else programs


def variants_of(layout: Layout, schedule: str, saves_memory: bool, bundles: Sequence[int]) -> Iterator[Variant]:
    """Yield the variants for a layout, simplest first. A schedule that the user names is not varied.

    `saves_memory` skips variants that trade memory for time, for a user who checkpoints but set no budget.
    """
    if schedule != "auto":
        yield from [Variant(layout, schedule)] * (SCHEDULES[schedule].placement == layout.placement)
    elif layout.placement == "loop":
        yield Variant(layout, "interleaved")
    elif layout.placement == "v":
        for defer in (False,) if saves_memory else (False, True):
            yield from (Variant(layout, name, defer) for name in ("dualpipev", "zb-v", "v-half"))
    elif saves_memory or layout.stages == 1:
        yield Variant(layout, "1f1b")
    else:
        for name in ("1f1b", "zb-h1"):
            yield from (Variant(layout, name, depth=depth) for depth in (1, 2, 3))
        yield Variant(layout, "gpipe")
        yield from (Variant(layout, "1f1b", depth=depth, bundle=size) for size in bundles for depth in (1, 2, 3))
