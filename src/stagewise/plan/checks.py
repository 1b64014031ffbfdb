"""Validate a plan, whether it comes from a schedule, the planner or a file."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence

from stagewise.plan.actions import COMPUTATIONS, RECEIVES, SENDS, TRANSFERS, Action, Kind, Moved, Program, message_of
from stagewise.plan.costs import UnitCosts, backlog_for
from stagewise.plan.layout import Layout
from stagewise.plan.simulator import UnsoundPlan, simulate

_OPTIONAL = (Kind.RECOMPUTE, Kind.WEIGHTS)


def check(
    programs: Sequence[Program],
    layout: Layout,
    bounds: Sequence[int],
    count: int,
    bundle: int = 1,
    offload: Collection[str] = (),
) -> None:
    """Raise `UnsoundPlan` unless the step finishes with blocking sends and sums gradients in micro-batch order."""
    if len(programs) != layout.stages or len(bounds) != layout.chunks + 1 or bounds[0] != 0:
        raise UnsoundPlan("The plan's programs and split points do not match its layout.")
    if any(start >= stop for start, stop in itertools.pairwise(bounds)):
        raise UnsoundPlan("The plan has an empty chunk.")
    if bundle > 1 and backlog_for(offload):
        raise UnsoundPlan("A plan that offloads activations or weights cannot send its messages in bundles.")
    for stage, program in enumerate(programs):
        _check_once(program, layout, stage, count)
        _check_order(program)
        _check_bundles(program, bundle)
        _check_transfers(program, layout.chunks_of(stage), offload)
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

    found = Counter(action[:3] for action in program if action.kind not in TRANSFERS)
    for chunk, kind in itertools.product(layout.chunks_of(stage), (kind for kind in Kind if kind not in TRANSFERS)):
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


# The state of the tensors before and after each verb. Weights are not copied back, so they are freed directly.
_STATES = {"offload": ("device", "leaving"), "free": ("leaving", "host"), "fetch": ("host", "device")}


def _check_transfers(program: Program, chunks: Sequence[int], offload: Collection[str]) -> None:
    states = {Moved("weights", chunk): "host" for chunk in chunks if "weights" in offload}
    for action in program:
        if action.kind in COMPUTATIONS:
            used = Moved.used_by(action)
            if missing := [each.what for each in used if states.get(each, "device") != "device"]:
                raise UnsoundPlan(f"The {missing[0]} are not on the device for the {action}.")
            if action.kind is Kind.FORWARD:
                states[Moved("activations", action.chunk, action.micro_batch)] = "device"
            elif action.kind is Kind.BACKWARD:
                states[Moved("gradients", action.chunk)] = "device"
        elif action.kind in TRANSFERS:
            (verb, what), moved = TRANSFERS[action.kind], Moved.by(action)
            before, after = ("device", "host") if action.kind is Kind.FREE_WEIGHTS else _STATES[verb]
            if states.get(moved) != before or ("weights" if what == "gradients" else what) not in offload:
                raise UnsoundPlan(f"The plan cannot {action} at that point.")
            states[moved] = after
