"""Keep a running job within its memory budget: replan when the data or the model grows, and warn if that fails."""

import contextlib
import logging
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from stagewise.data.fetcher import MicroBatch
from stagewise.engine.planning import Planner
from stagewise.engine.shapes import KnownShapes, shapes_of
from stagewise.errors import ConfigError
from stagewise.model.stage import PipelineStage
from stagewise.plan.plan import Plan
from stagewise.profiling.peaks import Peak, state_bytes, tensor_bytes
from stagewise.profiling.profiler import Example
from stagewise.utils import torch_private
from stagewise.utils.text import format_bytes
from stagewise.utils.tree import flatten

logger = logging.getLogger(__name__)

_MOST_PROFILES = 12  # data that keeps growing gets warnings from then on
_OUT_OF_REACH = 64  # no routing makes a step take so many times its predicted peak
_MAY_EXCEED = "pipeline.memory_budget may be exceeded"


class BudgetGuard:
    """All ranks make every call. With no budget, each does nothing."""

    def __init__(self, stage: PipelineStage, planner: Planner, plan: Plan) -> None:
        self._stage, self._planner, self._measured, self._budget = stage, planner, planner.measurements, planner.budget
        self._comm = stage.grid.comm
        self._is_host = self._comm.device.type == "cpu"
        if planner.is_fixed:
            self._measured.shapes = KnownShapes(plan.shapes)
        self._frozen = [weight for weight in stage.module.parameters() if not weight.requires_grad]
        self._share = 1.0  # of the budget to plan for; less once a real peak has passed its prediction
        self._overrun = 0  # this rank's peak in the last step, if that passed the budget
        self._is_unmeasured = False  # the present call does something that the plan was not measured for
        self._is_leanest = False
        self._warned: set[str] = set()
        self.adopt(plan)

    def adopt(self, plan: Plan) -> None:
        """Forget the plans that were made before this one."""
        self._plans = {plan.micro_batches: plan}
        self._stage.offload(plan.offload)

    def follow_interval(self) -> None:
        """Use the module's present checkpoint interval from the next step on, unless a budget or a plan decides."""
        if not (self._planner.is_fixed or self._budget):
            self._planner.follow_interval()
            self._plans = {}

    def replan(self, plan: Plan, batches: Sequence[MicroBatch], has_own_labels: bool, count: int) -> Iterator[Plan]:
        """Yield new plans until one serves a step on these micro-batches. Each holds even if the next one fails."""
        measured, grid = self._measured, self._stage.grid
        if count not in self._plans:
            if self._planner.is_fixed:
                text = f"The saved plan is for {plan.micro_batches} micro-batches, not {count}."
                raise self._comm.mark_collective(ConfigError(text))
            # Automatic micro-batches grow in number in the middle of a run, which is worth more than its budget.
            self._plans[count] = new = self._planner.compute(count, not measured.scales, self._share)
            if not self._stage.offloaded.issuperset(set(new.offload) - {"activations"}):
                self.adopt(new)
            if self._budget and self._headroom(new) < 0:
                self._warn(_MAY_EXCEED, f"No plan for {count} micro-batches fits it.")
        if self._plans[count] is not plan:
            yield (plan := self._plans[count])
        self._is_unmeasured = False
        while self._budget is not None:
            shapes, own, percent = self._largest_unknown(batches)
            unfrozen = sum(weight.nbytes for weight in self._frozen if weight.requires_grad)
            flags = own, percent, unfrozen, self._overrun, torch_private.is_profiling()
            rows = self._comm.check_same_call("train_batch", *flags)
            unknown, percent, unfrozen, overrun, is_profiling = map(max, zip(*rows, strict=True))
            if unknown < 0 and not unfrozen and not overrun:
                break
            self._overrun, self._frozen = 0, [weight for weight in self._frozen if not weight.requires_grad]
            is_spent = (self._is_leanest or measured.count >= _MOST_PROFILES) and not unfrozen
            if self._planner.is_fixed or (measured.has_example and (is_profiling or is_spent)):
                self._warn_if_too_large(plan, percent / 100, unfrozen, self._budget)
                measured.shapes.known = measured.shapes.known or shapes  # an earlier release's plan names none
                break
            reason = "unfrozen parameters" if unfrozen else "a larger micro-batch" if unknown >= 0 else "a higher peak"
            if unfrozen:
                measured.shapes = KnownShapes()
            if overrun and plan.prediction:
                self._share = min(self._share, max(plan.prediction.peak_bytes) / overrun)
            batch = batches[max(rows[grid.pp_group[0]][0], 0)] if batches else None
            plan = self._replan(
                batch and Example(batch.inputs.build(), batch.labels, not has_own_labels), count, reason
            )
            self.adopt(plan)
            yield plan

    def _largest_unknown(self, batches: Sequence[MicroBatch]) -> tuple[list[Any], int, int]:
        """The shapes, the index of the largest that was not measured or -1, and its size in percent of the known."""
        shapes = [() if batch.is_planned else shapes_of(*batch[:2]) for batch in batches] if self._stage.id == 0 else []
        if (index := self._measured.shapes.largest_unknown(shapes)) is None:
            return shapes, -1, 0
        return shapes, index, round(100 * self._measured.shapes.growth(shapes[index]))

    def _replan(self, example: Example | None, count: int, reason: str) -> Plan:
        is_first = self._measured.latest is None
        self._measured.add_example(example)
        try:
            plan = self._planner.compute(count, share=self._share)
        except ConfigError as error:
            if is_first:
                self._measured.clear()
                raise
            plan = self._planner.compute(count, False, self._share)  # a running job is worth more than its budget
            self._warn(_MAY_EXCEED, f"It was planned again for {reason}. {error}")
            self._is_leanest = True
        if self._comm.rank == 0:
            logger.info("stagewise: planned for %s: %s", "the first micro-batches" if is_first else reason, plan)
        return plan

    def _warn_if_too_large(self, plan: Plan, growth: float, unfrozen: int, budget: int) -> None:
        """For a step that cannot be planned again. Its real peak is watched in any case."""
        self._is_unmeasured, peak = True, self._predicted(plan)
        here = (weight for weight in self._stage.module.parameters() if weight.device.type == self._comm.device.type)
        weights = sum(weight.nbytes * (1 + 3 * weight.requires_grad) for weight in here)
        if peak and peak + max(peak - weights, 0) * max(growth - 1, 0) + 3 * unfrozen > budget:  # as with Adam
            self._warn(
                _MAY_EXCEED,
                "Parameters were unfrozen since the plan was made. Make a new plan with them trainable."
                if unfrozen
                else "A micro-batch is larger than any that the plan was made for. Give the largest as example=.",
            )

    @contextlib.contextmanager
    def watching(self, call: str, plan: Plan, optimizer: Any, batches: Sequence[MicroBatch]) -> Iterator[None]:
        """Around a step or an evaluation: warn if its real peak passes the budget."""
        if (budget := self._budget) is None:
            yield
            return
        device, peak = self._comm.device, Peak(self._comm.device)
        may_vary = plan.is_data_dependent or self._is_unmeasured
        with peak.watching(on_cpu=may_vary and not 0 < _OUT_OF_REACH * self._predicted(plan) <= budget):
            yield
        if peak.height is None:
            return
        data = (tensor for batch in batches for tensor in (*batch.inputs.tensors, *flatten(batch.labels).tensors))
        if (taken := peak.height + self._state_bytes(optimizer) + tensor_bytes(data, device)) > budget:
            self._warn(
                f"pipeline.memory_budget, which is {format_bytes(budget)}, was exceeded in {call}",
                f"{self._comm.names[self._comm.rank]} held {format_bytes(taken)}. Give the micro-batch that takes the "
                "most memory as example=, use smaller micro-batches, or raise the budget.",
            )
            if call == "train_batch":
                self._overrun = taken

    def evaluation_portion(self, plan: Plan, count: int) -> int:
        """How many of an evaluation's micro-batches to read at once. On the CPU, they count against the budget."""
        if self._budget is None or plan.prediction is None or not plan.batch_bytes:
            return count
        self._comm.require_agreement({"eval_batch's number of micro-batches": str(count)})
        return plan.micro_batches + max(self._headroom(plan), 0) // plan.batch_bytes

    def _headroom(self, plan: Plan) -> int:
        """Return the least that any stage has to spare."""
        peaks = plan.prediction.peak_bytes if plan.prediction else ()
        return min(map(operator.sub, self._planner.limits.budgets, peaks), default=0)

    def check_evaluation(self, plan: Plan, optimizer: Any, batches: Sequence[MicroBatch]) -> None:
        """No plan makes a forward pass smaller, so a micro-batch that is too large gets a warning."""
        if self._budget is None:
            return
        percent = max(row[0] for row in self._comm.check_same_call("eval_batch", self._largest_unknown(batches)[2]))
        self._is_unmeasured = percent > 0
        if percent > 100:
            held = self._state_bytes(optimizer)
            if held + (self._forward_bytes() or self._predicted(plan) - held) * percent / 100 > self._budget:
                self._warn(
                    f"{_MAY_EXCEED} in eval_batch",
                    f"A micro-batch is {percent / 100:.1f} times as large as the largest that was planned for. "
                    "Evaluate on smaller micro-batches.",
                )

    def allows_background_save(self, plan: Plan, optimizer: Any) -> bool:
        """Such a save keeps a copy of the state in host memory during the next steps."""
        if self._budget is None or not self._is_host:
            return True
        state = self._state_bytes(optimizer)
        return all(self._comm.all_gather_json(max(self._predicted(plan), state) + state <= self._budget))

    def memory_advice(self) -> str:
        """What to change after the device has run out of memory in a step."""
        if self._budget is None:
            return """Set 'pipeline.memory_budget', for example to "auto", to get a plan that fits the device."""
        return (
            f"Lower 'pipeline.memory_budget', which is {format_bytes(self._budget)}. It leaves out the CUDA context, "
            "NCCL's buffers, fragmentation and whatever else uses the device."
        )

    def _forward_bytes(self) -> int:
        """The peak of a forward pass with no graph on this stage, if the layers were measured."""
        if (profile := self._measured.latest) is None:
            return 0
        costs = *profile.layers, *filter(None, [profile.loss])
        return max(costs[index].bytes.forward_peak + costs[index].bytes.message for index in self._stage.layers)

    def _state_bytes(self, optimizer: Any) -> int:
        return state_bytes(self._stage.module, optimizer, self._comm.device)

    def _predicted(self, plan: Plan) -> int:
        return plan.prediction.peak_bytes[self._stage.id] if plan.prediction else 0

    def _warn(self, headline: str, text: str) -> None:
        """Once for each headline."""
        if headline not in self._warned:
            self._warned.add(headline)
            warnings.warn(f"{headline}. {text}", RuntimeWarning, stacklevel=2)
