"""Keep a running job within its budget, and say so where that fails."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from stagewise.data.feed import MicroBatch
from stagewise.model.module import PipelineModule
from stagewise.text import format_bytes
from stagewise.tuning.peaks import Peak, state_bytes, tensor_bytes
from stagewise.tuning.planning import Planning
from stagewise.tuning.shapes import shapes_of
from stagewise.values.tree import flatten

_OUT_OF_REACH = 64  # no routing makes a step take so many times its predicted peak


class BudgetGuard:
    """All ranks make every call. With no budget, each does nothing."""

    def __init__(self, module: PipelineModule, planning: Planning) -> None:
        self._module, self._planning, self._cluster = module, planning, module.mpu().cluster
        self._is_host = self._cluster.device.type == "cpu"

    def watching(
        self, call: str, optimizer: Any, batches: Sequence[MicroBatch]
    ) -> contextlib.AbstractContextManager[None]:
        """Around a step or an evaluation: warn if its real peak passes the budget."""
        budget = self._planning.budget
        return contextlib.nullcontext() if budget is None else self._watching(call, optimizer, batches, budget)

    @contextlib.contextmanager
    def _watching(self, call: str, optimizer: Any, batches: Sequence[MicroBatch], budget: int) -> Iterator[None]:
        planning, device, peak = self._planning, self._cluster.device, Peak(self._cluster.device)
        may_vary = planning.plan.is_data_dependent or planning.is_unmeasured
        with peak.watching(on_cpu=may_vary and not 0 < _OUT_OF_REACH * self._predicted() <= budget):
            yield
        if peak.height is None:
            return
        data = (tensor for batch in batches for tensor in (*batch.inputs.tensors, *flatten(batch.labels).tensors))
        taken = peak.height + state_bytes(self._module, optimizer, device) + tensor_bytes(data, device)
        if taken > budget:
            name = self._cluster.names[self._cluster.rank]
            planning.warn(
                f"pipeline.memory_budget, which is {format_bytes(budget)}, was exceeded in {call}",
                f"{name} held {format_bytes(taken)}. Give the micro-batch that takes the most memory as example=, use "
                "smaller micro-batches, or raise the budget.",
            )
            if call == "train_batch":
                planning.overrun = taken

    def evaluation_portion(self, count: int) -> int:
        """How many of an evaluation's micro-batches to read at once. On the CPU, they count against the budget."""
        planning, plan = self._planning, self._planning.plan
        if planning.budget is None or plan.prediction is None or not plan.batch_bytes:
            return count
        self._cluster.require_agreement({"eval_batch's number of micro-batches": str(count)})
        return plan.micro_batches + max(planning.budget - max(plan.prediction.peak_bytes), 0) // plan.batch_bytes

    def check_evaluation(self, optimizer: Any, batches: Sequence[MicroBatch]) -> None:
        """No plan makes a forward pass smaller, so a micro-batch that is too large gets a warning."""
        planning = self._planning
        if planning.budget is None:
            return
        shapes = [shapes_of(*batch) for batch in batches] if self._module.stage_id == 0 else []
        number = planning.shapes.largest_unknown(shapes)
        percent = 0 if number is None else round(100 * planning.shapes.growth(shapes[number]))
        percent = max(row[0] for row in self._cluster.meet("eval_batch", percent))
        planning.is_unmeasured = percent > 0
        if percent > 100:
            held = state_bytes(self._module, optimizer, self._cluster.device)
            working = planning.forward_bytes() or self._predicted() - held
            if held + working * percent / 100 > planning.budget:
                planning.warn(
                    "pipeline.memory_budget may be exceeded in eval_batch",
                    f"A micro-batch is {percent / 100:.1f} times as large as the largest that was planned for. "
                    "Evaluate on smaller micro-batches.",
                )

    def allows_background_save(self, optimizer: Any) -> bool:
        """Such a save keeps a copy of the state in host memory, beside the next steps."""
        budget = self._planning.budget
        if budget is None or not self._is_host:
            return True
        state = state_bytes(self._module, optimizer, self._cluster.device)
        return all(self._cluster.exchange(max(self._predicted(), state) + state <= budget))

    def _predicted(self) -> int:
        prediction = self._planning.plan.prediction
        return prediction.peak_bytes[self._module.stage_id] if prediction else 0
