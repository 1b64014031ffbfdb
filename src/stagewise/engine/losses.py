"""Scale each micro-batch's loss for its backward pass, and average the losses and metrics of a step."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stagewise.distributed.grid import PipelineParallelGrid
from stagewise.errors import PipelineError
from stagewise.utils.averages import Mean, MeanAccumulator, synchronize_means
from stagewise.utils.strides import to_device


class Outcome(NamedTuple):
    loss: Tensor
    metrics: dict[str, float]
    rescale: float  # what the gradients must be multiplied by; 0 if the step counted nothing
    sums: list[float]


class Losses:
    """The losses and metrics of one step or evaluation."""

    def __init__(self, grid: PipelineParallelGrid, micro_batches: int, scale: float = 1.0) -> None:
        self.values = MeanAccumulator()
        self.metrics: dict[str, MeanAccumulator] = {}
        self._grid, self._scale = grid, scale
        self._replicas = grid.dp_host_group
        self._micro_batches = micro_batches * grid.data_parallel_size
        self._is_mean: bool | None = None
        self._is_double = False
        self._divisor = 0.0

    def record(self, value: Any) -> None:
        self.values.add(value, "the loss")
        total = value.total if isinstance(value, Mean) else value
        self._is_double = isinstance(total, Tensor) and total.dtype is torch.float64
        if self._is_mean not in (None, isinstance(value, Mean)):
            raise TypeError("the loss must be a stagewise.Mean for every micro-batch or for none")
        self._is_mean = isinstance(value, Mean)

    def backward_root(self, value: Any) -> tuple[Tensor, Tensor] | None:
        """Record a micro-batch's loss. Return its total, and the step's gradient with respect to that."""
        self.record(value)
        if not self._divisor:
            self._agree_on_divisor()
        total = value.total if isinstance(value, Mean) else value
        if not isinstance(total, Tensor):
            raise TypeError(f"the loss is a {type(total).__name__}, which has no gradient. Return a tensor")
        gradient = self._scale / (self._divisor or 1.0)
        gradient = math.inf if total.dtype is torch.float16 and gradient > torch.finfo(torch.float16).max else gradient
        return (total, torch.full_like(total, gradient)) if total.requires_grad else None

    def _agree_on_divisor(self) -> None:
        """The count of a `Mean` is known only when the step ends, and a raw total would overflow fp16.

        So totals are divided by a power of two near the expected count, which changes no bits, and the
        gradients are rescaled afterwards. A micro-batch with a count of zero postpones the choice.
        """
        own = [float(self.values.counts[-1]), bool(self._is_mean), not self._is_mean]
        agreed = self._grid.comm.all_reduce(torch.tensor(own, device="cpu"), self._replicas, dist.ReduceOp.MAX)
        count, some_mean, some_plain = agreed.tolist()
        if some_mean and some_plain:
            raise TypeError("the loss must be a stagewise.Mean on every replica or on none")
        if not some_mean:
            self._divisor = self._micro_batches
        elif count > 0:
            self._divisor = 2.0 ** math.ceil(math.log2(count * self._micro_batches))

    def all_reduce(self, to_sum: Sequence[float] = ()) -> Outcome:
        """Return the same averages on all ranks. The values in `to_sum` are summed in the same collective."""
        grid, comm = self._grid, self._grid.comm
        contributes = grid.get_slice_parallel_rank() == 0  # the other tensor-parallel ranks have the same values
        is_first = contributes and grid.data_parallel_id == 0
        synchronize_means([self.values, *self.metrics.values()])
        total, count = self.values.sums() if contributes else (0.0, 0.0)
        own = [total, count, self._divisor * is_first, self._is_double, len(self.metrics), *to_sum]
        sums = comm.all_reduce(torch.tensor(own, dtype=torch.float64, device="cpu"))
        total, count, divisor, is_double, has_metrics, *rest = sums.tolist()
        if not 0 <= count < math.inf:
            raise comm.mark_collective(PipelineError(f"The counts of the step's Mean losses add up to {count}."))
        dtype = torch.float64 if is_double else torch.float32
        loss = to_device(torch.tensor(total / count if count else 0.0, dtype=dtype, device="cpu"), comm.device)
        metrics = self._average_metrics(contributes) if has_metrics else {}
        return Outcome(loss, metrics, divisor / count if count else 0.0, rest)

    def _average_metrics(self, contributes: bool) -> dict[str, float]:
        own = {name: metric.sums() for name, metric in self.metrics.items() if contributes}
        sums: dict[str, tuple[float, float]] = {}
        for metrics in self._grid.comm.all_gather_json(own):
            for name, (total, count) in metrics.items():
                before = sums.get(name, (0.0, 0.0))
                sums[name] = before[0] + total, before[1] + count
        return {name: total / count if count else math.nan for name, (total, count) in sums.items()}
