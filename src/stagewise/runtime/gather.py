"""Bring the whole model's state to rank 0, one layer at a time."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.cluster.grid import PipelineParallelGrid
from stagewise.model.chunk import Layer
from stagewise.model.module import PipelineModule
from stagewise.runtime.wire import Wire
from stagewise.values.shards import local, sharding_of
from stagewise.values.tree import flatten, map_tensors


class _Sparse(NamedTuple):
    """A sparse tensor in a form that can cross."""

    indices: Tensor
    values: Tensor
    shape: torch.Size
    layout: torch.layout


def gather_state(module: PipelineModule, wire: Wire, only: Collection[str] | None = None) -> dict[str, Any] | None:
    state = _gather(module, wire, only)
    module.mpu().cluster.meet("full_state_dict")  # a rank that left now could cut off what it has just sent
    return state


def _gather(module: PipelineModule, wire: Wire, only: Collection[str] | None) -> dict[str, Any] | None:
    grid = module.mpu()
    if grid.data_parallel_id:
        return None
    if grid.get_slice_parallel_rank():
        for layer in module._layers.values():
            _whole_state(module, layer, only)
        return None
    count = module.parts[-1] + module._has_loss
    stages = list(map(module.stage_owner, range(count)))
    wire.expect(Counter(stage for stage in stages if stage and not grid.stage_id))
    whole: dict[str, Any] = {}
    for index, stage in enumerate(stages):
        grid.cluster.begin(f"full_state_dict, at layer {index}")
        if stage == grid.stage_id:
            state = {name: _pack(value) for name, value in _whole_state(module, module._layers[index], only).items()}
            if stage:
                wire.put(index, flatten(state))
                wire.send(index, 0, most_unconfirmed=0)
        elif grid.stage_id == 0:
            wire.receive(index, stage)
            state = wire.take(index)[0].build()
        if grid.stage_id == 0:
            whole |= {name: _unpack(value) for name, value in state.items()}
    return None if grid.stage_id else whole


def _whole_state(module: PipelineModule, layer: Layer, only: Collection[str] | None) -> dict[str, Any]:
    state = {name: value for name, value in module._state_of(layer).items() if only is None or name in only}
    return {
        name: whole_tensor(value, module.mpu()) if isinstance(value, Tensor) else value for name, value in state.items()
    }


def whole_tensor(tensor: Tensor, grid: PipelineParallelGrid) -> Tensor:
    """Called by the ranks along the model axis."""
    shard, shards = local(tensor), grid.slice_parallel_size
    if (sharding := sharding_of(tensor, shards)) is None:
        return shard
    dim, shard = sharding.dim, shard.movedim(sharding.dim, 0)
    padded = shard.new_zeros(sum(span.length for span in sharding.spans(0, shards)), *shard.shape[1:])
    padded[: len(shard)] = shard
    whole = torch.empty(sharding.whole_shape(local(tensor).shape), dtype=shard.dtype, device="cpu")
    for index, part in enumerate(grid.cluster.all_gather(padded, grid.get_slice_parallel_group())):
        for start, offset, length in sharding.spans(index, shards):
            whole.movedim(dim, 0)[start : start + length] = part[offset : offset + length]
    return whole


def _pack(value: Any) -> Any:
    value = map_tensors(lambda tensor: tensor.detach().cpu(), value)
    if not isinstance(value, Tensor) or value.layout is torch.strided:
        return value
    listed = value.to_sparse_coo().coalesce()
    return _Sparse(listed.indices(), listed.values(), value.shape, value.layout)


def _unpack(value: Any) -> Any:
    value = map_tensors(Tensor.clone, value)
    if not isinstance(value, _Sparse):
        return value
    listed = torch.sparse_coo_tensor(
        value.indices, value.values, value.shape, is_coalesced=True, check_invariants=False
    )
    return listed.to_sparse(layout=value.layout)
