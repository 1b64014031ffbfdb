"""This rank's place in the topology, and its groups along each axis, under DeepSpeed's names."""

import torch.distributed as dist

from stagewise.distributed.context import DistributedContext
from stagewise.distributed.init import init_distributed
from stagewise.distributed.topology import PipeDataParallelTopology, ProcessTopology
from stagewise.errors import ConfigError

_AXES = ("pipe", "data", "model")


class PipelineParallelGrid:
    """As in DeepSpeed, "slice" is tensor parallelism, and "model" is one whole replica with all its stages."""

    def __init__(self, topology: ProcessTopology | None = None, process_group: dist.ProcessGroup | None = None) -> None:
        init_distributed()
        self.global_rank, self.world_size = dist.get_rank(), dist.get_world_size()
        if process_group not in (None, dist.group.WORLD):
            raise ConfigError("A grid spans all ranks. Leave 'process_group' out.")
        self._topology = topology = topology or PipeDataParallelTopology(self.world_size, 1)
        self._coordinates: list[dict[str, int]] = [
            topology.get_coord(rank)._asdict() if rank < topology.world_size() else {}
            for rank in range(self.world_size)
        ]
        self.comm = comm = DistributedContext([place.get("pipe", 0) for place in self._coordinates])
        with comm.call("PipelineParallelGrid"):
            comm.require_agreement({"the topology": str(dict(zip(topology.axes, topology.dims, strict=True)))})
            with comm.propagate_errors("PipelineParallelGrid"):
                self._check(topology)
            own = self._coordinates[self.global_rank]
            self.stage_id, self.data_parallel_id, self._slice = (own.get(axis, 0) for axis in _AXES)
            sizes = (topology.get_dim(axis) or 1 for axis in _AXES)
            self.pipe_parallel_size, self.data_parallel_size, self.slice_parallel_size = sizes
            self.pp_group, self.dp_group = self._team("pipe"), self._team("data")
            self._groups = {axis: comm.group(self.teams(axis)) for axis in _AXES}
            self.replica_agreements = comm.group(self.teams("data"), "gloo", "agreements")  # for host values
            self._replica_group = comm.group(self.teams("pipe", "model"))

    def _check(self, topology: ProcessTopology) -> None:
        if topology.world_size() != self.world_size:
            raise ConfigError(
                f"The topology has {topology.world_size()} ranks, but the job has {self.world_size}. Start it with "
                f"'stagewise run --ranks {topology.world_size()}', or change the topology."
            )
        if unknown := set(topology.axes) - set(_AXES):
            raise ConfigError(f"The topology has the axes {sorted(unknown)}, but only {_AXES} have a meaning.")

    def teams(self, *axes: str) -> list[list[int]]:
        """All ranks, in lists whose members differ only along `axes`."""
        teams: dict[tuple[int, ...], list[int]] = {}
        for rank, place in enumerate(self._coordinates):
            teams.setdefault(tuple(index for axis, index in place.items() if axis not in axes), []).append(rank)
        return list(teams.values())

    def neighbours(self) -> list[tuple[int, int]]:
        """The pairs of stages between which activations travel: in a line, and from the last stage to the first.

        Every other pair comes first, so that ranks which work through the list are all busy at once.
        """
        stages = self.pipe_parallel_size
        pairs = [(stage, stage + 1) for stage in sorted(range(stages - 1), key=lambda stage: stage % 2)]
        return pairs + [(0, stages - 1)] * (stages > 2)

    def _team(self, *axes: str) -> list[int]:
        return next(team for team in self.teams(*axes) if self.global_rank in team)

    def topology(self) -> ProcessTopology:
        return self._topology

    def stage_to_global(self, stage_id: int, **coordinates: int) -> int:
        place = self._coordinates[self.global_rank] | {"pipe": stage_id} | coordinates
        return self._topology.get_rank(**{axis: place[axis] for axis in self._topology.axes})

    def get_global_rank(self) -> int:
        return self.global_rank

    def get_stage_id(self) -> int:
        return self.stage_id

    def get_pipe_parallel_rank(self) -> int:
        return self.stage_id

    def get_pipe_parallel_world_size(self) -> int:
        return self.pipe_parallel_size

    def get_pipe_parallel_group(self) -> dist.ProcessGroup:
        return self._groups["pipe"]

    def get_data_parallel_id(self) -> int:
        return self.data_parallel_id

    def get_data_parallel_rank(self) -> int:
        return self.data_parallel_id

    def get_data_parallel_world_size(self) -> int:
        return self.data_parallel_size

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self._groups["data"]

    def get_slice_parallel_rank(self) -> int:
        return self._slice

    def get_slice_parallel_world_size(self) -> int:
        return self.slice_parallel_size

    def get_slice_parallel_group(self) -> dist.ProcessGroup:
        return self._groups["model"]

    def get_model_parallel_rank(self) -> int:
        return self._replica_group.rank()

    def get_model_parallel_world_size(self) -> int:
        return self.pipe_parallel_size * self.slice_parallel_size

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        return self._replica_group

    # Megatron's names, which DeepSpeed's grid answers to as well.
    get_pipeline_model_parallel_rank = get_pipe_parallel_rank
    get_pipeline_model_parallel_world_size = get_pipe_parallel_world_size
    get_tensor_model_parallel_rank = get_slice_parallel_rank
    get_tensor_model_parallel_world_size = get_slice_parallel_world_size
    get_tensor_model_parallel_group = get_slice_parallel_group
