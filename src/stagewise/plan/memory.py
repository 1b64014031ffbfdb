"""The simulator's memory model. A stage's memory depends on the order of its actions, not on their times."""

from collections import defaultdict

from stagewise.plan.actions import RECEIVES, SENDS, Kind, Message, Program, makes, message_of, needs
from stagewise.plan.costs import Costs, PassCost
from stagewise.plan.layout import Layout
from stagewise.plan.simulator import pass_costs


def memory_levels(program: Program, stage: int, layout: Layout, costs: Costs, *, early: bool = True) -> list[int]:
    """Return the stage's peak memory during each of its actions, followed by that during the optimizer step.

    Without `early`, the program's early recomputations are treated as no-ops.
    """
    passes, held = pass_costs(program if early else tuple(a for a in program if a.kind is not Kind.RECOMPUTE), costs), 0
    holds: dict[tuple[int, int], int] = {}
    levels = _base_levels(program, stage, layout, costs)
    for index, (kind, chunk, micro_batch, _) in enumerate(program):
        if kind in SENDS or kind in RECEIVES:
            levels[index] += held
            continue
        peak, after = peak_and_rest(passes[chunk, micro_batch], kind)
        held -= holds.get((chunk, micro_batch), 0)
        levels[index] += held + peak
        holds[chunk, micro_batch] = after
        held += after
    return levels


def peak_and_rest(cost: PassCost, kind: Kind) -> tuple[int, int]:
    """Return the bytes that a pass holds during one of its computations, and after it."""
    if kind is Kind.FORWARD:
        return cost.forward_peak, cost.kept
    if kind is Kind.RECOMPUTE:
        return cost.recompute_peak, cost.recomputed
    if kind is Kind.BACKWARD:
        return cost.backward_peak, cost.deferred
    return cost.weights_peak, 0


def _base_levels(program: Program, stage: int, layout: Layout, costs: Costs) -> list[int]:
    """Return the part of `memory_levels` that recomputation does not affect: weights, gradients and messages."""
    level, levels = costs.resting_bytes(stage), []
    without_gradients = set(layout.chunks_of(stage))
    sent: defaultdict[int, int] = defaultdict(int)  # bytes so far, by peer
    freed: defaultdict[int, int] = defaultdict(int)
    acknowledged: dict[Message, int] = {}  # a message from a peer shows that it has received everything sent earlier
    for action in program:
        if action.kind in RECEIVES:
            message = message_of(action)
            acknowledged[message] = sent[layout.stage_of[message.source]]
            level += costs.message_bytes(*message)
        elif action.kind in SENDS:
            message = message_of(action)
            sent[layout.stage_of[message.target]] += costs.message_bytes(*message) + costs.header_bytes()
            level += costs.header_bytes()
        elif needed := needs(action, layout.chunks):
            peer = layout.stage_of[needed.source]
            newly = max(acknowledged.get(needed, 0) - freed[peer], 0)
            freed[peer] += newly
            level -= costs.message_bytes(*needed) + newly  # from here on the pass counts its own input
        if action.kind is Kind.BACKWARD and action.chunk in without_gradients:
            without_gradients.remove(action.chunk)
            level += costs.gradient_bytes(action.chunk)
        levels.append(level)
        if made := makes(action, layout.chunks):
            level += costs.message_bytes(*made)
    gradients = sum(costs.gradient_bytes(chunk) for chunk in layout.chunks_of(stage))
    return [*levels, costs.resting_bytes(stage) + gradients + costs.update_bytes(stage)]
