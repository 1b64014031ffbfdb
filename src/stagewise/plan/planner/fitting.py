"""Spend the memory that a stage has left, one micro-batch at a time.

The first and last micro-batches of a step have fewer others beside them, so they need less
recomputation than those in its middle, and they are the ones that the other stages wait for.
"""

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence

import numpy as np

from stagewise.plan.actions import RECEIVES, SENDS, Action, Blocks, Kind, Program
from stagewise.plan.costs import Costs, PassCost
from stagewise.plan.memory import peak_and_rest


def spend_spare_memory(
    program: Program, levels: Sequence[int], costs: Costs, options: Mapping[int, Sequence[Blocks]], budget: float
) -> Program:
    """`levels` are the program's as if its early recomputations did nothing. Those with no room or no work go."""
    passes: dict[tuple[int, int], list[int]] = {}
    for index, action in enumerate(program):
        if action.kind not in SENDS and action.kind not in RECEIVES:
            passes.setdefault((action.chunk, action.micro_batch), []).append(index)
    result: list[Action | None] = list(program)
    spare = budget - np.array(levels, dtype=float)
    for indices in sorted(passes.values(), key=lambda indices: -indices[-1]):
        forward, kinds = program[indices[0]], [program[index].kind for index in indices]
        blocks, early = forward.blocks, False
        if blocks:
            blocks, early = _relieve(forward, kinds, indices, spare, costs, options[forward.chunk])
        result[indices[0]] = forward._replace(blocks=blocks)
        if Kind.RECOMPUTE in kinds and not early:
            result[indices[1]] = None
    return tuple(action for action in result if action is not None)


def _relieve(
    forward: Action, kinds: list[Kind], indices: list[int], spare: np.ndarray, costs: Costs, options: Sequence[Blocks]
) -> tuple[Blocks, bool]:
    """Take from `spare` for the fastest way that one pass has room for: its blocks, and whether one is early."""
    cost_of = functools.partial(costs.of_pass, forward.chunk, forward.micro_batch, deferring=Kind.WEIGHTS in kinds)
    edges = [edge for index in indices for edge in (index, index + 1)]
    stretches = [spare[start:stop] for start, stop in itertools.pairwise(edges)]
    best = forward.blocks
    cost = cost_of(best, early=False)
    held = _sizes(cost, kinds)
    rooms = [own + min(stretch.tolist(), default=math.inf) for own, stretch in zip(held, stretches, strict=True)]

    def fits(cost: PassCost) -> bool:
        return all(map(operator.le, _sizes(cost, kinds), rooms))

    for blocks in options:
        other = cost_of(blocks, early=False)
        if other.forward + other.backward < cost.forward + cost.backward and fits(other):
            best, cost = blocks, other
    ahead = cost_of(best, early=True)
    early = Kind.RECOMPUTE in kinds and bool(best) and fits(ahead)
    for stretch, before, after in zip(stretches, held, _sizes(ahead if early else cost, kinds), strict=True):
        if after != before:
            stretch -= after - before
    return best, early


def _sizes(cost: PassCost, kinds: Sequence[Kind]) -> list[int]:
    """What a pass holds during each of its computations, and between them."""
    return [size for kind in kinds for size in peak_and_rest(cost, kind)][:-1]
