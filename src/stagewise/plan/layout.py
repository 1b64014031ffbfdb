"""The assignment of a model's chunks to stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

PLACEMENTS = ("line", "loop", "v")


@dataclass(frozen=True)
class Layout:
    """The stage of each chunk. With three stages, the placements put consecutive chunks on these stages:

    line  0 1 2
    loop  0 1 2 0 1 2
    v     0 1 2 2 1 0
    """

    stages: int
    placement: str = "line"
    chunks_per_stage: int = 1

    @classmethod
    def of(cls, stages: int, placement: str | None = None, chunks_per_stage: int | None = None) -> "Layout":
        """Fill in the defaults: one chunk on each stage for `"line"`, and two for the other placements."""
        return cls(stages, placement or "line", chunks_per_stage or (1 if placement in (None, "line") else 2))

    @property
    def chunks(self) -> int:
        return self.stages * self.chunks_per_stage

    @cached_property
    def stage_of(self) -> tuple[int, ...]:
        down = tuple(range(self.stages))
        turns = (down[::-1] if self.placement == "v" and turn % 2 else down for turn in range(self.chunks_per_stage))
        return tuple(stage for turn in turns for stage in turn)

    def chunks_of(self, stage: int) -> tuple[int, ...]:
        return tuple(self.stage_of.index(stage, turn * self.stages) for turn in range(self.chunks_per_stage))

    def ranges_of(self, stage: int, bounds: Sequence[int]) -> tuple[tuple[int, int], ...]:
        """Return the (start, stop) layers of each of the stage's chunks."""
        return tuple((bounds[chunk], bounds[chunk + 1]) for chunk in self.chunks_of(stage))
