"""The search: screen every variant with its own best cuts, simulate the promising ones in full, then move their cuts.

The effort is counted in simulated actions, not seconds, so the same profile always gives the same plan.
"""

import functools
import gc
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stagewise.errors import ConfigError
from stagewise.plan.actions import Block, Kind, Method, Program, bundled, with_blocks
from stagewise.plan.balance import Bounds
from stagewise.plan.costs import UnitCosts
from stagewise.plan.estimates import Estimator, ProfiledCosts, StaticMemory
from stagewise.plan.layout import Layout
from stagewise.plan.memory import memory_levels
from stagewise.plan.plan import Plan, Prediction
from stagewise.plan.planner.cutting import Cutter
from stagewise.plan.planner.fitting import spend_spare_memory
from stagewise.plan.planner.options import Options
from stagewise.plan.planner.screening import Estimate, Screen, moments_of
from stagewise.plan.planner.variants import Variant, variants_of
from stagewise.plan.profile import Profile
from stagewise.plan.simulator import simulate
from stagewise.plan.traffic import add_traffic
from stagewise.utils.text import format_bytes

_EFFORT = 40_000  # computations simulated in full
_MOST_PIECES = 400_000  # joined while cuts are refined, since each new cut costs as much as its chunks are long
_REFINED = 5  # variants whose cuts are moved
_REFITS = 3
_BUNDLES = 2, 3, 4, 5, 8
# The price of a deferred pass or a further chunk that a profile of single layers does not show: colder caches.
_DOUBT = 0.01


@dataclass(frozen=True, kw_only=True)
class Request:
    layouts: Sequence[Layout]  # to choose from
    micro_batches: int
    budgets: tuple[float, ...] = ()  # bytes, by stage; unlimited by default
    speeds: tuple[float, ...] = ()  # by stage, relative to the profiled device; 1 by default
    bounds: Bounds | None = None  # if the cuts are fixed
    schedule: str = "auto"
    # What a chunk from start to stop recomputes, if that is not the planner's to choose.
    blocks: Callable[[int, int], tuple[Block, ...]] | None = None
    longest_block: int | None = None


class NothingFits(Exception):
    def __init__(self, leanest: Plan, stage: int, least: int, static_memory: StaticMemory) -> None:
        super().__init__(least)
        self.leanest, self.stage, self.least, self.static_memory = leanest, stage, least, static_memory

    def explain(self, setting: str, budget: int) -> str:
        own = self.static_memory
        parts = {"weights": own.weights, "gradients": own.gradients, "optimizer state": own.optimizer}
        listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items())
        return (
            f"No plan fits {setting}, which is {format_bytes(budget)}. The least that would fit is {self.least} bytes "
            f"({format_bytes(self.least)}). Stage {self.stage}, with layers {self.leanest.layers_of(self.stage)}, then "
            f"holds {listed}, and activations, messages and temporaries "
            f"{format_bytes(max(self.least - sum(parts.values()), 0))}. Raise the budget, use more stages, or make the "
            "micro-batches smaller."
        )


class _Candidate(NamedTuple):
    variant: Variant
    bounds: Bounds


def choose_plan(profile: Profile, request: Request) -> Plan:
    """The fastest plan found within the budget."""
    was_collecting = gc.isenabled()
    gc.disable()  # the search makes millions of tuples, and each collection would walk all of torch
    try:
        return _Search(profile, request).run()
    finally:
        if was_collecting:
            gc.enable()


class _Search:
    def __init__(self, profile: Profile, request: Request) -> None:
        self.request, self.count, self.effort = request, request.micro_batches, _EFFORT
        self.budgets = request.budgets or (math.inf,) * request.layouts[0].stages
        self.speeds = request.speeds or (1.0,) * request.layouts[0].stages
        self.estimator = Estimator(profile, self.count)
        fixed = request.blocks
        options = (lambda *part: [fixed(*part)]) if fixed else Options(profile.layers, request.longest_block)
        self.screen = Screen(self.estimator, options, is_positional=fixed is not None)
        self.cutter = Cutter([layer.can_cut_after for layer in profile.layers])
        frugal = fixed is not None and bool(fixed(0, len(profile.layers)))
        layouts = [layout for layout in request.layouts if request.bounds or layout.chunks <= self.cutter.most_chunks()]
        if not layouts:
            raise ConfigError(
                f"The model can be cut into {self.cutter.most_chunks()} parts at most, too few for "
                f"{request.layouts[0].chunks}: the other layers' outputs, or the labels, cannot cross to another "
                "stage. Return dense tensors and plain values."
            )
        # Only messages that ride in their headers gain by sharing an envelope.
        is_light = profile.header_bytes and any(not layer.bytes.message for layer in profile.layers[:-1])
        bundles = [size for size in _BUNDLES if is_light and self.count % size == 0 and self.count >= 2 * size]
        self.variants = [each for layout in layouts for each in variants_of(layout, request.schedule, frugal, bundles)]
        self.sample = functools.cache(self._sample)
        self.computations = functools.cache(lambda variant: variant.computations(self.count // variant.bundle))
        self.tried: dict[_Candidate, tuple[float, Plan | None]] = {}

    def run(self) -> Plan:
        screened = sorted((self._screen(variant) for variant in self.variants), key=lambda pair: pair[0])
        for (overflow, _), candidate in screened:
            has_plan = any(plan for _, plan in self.tried.values())
            if self.effort > 0 or not (has_plan or overflow):
                self._try(candidate)
        if not any(plan for _, plan in self.tried.values()):
            self._fall_back()
        for candidate in sorted(self.tried, key=self._try)[:_REFINED]:
            self._refine(candidate, self.estimator.pieces_joined + _MOST_PIECES // _REFINED)
        return min((pair for pair in self.tried.values() if pair[1]), key=lambda pair: pair[0])[1]  # type: ignore[return-value]

    def _sample(self, variant: Variant) -> tuple[int, tuple[Program, ...], list[np.ndarray]]:
        """Enough micro-batches to reach the steady state: their count, their order and the stages' fullest moments."""
        layout = variant.layout
        enough = ((2 + variant.depth // 2) * layout.stages + 8) * variant.bundle
        count = self.count if variant.schedule == "gpipe" else min(self.count, enough)
        programs = tuple(bundled(program, variant.bundle) for program in variant.computations(count // variant.bundle))
        return count, programs, [moments_of(program, layout.chunks_of(stage)) for stage, program in enumerate(programs)]

    def _verdicts(self, candidate: _Candidate, budgets: Sequence[float]) -> Iterator[Estimate]:
        for stage, (moments, budget) in enumerate(zip(self.sample(candidate.variant)[2], budgets, strict=True)):
            yield self.screen.judge(candidate.variant.layout.ranges_of(stage, candidate.bounds), moments, budget)

    def _screen(self, variant: Variant) -> tuple[tuple[float, float], _Candidate]:
        """The variant's best cuts by the quick estimate, after (bytes over the budget, seconds)."""
        layout, budgets, speeds = variant.layout, self.budgets, self.speeds
        count, programs, moments = self.sample(variant)
        seconds = [layer.times.forward + layer.times.backward for layer in self.estimator.profile.layers]
        fair_share = sum(seconds) / sum(speeds) or 1.0

        def burden(stage: int, parts: tuple[tuple[int, int], ...]) -> float:
            spent, need, _ = self.screen.weigh(parts, moments[stage], budgets[stage])
            overflow = max(need / budgets[stage] - 1, 0.0)
            return min(spent / speeds[stage] / fair_share, 20) ** 6 + (
                1e9 * (overflow + overflow**2) if overflow else 0
            )

        bounds = self.request.bounds or self.cutter.improve(seconds, layout, burden)
        candidate = _Candidate(variant, bounds)
        verdicts = list(self._verdicts(candidate, budgets))
        if (overflow := max(each.bytes - budget for each, budget in zip(verdicts, budgets, strict=True))) > 0:
            return (overflow, 0.0), candidate
        costs = ProfiledCosts(self.estimator, layout, bounds, variant.bundle, self.speeds)
        sampled = simulate(self._dressed(programs, layout, verdicts), layout, costs).seconds
        steady = (self.count - count) * max(each.seconds / speeds[stage] for stage, each in enumerate(verdicts))
        return (0.0, (sampled + steady) * self._doubt(variant, programs)), candidate

    def _dressed(self, programs: Sequence[Program], layout: Layout, verdicts: Sequence[Estimate]) -> list[Program]:
        blocks = {
            chunk: own
            for stage, verdict in enumerate(verdicts)
            for chunk, own in zip(layout.chunks_of(stage), verdict.blocks, strict=True)
        }
        refillable = (Method.FULL, Method.CHEAP)
        early = {chunk for chunk, own in blocks.items() if own and own[-1].method in refillable} - {layout.chunks - 1}
        return [with_blocks(program, blocks, early) for program in programs]

    @staticmethod
    def _doubt(variant: Variant, programs: Sequence[Program]) -> float:
        kinds = [action.kind for action in programs[-1]]
        deferred = kinds.count(Kind.WEIGHTS) / kinds.count(Kind.BACKWARD)
        spare = (variant.depth - 1 + 3 * (variant.schedule == "gpipe")) / 10  # of two equal plans, the smaller
        return 1 + _DOUBT * (variant.layout.chunks_per_stage - 1 + deferred + spare)

    def _try(self, candidate: _Candidate) -> float:
        if candidate not in self.tried:
            plan = self._build(candidate, list(self._verdicts(candidate, self.budgets)), timed=True)
            self._record(candidate, plan)
        return self.tried[candidate][0]

    def _record(self, candidate: _Candidate, plan: Plan | None) -> None:
        if plan is None or plan.prediction is None or any(map(operator.gt, plan.prediction.peak_bytes, self.budgets)):
            self.tried[candidate] = math.inf, None
        else:
            self.tried[candidate] = plan.prediction.seconds * self._doubt(candidate.variant, plan.programs), plan

    def _build(self, candidate: _Candidate, verdicts: list[Estimate], timed: bool) -> Plan | None:
        """Simulate in full. Unless `timed`, neither the messages' order nor the peak depends on measured times."""
        (variant, bounds), layout = candidate, candidate.variant.layout
        if timed and any(each.bytes > 1.1 * budget for each, budget in zip(verdicts, self.budgets, strict=True)):
            return None
        costs = ProfiledCosts(self.estimator, layout, bounds, variant.bundle, self.speeds)
        order = self._dressed(self.computations(variant), layout, verdicts)
        self.effort -= sum(map(len, order))
        programs, traffic_costs = [], costs if timed and variant.bundle == 1 else UnitCosts()
        for stage, program in enumerate(add_traffic(order, layout, traffic_costs)):
            program = bundled(program, variant.bundle)
            chunks, parts = layout.chunks_of(stage), layout.ranges_of(stage, bounds)
            verdict, budget = verdicts[stage], self.budgets[stage]
            levels = memory_levels(program, stage, layout, costs, early=False)
            # The estimate guessed at the messages in flight. Ask it for as much less as it was off.
            for attempt in range(_REFITS, 0, -1):
                if not timed or max(levels) <= budget:
                    break
                allowed = verdict.bytes - (max(levels) - budget) if attempt > 1 else 0
                verdict = self.screen.judge(parts, self.sample(variant)[2][stage], allowed)
                program = with_blocks(program, dict(zip(chunks, verdict.blocks, strict=True)))
                levels = memory_levels(program, stage, layout, costs, early=False)
            if timed and max(levels) > budget:
                return None
            options = {chunk: self.screen.options(part) for chunk, part in zip(chunks, parts, strict=True)}
            programs.append(spend_spare_memory(program, levels, costs, options, max(budget, *levels)))
        prediction = Prediction.of(programs, layout, costs)
        return Plan(layout, bounds, variant.title(), self.count, tuple(programs), prediction, variant.bundle)

    def _refine(self, candidate: _Candidate, most_pieces: int) -> None:
        """The quick estimate evens out the work, but the waits at a step's two ends count as well."""
        while self.request.bounds is None:
            for bounds in self.cutter.neighbours(candidate.bounds):
                if self.effort <= 0 or self.estimator.pieces_joined > most_pieces:
                    return
                self.effort -= candidate.variant.layout.chunks
                if self._try(other := candidate._replace(bounds=bounds)) < self._try(candidate):
                    candidate = other
                    break
            else:
                return

    def _fall_back(self) -> None:
        """Search without the measured times, so that the least that one run names fits the next too."""
        candidate, plan = _Search(self.estimator.profile.timed_by_size(), self.request).leanest_plan()
        costs = ProfiledCosts(self.estimator, plan.layout, plan.bounds, speeds=self.speeds)
        prediction = Prediction.of(plan.programs, plan.layout, costs)
        plan, excess = (
            replace(plan, prediction=prediction),
            list(map(operator.sub, prediction.peak_bytes, self.budgets)),
        )
        if max(excess) > 0:
            stage = excess.index(max(excess))
            raise NothingFits(plan, stage, prediction.peak_bytes[stage], costs.static_memory[stage])
        self._record(candidate, plan)

    def leanest_plan(self) -> tuple[_Candidate, Plan]:
        candidates = [self._leanest(variant) for variant in self.variants if variant.depth == variant.bundle == 1]
        _, candidate, verdicts = min(candidates, key=lambda entry: entry[0])
        return candidate, self._build(candidate, verdicts, timed=False)  # type: ignore[return-value]

    def _leanest(self, variant: Variant) -> tuple[int, _Candidate, list[Estimate]]:
        layout, moments = variant.layout, self.sample(variant)[2]
        sizes = [4 * layer.bytes.weights + layer.bytes.saved for layer in self.estimator.profile.layers]
        scale = sum(sizes) or 1

        def burden(stage: int, parts: tuple[tuple[int, int], ...]) -> float:
            return (self.screen.weigh(parts, moments[stage], 0)[1] / scale) ** 12

        bounds = self.request.bounds or self.cutter.improve(sizes, layout, burden)
        verdicts = list(self._verdicts(_Candidate(variant, bounds), (0,) * layout.stages))
        # A further chunk means further messages in flight, which the estimate leaves out.
        messages = max((self.estimator.messages(edge)[0] for edge in bounds[1:-1]), default=0)
        need = max(verdict.bytes for verdict in verdicts) + 2 * messages * layout.chunks_per_stage
        return need, _Candidate(variant, bounds), verdicts
