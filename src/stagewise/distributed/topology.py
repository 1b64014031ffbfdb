"""Map ranks to coordinates on named axes, and back.

This needs no process group, so a topology can be created and inspected anywhere. The last axis varies fastest: adjacent
ranks usually share a host, so the axis with the most traffic goes last.
"""

import itertools
import math
from collections import namedtuple
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from stagewise.errors import ConfigError


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


class ProcessTopology:
    """A grid of ranks with named axes. The last axis varies fastest.

    Args:
        axes: Names of the axes. A pipeline uses `"pipe"`, `"data"` and `"model"`.
        dims: Size of each axis.

    Raises:
        ConfigError: If the names are not distinct identifiers, or there is not one positive integer size per axis.

    Example:
        >>> ProcessTopology(["pipe", "data"], [2, 3]).get_rank(pipe=1, data=0)
        3
    """

    def __init__(self, axes: Sequence[str], dims: Sequence[int]) -> None:
        if isinstance(axes, str) or not axes or len(axes) != len(dims):
            raise ConfigError(f"A topology needs a list of axes and one size for each, but got {axes!r} and {dims!r}.")
        for axis, dim in zip(axes, dims, strict=True):
            if not _is_integer(dim) or dim < 1:
                raise ConfigError(f"The topology's {axis!r} axis has size {dim!r}. Use an integer, 1 or more.")
        self.axes = list(axes)
        self.dims = [int(dim) for dim in dims]
        try:
            coord = namedtuple("ProcessCoord", self.axes)  # type: ignore[misc]
        except ValueError as error:
            raise ConfigError(f"A topology's axes need distinct names that are Python identifiers. {error}.") from None
        self._coords = [coord(*indices) for indices in itertools.product(*map(range, self.dims))]

    def __repr__(self) -> str:
        return f"ProcessTopology(axes={self.axes}, dims={self.dims})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle cannot find the coordinate class by name, so the copy makes its own.
        rest = {name: value for name, value in vars(self).items() if name != "_coords"}
        return _restore, (type(self), self.axes, self.dims), rest

    def world_size(self) -> int:
        """Return the number of ranks."""
        return math.prod(self.dims)

    def get_axis_names(self) -> list[str]:
        """Return the names of the axes, in order."""
        return list(self.axes)

    def get_dim(self, axis: str) -> int:
        """Look up the size of an axis.

        Args:
            axis: Name of the axis.

        Returns:
            Its size, or 0 if there is no such axis.
        """
        return self.dims[self.axes.index(axis)] if axis in self.axes else 0

    def get_rank(self, **coords: int) -> int:
        """Convert coordinates to a rank.

        Args:
            **coords: The index on every axis, such as `pipe=0, data=1`.

        Returns:
            The rank at those coordinates.

        Raises:
            ConfigError: If an axis is missing or unknown, or an index is out of range.
        """
        self._check_axes(coords)
        rank = 0
        for axis, dim in zip(self.axes, self.dims, strict=True):
            if axis not in coords:
                raise ConfigError(f"get_rank needs an index on the {axis!r} axis too. For a slice, use filter_match.")
            if not _is_integer(coords[axis]) or not 0 <= coords[axis] < dim:
                raise ConfigError(f"{axis}={coords[axis]!r} is outside the topology: use 0 to {dim - 1}.")
            rank = rank * dim + int(coords[axis])
        return rank

    def get_coord(self, rank: int) -> Any:
        """Convert a rank to coordinates.

        Args:
            rank: A global rank.

        Returns:
            A named tuple with one field per axis.

        Raises:
            ConfigError: If the rank is out of range.
        """
        if not _is_integer(rank) or not 0 <= rank < self.world_size():
            raise ConfigError(f"Rank {rank!r} is not in {self}, whose ranks are 0 to {self.world_size() - 1}.")
        return self._coords[rank]

    def get_rank_repr(
        self, rank: int, omit_axes: Sequence[str] = ("data", "pipe"), inner_sep: str = "_", outer_sep: str = "-"
    ) -> str:
        """Describe a rank's coordinates, as in the names of DeepSpeed's checkpoint files.

        Args:
            rank: Global rank.
            omit_axes: Axes to leave out.
            inner_sep: Text between an axis and its coordinate.
            outer_sep: Text between two axes.

        Returns:
            Text such as `"model_01"`, which is empty if no axis remains.
        """
        coordinates = self.get_coord(rank)._asdict()
        return outer_sep.join(f"{axis}{inner_sep}{at:02}" for axis, at in coordinates.items() if axis not in omit_axes)

    def filter_match(self, **coords: int) -> list[int]:
        """Find the ranks that have the given coordinates.

        Args:
            **coords: The index on some of the axes, such as `pipe=0`.

        Returns:
            The matching ranks, in ascending order.

        Raises:
            ConfigError: If an axis is unknown.
        """
        self._check_axes(coords)
        wanted = [(self.axes.index(axis), index) for axis, index in coords.items()]
        return [rank for rank, coord in enumerate(self._coords) if all(coord[i] == index for i, index in wanted)]

    def get_axis_list(self, axis: str, idx: int) -> list[int]:
        """Find the ranks that have a given index on one axis.

        Args:
            axis: Name of the axis.
            idx: Index on that axis.

        Returns:
            The matching ranks, in ascending order.

        Raises:
            ConfigError: If the axis is unknown.
        """
        return self.filter_match(**{axis: idx})

    def get_axis_comm_lists(self, axis: str) -> list[list[int]]:
        """Partition the ranks into the groups that communicate along an axis.

        Args:
            axis: Name of the axis.

        Returns:
            Lists of ranks that differ only along that axis, or an empty list if there is no such axis.
        """
        if axis not in self.axes:
            return []
        stride = math.prod(self.dims[self.axes.index(axis) + 1 :])
        return [[first + i * stride for i in range(self.get_dim(axis))] for first in self.get_axis_list(axis, 0)]

    def _check_axes(self, coords: dict[str, int]) -> None:
        for axis in coords:
            if axis not in self.axes:
                raise ConfigError(f"The topology has no {axis!r} axis. Its axes are {', '.join(self.axes)}.")


def _restore(kind: type[ProcessTopology], axes: list[str], dims: list[int]) -> ProcessTopology:
    topology = object.__new__(kind)
    ProcessTopology.__init__(topology, axes, dims)
    return topology


class PipeDataParallelTopology(ProcessTopology):
    """A topology of stages × replicas.

    The replicas of a stage have adjacent ranks, since they all-reduce full gradients.

    Args:
        num_pp: Number of pipeline stages.
        num_dp: Number of data-parallel replicas.

    Raises:
        ConfigError: If a size is not a positive integer.
    """

    def __init__(self, num_pp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data"], [num_pp, num_dp])


class PipeModelDataParallelTopology(ProcessTopology):
    """A topology of stages × replicas × tensor-parallel shards.

    The axes are `"pipe"`, `"data"` and `"model"`, which is not the order of the arguments.

    Args:
        num_pp: Number of pipeline stages.
        num_mp: Number of tensor-parallel shards.
        num_dp: Number of data-parallel replicas.

    Raises:
        ConfigError: If a size is not a positive integer.
    """

    def __init__(self, num_pp: int, num_mp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data", "model"], [num_pp, num_dp, num_mp])
