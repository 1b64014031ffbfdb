"""Use a stage's spare memory to reduce recomputation, one micro-batch at a time.

The first and last micro-batches of a step have fewer others in flight with them, so they need less
recomputation than those in its middle, and they are the ones that the other stages wait for.
"""

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence

import numpy as np

from stagewise.plan.actions import COMPUTATIONS, Action, Blocks, Kind, Program, with_kind
from stagewise.plan.costs import Costs, PassCost
from stagewise.plan.memory import peak_and_rest


def spend_spare_memory(
    program: Program, levels: Sequence[int], costs: Costs, options: Mapping[int, Sequence[Blocks]], budget: float
) -> Program:
    """Return the program with less recomputation, and without early recomputations that do not fit or are empty.

    `levels` is the result of `memory_levels` with `early=False`.
    """
    passes: dict[tuple[int, int], list[int]] = {}
    for index, action in enumerate(program):
        if action.kind in COMPUTATIONS:
            passes.setdefault((action.chunk, action.micro_batch), []).append(index)
    result: list[Action | None] = list(program)
    spare, offloaded = budget - np.array(levels, dtype=float), with_kind(program, Kind.OFFLOAD_ACTIVATIONS)
    for indices in sorted(passes.values(), key=lambda indices: -indices[-1]):
        forward, kinds = program[indices[0]], [program[index].kind for index in indices]
        blocks, early = forward.blocks, False
        if blocks and (forward.chunk, forward.micro_batch) not in offloaded:
            blocks, early = _fastest_option(forward, kinds, indices, spare, costs, options[forward.chunk])
        result[indices[0]] = forward._replace(blocks=blocks)
        if Kind.RECOMPUTE in kinds and not early:
            result[indices[1]] = None
    return tuple(action for action in result if action is not None)


def _fastest_option(
    forward: Action, kinds: list[Kind], indices: list[int], spare: np.ndarray, costs: Costs, options: Sequence[Blocks]
) -> tuple[Blocks, bool]:
    """Return a pass's fastest blocks that fit, and whether one is recomputed early. Update `spare` in place."""
    cost_of = functools.partial(costs.of_pass, forward.chunk, forward.micro_batch, deferring=Kind.WEIGHTS in kinds)
    edges = [edge for index in indices for edge in (index, index + 1)]
    intervals = [spare[start:stop] for start, stop in itertools.pairwise(edges)]
    best = forward.blocks
    cost = cost_of(best, early=False)
    held = _sizes(cost, kinds)
    limits = [own + min(interval.tolist(), default=math.inf) for own, interval in zip(held, intervals, strict=True)]

    def fits(cost: PassCost) -> bool:
        return all(map(operator.le, _sizes(cost, kinds), limits))

    for blocks in options:
        other = cost_of(blocks, early=False)
        if other.forward + other.backward < cost.forward + cost.backward and fits(other):
            best, cost = blocks, other
    ahead = cost_of(best, early=True)
    early = Kind.RECOMPUTE in kinds and bool(best) and fits(ahead)
    for interval, before, after in zip(intervals, held, _sizes(ahead if early else cost, kinds), strict=True):
        if after != before:
            interval -= after - before
    return best, early


def _sizes(cost: PassCost, kinds: Sequence[Kind]) -> list[int]:
    """Return the bytes that a pass holds during each of its computations, and between them."""
    return [size for kind in kinds for size in peak_and_rest(cost, kind)][:-1]
