"""Load or compute a plan. All ranks make every call and get the same plan, which only the engine applies."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from operator import gt
from typing import Any, NamedTuple, cast

from stagewise.config import Settings
from stagewise.distributed.context import DistributedContext
from stagewise.engine.limits import MemoryLimits
from stagewise.engine.measurements import Measurements
from stagewise.errors import ConfigError
from stagewise.model.intervals import blocks_by_interval
from stagewise.model.module import PipelineModule
from stagewise.model.parameter_index import ParameterIndex
from stagewise.model.stage import PipelineStage
from stagewise.plan.actions import Block
from stagewise.plan.balance import repeated
from stagewise.plan.files import load_plan, plan_from_data
from stagewise.plan.layout import Layout
from stagewise.plan.plan import Plan, unmeasured_plan
from stagewise.plan.planner import NothingFits, Request, choose_plan
from stagewise.plan.profile import Profile
from stagewise.plan.schedules import SCHEDULES, layouts_for
from stagewise.utils.text import format_bytes

OFFLOADING_FITS = "Offloading would fit"
_ADAM_COPIES = 2


class Limit(NamedTuple):
    """The memory budgets that the user has set, and the words for them in a refusal."""

    bytes: tuple[int, ...]  # by stage
    name: str
    is_strict: bool = True  # otherwise the leanest plan is taken where none fits
    host_name: str = "'pipeline.host_memory_budget'"
    could_offload: tuple[str, ...] = ()
    how_to_offload: str = """Set 'pipeline.offload' to "auto\""""


def make_plan(
    comm: DistributedContext,
    profile_with: Callable[[int], Profile],
    slice_counts: Sequence[int],
    request: Request,
    limit: Limit | None,
) -> Plan:
    """Return the fastest plan. Finer slices of the loss are slower, so they are tried only to save memory."""

    def search(profile: Profile, slices: int) -> Plan:
        is_last = slices == slice_counts[-1]
        try:
            plan = choose_plan(profile, request)
        except NothingFits as refusal:
            peaks = refusal.leanest.prediction.peak_bytes if refusal.leanest.prediction else ()
            if limit and (limit.is_strict or not is_last) and (refusal.is_host or any(map(gt, peaks, limit.bytes))):
                raise ConfigError(_explained(refusal, limit, profile, request) if is_last else "") from None
            plan = refusal.leanest
        varies = any(cost and cost.is_data_dependent for cost in (*profile.layers, profile.loss))
        return dataclasses.replace(
            plan, slices=slices, shapes=profile.shapes, batch_bytes=profile.batch_bytes, is_data_dependent=varies
        )

    best: Plan | None = None
    for slices in slice_counts:
        with contextlib.suppress(ConfigError) if best or slices != slice_counts[-1] else contextlib.nullcontext():
            profile = profile_with(slices)
            comm.begin("the planner")
            plan = _from_rank_zero(comm, functools.partial(search, profile, slices))
            if best is not None and len(plan.offload) >= len(best.offload):
                break
            if set((best := plan).offload) <= set(request.must_offload):
                break
    return cast(Plan, best)


def _explained(refusal: NothingFits, limit: Limit, profile: Profile, request: Request) -> str:
    if refusal.is_host:
        return refusal.explain(limit.host_name, int(request.host_budget))
    text = refusal.explain(limit.name, limit.bytes[refusal.stage])
    if "weights" in request.may_offload and not request.may_add_chunks and "weights" not in refusal.leanest.offload:
        return f'{text} To offload weights, pass partition_method="auto", and leave the placement and the schedule out.'
    if set(limit.could_offload) <= set(request.may_offload):
        return text
    try:
        plan = choose_plan(profile, dataclasses.replace(request, may_offload=limit.could_offload, is_quick=True))
    except NothingFits as other:
        needed = f"{format_bytes(other.least)} {'of host memory' if other.is_host else 'on a device'}"
        return f"{text} Offloading would not fit either: it needs {needed}."
    if not plan.offload:
        return text
    return f"{text} {OFFLOADING_FITS}, with the {' and '.join(plan.offload)} in host memory. {limit.how_to_offload}."


def _from_rank_zero(comm: DistributedContext, make: Callable[[], Plan]) -> Plan:
    with comm.propagate_errors("planning"):
        data = None if comm.rank else make().as_data()
    return plan_from_data(comm.broadcast_json(data))


class Planner:
    def __init__(self, module: PipelineModule, settings: Settings) -> None:
        self._module, self._definition, self._pipeline = module, module.pipeline_definition, settings.pipeline
        self._comm = comm = module.mpu().comm
        self._zero_stage = settings.zero_stage
        with comm.propagate_errors("initialize"):
            if self._definition.rounds > 1 and self._pipeline.schedule not in ("auto", "interleaved"):
                raise ConfigError(
                    f"'pipeline.schedule' is {self._pipeline.schedule!r}, but the forward pass goes through the blocks "
                    f"{self._definition.rounds} times, which only 'interleaved' can run. Leave the schedule out."
                )
            _check_layout(self._layouts()[0], self._pipeline.schedule, len(self._definition.layer_names))
        self.limits = limits = MemoryLimits(module, settings)
        self.budget = limits.budgets[module.stage_id] if limits.budgets else None  # this stage's
        interval = self._pipeline.activation_checkpoint_interval or module.activation_checkpoint_interval
        offloads = limits.may_offload + limits.required
        self.measurements = Measurements(self._definition, settings, bool(self.budget or interval), offloads)

    @property
    def is_fixed(self) -> bool:
        return self._pipeline.plan is not None

    def follow_interval(self) -> None:
        """Let the module's checkpoint interval override the config's, and plan without what was measured before."""
        self._pipeline = dataclasses.replace(self._pipeline, activation_checkpoint_interval=0)
        self.measurements.clear()

    def load(self, count: int | None) -> Plan:
        """Return the plan that the config names, which must be for `count` micro-batches if that is given."""
        return _from_rank_zero(self._comm, lambda: self._checked(self._pipeline.plan, count))

    def compute(self, count: int, is_strict: bool = True, share: float = 1.0, offloads: bool = True) -> Plan:
        """Plan for `count` micro-batches and a `share` of the budget, from all that has been measured.

        Without `offloads`, the plan offloads only what it must.
        """
        stage, measurements, limits = self._module.pipeline_stage, self.measurements, self.limits
        if stage is not None and not measurements.has_example:
            return self._unmeasured(stage, count)
        rooms = limits.budgets or limits.free_memory()
        may_offload = {*limits.may_offload * offloads, *limits.required}

        def by_interval(start: int, stop: int) -> tuple[Block, ...]:
            return self._blocks(measurements.parameter_index)(start, stop)

        request = Request(
            layouts=self._layouts(),
            micro_batches=count,
            budgets=tuple(int(share * room) for room in rooms),
            bounds=tuple(stage.bounds) if stage else None,
            rounds=self._definition.rounds,
            schedule=self._pipeline.schedule,
            blocks=None if self.budget else functools.cache(by_interval),
            may_offload=tuple(sorted(may_offload)),
            must_offload=self._already_offloaded(),
            host_budget=limits.host_budget or math.inf,
            may_add_chunks=stage is None and self._definition.requested_layout == (None, None),
        )
        slice_counts = [each for each in self._definition.loss_slices() if each >= measurements.slices]
        could_offload = limits.possible * (offloads and is_strict)
        limit = Limit(limits.budgets, "'pipeline.memory_budget'", is_strict, could_offload=could_offload)
        profile_with = functools.partial(measurements.profile, stage, rooms)
        return make_plan(self._comm, profile_with, slice_counts, request, limit if self.budget else None)

    def _already_offloaded(self) -> tuple[str, ...]:
        stage = self._module.pipeline_stage
        return tuple(sorted({*(stage.offloaded if stage else ()), *self.limits.required} - {"activations"}))

    def _unmeasured(self, stage: PipelineStage, count: int) -> Plan:
        """With a budget but no example yet, this plan stands until the first step's data is measured."""
        blocks_of, ranges = self._blocks(stage.parameter_index), zip(stage.bounds, stage.bounds[1:], strict=False)
        blocks = [() if self.budget else blocks_of(start, stop) for start, stop in ranges]
        schedule, ends_in_loss = self._pipeline.schedule, self._definition.ends_in_loss()
        offload = {*self._already_offloaded(), *self.limits.required}
        if "optimizer" in self.limits.may_offload and not self._state_fits(stage):  # before any of it is created
            offload.add("optimizer")
        return unmeasured_plan(
            stage.layout, stage.bounds, schedule, count, blocks, ends_in_loss, tuple(sorted(offload))
        )

    def _state_fits(self, stage: PipelineStage) -> bool:
        """Return whether the weights, the gradients and the state of Adam fit every stage's budget."""
        sizes = [0.0] * stage.layout.stages
        sharers = stage.grid.data_parallel_size if self._zero_stage else 1
        for entry in stage.parameter_index.parameters:
            copies = _ADAM_COPIES + (entry.dtype is not entry.gradient_dtype)
            sizes[entry.first.stage] += entry.bytes + entry.gradient_bytes * (1 + copies / sharers)
        return not any(map(gt, sizes, self.limits.budgets))

    def _blocks(self, index: ParameterIndex) -> Callable[[int, int], tuple[Block, ...]]:
        return blocks_by_interval(self._module, self._pipeline, index.layers_with_parameters())

    def _layouts(self) -> list[Layout]:
        if (stage := self._module.pipeline_stage) is not None:
            return [stage.layout]
        return layouts_for(self._module.num_stages, *self._definition.requested_layout, self._pipeline.schedule)

    def _checked(self, source: Any, count: int | None) -> Plan:
        plan, stage = source if isinstance(source, Plan) else load_plan(source), self._module.pipeline_stage
        facts = [
            ("stages", plan.layout.stages, self._module.num_stages),
            ("layers", plan.bounds[-1], len(self._definition.layer_names)),
            ("micro-batches", plan.micro_batches, count or plan.micro_batches),
        ]
        for name, planned, found in facts:
            if planned != found:
                raise ConfigError(f"'pipeline.plan' is for {planned} {name}, but this job has {found}. Make a new one.")
        if stage and (plan.layout.stage_of, list(plan.bounds)) != (stage.layout.stage_of, stage.bounds):
            raise ConfigError(
                f"'pipeline.plan' has split points {list(plan.bounds[1:-1])} and placement {plan.layout.placement!r}, "
                'but the model has others. Pass partition_method="auto", so that the plan places it.'
            )
        rounds, stages = self._definition.rounds, plan.layout.stages
        if rounds > 1 and (plan.layout.placement, plan.bounds) != ("loop", repeated(plan.bounds[: stages + 1], rounds)):
            raise ConfigError(
                f"'pipeline.plan' is not for a model that runs its blocks {rounds} times. Make a new one."
            )
        if plan.slices not in self._definition.loss_slices():
            raise ConfigError(f"'pipeline.plan' runs the loss in {plan.slices} slices, which this model cannot do.")
        self._check_memory(plan)
        return plan

    def _check_memory(self, plan: Plan) -> None:
        limits, found = self.limits, plan.prediction
        if lacking := set(plan.offload) - set(limits.possible):
            raise ConfigError(f"'pipeline.plan' offloads the {min(lacking)}, which this job cannot do. Make a new one.")
        if lacking := set(limits.required) - set(plan.offload) - {"activations"}:
            raise ConfigError(
                f"The config offloads the {min(lacking)}, but 'pipeline.plan' does not. Drop one of them."
            )
        budgets = {"memory_budget": limits.budgets, "host_memory_budget": [limits.host_budget] * plan.layout.stages}
        for key, sizes in zip(budgets, (found.peak_bytes, found.host_bytes) if found else (), strict=False):
            if over := [size for size, budget in zip(sizes, budgets[key], strict=False) if size > budget]:
                needed = format_bytes(max(over))
                raise ConfigError(f"'pipeline.plan' needs {needed}, more than 'pipeline.{key}'. Drop one of them.")


def _check_layout(layout: Layout, schedule: str, layers: int) -> None:
    if schedule != "auto" and layout.placement != SCHEDULES[schedule].placement:
        fitting = ", ".join(repr(name) for name, known in SCHEDULES.items() if known.placement == layout.placement)
        raise ConfigError(
            f"'pipeline.schedule' is {schedule!r}, but the model uses placement=\"{layout.placement}\". Pass "
            f'PipelineModule placement="{SCHEDULES[schedule].placement}", or choose one of {fitting}.'
        )
    if layout.placement == "line" and layout.chunks_per_stage > 1:
        raise ConfigError(f"The schedule {schedule!r} runs one chunk on each stage. Leave chunks_per_stage out.")
    if layout.chunks > layers:
        raise ConfigError(f"{layers} layers cannot fill {layout.chunks} chunks. Use fewer.")
