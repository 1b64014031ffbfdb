"""Choose the owner of each parameter: the rank that steps it and keeps its optimizer state and master weight.

A tied weight is stepped by the stage that uses it first, and the other stages copy it. The copies therefore cannot
diverge, as they would if two stages put them in groups with different settings. ZeRO assigns whole parameters to a
stage's replicas, because flat shards would break missing gradients, matrix-wise optimizers and resuming on another
layout.
"""

import itertools
import math
from collections.abc import Sequence

from stagewise.model.parameter_index import Key
from stagewise.model.stage import PipelineStage

_MAX_SWAPS = 64


def assign_owners(stage: PipelineStage, trains: Sequence[bool]) -> dict[Key, int]:
    """Return the owner, among this rank's data-parallel replicas, of each parameter that this stage steps."""
    grid, entries = stage.grid, stage.parameter_index.parameters
    owners: dict[Key, int] = {}
    for kind in (True, False):  # frozen parameters too, since they may be unfrozen later
        own = [e for e, flag in zip(entries, trains, strict=True) if flag == kind and e.first.stage == grid.stage_id]
        # Not from local shapes: all tensor-parallel ranks must make the same assignment.
        sizes = [math.prod(entry.full_shape) // (grid.slice_parallel_size if entry.sharding else 1) for entry in own]
        replicas = balance(sizes, grid.data_parallel_size)
        owners |= {entry.key: grid.dp_group[replica] for entry, replica in zip(own, replicas, strict=True)}
    return owners


def balance(sizes: Sequence[int], bins: int) -> list[int]:
    """Assign each size to one of ``bins`` bins, balancing their totals.

    Items go to the lightest bin, largest first. The heaviest bin then swaps items while that improves the balance.
    """
    owners, loads = [0] * len(sizes), [0] * bins
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    for _ in range(_MAX_SWAPS):
        heavy = loads.index(max(loads))
        kinds = {(owners[index], size): index for index, size in enumerate(sizes)}
        swaps = [
            (max(loads[heavy] - mine + theirs, loads[other] + mine - theirs), kinds[heavy, mine], kinds[other, theirs])
            for (owner, mine), (other, theirs) in itertools.product(kinds, kinds)
            if owner == heavy and 0 < mine - theirs < loads[heavy] - loads[other]
        ]
        if not swaps:
            break
        _, given, taken = min(swaps)
        loads[heavy] -= sizes[given] - sizes[taken]
        loads[owners[taken]] += sizes[given] - sizes[taken]
        owners[given], owners[taken] = owners[taken], heavy
    return owners
