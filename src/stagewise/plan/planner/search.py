"""The planner's search: estimate every variant, simulate the promising ones, then refine their split points.

The effort is counted in simulated actions, not seconds, so the same profile always gives the same plan.
"""

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stagewise.errors import ConfigError
from stagewise.plan.actions import TRANSFERS, Blocks, Kind, Method, Program, bundled, with_blocks
from stagewise.plan.balance import Bounds
from stagewise.plan.costs import UnitCosts
from stagewise.plan.estimates import Estimator, ProfiledCosts
from stagewise.plan.layout import Layout
from stagewise.plan.memory import memory_levels
from stagewise.plan.plan import Plan, Prediction
from stagewise.plan.planner.fitting import spend_spare_memory
from stagewise.plan.planner.options import Options
from stagewise.plan.planner.partitioning import Partitioner
from stagewise.plan.planner.request import NothingFits, Request
from stagewise.plan.planner.screening import Estimate, Screen, moments_of
from stagewise.plan.planner.variants import Variant, variants_of
from stagewise.plan.profile import Profile
from stagewise.plan.simulator import moved_bytes, pass_costs, simulate
from stagewise.plan.traffic import add_traffic
from stagewise.plan.transfers import without_needless_transfers

_EFFORT = 40_000  # computations simulated in full
_MAX_JOINS = 400_000  # block costs joined while refining, since a new split takes time in proportion to its chunks
_REFINED = 5  # variants whose split points are refined
_REFITS = 3
_BUNDLES = 2, 3, 4, 5, 8
# The penalty for a deferred pass or an extra chunk. They make caches colder, which per-layer profiles do not show.
_PENALTY = 0.01


class _Candidate(NamedTuple):
    variant: Variant
    bounds: Bounds


class Search:
    """Plans for what `profile.offload` names. By default, it tries every variant that the request allows."""

    def __init__(self, profile: Profile, request: Request, variants: list[Variant] | None = None) -> None:
        self.request, self.count, self.offload = request, request.micro_batches, profile.offload
        self.effort = 0 if request.is_quick else _EFFORT
        self.budgets = request.budgets or (math.inf,) * request.layouts[0].stages
        self.speeds = request.speeds or profile.speeds or (1.0,) * request.layouts[0].stages
        self.estimator = Estimator(profile, self.count)
        fixed = request.blocks
        options = (lambda *part: [fixed(*part)]) if fixed else Options(profile.layers)
        self.screen = Screen(self.estimator, options, fixed is not None, request.host_budget)
        self.partitioner = Partitioner([layer.can_split_after for layer in profile.layers])
        saves_memory = fixed is not None and bool(fixed(0, len(profile.layers)))
        max_chunks = self.partitioner.max_chunks()
        layouts = [layout for layout in request.layouts if request.bounds or layout.chunks <= max_chunks]
        if not layouts:
            raise ConfigError(
                f"The model can be split into {max_chunks} parts at most, too few for "
                f"{request.layouts[0].chunks}: the other layers' outputs, or the labels, cannot be sent to another "
                "stage. Return dense tensors and plain values."
            )
        # Bundling helps only messages that are small enough to be sent inside their headers.
        can_bundle = profile.header_bytes and any(not layer.bytes.message for layer in profile.layers[:-1])
        bundles = [size for size in _BUNDLES if can_bundle and self.count % size == 0 and self.count >= 2 * size]
        if variants is None:
            variants = [v for layout in layouts for v in variants_of(layout, request.schedule, saves_memory, bundles)]
        self.variants = [each for each in variants if each.is_usual() or not request.is_quick] or variants
        self.sample = functools.cache(self._sample)
        self.computations = functools.cache(
            lambda variant: variant.computations(self.count // variant.bundle, self.offload)
        )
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
            self._refine(candidate, self.estimator.joins + _MAX_JOINS // _REFINED)
        return min((pair for pair in self.tried.values() if pair[1]), key=lambda pair: pair[0])[1]  # type: ignore[return-value]

    def only(self, variant: Variant) -> Plan | None:
        """Return this variant's plan for the request's split points, if it fits."""
        self._try(candidate := _Candidate(variant, self.request.bounds or ()))
        return self.tried[candidate][1]

    def _sample(self, variant: Variant) -> tuple[int, tuple[Program, ...], list[np.ndarray]]:
        """Schedule enough micro-batches for a steady state. Return the count, programs and peak moments."""
        layout = variant.layout
        enough = 2 * variant.group or ((2 + variant.depth // 2) * layout.stages + 8) * variant.bundle
        count = self.count if variant.schedule == "gpipe" else min(self.count, enough)
        in_bundles = variant.computations(count // variant.bundle, self.offload)
        programs = tuple(bundled(program, variant.bundle) for program in in_bundles)
        return count, programs, [moments_of(program, layout.chunks_of(stage)) for stage, program in enumerate(programs)]

    def _estimates(self, candidate: _Candidate, budgets: Sequence[float]) -> Iterator[Estimate]:
        for stage, (moments, budget) in enumerate(zip(self.sample(candidate.variant)[2], budgets, strict=True)):
            yield self.screen.estimate(candidate.variant.layout.ranges_of(stage, candidate.bounds), moments, budget)

    def _screen(self, variant: Variant) -> tuple[tuple[float, float], _Candidate]:
        """Return (bytes over budget, seconds) and the variant's best split, both by the quick estimate."""
        layout, budgets, speeds = variant.layout, self.budgets, self.speeds
        count, programs, moments = self.sample(variant)
        seconds = [layer.times.forward + layer.times.backward for layer in self.estimator.profile.layers]
        fair_share = sum(seconds) / sum(speeds) or 1.0

        def load(stage: int, parts: tuple[tuple[int, int], ...]) -> float:
            spent, need, _ = self.screen.evaluate(parts, moments[stage], budgets[stage])
            overflow = max(need / budgets[stage] - 1, 0.0)
            return min(spent / speeds[stage] / fair_share, 20) ** 6 + 1e9 * (overflow + overflow**2)

        bounds = self.request.bounds or self.partitioner.improve(seconds, layout, load)
        candidate = _Candidate(variant, bounds)
        estimates = list(self._estimates(candidate, budgets))
        if (overflow := max(each.bytes - budget for each, budget in zip(estimates, budgets, strict=True))) > 0:
            return (overflow, 0.0), candidate
        costs = ProfiledCosts(self.estimator, layout, bounds, variant.bundle, self.speeds)
        sampled = simulate(self._with_blocks(programs, layout, estimates), layout, costs).seconds
        steady = (self.count - count) * max(each.seconds / speeds[stage] for stage, each in enumerate(estimates))
        return (0.0, (sampled + steady) * self._penalty(variant, programs)), candidate

    def _with_blocks(self, programs: Sequence[Program], layout: Layout, estimates: list[Estimate]) -> list[Program]:
        blocks = {
            chunk: own
            for stage, estimate in enumerate(estimates)
            for chunk, own in zip(layout.chunks_of(stage), estimate.blocks, strict=True)
        }
        early = {chunk for chunk, own in blocks.items() if own and own[-1].method in (Method.FULL, Method.CHEAP)}
        return [with_blocks(program, blocks, early - {layout.chunks - 1}) for program in programs]

    @staticmethod
    def _penalty(variant: Variant, programs: Sequence[Program]) -> float:
        kinds = [action.kind for action in programs[-1]]
        deferred = kinds.count(Kind.WEIGHTS) / kinds.count(Kind.BACKWARD)
        spare = (variant.depth - 1 + 3 * (variant.schedule == "gpipe")) / 10  # ties go to less memory
        return 1 + _PENALTY * (variant.layout.chunks_per_stage - 1 + deferred + spare)

    def _try(self, candidate: _Candidate) -> float:
        if candidate not in self.tried:
            plan = self._build(candidate, list(self._estimates(candidate, self.budgets)), timed=True)
            self._record(candidate, plan)
        return self.tried[candidate][0]

    def _record(self, candidate: _Candidate, plan: Plan | None) -> None:
        if plan is None or plan.prediction is None or not self._fits(plan.prediction):
            self.tried[candidate] = math.inf, None
        else:
            self.tried[candidate] = plan.prediction.seconds * self._penalty(candidate.variant, plan.programs), plan

    def _fits(self, prediction: Prediction) -> bool:
        fits_host = max(prediction.host_bytes, default=0) <= self.request.host_budget
        return fits_host and all(map(operator.le, prediction.peak_bytes, self.budgets))

    def _build(self, candidate: _Candidate, estimates: list[Estimate], timed: bool) -> Plan | None:
        """Simulate in full. Unless `timed`, neither the messages' order nor the peak depends on measured times."""
        (variant, bounds), layout = candidate, candidate.variant.layout
        if timed and any(each.bytes > 1.1 * budget for each, budget in zip(estimates, self.budgets, strict=True)):
            return None
        costs = ProfiledCosts(self.estimator, layout, bounds, variant.bundle, self.speeds)
        order = self._with_blocks(self.computations(variant), layout, estimates)
        self.effort -= sum(map(len, order))
        programs, traffic_costs = [], costs if timed and variant.bundle == 1 else UnitCosts()
        for stage, program in enumerate(add_traffic(order, layout, traffic_costs)):
            program = bundled(program, variant.bundle)
            chunks, parts = layout.chunks_of(stage), layout.ranges_of(stage, bounds)
            estimate, budget = estimates[stage], self.budgets[stage]
            levels = memory_levels(program, stage, layout, costs, early=False)
            # The quick estimate only approximates the messages in flight, so lower its budget by its error.
            for attempt in range(_REFITS, 0, -1):
                if not timed or max(levels) <= budget:
                    break
                allowed = estimate.bytes - (max(levels) - budget) if attempt > 1 else 0
                estimate = self.screen.estimate(parts, self.sample(variant)[2][stage], allowed)
                program = with_blocks(program, dict(zip(chunks, estimate.blocks, strict=True)))
                levels = memory_levels(program, stage, layout, costs, early=False)
            if timed and max(levels) > budget:
                return None
            options = {chunk: self.screen.options(*part) for chunk, part in zip(chunks, parts, strict=True)}
            programs.append(_using_spare_memory(program, stage, layout, levels, costs, options, max(budget, *levels)))
        prediction = Prediction.of(programs, layout, costs)
        plan = Plan(layout, bounds, variant.title(), self.count, tuple(programs), prediction, variant.bundle)
        return replace(plan, offload=self.offload)

    def _refine(self, candidate: _Candidate, max_joins: int) -> None:
        """Try nearby splits. The quick estimate balances the work, but warmup and cooldown bubbles matter too."""
        while self.request.bounds is None:
            for bounds in self.partitioner.adjacent_stages(candidate.bounds):
                if self.effort <= 0 or self.estimator.joins > max_joins:
                    return
                self.effort -= candidate.variant.layout.chunks
                if self._try(other := candidate._replace(bounds=bounds)) < self._try(candidate):
                    candidate = other
                    break
            else:
                return

    def _fall_back(self) -> None:
        """Search without the measured times, so that the minimum budget reported by one run also fits the next."""
        candidate, plan = Search(self.estimator.profile.timed_by_size(), self.request, self.variants).leanest_plan()
        costs = ProfiledCosts(self.estimator, plan.layout, plan.bounds, speeds=self.speeds)
        prediction = Prediction.of(plan.programs, plan.layout, costs)
        plan = replace(plan, prediction=prediction)
        excess = list(map(operator.sub, prediction.peak_bytes, self.budgets))
        if max(excess) > 0:
            stage = excess.index(max(excess))
            raise NothingFits(plan, stage, prediction.peak_bytes[stage], costs.static_memory[stage])
        if not self._fits(prediction):
            stage = prediction.host_bytes.index(least := max(prediction.host_bytes))
            raise NothingFits(plan, stage, least, costs.static_memory[stage], is_host=True)
        self._record(candidate, plan)

    def leanest_plan(self) -> tuple[_Candidate, Plan]:
        candidates = [self._leanest(variant) for variant in self.variants if variant.depth == variant.bundle == 1]
        _, candidate, estimates = min(candidates, key=lambda entry: entry[0])
        return candidate, self._build(candidate, estimates, timed=False)  # type: ignore[return-value]

    def _leanest(self, variant: Variant) -> tuple[int, _Candidate, list[Estimate]]:
        layout, moments = variant.layout, self.sample(variant)[2]
        sizes = [4 * layer.bytes.weights + layer.bytes.saved for layer in self.estimator.profile.layers]
        scale, largest = sum(sizes) or 1, max(self.budgets)
        shares = [1.0 if budget == largest else max(budget / largest, 1e-3) for budget in self.budgets]

        def load(stage: int, parts: tuple[tuple[int, int], ...]) -> float:
            return (self.screen.evaluate(parts, moments[stage], 0)[1] / scale / shares[stage]) ** 12

        bounds = self.request.bounds or self.partitioner.improve(sizes, layout, load)
        estimates = list(self._estimates(_Candidate(variant, bounds), (0,) * layout.stages))
        # More chunks mean more messages in flight, which the estimate leaves out.
        messages = max((self.estimator.messages(edge)[0] for edge in bounds[1:-1]), default=0)
        need = max(int(each.bytes / share) for each, share in zip(estimates, shares, strict=True))
        need += 2 * messages * layout.chunks_per_stage
        return need, _Candidate(variant, bounds), estimates


def _using_spare_memory(
    program: Program,
    stage: int,
    layout: Layout,
    levels: list[int],
    costs: ProfiledCosts,
    options: Mapping[int, Sequence[Blocks]],
    budget: float,
) -> Program:
    """Recompute less, and copy less. Passes whose activations are offloaded keep their blocks."""
    program = spend_spare_memory(program, levels, costs, options, budget)
    if not any(action.kind in TRANSFERS for action in program):
        return program
    size_of = functools.partial(moved_bytes, passes=pass_costs(program, costs), costs=costs)
    return without_needless_transfers(program, memory_levels(program, stage, layout, costs), size_of, budget)
