"""Keep weights that are replicated across tensor-parallel ranks equal, and detect when they would diverge."""

import math
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stagewise.distributed.grid import PipelineParallelGrid
from stagewise.distributed.shards import local, sees_one_shard
from stagewise.errors import PipelineError
from stagewise.model.parameter_index import Key, TensorInfo
from stagewise.optim.replica_group import Gradients, ReplicaGroup

_TOLERANCE, _NEGLIGIBLE = 1e-2, 1e-4  # GPU kernels may be nondeterministic


class ModelAxis:
    def __init__(self, grid: PipelineParallelGrid, entries: Sequence[TensorInfo], bucket_bytes: int) -> None:
        self._grid, self.group = grid, ReplicaGroup(grid.comm, grid.rank_groups("model"), bucket_bytes)
        self.sharded = {entry.key for entry in entries if entry.sharding is not None}

    def make_equal(self, parameters: Mapping[Key, Tensor]) -> None:
        grid = self._grid
        if grid.slice_parallel_size == 1:
            return
        own = [[float(local(p).norm()), bool((local(p) != local(p).flatten()[:1]).any())] for p in parameters.values()]
        seeds, views = zip(*self.group.all_gather_json([torch.initial_seed(), own]), strict=True)
        for key, copies in zip(parameters, zip(*views, strict=True), strict=True):
            are_alike = all(copy == copies[0] for copy in copies)
            if key in self.sharded and are_alike and copies[0][1] and not hasattr(parameters[key], "placements"):
                self._warn(f"The shards of {key} start equal and may stay equal. Create the full weight and slice it.")
            elif key not in self.sharded and not are_alike and len(set(seeds)) == 1:
                self._warn(
                    f"{key} differs along the model axis, so all get the first rank's. If it is a shard, set its "
                    "tensor_model_parallel and partition_dim."
                )
        first = grid.stage_to_global(grid.stage_id, model=0)
        self.group.copy_from(first, [p for key, p in parameters.items() if key not in self.sharded])

    def sum_partial_gradients(self, parameters: Mapping[Key, Tensor], gradients: Gradients) -> None:
        if self._grid.slice_parallel_size > 1:
            self.group.sum_gradients({key: p for key, p in parameters.items() if sees_one_shard(p)}, gradients)

    def counted_once(self, norms: dict[Key, float]) -> dict[Key, float]:
        """Return the norms that this rank contributes: its shards', and on the first rank the replicated weights'."""
        if self._grid.slice_parallel_size == 1:
            return norms
        replicated = {key: norm for key, norm in norms.items() if key not in self.sharded}
        first = self.group.all_gather_json({str(key): norm for key, norm in replicated.items()})[0]
        floor = _NEGLIGIBLE * max(norms.values(), default=0.0)
        for key, norm in replicated.items():
            theirs = first.get(str(key), 0.0)
            if math.isfinite(norm + theirs) and not math.isclose(norm, theirs, rel_tol=_TOLERANCE, abs_tol=floor):
                raise PipelineError(
                    f"{key} is replicated along the model axis, but its gradient differs there (norms {theirs:.3g} and "
                    f"{norm:.3g}). Give those ranks the same data. If the weight is applied to sharded values, give "
                    'its module the style "partial", or set its sequence_parallel to True.'
                )
        is_first = self._grid.get_slice_parallel_rank() == 0
        return {key: norm for key, norm in norms.items() if is_first or key in self.sharded or not math.isfinite(norm)}

    def _warn(self, text: str) -> None:
        if self._grid.get_slice_parallel_rank() == self._grid.data_parallel_id == 0:
            warnings.warn(text, RuntimeWarning, stacklevel=2)
