"""Compare the stages' devices by the layers that all of them have timed."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

# Devices of one model are taken as equal unless they differ by more than noise does, in layers that take long enough.
_NOISE, _LEAST_SECONDS = 1.4, 2e-3


def stage_speeds(
    seconds: Sequence[Mapping[str, float]], uses: Counter[str], stages: Sequence[Sequence[int]], is_mixed: bool
) -> tuple[float, ...]:
    """Return each stage's speed relative to the mean, or nothing if they are equal.

    Args:
        seconds: For each rank, the time of each layer signature that it has benchmarked.
        uses: The number of layers with each signature.
        stages: The ranks of each stage. A stage is as slow as its slowest.
        is_mixed: Whether the devices are of several models.
    """
    common = set(uses).intersection(*seconds)
    totals = [max(sum(uses[key] * seconds[rank][key] for key in common) for rank in ranks) for ranks in stages]
    if not min(totals):
        return ()
    is_clear = max(totals) > _NOISE * min(totals) and max(totals) > _LEAST_SECONDS * sum(uses[key] for key in common)
    return tuple(statistics.fmean(totals) / total for total in totals) if is_mixed or is_clear else ()


def scaled(cost: Sequence[Any], factor: float) -> list[Any]:
    """Multiply the times of a `LayerCost` that was decoded from JSON."""
    times, sizes, recompute, *rest = cost
    recompute = [(method, (factor * forward, factor * replay, *own)) for method, (forward, replay, *own) in recompute]
    return [[factor * each for each in times], sizes, recompute, *rest]
