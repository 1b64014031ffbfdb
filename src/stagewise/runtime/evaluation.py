"""Collect what `eval_batch` returns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagewise.cluster.grid import PipelineParallelGrid
from stagewise.errors import PipelineError
from stagewise.runtime.losses import Losses
from stagewise.values.strides import to_device
from stagewise.values.tree import flatten, map_tensors


class Evaluation:
    def __init__(self, losses: Losses, compute_loss: bool, averages: bool, shown: Callable[[Any], Any] | None) -> None:
        """`shown` turns the last layer's result into the output, if that is wanted."""
        self.last_output: Any = None
        self._shown = shown
        self._losses, self._compute_loss, self._averages = losses, compute_loss, averages
        self._outputs: list[Any] = []
        self._count = 0

    def conclude(self, output: Any, loss: Callable[[], Any]) -> None:
        self.last_output = output = self._shown(output) if self._shown else None
        self._count += 1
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

    def outputs(self, grid: PipelineParallelGrid) -> Any:
        """On the last stage: the list of outputs, or their mean over micro-batches and replicas."""
        if not self._averages:
            return self._outputs
        cluster, flat = grid.cluster, flatten(self._outputs[0])
        shapes = cluster.exchange([list(tensor.shape) for tensor in flat.tensors], grid.replica_agreements)
        if any(other != shapes[0] for other in shapes):
            raise PipelineError("The replicas' outputs differ in shape. Pass reduce_output=None for a list.")
        group = grid.get_data_parallel_group()
        sums = [cluster.all_reduce(tensor.to(cluster.device), group) for tensor in flat.tensors]
        return flat.build([total / (self._count * group.size()) for total in sums])

    def each_loss(self, grid: PipelineParallelGrid, source: int | None) -> list[Tensor]:
        """This replica's loss for each micro-batch: this rank's own, or those of the rank `source`."""
        tally = self._losses.tally
        values = [float(total) / (float(count) or 1.0) for total, count in zip(tally.totals, tally.counts, strict=True)]
        if source is not None:
            values = grid.cluster.exchange(values)[source]
        return [to_device(torch.tensor(value, device="cpu"), grid.cluster.device) for value in values]


def _summable(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
