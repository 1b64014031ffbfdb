"""Run micro-batches forward, and collect what `eval_batch` returns."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from stagewise.distributed.grid import PipelineParallelGrid
from stagewise.engine.losses import Losses, Outcome
from stagewise.engine.parts import EngineParts
from stagewise.errors import EndOfData, PipelineError
from stagewise.model.chunk import StepOptions
from stagewise.model.module import PipelineModule
from stagewise.plan.plan import Plan, evaluation
from stagewise.runtime.executor import Step
from stagewise.utils.strides import to_device
from stagewise.utils.tree import flatten, map_tensors


class Evaluation:
    """One call of `eval_batch`."""

    def __init__(
        self, parts: EngineParts, count: int, compute_loss: bool, averages: bool, returns_outputs: bool
    ) -> None:
        self.last_output: Any = None
        self._parts, self._definition, self._count = parts, parts.stage.definition, count
        self._losses, self._compute_loss = Losses(parts.stage.grid, count), compute_loss
        self._averages = averages and (compute_loss or self._definition.averages_outputs)
        self._returns_outputs = returns_outputs or not compute_loss
        self._outputs: list[Any] = []

    def run(self, plan: Plan, optimizer: Any, data: Iterator[Any] | None) -> Outcome:
        progress, portion = self._parts.progress, self._parts.budget.evaluation_portion(plan, self._count)
        for first in range(0, self._count, portion):
            self._run_portion(plan, optimizer, data, range(first, min(first + portion, self._count)))
        progress.evaluations += 1
        outcome = self._losses.all_reduce()
        if self._compute_loss:
            self._parts.monitors.write(progress.samples, lambda: {"eval_loss": float(outcome.loss)})
        return outcome

    def _run_portion(self, plan: Plan, optimizer: Any, data: Iterator[Any] | None, numbers: range) -> None:
        """Each micro-batch keeps its number, and so its random numbers."""
        parts = self._parts
        try:
            batches, has_own_labels = parts.fetcher.fetch("eval_batch", data, len(numbers), self._compute_loss)
        except EndOfData as error:
            if len(numbers) < self._count:
                error.args = (f"{error} Before those, eval_batch had read {numbers.start} of its {self._count}.",)
            raise
        parts.budget.check_evaluation(plan, optimizer, batches)
        program = evaluation(plan.layout, len(numbers), plan)[parts.stage.id]
        program = tuple(action._replace(micro_batch=numbers[action.micro_batch]) for action in program)
        key = "evaluation", parts.progress.steps, parts.progress.evaluations
        options, numbered = StepOptions(plan.slices, self._returns_outputs), batches[:1] * numbers.start + batches
        losses, done = self._losses, len(self._outputs)
        earlier = losses.values, losses.metrics
        with parts.budget.watching("eval_batch", plan, optimizer, batches), self._definition.rng.fork_rng():
            while True:
                losses.values, losses.metrics = (
                    earlier[0].copy(),
                    {name: each.copy() for name, each in earlier[1].items()},
                )
                step = Step(key, False, options, losses.metrics, numbered, has_own_labels, self._conclude)
                self._definition.start_step()
                parts.executor.run(program, step)
                if not self._definition.must_repeat():
                    return
                del self._outputs[done:]

    def result(self, outcome: Outcome, broadcasts_loss: bool) -> Any:
        grid, last = self._parts.stage.grid, self._parts.stage.layout.stage_of[-1]
        if grid.stage_id != last and not (self._compute_loss and broadcasts_loss):
            return None
        if not self._compute_loss:
            return self._joined_outputs(grid)
        return (
            outcome.loss if self._averages else self._each_loss(grid, grid.pp_group[last] if broadcasts_loss else None)
        )

    def _conclude(self, output: Any, loss: Callable[[], Any]) -> None:
        self.last_output = output = self._definition.visible_output(output) if self._returns_outputs else None
        if self._compute_loss:
            self._losses.record(loss())
        elif self._averages and self._outputs:
            self._add_to_sum(output)
        else:
            self._outputs.append(map_tensors(_summable if self._averages else Tensor.clone, output))

    def _add_to_sum(self, output: Any) -> None:
        sums, tensors = flatten(self._outputs[0]).tensors, flatten(output).tensors
        if [tensor.shape for tensor in sums] != [tensor.shape for tensor in tensors]:
            raise PipelineError("outputs of different shapes cannot be averaged. Pass reduce_output=None for a list")
        for total, tensor in zip(sums, tensors, strict=True):
            total += tensor

    def _joined_outputs(self, grid: PipelineParallelGrid) -> Any:
        """On the last stage: the list of outputs, or their mean over micro-batches and replicas."""
        if not self._averages:
            return self._outputs
        comm, flat = grid.comm, flatten(self._outputs[0])
        shapes = comm.all_gather_json([list(tensor.shape) for tensor in flat.tensors], grid.dp_host_group)
        if any(other != shapes[0] for other in shapes):
            raise PipelineError("The replicas' outputs differ in shape. Pass reduce_output=None for a list.")
        group = grid.get_data_parallel_group()
        sums = [comm.all_reduce(tensor.to(comm.device), group) for tensor in flat.tensors]
        return flat.build([total / (self._count * group.size()) for total in sums])

    def _each_loss(self, grid: PipelineParallelGrid, source: int | None) -> list[Tensor]:
        """This replica's loss for each micro-batch: this rank's own, or those of the rank `source`."""
        losses = self._losses.values
        values = [
            float(total) / (float(count) or 1.0) for total, count in zip(losses.totals, losses.counts, strict=True)
        ]
        if source is not None:
            values = grid.comm.all_gather_json(values)[source]
        return [to_device(torch.tensor(value, device="cpu"), grid.comm.device) for value in values]


def _summable(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


@contextlib.contextmanager
def evaluation_mode(model: PipelineModule) -> Iterator[None]:
    """Restore each module's own mode afterwards, so that one that the user keeps in evaluation mode stays there."""
    modes = [(module, module.training) for module in model.all_modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])  # for modules that do more in train() than set the flag
        for module, training in modes:
            module.training = training
