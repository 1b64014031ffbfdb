"""Map ranks to coordinates on named axes, and back.

This is arithmetic only, with no process group, so a layout can be made and
inspected anywhere. The last axis varies fastest: neighbouring ranks usually
share a host, so the axis with the most traffic goes last.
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
    """A grid of ranks, with ``dims[i]`` places along ``axes[i]``."""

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
        self._coords = [coord(*place) for place in itertools.product(*map(range, self.dims))]

    def __repr__(self) -> str:
        return f"ProcessTopology(axes={self.axes}, dims={self.dims})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle cannot find the coordinate class by name, so the copy makes its own.
        rest = {name: value for name, value in vars(self).items() if name != "_coords"}
        return _restore, (type(self), self.axes, self.dims), rest

    def world_size(self) -> int:
        return math.prod(self.dims)

    def get_axis_names(self) -> list[str]:
        return list(self.axes)

    def get_dim(self, axis: str) -> int:
        """Return the size of an axis, or 0 if there is no such axis."""
        return self.dims[self.axes.index(axis)] if axis in self.axes else 0

    def get_rank(self, **coords: int) -> int:
        """Return the rank at a place given on every axis."""
        self._check_axes(coords)
        rank = 0
        for axis, dim in zip(self.axes, self.dims, strict=True):
            if axis not in coords:
                raise ConfigError(f"get_rank needs a place on the {axis!r} axis too. For a slice, use filter_match.")
            if not _is_integer(coords[axis]) or not 0 <= coords[axis] < dim:
                raise ConfigError(f"{axis}={coords[axis]!r} is outside the topology: use 0 to {dim - 1}.")
            rank = rank * dim + int(coords[axis])
        return rank

    def get_coord(self, rank: int) -> Any:
        """Return a rank's place, as a named tuple with a field for each axis."""
        if not _is_integer(rank) or not 0 <= rank < self.world_size():
            raise ConfigError(f"Rank {rank!r} is not in {self}, whose ranks are 0 to {self.world_size() - 1}.")
        return self._coords[rank]

    def filter_match(self, **coords: int) -> list[int]:
        """Return, in order, the ranks that have all the given coordinates."""
        self._check_axes(coords)
        wanted = [(self.axes.index(axis), index) for axis, index in coords.items()]
        return [rank for rank, coord in enumerate(self._coords) if all(coord[i] == index for i, index in wanted)]

    def get_axis_list(self, axis: str, idx: int) -> list[int]:
        """Return the ranks at place ``idx`` on an axis."""
        return self.filter_match(**{axis: idx})

    def get_axis_comm_lists(self, axis: str) -> list[list[int]]:
        """Return the groups of ranks that differ only along an axis; none if there is no such axis."""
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
    """Stages × replicas. The replicas of a stage are neighbours, since they exchange whole gradients."""

    def __init__(self, num_pp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data"], [num_pp, num_dp])


class PipeModelDataParallelTopology(ProcessTopology):
    """Stages × replicas × tensor shards. The axes are not in the order of the arguments."""

    def __init__(self, num_pp: int, num_mp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data", "model"], [num_pp, num_dp, num_mp])
