"""Load or compute a plan. All ranks make every call and get the same plan, which only the engine applies."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stagewise.config import Settings
from stagewise.distributed.context import DistributedContext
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
from stagewise.profiling.machines import free_bytes, open_communicators
from stagewise.utils.text import format_bytes

_SHARE_OF_FREE = 0.9


class Limit(NamedTuple):
    """A memory budget that the user has set."""

    bytes: int
    name: str  # of the setting, for the error
    is_strict: bool = True  # otherwise the leanest plan is taken where none fits


def make_plan(
    comm: DistributedContext,
    profile_with: Callable[[int], Profile],
    slice_counts: Sequence[int],
    request: Request,
    limit: Limit | None,
) -> Plan:
    """Return the fastest plan. Slicing the loss costs a second pass through the head, so fewer slices come first."""

    def search(profile: Profile, slices: int) -> Plan:
        try:
            plan = choose_plan(profile, request)
        except NothingFits as refusal:
            if limit and (limit.is_strict or slices != slice_counts[-1]) and refusal.least > limit.bytes:
                raise ConfigError(refusal.explain(limit.name, limit.bytes)) from None
            plan = refusal.leanest
        varies = any(cost and cost.is_data_dependent for cost in (*profile.layers, profile.loss))
        return dataclasses.replace(
            plan, slices=slices, shapes=profile.shapes, batch_bytes=profile.batch_bytes, is_data_dependent=varies
        )

    def plan_with(slices: int) -> Plan:
        profile = profile_with(slices)
        comm.begin("the planner")
        return _from_rank_zero(comm, lambda: search(profile, slices))

    for slices in slice_counts[:-1]:
        with contextlib.suppress(ConfigError):
            return plan_with(slices)
    return plan_with(slice_counts[-1])


def _from_rank_zero(comm: DistributedContext, make: Callable[[], Plan]) -> Plan:
    with comm.propagate_errors("planning"):
        data = None if comm.rank else make().as_data()
    return plan_from_data(comm.broadcast_json(data))


class Planner:
    def __init__(self, module: PipelineModule, settings: Settings) -> None:
        self._module, self._definition, self._pipeline = module, module.pipeline_definition, settings.pipeline
        self._comm = comm = module.mpu().comm
        with comm.propagate_errors("initialize"):
            if self._definition.rounds > 1 and self._pipeline.schedule not in ("auto", "interleaved"):
                raise ConfigError(
                    f"'pipeline.schedule' is {self._pipeline.schedule!r}, but the forward pass goes through the blocks "
                    f"{self._definition.rounds} times, which only 'interleaved' can run. Leave the schedule out."
                )
            _check_layout(self._layouts()[0], self._pipeline.schedule, len(self._definition.layer_names))
        budget = self._pipeline.memory_budget
        if budget == "auto" and comm.backend == "nccl":
            open_communicators(module.mpu())
        self.budget = self._free_memory() if budget == "auto" else budget
        interval = self._pipeline.activation_checkpoint_interval or module.activation_checkpoint_interval
        self.measurements = Measurements(self._definition, settings, recomputing=bool(self.budget or interval))

    @property
    def is_fixed(self) -> bool:
        return self._pipeline.plan is not None

    def load(self, count: int | None) -> Plan:
        """Return the plan that the config names, which must be for `count` micro-batches if that is given."""
        return _from_rank_zero(self._comm, lambda: self._checked(self._pipeline.plan, count))

    def compute(self, count: int, is_strict: bool = True, share: float = 1.0) -> Plan:
        """Plan for `count` micro-batches and a `share` of the budget, from all that has been measured."""
        stage, measurements = self._module.pipeline_stage, self.measurements
        if stage is not None and not measurements.has_example:
            return self._unmeasured(stage, count)
        room = self.budget or self._free_memory()

        def by_interval(start: int, stop: int) -> tuple[Block, ...]:
            return self._blocks(measurements.parameter_index)(start, stop)

        request = Request(
            layouts=self._layouts(),
            micro_batches=count,
            budgets=(int(share * room),) * self._module.num_stages,
            bounds=tuple(stage.bounds) if stage else None,
            rounds=self._definition.rounds,
            schedule=self._pipeline.schedule,
            blocks=None if self.budget else functools.cache(by_interval),
        )
        slice_counts = [each for each in self._definition.loss_slices() if each >= measurements.slices]
        limit = Limit(self.budget, "'pipeline.memory_budget'", is_strict) if self.budget else None
        profile_with = functools.partial(measurements.profile, stage, room)
        return make_plan(self._comm, profile_with, slice_counts, request, limit)

    def _unmeasured(self, stage: PipelineStage, count: int) -> Plan:
        """With a budget but no example yet, this plan stands until the first step's data is measured."""
        blocks_of, ranges = self._blocks(stage.parameter_index), zip(stage.bounds, stage.bounds[1:], strict=False)
        blocks = [() if self.budget else blocks_of(start, stop) for start, stop in ranges]
        schedule, ends_in_loss = self._pipeline.schedule, self._definition.ends_in_loss()
        return unmeasured_plan(stage.layout, stage.bounds, schedule, count, blocks, ends_in_loss)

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
        if self.budget and plan.prediction and max(plan.prediction.peak_bytes) > self.budget:
            needed = format_bytes(max(plan.prediction.peak_bytes))
            raise ConfigError(f"'pipeline.plan' needs {needed}, more than 'pipeline.memory_budget'. Drop one of them.")
        return plan

    def _free_memory(self) -> int:
        comm, module = self._comm, self._module
        held = sum(parameter.nbytes for parameter in module.parameters()) if module.pipeline_stage else 0
        return int(_SHARE_OF_FREE * min(comm.all_gather_json(free_bytes(comm.device, comm.sharers, held))))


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
