"""An `Accelerator` for which each pipeline is one data-parallel process, and which hands the step to the engine."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import recursively_apply
from torch import Tensor

from stagewise.errors import ConfigError
from stagewise.utils.averages import is_in_step
from stagewise.utils.once import runs_once

if TYPE_CHECKING:
    from stagewise.trainers.pipeline import Pipeline


class PipelineAccelerator(Accelerator):  # type: ignore[misc]
    pipeline: "Pipeline"

    @property
    def num_processes(self) -> int:
        return self.pipeline.grid.data_parallel_size

    @property
    def process_index(self) -> int:
        return self.pipeline.grid.data_parallel_id

    @property
    def is_main_process(self) -> bool:
        return self.process_index == 0 if self.pipeline.loss.is_running else super().is_main_process

    def wait_for_everyone(self) -> None:
        if not self.pipeline.loss.is_running:
            super().wait_for_everyone()

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """Add only autocast. The model is neither moved nor wrapped."""
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if not isinstance(optimizer, PipelineOptimizer):
            optimizer = PipelineOptimizer(optimizer, self.pipeline)
        return super().prepare_optimizer(optimizer, device_placement=False)

    def backward(self, loss: Any, **_: Any) -> None:
        self.pipeline.recorder.backward(loss)

    def clip_grad_norm_(self, _parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        if norm_type != 2:
            raise ConfigError(f"A pipelined trainer clips the gradients' 2-norm, and no norm_type={norm_type}.")
        return torch.tensor(self.pipeline.clip(0.0 if max_norm == math.inf else max_norm))

    def clip_grad_value_(self, *_: Any, **__: Any) -> None:
        raise ConfigError("A pipelined trainer does not support clip_grad_value_. Use max_grad_norm.")

    def gather(self, tensor: Any) -> Any:
        if self.num_processes == 1:
            return tensor
        return recursively_apply(lambda each: _gather(self, each), tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if not use_gather_object and _has_only_tensors(input_data):
            return super().gather_for_metrics(input_data)
        state, found = self.gradient_state, input_data if self.num_processes == 1 else _gather_objects(self, input_data)
        return found[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else found

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(each: Tensor) -> Tensor:
            rows = self.gather(each.unsqueeze(0))
            return (
                rows.amax(0) if reduction == "max" else rows.sum(0) / len(rows) if reduction == "mean" else rows.sum(0)
            )

        return tensor if self.num_processes == 1 else recursively_apply(reduced, tensor, error_on_other_type=True)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        def padded(each: Tensor) -> Tensor:
            if not -each.dim() <= dim < each.dim():
                return each
            lacking = int(self.gather(torch.tensor([each.shape[dim]], device="cpu")).max()) - each.shape[dim]
            later = (0, 0) * (each.dim() - 1 - dim % each.dim())
            return F.pad(each, (*later, *((lacking, 0) if pad_first else (0, lacking))), value=pad_index)

        return tensor if self.num_processes == 1 else recursively_apply(padded, tensor, error_on_other_type=True)

    def is_in_trial(self) -> bool:
        """The ranks profile different layers, so they cannot communicate in such a run of the loss."""
        return self.pipeline.loss.is_running and not is_in_step()


def _has_only_tensors(value: Any) -> bool:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else None
    return isinstance(value, Tensor) if parts is None else all(map(_has_only_tensors, parts))


@runs_once
def _gather(accelerator: PipelineAccelerator, tensor: Tensor) -> Tensor:
    """This goes through the host, so that it cannot block the device's messages between stages."""
    grid, own = accelerator.pipeline.grid, torch.atleast_1d(tensor.detach())
    if accelerator.is_in_trial():
        return torch.cat([own] * grid.data_parallel_size)
    shapes = grid.comm.all_gather_json(list(own.shape), grid.dp_host_group)
    if any(shape[1:] != shapes[0][1:] for shape in shapes):
        raise ConfigError(f"The replicas gather tensors of the shapes {shapes}. Call pad_across_processes first.")
    longest = own.new_zeros((max(shape[0] for shape in shapes), *own.shape[1:]), device="cpu")
    longest[: len(own)] = own
    rows = grid.comm.all_gather(longest.flatten().view(torch.uint8), grid.dp_host_group)
    parts = [row.view(own.dtype).view(longest.shape)[: shape[0]] for row, shape in zip(rows, shapes, strict=True)]
    return torch.cat(parts).to(own.device)


@runs_once
def _gather_objects(accelerator: PipelineAccelerator, items: Any) -> list[Any]:
    grid = accelerator.pipeline.grid
    gathered = [items] * grid.data_parallel_size
    if not accelerator.is_in_trial():
        dist.all_gather_object(gathered, items, grid.dp_host_group)
    return [item for each in gathered for item in each]


class PipelineOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    _is_accelerate_prepared = True

    def __init__(self, optimizer: Any, pipeline: "Pipeline") -> None:
        super().__init__(optimizer, device_placement=False)
        self._pipeline, self._is_overflow = pipeline, False

    def step(self, closure: None = None) -> None:
        if closure is not None:
            raise ConfigError("A pipelined trainer's optimizer takes no closure.")
        self._is_overflow = not self._pipeline.optimizer_step()
