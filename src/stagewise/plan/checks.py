"""Validate a plan, whether it comes from a schedule, the planner or a file."""

import itertools
from collections import Counter
from collections.abc import Sequence

from stagewise.plan.actions import RECEIVES, SENDS, Action, Kind, Program, message_of
from stagewise.plan.costs import UnitCosts
from stagewise.plan.layout import Layout
from stagewise.plan.simulator import UnsoundPlan, simulate

_OPTIONAL = (Kind.RECOMPUTE, Kind.WEIGHTS)


def check(programs: Sequence[Program], layout: Layout, bounds: Sequence[int], count: int, bundle: int = 1) -> None:
    """Raise `UnsoundPlan` unless the step finishes with blocking sends and sums gradients in micro-batch order."""
    if len(programs) != layout.stages or len(bounds) != layout.chunks + 1 or bounds[0] != 0:
        raise UnsoundPlan("The plan's programs and split points do not match its layout.")
    if any(start >= stop for start, stop in itertools.pairwise(bounds)):
        raise UnsoundPlan("The plan has an empty chunk.")
    for stage, program in enumerate(programs):
        _check_once(program, layout, stage, count)
        _check_order(program)
        _check_bundles(program, bundle)
        for action in program:
            edges = [bounds[action.chunk], *(edge for block in action.blocks for edge in block[:2])]
            edges.append(bounds[action.chunk + 1])
            if edges != sorted(edges) or any(block.start == block.stop for block in action.blocks):
                raise UnsoundPlan(f"The blocks of the {action} overlap, or are outside the chunk.")
    simulate(programs, layout, UnitCosts(), blocking=True)


def _check_once(program: Program, layout: Layout, stage: int, count: int) -> None:
    def is_between_stages(action: Action) -> bool:
        message = message_of(action)
        inside = 0 <= message.cut < layout.chunks - 1
        return inside and layout.stage_of[message.source] != layout.stage_of[message.target]

    found = Counter(action[:3] for action in program)
    for chunk, kind in itertools.product(layout.chunks_of(stage), Kind):
        exists = is_between_stages(Action(kind, chunk, 0)) if kind in SENDS | RECEIVES else True
        for number in range(count):
            times = found.pop((kind, chunk, number), 0)
            if times != exists and not (kind in _OPTIONAL and times == 0):
                raise UnsoundPlan(f"Stage {stage} has the {Action(kind, chunk, number)} {times} times.")
    if found:
        raise UnsoundPlan(f"Stage {stage} must not run the {Action(*next(iter(found)))}.")


def _check_order(program: Program) -> None:
    at = {action[:3]: index for index, action in enumerate(program)}
    for kind, chunk, number, _ in program:
        if kind is not Kind.FORWARD:
            continue
        own = [at.get((step, chunk, number)) for step in (Kind.FORWARD, Kind.RECOMPUTE, Kind.BACKWARD, Kind.WEIGHTS)]
        chains = [[index for index in own if index is not None]]
        if number:
            chains += [[at[step, chunk, number - 1], at[step, chunk, number]] for step in (Kind.FORWARD, Kind.BACKWARD)]
            chains.append([at.get((Kind.WEIGHTS, chunk, number - 1), 0), chains[0][-1]])
        if any(chain != sorted(chain) for chain in chains):
            raise UnsoundPlan(f"Chunk {chunk} runs micro-batch {number} out of order.")


def _check_bundles(program: Program, bundle: int) -> None:
    """Sends are held until their bundle is full, so no other action may come between the sends of a bundle."""
    for (kind, chunk), run in itertools.groupby(program, key=lambda action: action[:2]):
        if kind in SENDS and (bundle < 1 or len(list(run)) % bundle):
            raise UnsoundPlan(f"Chunk {chunk} does not send its messages {bundle} at a time.")
