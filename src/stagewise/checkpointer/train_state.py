"""The objects that a checkpoint saves and restores, and a helper that reports a failure on all ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor

from stagewise.checkpointer.layer_state import quantized_weight_of
from stagewise.data.position import DataPosition
from stagewise.distributed.context import DistributedContext
from stagewise.errors import CheckpointError
from stagewise.model.chunk import Layer
from stagewise.model.names import uncompiled
from stagewise.model.parameter_index import Key, TensorInfo
from stagewise.model.stage import PipelineStage
from stagewise.optim.state import OptimizerState
from stagewise.optim.updater import Updater
from stagewise.utils.generators import GENERATORS
from stagewise.utils.tree import map_tensors

_T = TypeVar("_T")


@dataclass
class Progress:
    steps: int = 0
    samples: int = 0
    skipped_steps: int = 0
    evaluations: int = 0  # since the last step


class Item(NamedTuple):
    """One entry of the full model's state dict."""

    name: str
    value: Any
    layer: Layer
    entry: TensorInfo | None  # None if not a parameter or buffer, such as a module's extra state


class TrainState(NamedTuple):
    stage: PipelineStage
    optimizer: Any
    scheduler: Any
    updater: Updater
    progress: Progress
    data: DataPosition

    def items(self) -> Iterator[Item]:
        """Yield this stage's state dict entries."""
        stage, parameter_index = self.stage, self.stage.parameter_index
        held = [entry for entry in (*parameter_index.parameters, *parameter_index.buffers) if stage.id in entry.stages]
        entries = {stage.fqn(Key(use.layer, use.name)): entry for entry in held for use in entry.uses}
        live = {id(tensor) for tensor in (*stage.module.parameters(), *stage.module.buffers())}
        for layer in stage.layers.values():
            for name, value in stage.state_of(layer).items():
                yield Item(name, value, layer, entries.get(name) if id(value) in live else None)

    def name_in_layer(self, item: Item) -> str:
        return item.name.removeprefix(self.stage.fqn(Key(item.layer.index, "")))

    def described_weight(self, item: Item) -> str | None:
        """If the item is a quantization scale, return the name of the weight that it is saved and loaded with."""
        name = None if item.entry else quantized_weight_of(item.layer, self.name_in_layer(item))
        return name and self.stage.fqn(Key(item.layer.index, name))

    def fill(self, saved: Any, target: Tensor, data: Any, entry: TensorInfo) -> Tensor:
        """Read into ``target`` this rank's shard of a saved tensor that is sharded like ``entry``."""
        if entry.sharding is None:
            return saved.read_into(data, target)
        grid = self.stage.grid
        spans = entry.sharding.spans(grid.get_slice_parallel_rank(), grid.slice_parallel_size)
        return saved.read_into(data, target, entry.sharding.dim, spans)

    def generators(self) -> dict[str, Any]:
        return {
            self.stage.fqn(Key(layer.index, uncompiled(f"{path}.{name}").lstrip("."))): value
            for layer in self.stage.layers.values()
            for path, part in (layer.module.named_modules() if layer.module is not None else ())
            for name, value in vars(part).items()
            if type(value) in GENERATORS
        }

    def optimizer_state(self) -> OptimizerState:
        return self.updater.state_of(self.optimizer)

    def group_numbers(self) -> dict[str, int]:
        """Return the group index of each parameter that this stage steps on any replica."""
        state = self.optimizer_state()
        own = {entry.key for entry in self.stage.parameter_index.parameters if entry.first.stage == self.stage.id}
        found = state.local_groups() | {key: number for key, number in state.remote_groups().items() if key in own}
        return {self.stage.fqn(key): number for key, number in sorted(found.items())}


def snapshot(value: Any) -> Any:
    """Return a copy of ``value`` in which all tensors are cloned."""
    return map_tensors(lambda tensor: tensor.detach().clone(), value)


def attempt(comm: DistributedContext, function: Callable[[], _T], group: dist.ProcessGroup | None = None) -> _T:
    """Run a function that does not communicate. If it fails on any rank, raise a CheckpointError on all of them.

    The ranks stay in step, so the job can continue.
    """
    result: Any = None
    problem = cause = None
    try:
        result = function()
    except Exception as error:
        problem, cause = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}", error
    problems = comm.all_gather_json(problem, group)
    if (rank := next((rank for rank, text in enumerate(problems) if text is not None), None)) is None:
        return result
    where = "" if len(set(problems)) == 1 else f"{comm.names[rank]}: "
    raise CheckpointError(where + problems[rank]) from (None if isinstance(cause, CheckpointError) else cause)
