"""Search for split points: move them until no move lowers the sum of the stages' loads."""

import functools
from collections.abc import Callable, Iterator, Sequence

from stagewise.errors import ConfigError
from stagewise.plan.balance import Bounds, balanced, repeated
from stagewise.plan.layout import Layout
from stagewise.plan.profile import Profile

Load = Callable[[int, tuple[tuple[int, int], ...]], float]  # of a stage with these layer ranges
_STAGES_TRIED = 4  # those with the highest load
_FINE_PLACES = 16  # if a chunk has many times more possible split points, they first move in long strides


def repeated_splits(profile: Profile, rounds: int, stages: int) -> list[Bounds]:
    """Return splits that are the same in every round, from the one that balances time to those that balance memory."""
    count = len(profile.layers) // rounds
    copies = [profile.layers[slot::count] for slot in range(count)]
    partitioner = Partitioner([all(layer.can_split_after for layer in same) for same in copies])
    if partitioner.max_chunks() < stages:
        raise ConfigError(f"The model can be split into {partitioner.max_chunks()} parts at most, not {stages}.")
    seconds = [sum(layer.times.forward + layer.times.backward for layer in same) for same in copies]
    static = [float(same[0].bytes.weights + 3 * same[0].bytes.trainable) for same in copies]
    memory = [own + sum(layer.bytes.saved for layer in same) for own, same in zip(static, copies, strict=True)]
    mixed = [time / (sum(seconds) or 1) + size / (sum(memory) or 1) for time, size in zip(seconds, memory, strict=True)]
    found = (partitioner.balanced(weights, stages) for weights in (seconds, mixed, memory, static))
    return [repeated(bounds, rounds) for bounds in dict.fromkeys(found)]


class Partitioner:
    def __init__(self, can_split_after: Sequence[bool]) -> None:
        self._edges = [0, *(index + 1 for index, can in enumerate(can_split_after[:-1]) if can), len(can_split_after)]
        self._place = {edge: place for place, edge in enumerate(self._edges)}

    def max_chunks(self) -> int:
        return len(self._edges) - 1

    def balanced(self, weights: Sequence[float], chunks: int) -> Bounds:
        scale = 1e6 / (sum(weights) or 1)
        between = [round(scale * sum(weights[a:b])) for a, b in zip(self._edges, self._edges[1:], strict=False)]
        return tuple(self._edges[place] for place in balanced(between, chunks))

    def moved(self, bounds: Bounds, point: int, step: int) -> Bounds | None:
        """Move one split point by `step` possible positions. Return None if a chunk would be empty."""
        edge = self._edges[min(max(self._place[bounds[point]] + step, 0), len(self._edges) - 1)]
        return (*bounds[:point], edge, *bounds[point + 1 :]) if bounds[point - 1] < edge < bounds[point + 1] else None

    def adjacent_stages(self, bounds: Bounds) -> Iterator[Bounds]:
        """Yield the bounds with one split point moved, and then with any two moved."""
        moves = [(point, step) for point in range(1, len(bounds) - 1) for step in (-1, 1)]
        singles = [(point, other) for point, step in moves if (other := self.moved(bounds, point, step))]
        yield from (other for _, other in singles)
        for first, once in singles:
            yield from (other for point, step in moves if point != first and (other := self.moved(once, point, step)))

    def improve(self, weights: Sequence[float], layout: Layout, load: Load) -> Bounds:
        """Start from the split that balances `weights`, and move split points while the total load falls."""
        bounds, load = self.balanced(weights, layout.chunks), functools.cache(load)
        for power in reversed(range(max((self.max_chunks() // layout.chunks // _FINE_PLACES).bit_length(), 1))):
            bounds = self._descend(bounds, layout, load, 2**power)
        return bounds

    def _descend(self, bounds: Bounds, layout: Layout, load: Load, stride: int) -> Bounds:
        while True:
            own = [load(stage, layout.ranges_of(stage, bounds)) for stage in range(layout.stages)]
            best, least = None, -1e-9 * sum(own)
            for stage in sorted(range(layout.stages), key=own.__getitem__, reverse=True)[:_STAGES_TRIED]:
                for chunk in layout.chunks_of(stage):
                    for direction in (-stride, stride):
                        for other, change in self._shift(bounds, chunk, direction, layout, load, own):
                            if change < least:
                                best, least = other, change
                if best:
                    break
            if best is None:
                return bounds
            bounds = best

    def _shift(
        self, bounds: Bounds, chunk: int, direction: int, layout: Layout, load: Load, before: list[float]
    ) -> Iterator[tuple[Bounds, float]]:
        """Shift layers to the next chunk, then on from chunk to chunk. Yield each split and its change in load."""
        changes: dict[int, float] = {}
        for point in range(chunk + 1, layout.chunks) if direction > 0 else range(chunk, 0, -1):
            other = self.moved(bounds, point, -direction)
            if other is None:
                return
            bounds = other
            for stage in layout.stage_of[point - 1 : point + 1]:
                changes[stage] = load(stage, layout.ranges_of(stage, bounds)) - before[stage]
            yield bounds, sum(changes.values())
