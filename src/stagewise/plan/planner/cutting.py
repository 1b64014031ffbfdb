"""Move cuts until no stage can be relieved without burdening another more."""

import functools
from collections.abc import Callable, Iterator, Sequence

from stagewise.plan.balance import Bounds, balanced
from stagewise.plan.layout import Layout

Burden = Callable[[int, tuple[tuple[int, int], ...]], float]  # of a stage with these chunks; the sum is minimised
_STAGES_TRIED = 4  # the most burdened
_FINE_PLACES = 16  # in a chunk with many times more places to cut than this, cuts first move in long strides


class Cutter:
    def __init__(self, can_cut_after: Sequence[bool]) -> None:
        self._edges = [0, *(index + 1 for index, can in enumerate(can_cut_after[:-1]) if can), len(can_cut_after)]
        self._place = {edge: place for place, edge in enumerate(self._edges)}

    def most_chunks(self) -> int:
        return len(self._edges) - 1

    def balanced(self, weights: Sequence[float], chunks: int) -> Bounds:
        scale = 1e6 / (sum(weights) or 1)
        between = [round(scale * sum(weights[a:b])) for a, b in zip(self._edges, self._edges[1:], strict=False)]
        return tuple(self._edges[place] for place in balanced(between, chunks))

    def moved(self, bounds: Bounds, cut: int, step: int) -> Bounds | None:
        """With one cut moved by `step` places where a cut may be, unless a chunk would then be empty."""
        edge = self._edges[min(max(self._place[bounds[cut]] + step, 0), len(self._edges) - 1)]
        return (*bounds[:cut], edge, *bounds[cut + 1 :]) if bounds[cut - 1] < edge < bounds[cut + 1] else None

    def neighbours(self, bounds: Bounds) -> Iterator[Bounds]:
        """One cut moved, then any two."""
        moves = [(cut, step) for cut in range(1, len(bounds) - 1) for step in (-1, 1)]
        singles = [(cut, other) for cut, step in moves if (other := self.moved(bounds, cut, step))]
        yield from (other for _, other in singles)
        for first, once in singles:
            yield from (other for cut, step in moves if cut != first and (other := self.moved(once, cut, step)))

    def improve(self, weights: Sequence[float], layout: Layout, burden: Burden) -> Bounds:
        """Start from the split that balances `weights`, and move split points while the total load falls."""
        bounds, burden = self.balanced(weights, layout.chunks), functools.cache(burden)
        for power in reversed(range(max((self.most_chunks() // layout.chunks // _FINE_PLACES).bit_length(), 1))):
            bounds = self._descend(bounds, layout, burden, 2**power)
        return bounds

    def _descend(self, bounds: Bounds, layout: Layout, burden: Burden, stride: int) -> Bounds:
        while True:
            own = [burden(stage, layout.ranges_of(stage, bounds)) for stage in range(layout.stages)]
            best, least = None, -1e-9 * sum(own)
            for stage in sorted(range(layout.stages), key=own.__getitem__, reverse=True)[:_STAGES_TRIED]:
                for chunk in layout.chunks_of(stage):
                    for direction in (-stride, stride):
                        for other, change in self._shed(bounds, chunk, direction, layout, burden, own):
                            if change < least:
                                best, least = other, change
                if best:
                    break
            if best is None:
                return bounds
            bounds = best

    def _shed(
        self, bounds: Bounds, chunk: int, direction: int, layout: Layout, burden: Burden, before: list[float]
    ) -> Iterator[tuple[Bounds, float]]:
        """Pass layers on to the next chunk, which passes as many on in turn, and so on: each result and its gain."""
        changes: dict[int, float] = {}
        for cut in range(chunk + 1, layout.chunks) if direction > 0 else range(chunk, 0, -1):
            other = self.moved(bounds, cut, -direction)
            if other is None:
                return
            bounds = other
            for stage in layout.stage_of[cut - 1 : cut + 1]:
                changes[stage] = burden(stage, layout.ranges_of(stage, bounds)) - before[stage]
            yield bounds, sum(changes.values())
