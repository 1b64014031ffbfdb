"""Gather the full model's state dict on rank 0, one layer at a time."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from stagewise.distributed.grid import PipelineParallelGrid
from stagewise.distributed.p2p import P2P
from stagewise.distributed.shards import local, sharding_of
from stagewise.model.chunk import Layer
from stagewise.model.stage import PipelineStage
from stagewise.utils.sparse import from_dense_parts, to_dense_parts
from stagewise.utils.tree import flatten, map_tensors


def gather_state(stage: PipelineStage, p2p: P2P, only: Collection[str] | None = None) -> dict[str, Any] | None:
    state = _gather(stage, p2p, only)
    stage.grid.comm.check_same_call("full_state_dict")  # exiting earlier could abort a send in progress
    return state


def _gather(stage: PipelineStage, p2p: P2P, only: Collection[str] | None) -> dict[str, Any] | None:
    grid = stage.grid
    if grid.data_parallel_id:
        return None
    if grid.get_slice_parallel_rank():
        for layer in stage.layers.values():
            _full_layer_state(stage, layer, only)
        return None
    count = stage.bounds[-1] + stage.definition.has_loss
    stages = list(map(stage.owner_of, range(count)))
    p2p.expect(Counter(stage_id for stage_id in stages if stage_id and not grid.stage_id))
    whole: dict[str, Any] = {}
    for index, stage_id in enumerate(stages):
        grid.comm.begin(f"full_state_dict, at layer {index}")
        if stage_id == grid.stage_id:
            state = {name: _pack(value) for name, value in _full_layer_state(stage, stage.layers[index], only).items()}
            if stage_id:
                p2p.put(index, flatten(state))
                p2p.send(index, 0, max_in_flight=0)
        elif grid.stage_id == 0:
            p2p.receive(index, stage_id)
            state = p2p.take(index)[0].build()
        if grid.stage_id == 0:
            whole |= {name: _unpack(value) for name, value in state.items()}
    return None if grid.stage_id else whole


def _full_layer_state(stage: PipelineStage, layer: Layer, only: Collection[str] | None) -> dict[str, Any]:
    state = {name: value for name, value in stage.state_of(layer).items() if only is None or name in only}
    return {name: full_tensor(item, stage.grid) if isinstance(item, Tensor) else item for name, item in state.items()}


def full_tensor(tensor: Tensor, grid: PipelineParallelGrid) -> Tensor:
    """Gather the shards of a tensor. All ranks of the tensor-parallel group must call this."""
    shard, shards = local(tensor), grid.slice_parallel_size
    if (sharding := sharding_of(tensor, shards)) is None:
        return shard
    dim, shard = sharding.dim, shard.movedim(sharding.dim, 0)
    padded = shard.new_zeros(sum(span.length for span in sharding.spans(0, shards)), *shard.shape[1:])
    padded[: len(shard)] = shard
    whole = torch.empty(sharding.full_shape(local(tensor).shape), dtype=shard.dtype, device="cpu")
    for index, part in enumerate(grid.comm.all_gather(padded, grid.get_slice_parallel_group())):
        for start, offset, length in sharding.spans(index, shards):
            whole.movedim(dim, 0)[start : start + length] = part[offset : offset + length]
    return whole


def _pack(value: Any) -> Any:
    return to_dense_parts(map_tensors(lambda tensor: tensor.detach().cpu(), value))


def _unpack(value: Any) -> Any:
    return from_dense_parts(map_tensors(Tensor.clone, value))
