"""This rank's coordinates in the topology and its process group on each axis, with DeepSpeed's method names."""

import torch.distributed as dist

from stagewise.distributed.context import DistributedContext
from stagewise.distributed.init import init_distributed
from stagewise.distributed.topology import PipeDataParallelTopology, ProcessTopology
from stagewise.errors import ConfigError

_AXES = ("pipe", "data", "model")


class PipelineParallelGrid:
    """This rank's coordinates and process groups in a topology. All ranks must create it together.

    As in DeepSpeed, "slice parallel" means tensor parallel, and the "model parallel" group is one whole replica with
    all its stages. The constructor initializes the default process group if there is none.

    Args:
        topology: Layout of the ranks, with axes from `"pipe"`, `"data"` and `"model"`. Defaults to one stage per rank.
        process_group: Accepted for DeepSpeed scripts. Must be `None` or the default group.

    Raises:
        ConfigError: If the topology does not match the world size, has other axes, or differs between ranks, or if
            `process_group` is another group.
    """

    def __init__(self, topology: ProcessTopology | None = None, process_group: dist.ProcessGroup | None = None) -> None:
        init_distributed()
        self.global_rank, self.world_size = dist.get_rank(), dist.get_world_size()
        if process_group not in (None, dist.group.WORLD):
            raise ConfigError("A grid spans all ranks. Omit 'process_group'.")
        self._topology = topology = topology or PipeDataParallelTopology(self.world_size, 1)
        self._coordinates: list[dict[str, int]] = [
            topology.get_coord(rank)._asdict() if rank < topology.world_size() else {}
            for rank in range(self.world_size)
        ]
        self.comm = comm = DistributedContext([coord.get("pipe", 0) for coord in self._coordinates])
        with comm.call("PipelineParallelGrid"):
            comm.require_agreement({"the topology": str(dict(zip(topology.axes, topology.dims, strict=True)))})
            with comm.propagate_errors("PipelineParallelGrid"):
                self._check(topology)
            own = self._coordinates[self.global_rank]
            self.stage_id, self.data_parallel_id, self._slice = (own.get(axis, 0) for axis in _AXES)
            sizes = (topology.get_dim(axis) or 1 for axis in _AXES)
            self.pipe_parallel_size, self.data_parallel_size, self.slice_parallel_size = sizes
            self.pp_group, self.dp_group = self._own_ranks("pipe"), self._own_ranks("data")
            self._groups = {axis: comm.group(self.rank_groups(axis)) for axis in _AXES}
            self.dp_host_group = comm.group(self.rank_groups("data"), "gloo", "agreements")  # for host values
            self._replica_group = comm.group(self.rank_groups("pipe", "model"))

    def _check(self, topology: ProcessTopology) -> None:
        if topology.world_size() != self.world_size:
            raise ConfigError(
                f"The topology has {topology.world_size()} ranks, but the job has {self.world_size}. Start it with "
                f"'stagewise run --ranks {topology.world_size()}', or change the topology."
            )
        if unknown := set(topology.axes) - set(_AXES):
            raise ConfigError(f"The topology has the axes {sorted(unknown)}, but only {_AXES} are supported.")

    def rank_groups(self, *axes: str) -> list[list[int]]:
        """Internal: partition all ranks into lists whose members differ only along `axes`."""
        lists: dict[tuple[int, ...], list[int]] = {}
        for rank, coord in enumerate(self._coordinates):
            lists.setdefault(tuple(index for axis, index in coord.items() if axis not in axes), []).append(rank)
        return list(lists.values())

    def adjacent_stages(self) -> list[tuple[int, int]]:
        """Internal: return the pairs of stages that exchange activations, including the last with the first.

        Disjoint pairs come first, so that ranks which work through the list in order are all busy at once.
        """
        stages = self.pipe_parallel_size
        pairs = [(stage, stage + 1) for stage in sorted(range(stages - 1), key=lambda stage: stage % 2)]
        return pairs + [(0, stages - 1)] * (stages > 2)

    def _own_ranks(self, *axes: str) -> list[int]:
        return next(ranks for ranks in self.rank_groups(*axes) if self.global_rank in ranks)

    def topology(self) -> ProcessTopology:
        """Return the topology of this grid."""
        return self._topology

    def stage_to_global(self, stage_id: int, **coordinates: int) -> int:
        """Find the rank that runs a stage of this rank's pipeline.

        Args:
            stage_id: Index of the stage.
            **coordinates: Coordinates to use on other axes instead of this rank's, such as `data=0`.

        Returns:
            The global rank.

        Raises:
            ConfigError: If a coordinate is out of range.
        """
        coord = self._coordinates[self.global_rank] | {"pipe": stage_id} | coordinates
        return self._topology.get_rank(**{axis: coord[axis] for axis in self._topology.axes})

    def get_global_rank(self) -> int:
        """Return this process's rank in the whole job."""
        return self.global_rank

    def get_stage_id(self) -> int:
        """Return the index of this rank's stage."""
        return self.stage_id

    get_pipe_parallel_rank = get_stage_id

    def get_pipe_parallel_world_size(self) -> int:
        """Return the number of stages."""
        return self.pipe_parallel_size

    def get_pipe_parallel_group(self) -> dist.ProcessGroup:
        """Return the process group of this rank's pipeline, with one rank per stage."""
        return self._groups["pipe"]

    def get_data_parallel_id(self) -> int:
        """Return the index of this rank's replica."""
        return self.data_parallel_id

    get_data_parallel_rank = get_data_parallel_id

    def get_data_parallel_world_size(self) -> int:
        """Return the number of replicas."""
        return self.data_parallel_size

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        """Return the process group of the ranks that hold the same parameters, one per replica."""
        return self._groups["data"]

    def get_slice_parallel_rank(self) -> int:
        """Return the index of this rank's tensor-parallel shard."""
        return self._slice

    def get_slice_parallel_world_size(self) -> int:
        """Return the number of tensor-parallel shards."""
        return self.slice_parallel_size

    def get_slice_parallel_group(self) -> dist.ProcessGroup:
        """Return this rank's tensor-parallel process group."""
        return self._groups["model"]

    def get_model_parallel_rank(self) -> int:
        """Return this rank's index within its replica."""
        return self._replica_group.rank()

    def get_model_parallel_world_size(self) -> int:
        """Return the number of ranks in one replica."""
        return self.pipe_parallel_size * self.slice_parallel_size

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        """Return the process group of all ranks in this rank's replica."""
        return self._replica_group

    # Megatron's names, which DeepSpeed's grid also has.
    get_pipeline_model_parallel_rank = get_pipe_parallel_rank
    get_pipeline_model_parallel_world_size = get_pipe_parallel_world_size
    get_tensor_model_parallel_rank = get_slice_parallel_rank
    get_tensor_model_parallel_world_size = get_slice_parallel_world_size
    get_tensor_model_parallel_group = get_slice_parallel_group
