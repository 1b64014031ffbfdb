"""Partition a sequence of layers into balanced, non-empty chunks."""

import bisect
import itertools
from collections.abc import Sequence

Bounds = tuple[int, ...]  # chunk i holds layers bounds[i] to bounds[i + 1] - 1


def uniform(layers: int, chunks: int) -> Bounds:
    size, extra = divmod(layers, chunks)
    return tuple(index * size + min(index, extra) for index in range(chunks + 1))


def repeated(bounds: Bounds, rounds: int) -> Bounds:
    """Return the bounds that split each of several copies of a list in the same way."""
    return (0, *(number * bounds[-1] + bound for number in range(rounds) for bound in bounds[1:]))


def balanced(weights: Sequence[int], chunks: int) -> Bounds:
    """Minimize the heaviest chunk. Break ties by balancing the weights, and then the numbers of layers."""
    sums = [0, *itertools.accumulate(weights)]
    limit = _min_max_weight(weights, chunks)
    best: dict[int, tuple[int, int, Bounds]] = {0: (0, 0, (0,))}
    for remaining in reversed(range(chunks)):
        extended: dict[int, tuple[int, int, Bounds]] = {}
        # The remaining chunks must be able to hold the remaining layers.
        first = bisect.bisect_left(sums, sums[-1] - remaining * limit) if remaining else len(weights)
        for start, (by_weight, by_layers, bounds) in best.items():
            for stop in range(max(start + 1, first), len(weights) - remaining + 1):
                weight = sums[stop] - sums[start]
                if weight > limit:
                    break
                score = by_weight + weight**2, by_layers + (stop - start) ** 2
                if stop not in extended or score <= extended[stop][:2]:
                    extended[stop] = (*score, (*bounds, stop))
        best = dict(sorted(extended.items()))
    return best[len(weights)][2]


def _min_max_weight(weights: Sequence[int], chunks: int) -> int:
    low, high = max(weights), sum(weights)
    while low < high:
        limit, used, load = (low + high) // 2, 1, 0
        for weight in weights:
            used, load = (used + 1, weight) if load + weight > limit else (used, load + weight)
        low, high = (low, limit) if used <= chunks else (limit + 1, high)
    return low
