"""Add copies between the device and the host to one stage's computations.

A copy starts one computation, or one chunk, before it is needed, so that it overlaps with the work in between.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from stagewise.plan.actions import TRANSFERS, Action, Kind, Moved, Program

# Computations from a forward pass to its backward pass: one for each copy, and one that has the memory.
_LEAST_WAIT = 4


def with_activation_transfers(program: Program, only_checkpointed: bool = False) -> Program:
    """Offload the activations of the passes that wait long enough for their backward pass."""
    places = [at for at, action in enumerate(program) if action.kind in (Kind.FORWARD, Kind.BACKWARD, Kind.WEIGHTS)]
    turn_of = {program[at][:3]: turn for turn, at in enumerate(places)}
    before, after = defaultdict[int, list[Action]](list), defaultdict[int, list[Action]](list)
    for turn, at in enumerate(places):
        kind, chunk, number, blocks = program[at]
        if kind is not Kind.FORWARD or (only_checkpointed and not blocks):
            continue
        if (backward := turn_of[Kind.BACKWARD, chunk, number]) - turn >= _LEAST_WAIT:
            after[at].append(Action(Kind.OFFLOAD_ACTIVATIONS, chunk, number))
            after[places[turn + 1]].append(Action(Kind.FREE_ACTIVATIONS, chunk, number))
            before[places[backward - 1]].append(Action(Kind.FETCH_ACTIVATIONS, chunk, number))
    return tuple(each for at, action in enumerate(program) for each in (*before[at], action, *after[at]))


def with_weight_transfers(program: Program, overlaps: bool, gradients: bool) -> Program:
    """Hold a chunk's weights only for each run of its computations. `program` must have no other actions.

    With `overlaps`, the next chunk is fetched during a run. With `gradients`, these leave the device too.
    """
    runs = [tuple(run) for _, run in itertools.groupby(program, key=lambda action: action.chunk)]
    result: list[Action] = []
    leaving: list[Action] = []  # frees the gradients whose copy is running
    on_host: set[int] = set()

    def accumulates(run: Program) -> bool:
        return gradients and any(action.kind is not Kind.FORWARD for action in run)

    def finish_offload() -> None:
        result.extend(leaving)
        leaving.clear()

    def fetch(run: Program) -> None:
        _, chunk, number, _ = run[0]
        result.append(Action(Kind.FETCH_WEIGHTS, chunk, number))
        if accumulates(run) and chunk in on_host:
            if leaving and leaving[0].chunk == chunk:
                finish_offload()
            result.append(Action(Kind.FETCH_GRADIENTS, chunk, number))

    for turn, run in enumerate(runs):
        _, chunk, number, _ = run[-1]
        for wanted in runs[turn + bool(turn) : turn + 2] if overlaps else [run]:
            fetch(wanted)
        result += *run, Action(Kind.FREE_WEIGHTS, chunk, number)
        finish_offload()
        if accumulates(run):
            on_host.add(chunk)
            result.append(Action(Kind.OFFLOAD_GRADIENTS, chunk, number))
            leaving.append(Action(Kind.FREE_GRADIENTS, chunk, number))
        if not overlaps:
            finish_offload()
    finish_offload()
    return tuple(result)


def without_needless_transfers(
    program: Program, levels: Sequence[int], size_of: Callable[[Moved], int], budget: float
) -> Program:
    """Keep tensors on the device until their next use where the budget allows, those that wait least first."""
    trips, started = [], defaultdict[Moved, list[int]](list)
    for at, action in enumerate(program):
        if action.kind in TRANSFERS:
            if TRANSFERS[action.kind][0] != "fetch":
                started[Moved.by(action)].append(at)
            elif earlier := started.pop(Moved.by(action), None):
                trips.append((*earlier, at))
    spare, dropped = budget - np.array(levels, dtype=float), set[int]()
    for trip in sorted(trips, key=lambda trip: trip[-1] - trip[-2]):
        meanwhile, size = spare[trip[-2] : trip[-1]], size_of(Moved.by(program[trip[-1]]))
        if meanwhile.min() >= size:
            meanwhile -= size
            dropped.update(trip)
    return tuple(action for at, action in enumerate(program) if at not in dropped)
