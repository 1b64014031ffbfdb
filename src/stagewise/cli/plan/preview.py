"""Compute a model's plan, and collect what `stagewise plan` displays."""

import itertools
import math
from dataclasses import dataclass

from stagewise.cli.plan.profiler import ModelProfiler
from stagewise.engine.planning import Limit, make_plan
from stagewise.errors import ConfigError
from stagewise.plan.estimates import Estimator, ProfiledCosts
from stagewise.plan.plan import Plan, Prediction
from stagewise.plan.planner import NothingFits, Request, choose_plan
from stagewise.plan.profile import Profile
from stagewise.plan.schedules import layouts_for
from stagewise.utils.text import format_bytes, format_seconds, format_table

_CURVE_POINTS = 7
_MOST_NAMES = 4


@dataclass(frozen=True)
class Preview:
    title: str
    method: str
    names: list[str]  # of the layers
    plan: Plan
    prediction: Prediction
    profile: Profile
    budget: int | None
    rounds: int  # in which the forward pass goes through the blocks

    def costs(self) -> ProfiledCosts:
        plan = self.plan
        return ProfiledCosts(Estimator(self.profile, plan.micro_batches), plan.layout, plan.bounds, plan.bundle)

    def rows(self) -> list[list[str]]:
        plan, rows = self.plan, [["stage", "layers", "recomputed", "memory", "busy", "bubble", "holds"]]
        for stage, busy in enumerate(self.prediction.busy_seconds):
            bubble = f"{1 - busy / self.prediction.seconds:.0%}"
            own = plan.layers_of(stage), plan.recomputed_by(stage), *plan.predicted_for(stage), bubble
            rows.append([str(stage), *own, self._held_by(stage)])
        return rows

    def _held_by(self, stage: int) -> str:
        ranges = self.plan.layout.ranges_of(stage, self.plan.bounds)
        names = (name for start, stop in ranges for name in self.names[start:stop])
        runs = [(_printable(name), len(list(same))) for name, same in itertools.groupby(names)]
        shown = [f"{count} × {name}" if count > 1 else name for name, count in runs]
        return ", ".join(shown[:_MOST_NAMES] + ["…"] * (len(shown) > _MOST_NAMES))

    def headline(self) -> str:
        budget = f"a budget of {format_bytes(self.budget)}" if self.budget else "no budget"
        return f"{self.plan.headline()}; peak {format_bytes(max(self.prediction.peak_bytes))}, with {budget}"

    def __str__(self) -> str:
        return "\n".join([_printable(self.title), self.headline(), format_table(self.rows()), self.method])


def _printable(text: str) -> str:
    """Escape control characters, so that a name cannot control the terminal or break a table row."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _request(stages: int, rounds: int, count: int, budget: float) -> Request:
    layouts = layouts_for(stages, "loop", rounds, "auto") if rounds > 1 else layouts_for(stages, None, None, "auto")
    return Request(layouts=layouts, micro_batches=count, budgets=(budget,) * stages, rounds=rounds)


def preview(profiler: ModelProfiler, title: str, stages: int, count: int, budget: int | None) -> Preview:
    definition, limit = profiler.definition, Limit(budget, "--memory") if budget else None
    request = _request(stages, profiler.rounds, count, budget or math.inf)
    try:
        plan = make_plan(definition.grid.comm, profiler.profile, definition.loss_slices(), request, limit)
    except ConfigError as error:
        raise ConfigError(f"{error} {profiler.method()}") from None
    if plan.prediction is None:
        raise ConfigError(f"The planner made no prediction for {title}.")
    profile = profiler.profile(plan.slices)
    names = definition.layer_names
    return Preview(title, profiler.method(), names, plan, plan.prediction, profile, budget, profiler.rounds)


def curve(shown: Preview) -> list[tuple[int, float]]:
    """Return (budget, seconds) points, from the smallest feasible budget to that of the fastest plan."""

    def point(budget: float) -> tuple[int, float]:
        request = _request(shown.plan.layout.stages, shown.rounds, shown.plan.micro_batches, budget)
        try:
            found = choose_plan(shown.profile, request).prediction
        except NothingFits as error:
            return point(error.least)
        found = found or shown.prediction
        return max(found.peak_bytes), found.seconds

    ends = point(1), point(math.inf)
    least, most = ends[0][0], max(ends[1][0], ends[0][0])
    between = (point(least * (most / least) ** (step / (_CURVE_POINTS - 1))) for step in range(1, _CURVE_POINTS - 1))
    points = sorted({*ends, *between, (max(shown.prediction.peak_bytes), shown.prediction.seconds)})
    fastest = itertools.accumulate((seconds for _, seconds in points), min)  # a plan fits any larger budget too
    return list(zip((size for size, _ in points), fastest, strict=True))


def describe_point(point: tuple[int, float]) -> str:
    return f"{format_bytes(point[0])}: {format_seconds(point[1])}"
