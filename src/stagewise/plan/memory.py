"""The simulator's memory model. A stage's memory depends on the order of its actions, not on their times."""

from collections import defaultdict

from stagewise.plan.actions import (
    COMPUTATIONS,
    RECEIVES,
    SENDS,
    Kind,
    Message,
    Program,
    makes,
    message_of,
    needs,
    with_kind,
)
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
        if kind not in COMPUTATIONS:
            if kind is Kind.FREE_ACTIVATIONS or kind is Kind.FETCH_ACTIVATIONS:
                held += passes[chunk, micro_batch].offloadable * (1 if kind is Kind.FETCH_ACTIVATIONS else -1)
            levels[index] += held
            continue
        peak, after = peak_and_rest(passes[chunk, micro_batch], kind)
        held -= holds.get((chunk, micro_batch), 0)
        levels[index] += held + peak
        holds[chunk, micro_batch] = after
        held += after
    return levels


def host_peak(program: Program, stage: int, costs: Costs) -> int:
    """Return the most that the stage offloads. Torch keeps freed pinned memory, so the peaks of its kinds add up."""
    level = peak = 0
    if offloaded := with_kind(program, Kind.OFFLOAD_ACTIVATIONS):
        passes = pass_costs(program, costs)
        for kind, chunk, micro_batch, _ in program:
            if (chunk, micro_batch) in offloaded:
                sign = (kind is Kind.OFFLOAD_ACTIVATIONS) - (kind is Kind.BACKWARD)
                peak = max(peak, level := level + sign * passes[chunk, micro_batch].offloadable)
    return costs.host_bytes(stage) + peak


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
    level, levels, backlog = costs.resting_bytes(stage), [], costs.backlog()
    without_gradients = set(layout.chunks_of(stage))
    sent: defaultdict[int, list[int]] = defaultdict(lambda: [0])  # bytes after each message so far, by peer
    freed: defaultdict[int, int] = defaultdict(int)
    acknowledged: dict[Message, int] = {}  # a message from a peer shows that it has received everything sent earlier

    def release(peer: int, total: int) -> int:
        newly = max(total - freed[peer], 0)
        freed[peer] += newly
        return newly

    for action in program:
        kind, chunk, _, _ = action
        if kind in RECEIVES:
            message = message_of(action)
            acknowledged[message] = sent[layout.stage_of[message.source]][-1]
            level += costs.message_bytes(*message)
        elif kind in SENDS:
            message = message_of(action)
            totals = sent[peer := layout.stage_of[message.target]]
            totals.append(totals[-1] + costs.message_bytes(*message) + costs.header_bytes())
            level += costs.header_bytes()
            if backlog is not None and len(totals) > backlog:
                level -= release(peer, totals[-1 - backlog])
        elif needed := needs(action, layout.chunks):  # from here on the pass counts its own input
            level -= costs.message_bytes(*needed) + release(layout.stage_of[needed.source], acknowledged.get(needed, 0))
        elif kind is Kind.FETCH_WEIGHTS or kind is Kind.FREE_WEIGHTS:
            level += costs.offloaded_bytes("weights", chunk) * (1 if kind is Kind.FETCH_WEIGHTS else -1)
        elif kind is Kind.FREE_GRADIENTS:
            without_gradients.add(chunk)
            level -= costs.gradient_bytes(chunk)
        if (kind is Kind.BACKWARD or kind is Kind.FETCH_GRADIENTS) and chunk in without_gradients:
            without_gradients.remove(chunk)
            level += costs.gradient_bytes(chunk)
        levels.append(level)
        if made := makes(action, layout.chunks):
            level += costs.message_bytes(*made)
    gradients = sum(costs.gradient_bytes(chunk) for chunk in layout.chunks_of(stage) if chunk not in without_gradients)
    return [*levels, costs.resting_bytes(stage) + gradients + costs.update_bytes(stage)]
