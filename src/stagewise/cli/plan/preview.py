"""Compute a model's plan, and collect what `stagewise plan` displays."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from stagewise.cli.plan.profiler import ModelProfiler
from stagewise.engine.planning import Limit, make_plan
from stagewise.errors import ConfigError
from stagewise.plan.actions import OFFLOADABLE
from stagewise.plan.estimates import Estimator, ProfiledCosts
from stagewise.plan.layout import Layout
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
    request: Request
    tokens: int | None  # in a micro-batch, if it is of a language model

    def costs(self) -> ProfiledCosts:
        plan, profile = self.plan, replace(self.profile, offload=self.plan.offload)
        return ProfiledCosts(Estimator(profile, plan.micro_batches), plan.layout, plan.bounds, plan.bundle)

    def rows(self) -> list[list[str]]:
        plan, rows = self.plan, [["stage", "layers", "recomputed", *self.plan.predicted_columns(), "bubble", "holds"]]
        for stage, busy in enumerate(self.prediction.busy_seconds):
            bubble = f"{1 - busy / self.prediction.seconds:.0%}"
            own = plan.layers_of(stage), plan.recomputed_by(stage), *plan.predicted_for(stage), bubble
            rows.append([str(stage), *own, self._held_by(stage)])
        return rows

    def memory_rows(self) -> list[list[str]]:
        """Return each stage's peak by kind. Offloaded weights and gradients count as their largest chunk."""
        costs, budgets, layout = self.costs(), self.request.budgets, self.plan.layout
        rows = [["stage", "weights", "gradients", "optimizer", "activations and other", *["headroom"] * bool(budgets)]]
        for stage, (own, peak) in enumerate(zip(costs.static_memory, self.prediction.peak_bytes, strict=True)):
            weights, gradients = (
                kept + max(costs.offloaded_bytes(what, chunk) for chunk in layout.chunks_of(stage))
                for kept, what in ((own.weights, "weights"), (own.gradients, "gradients"))
            )
            sizes = [weights, gradients, own.optimizer, max(peak - weights - gradients - own.optimizer, 0)]
            sizes += [int(budget) - peak for budget in budgets[stage : stage + 1]]
            rows.append([str(stage), *map(format_bytes, sizes)])
        return rows

    def totals(self) -> str:
        tokens, on_host = (self.tokens or 0) * self.plan.micro_batches, sum(self.prediction.host_bytes)
        speed = f"{tokens / self.prediction.seconds:,.0f} tokens/s; " * bool(tokens)
        return f"Predicted: {speed}{format_bytes(on_host) if on_host else 'nothing'} offloaded to host memory."

    def _held_by(self, stage: int) -> str:
        ranges = self.plan.layout.ranges_of(stage, self.plan.bounds)
        names = (name for start, stop in ranges for name in self.names[start:stop])
        runs = [(_printable(name), len(list(same))) for name, same in itertools.groupby(names)]
        shown = [f"{count} × {name}" if count > 1 else name for name, count in runs]
        return ", ".join(shown[:_MOST_NAMES] + ["…"] * (len(shown) > _MOST_NAMES))

    def headline(self) -> str:
        sizes = [format_bytes(int(each)) for each in self.request.budgets]
        budget = (
            f"budgets of {', '.join(sizes)}"
            if len(set(sizes)) > 1
            else f"a budget of {sizes[0]}"
            if sizes
            else "no budget"
        )
        return f"{self.plan.headline()}; peak {format_bytes(max(self.prediction.peak_bytes))}, with {budget}"

    def __str__(self) -> str:
        tables = format_table(self.rows()), "Memory by kind:", format_table(self.memory_rows())
        return "\n".join([_printable(self.title), self.headline(), *tables, self.totals(), self.method])


def _printable(text: str) -> str:
    """Escape control characters, so that a name cannot control the terminal or break a table row."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


@dataclass(frozen=True)
class Previewer:
    profiler: ModelProfiler
    micro_batches: int | None  # by default, four for each stage
    offload: bool

    def request(self, stages: int, is_quick: bool = False) -> Request:
        rounds, devices = self.profiler.rounds(stages), self.profiler.devices
        return Request(
            layouts=[Layout(stages, "loop", rounds)] if rounds > 1 else layouts_for(stages, None, None, "auto"),
            micro_batches=self.micro_batches or 4 * stages,
            budgets=devices.budgets_of(stages),
            rounds=rounds,
            may_offload=OFFLOADABLE * self.offload,
            host_budget=devices.host_budget,
            may_add_chunks=True,
            is_quick=is_quick,
        )

    def plan(self, stages: int, is_quick: bool = False) -> Plan:
        definition, request = self.profiler.definition, self.request(stages, is_quick)
        name, budgets = "the budget of a stage", self.profiler.devices.budgets_of(stages)
        limit = Limit(budgets, "--memory" if self.profiler.devices.is_memory_given else name, True, "--host-memory")
        limit = limit._replace(could_offload=OFFLOADABLE * (not is_quick), how_to_offload="Add --offload")
        profile_with = functools.partial(self.profiler.profile, stages=stages)
        return make_plan(
            definition.grid.comm, profile_with, definition.loss_slices(), request, limit if budgets else None
        )

    def preview(self, title: str, stages: int) -> Preview:
        profiler = self.profiler
        try:
            plan = self.plan(stages)
        except ConfigError as error:
            raise ConfigError(f"{error} {profiler.method()}") from None
        if plan.prediction is None:
            raise ConfigError(f"The planner made no prediction for {title}.")
        profile, names = profiler.profile(plan.slices, stages), profiler.definition.layer_names
        method, request = profiler.method(bool(plan.offload)), self.request(stages)
        return Preview(title, method, names, plan, plan.prediction, profile, request, profiler.tokens)


def curve(shown: Preview) -> list[tuple[int, float]]:
    """Return (budget, seconds) points, from the smallest feasible budget to that of the fastest plan."""

    def point(budget: float) -> tuple[int, float]:
        request = replace(shown.request, budgets=(budget,) * shown.plan.layout.stages, is_quick=True)
        try:
            found = choose_plan(shown.profile, request).prediction
        except NothingFits as error:
            found = error.leanest.prediction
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
