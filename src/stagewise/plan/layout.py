"""Which stage holds which chunk of the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

PLACEMENTS = ("line", "loop", "v")


@dataclass(frozen=True)
class Layout:
    """On three stages, the model's chunks lie on

    line  0 1 2
    loop  0 1 2 0 1 2
    v     0 1 2 2 1 0
    """

    stages: int
    placement: str = "line"
    chunks_per_stage: int = 1

    @classmethod
    def of(cls, stages: int, placement: str | None = None, chunks_per_stage: int | None = None) -> "Layout":
        """By default a line has one chunk on each stage, and the other placements have two."""
        return cls(stages, placement or "line", chunks_per_stage or (1 if placement in (None, "line") else 2))

    @property
    def chunks(self) -> int:
        return self.stages * self.chunks_per_stage

    @cached_property
    def stage_of(self) -> tuple[int, ...]:
        down = tuple(range(self.stages))
        laps = (down[::-1] if self.placement == "v" and lap % 2 else down for lap in range(self.chunks_per_stage))
        return tuple(stage for lap in laps for stage in lap)

    def chunks_of(self, stage: int) -> tuple[int, ...]:
        return tuple(self.stage_of.index(stage, lap * self.stages) for lap in range(self.chunks_per_stage))

    def ranges_of(self, stage: int, bounds: Sequence[int]) -> tuple[tuple[int, int], ...]:
        """The (start, stop) of each of the stage's chunks, given where all chunks start and the last one stops."""
        return tuple((bounds[chunk], bounds[chunk + 1]) for chunk in self.chunks_of(stage))
