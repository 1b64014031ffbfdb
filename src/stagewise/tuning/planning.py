"""Get the engine its plan, from a file, a named schedule or the planner, and again if the data outgrows it."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stagewise import torch_private
from stagewise.config import Settings
from stagewise.data.feed import MicroBatch
from stagewise.errors import ConfigError
from stagewise.model.intervals import blocks_by_interval
from stagewise.model.module import PipelineModule
from stagewise.plan.actions import Block
from stagewise.plan.files import load_plan, plan_from_data
from stagewise.plan.plan import Plan, unmeasured_plan
from stagewise.plan.planner import NothingFits, Request, choose_plan
from stagewise.plan.profile import OptimizerCost, Profile
from stagewise.runtime.wire import HEADER_BYTES, Wire
from stagewise.text import format_bytes
from stagewise.tuning.layouts import layouts_for
from stagewise.tuning.machines import free_bytes, measure_links, measure_optimizer, open_communicators
from stagewise.tuning.profiling import Example, LossDoesNotFit, Profiler
from stagewise.tuning.shapes import KnownShapes, shapes_of
from stagewise.update.optimizers import build_optimizer
from stagewise.values.tree import flatten

_MOST_PROFILES = 12  # data that keeps growing gets warnings from then on
_SHARE_OF_FREE = 0.9
_MAY_EXCEED = "pipeline.memory_budget may be exceeded"


class Planning:
    """All ranks make every call, and all get the same plan."""

    plan: Plan

    def __init__(self, module: PipelineModule, settings: Settings) -> None:
        self._module, self._settings = module, settings
        self._grid, self._cluster = module.mpu(), module.mpu().cluster
        self._count = settings.batch.micro_batches
        self._profile: Profile | None = None
        self._profiles = 0
        self.shapes = KnownShapes()
        self._optimizer: OptimizerCost | None = None
        self._warned: set[str] = set()
        self._frozen: list[torch.Tensor] = []  # when the plan was made
        self._share = 1.0  # of the budget to plan for; less once a real peak has passed its prediction
        self.overrun = 0  # this rank's peak in the last step, if that passed the budget
        self.is_unmeasured = False  # the present call does something that the plan was not measured for
        self._slices = 1
        self._example: Example | None = None  # the last that was measured, while the loss can still be sliced finer
        with self._cluster.together("initialize"):
            self._layouts = layouts_for(module, settings.pipeline.schedule)
        budget = settings.pipeline.memory_budget
        if budget == "auto" and self._cluster.backend == "nccl":
            open_communicators(self._grid)
        self.budget = self._free_memory() if budget == "auto" else budget

    def place(self, example: Example | None, optimizer: Any) -> None:
        """Make sure that the layers are placed. `optimizer` is what the user gave."""
        module, saved = self._module, self._settings.pipeline.plan
        if module._blueprint is not None and not module._is_placed:
            module._blueprint.set_loss(module.loss_fn)
        if saved is not None:
            self.plan = self._from_rank_zero(lambda: self._saved_plan(saved))
            module._slice_loss(self.plan.slices)
        elif not module._is_placed:
            with self._cluster.together("initialize"):
                if example is None:
                    raise ConfigError(
                        'partition_method="auto" measures the layers on one micro-batch. Pass PipelineModule '
                        "example=(inputs, labels), or initialize() training_data."
                    )
            # A function may name the placed parameters, so it cannot be tried yet. It is taken for Adam until then.
            is_known = optimizer is None or hasattr(optimizer, "param_groups")
            self._measure(example)
            self._measure_optimizer(optimizer if is_known else torch.optim.AdamW([{"params": []}]))
            self._choose(may_refuse=is_known)
            self._optimizer = self._optimizer if is_known else None
        if not module._is_placed:
            module._place(self.plan.layout, self.plan.bounds)
        module._settle()
        self._layouts = [module._layout]

    def settle(self, example: Example | None, optimizer: Any) -> None:
        """Make the plan final, now that there is an optimizer."""
        self._frozen = [weight for weight in self._module.parameters() if not weight.requires_grad]
        if self._settings.pipeline.plan is not None:
            self.shapes = KnownShapes(self.plan.shapes)
            return
        if self._optimizer is None and (self.budget is not None or self._profile is not None):
            self._measure_optimizer(optimizer)
            if self._profile is None and all(self._cluster.exchange(example is not None)):
                self._measure(example)
            if self._profile is not None:
                self._choose(may_refuse=True)
        if self._profile is None:
            self._follow_schedule()

    def prepare(self, batches: Sequence[MicroBatch], has_own_labels: bool, count: int) -> None:
        """Make sure that the plan serves a step on these micro-batches."""
        if count != self._count:
            self._change_count(count)
        self.is_unmeasured = False
        while self.budget is not None:
            shapes = [shapes_of(*batch) for batch in batches] if self._grid.stage_id == 0 else []
            own = self.shapes.largest_unknown(shapes)
            percent = 0 if own is None else round(100 * self.shapes.growth(shapes[own]))
            flags = -1 if own is None else own, percent, self._unfrozen_bytes(), self.overrun
            rows = self._cluster.meet("train_batch", *flags, torch_private.is_profiling())
            unknown, percent, unfrozen, overrun, is_profiling = map(max, zip(*rows, strict=True))
            if unknown < 0 and not unfrozen and not overrun:
                break
            number = max(rows[self._grid.pp_group[0]][0], 0)
            self.overrun, self._frozen = 0, [weight for weight in self._frozen if not weight.requires_grad]
            is_barred = self._profile is not None and (
                is_profiling or (self._profiles >= _MOST_PROFILES and not unfrozen)
            )
            if is_barred or self._settings.pipeline.plan is not None:
                self._go_on_unmeasured(percent / 100, unfrozen, self.budget)
                self.shapes.known = self.shapes.known or shapes  # an earlier release's plan names none
                break
            reason = "unfrozen parameters" if unfrozen else "a larger micro-batch" if unknown >= 0 else "a higher peak"
            if unfrozen:
                self.shapes = KnownShapes()
            if overrun and self.plan.prediction:
                self._share = min(self._share, max(self.plan.prediction.peak_bytes) / overrun)
            self._grow(batches[number] if batches else None, has_own_labels, reason)

    def _unfrozen_bytes(self) -> int:
        return sum(weight.nbytes for weight in self._frozen if weight.requires_grad)

    def _go_on_unmeasured(self, growth: float, unfrozen: int, budget: int) -> None:
        """Keep the plan, and warn if the step is likely not to fit. Its real peak is watched in any case."""
        self.is_unmeasured = True
        if self.plan.prediction is None:
            return
        peak = self.plan.prediction.peak_bytes[self._grid.stage_id]
        weights = sum(weight.nbytes * (1 + 3 * weight.requires_grad) for weight in self._module.parameters())
        if peak + max(peak - weights, 0) * max(growth - 1, 0) + 3 * unfrozen > budget:  # gradients and Adam's state
            self.warn(
                _MAY_EXCEED,
                "Parameters were unfrozen since the plan was made. Make a new plan with them trainable."
                if unfrozen
                else "A micro-batch is larger than any that the plan was made for. Give the largest as example=.",
            )

    def forward_bytes(self) -> int:
        """The most that a forward pass with no graph takes on this stage, if the layers were measured."""
        if self._profile is None:
            return 0
        costs = *self._profile.layers, *filter(None, [self._profile.loss])
        return max(costs[index].bytes.forward_peak + costs[index].bytes.message for index in self._module._layers)

    def memory_advice(self) -> str:
        """What to change after the device has run out of memory in a step."""
        if self.budget is None:
            return """Set 'pipeline.memory_budget', for example to "auto", to get a plan that fits the device."""
        return (
            f"Lower 'pipeline.memory_budget', which is {format_bytes(self.budget)}. It leaves out the CUDA context, "
            "NCCL's buffers, fragmentation and whatever else uses the device."
        )

    def _grow(self, batch: MicroBatch | None, has_own_labels: bool, reason: str) -> None:
        is_first = self._profile is None
        self._measure(batch and Example(batch.inputs.build(), batch.labels, not has_own_labels))
        try:
            self._choose(may_refuse=True)
        except ConfigError as error:
            if is_first:
                self._profile, self.shapes = None, KnownShapes()
                raise
            self._choose(may_refuse=False)  # a run that is under way is worth more than its budget
            self.warn(_MAY_EXCEED, f"It was planned again for {reason}. {error}")
            self._profiles = _MOST_PROFILES  # no plan is leaner than this one
        if self._cluster.rank == 0:
            print(
                f"stagewise: planned for {'the first micro-batches' if is_first else reason}: {self.plan}", flush=True
            )

    def _change_count(self, count: int) -> None:
        if self._settings.pipeline.plan is not None:
            raise self._cluster.everywhere(
                ConfigError(f"The saved plan is for {self._count} micro-batches, not {count}.")
            )
        before, self._count = self._count, count
        try:
            self._follow_schedule() if self._profile is None else self._choose(may_refuse=True)
        except ConfigError:
            self._count = before
            raise

    def warn(self, headline: str, text: str) -> None:
        """Once for each headline."""
        if headline not in self._warned:
            self._warned.add(headline)
            warnings.warn(f"{headline}. {text}", RuntimeWarning, stacklevel=2)

    def _follow_schedule(self) -> None:
        """With a budget but no example yet, this plan stands until the first step's data is measured."""
        module, pipeline = self._module, self._settings.pipeline
        ranges = zip(module.parts, module.parts[1:], strict=False)
        blocks = [() if self.budget else self._by_interval()(start, stop) for start, stop in ranges]
        self.plan = unmeasured_plan(
            module._layout, module.parts, pipeline.schedule, self._count, blocks, module._ends_in_loss()
        )

    def _by_interval(self) -> Callable[[int, int], tuple[Block, ...]]:
        module = self._module
        catalog = module._catalog if module._is_placed else self._catalog
        return blocks_by_interval(module, self._settings.pipeline, catalog.layers_with_parameters())

    def _measure(self, example: Example | None, least_slices: int = 1) -> None:
        """With the loss in the fewest slices that may fit. Fewer would take more memory to measure than any plan."""
        module, limit = self._module, self.budget or self._free_memory()
        options = [each for each in module._loss_slices() if each >= max(self._slices, least_slices)]
        for slices in options:
            needed = module._least_loss_bytes(example.inputs, slices) if example else 0
            if slices != options[-1] and max(self._cluster.exchange(needed)) > limit:
                continue
            if slices != self._slices:
                self._slices, self._profile, self.shapes = slices, None, KnownShapes()
                module._slice_loss(slices)
            try:
                return self._profile_layers(example)
            except LossDoesNotFit:
                if slices == options[-1]:
                    raise
        return None

    def _profile_layers(self, example: Example | None) -> None:
        module, grid, cluster, pipeline = self._module, self._grid, self._cluster, self._settings.pipeline
        with cluster.together("profiling"):
            if cluster.device.type == "cpu" and torch_private.is_profiling():
                raise ConfigError(
                    "The layers cannot be measured under torch's profiler. Start it after the first step."
                )
        wire = Wire(grid)
        recomputing = bool(
            self.budget or pipeline.activation_checkpoint_interval or module.activation_checkpoint_interval
        )
        found, self._catalog = Profiler(module, wire, recomputing).run(example)
        largest, is_host = max(layer.bytes.message for layer in found.layers), cluster.device.type == "cpu"
        parts = example[:2] if example and is_host else ()  # the feed copies each on its own
        size = sum(tensor.nbytes for part in parts for tensor in flatten(part).tensors)
        before, self._example = self._profile, example if module._loss_slices()[1:] else None
        found = dataclasses.replace(
            found,
            links=before.links if before else measure_links(grid, wire, largest),
            batch_bytes=max(cluster.exchange(size)),
            header_bytes=HEADER_BYTES * is_host,
            bucket_bytes=self._settings.reduce_bucket_bytes * (grid.data_parallel_size > 1),
        )
        self._profile, self._profiles = found.covering(before) if before else found, self._profiles + 1
        if example is not None:
            self.shapes.known.append(shapes_of(flatten(example.inputs), example.labels))

    def _measure_optimizer(self, optimizer: Any) -> None:
        choice, device = self._settings.optimizer, self._cluster.device
        if optimizer is None and choice is None:
            self._optimizer = OptimizerCost(0.0, 0.0, 0.0, 0.0)
            return
        sharers = self._grid.data_parallel_size if self._settings.zero_stage else 1
        catalog = self._module._catalog if self._module._is_placed else self._catalog
        stepped = sum(entry.gradient_bytes for entry in catalog.parameters) / self._module.num_stages / sharers
        with self._module._streams.borrowed():
            if optimizer is None and choice is not None:
                cost = measure_optimizer(lambda parameters: build_optimizer(choice, parameters), device, stepped)
            else:
                cost = measure_optimizer(lambda parameters: _another(optimizer, parameters), device, stepped)
        cost = OptimizerCost(*map(max, zip(*self._cluster.exchange(cost), strict=True)))
        masters = self._settings.precision.weights is not None
        bucket = self._settings.reduce_bucket_bytes * (masters and device.type != "cpu")
        self._optimizer = cost._replace(state=cost.state + masters, sharers=sharers, master_bucket=bucket)

    def _choose(self, may_refuse: bool) -> None:
        """Slicing the loss costs a second pass through the head, so it is tried only when nothing else fits."""
        while self.budget and self._slices < self._module._loss_slices()[-1]:
            with contextlib.suppress(ConfigError):
                return self._search(may_refuse=True)
            self._measure(self._example, self._slices + 1)
        return self._search(may_refuse)

    def _search(self, may_refuse: bool) -> None:
        module = self._module
        request = Request(
            layouts=self._layouts,
            micro_batches=self._count,
            budget=int(self._share * (self.budget or self._free_memory())),
            bounds=tuple(module.parts) if module._is_placed else None,
            schedule=self._settings.pipeline.schedule,
            blocks=None if self.budget else self._by_interval(),
        )

        profile: Profile = dataclasses.replace(self._profile, optimizer=self._optimizer)  # type: ignore[type-var,assignment]

        def choose() -> Plan:
            try:
                plan = choose_plan(profile, request)
            except NothingFits as refusal:
                if self.budget and may_refuse and refusal.least > self.budget:
                    raise ConfigError(refusal.explain("'pipeline.memory_budget'", self.budget)) from None
                plan = refusal.leanest
            return dataclasses.replace(
                plan,
                slices=self._slices,
                shapes=tuple(self.shapes.known),
                batch_bytes=profile.batch_bytes,
                is_data_dependent=any(cost and cost.is_data_dependent for cost in (*profile.layers, profile.loss)),
            )

        self._cluster.begin("the planner")
        self.plan = self._from_rank_zero(choose)

    def _from_rank_zero(self, make: Callable[[], Plan]) -> Plan:
        data = None
        with self._cluster.together("planning"):
            if self._cluster.rank == 0:
                data = make()._as_data()
        return plan_from_data(self._cluster.share(data))

    def _saved_plan(self, source: Any) -> Plan:
        plan, module = source if isinstance(source, Plan) else load_plan(source), self._module
        facts = [
            ("stages", plan.layout.stages, module.num_stages),
            ("layers", plan.bounds[-1], len(module._layer_names)),
            ("micro-batches", plan.micro_batches, self._count),
        ]
        for name, planned, found in facts:
            if planned != found:
                raise ConfigError(f"'pipeline.plan' is for {planned} {name}, but this job has {found}. Make a new one.")
        if module._is_placed and (plan.layout.stage_of, list(plan.bounds)) != (module._layout.stage_of, module.parts):
            raise ConfigError(
                f"'pipeline.plan' cuts before layers {list(plan.bounds[1:-1])} on a {plan.layout.placement}, but the "
                'model is placed otherwise. Pass partition_method="auto", so that the plan places it.'
            )
        if plan.slices not in module._loss_slices():
            raise ConfigError(f"'pipeline.plan' runs the loss in {plan.slices} slices, which this model cannot do.")
        if self.budget and plan.prediction and max(plan.prediction.peak_bytes) > self.budget:
            needed = format_bytes(max(plan.prediction.peak_bytes))
            raise ConfigError(f"'pipeline.plan' needs {needed}, more than 'pipeline.memory_budget'. Drop one of them.")
        return plan

    def _free_memory(self) -> int:
        cluster, module = self._cluster, self._module
        held = sum(parameter.nbytes for parameter in module.parameters()) if module._is_placed else 0
        return int(_SHARE_OF_FREE * min(cluster.exchange(free_bytes(cluster.device, cluster.sharers, held))))


def _another(optimizer: Any, parameters: list[Any]) -> Any:
    """An optimizer of the same class, with the settings of its first group."""
    accepted = inspect.signature(type(optimizer)).parameters
    settings = {key: value for key, value in optimizer.param_groups[0].items() if key in accepted and key != "params"}
    return type(optimizer)(parameters, **settings)
