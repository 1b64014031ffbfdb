"""Which rank steps each parameter, and so keeps its optimizer state and its master weight.

A weight that several stages hold is stepped by the stage of its first use, and the others copy it.
So the copies cannot drift apart, as they would if two stages put them into groups with different
settings. ZeRO deals a stage's parameters to its replicas whole: flat shards would break absent
gradients, matrix-wise optimizers and resuming on another layout.
"""

import itertools
import math
from collections.abc import Sequence

from stagewise.model.parameter_index import Key
from stagewise.model.stage import PipelineStage

_MOST_EXCHANGES = 64


def assign_owners(stage: PipelineStage, trains: Sequence[bool]) -> dict[Key, int]:
    """The rank, among this one's replicas, for each parameter that this stage steps."""
    grid, entries = stage.grid, stage.parameter_index.parameters
    owners: dict[Key, int] = {}
    for kind in (True, False):  # frozen ones too, in case they thaw
        own = [e for e, flag in zip(entries, trains, strict=True) if flag == kind and e.first.stage == grid.stage_id]
        # Not by this rank's own shapes: all ranks along the model axis must deal alike.
        sizes = [math.prod(entry.whole_shape) // (grid.slice_parallel_size if entry.sharding else 1) for entry in own]
        replicas = deal(sizes, grid.data_parallel_size)
        owners |= {entry.key: grid.dp_group[replica] for entry, replica in zip(own, replicas, strict=True)}
    return owners


def deal(sizes: Sequence[int], hands: int) -> list[int]:
    """The largest first, each to the lightest hand. Then the heaviest hand trades while that evens two out."""
    owners, loads = [0] * len(sizes), [0] * hands
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    for _ in range(_MOST_EXCHANGES):
        heavy = loads.index(max(loads))
        kinds = {(owners[index], size): index for index, size in enumerate(sizes)}
        trades = [
            (max(loads[heavy] - mine + theirs, loads[other] + mine - theirs), kinds[heavy, mine], kinds[other, theirs])
            for (hand, mine), (other, theirs) in itertools.product(kinds, kinds)
            if hand == heavy and 0 < mine - theirs < loads[heavy] - loads[other]
        ]
        if not trades:
            break
        _, given, taken = min(trades)
        loads[heavy] -= sizes[given] - sizes[taken]
        loads[owners[taken]] += sizes[given] - sizes[taken]
        owners[given], owners[taken] = owners[taken], heavy
    return owners
