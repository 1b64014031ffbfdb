"""Predict when each action of any plan runs, and how much memory each stage needs.

This models `distributed/p2p.py`. A message is a header, which is transferred at once, and a payload,
which moves only once its receive is posted. A pair of stages shares one link for both directions,
and matches payloads by order alone, as NCCL does. Each stage also has a link to its host in each direction.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from stagewise.plan.actions import (
    RECEIVES,
    SENDS,
    TRANSFERS,
    Action,
    Kind,
    Message,
    Moved,
    Program,
    makes,
    message_of,
    needs,
    with_kind,
)
from stagewise.plan.costs import Costs, PassCost
from stagewise.plan.layout import Layout

Passes = dict[tuple[int, int], PassCost]  # by (chunk, micro-batch)


class UnsoundPlan(ValueError):
    """The plan would deadlock, or would change the results of training."""


@dataclass(frozen=True)
class Timeline:
    spans: tuple[tuple[tuple[float, float], ...], ...]  # (start, end) by stage and action
    seconds: float  # the whole step, including the optimizer step
    copies: tuple[tuple[tuple[Action, float, float], ...], ...]  # by stage: each offload and fetch, with its times


def pass_costs(program: Program, costs: Costs) -> Passes:
    early, deferring = with_kind(program, Kind.RECOMPUTE), with_kind(program, Kind.WEIGHTS)
    return {
        (chunk, i): costs.of_pass(chunk, i, blocks, early=(chunk, i) in early, deferring=(chunk, i) in deferring)
        for kind, chunk, i, blocks in program
        if kind is Kind.FORWARD
    }


def moved_bytes(moved: Moved, passes: Passes, costs: Costs) -> int:
    what, chunk, micro_batch = moved
    return passes[chunk, micro_batch].offloadable if what == "activations" else costs.offloaded_bytes(what, chunk)


def simulate(programs: Sequence[Program], layout: Layout, costs: Costs, *, blocking: bool = False) -> Timeline:
    """Simulate a step. With `blocking`, a send blocks until its receive is posted, which is the worst case.

    Programs without any sends or receives are timed as if each message were sent as soon as it was produced.
    """
    return _Simulation(programs, layout, costs, blocking).run()


_DURATION = {Kind.FORWARD: 0, Kind.BACKWARD: 1, Kind.RECOMPUTE: 2, Kind.WEIGHTS: 3}  # fields of PassCost
_MIN_SECONDS = 1e-9  # the minimum time of a computation, so that a cause is always earlier than its effect


class _Simulation:
    def __init__(self, programs: Sequence[Program], layout: Layout, costs: Costs, blocking: bool) -> None:
        self.programs, self.layout, self.costs, self.blocking = programs, layout, costs, blocking
        self.has_traffic = any(action.kind in SENDS for program in programs for action in program)
        self.passes = [pass_costs(program, costs) for program in programs]
        self.spans: list[list[tuple[float, float]]] = [[] for _ in programs]
        self.now = [0.0] * len(programs)
        self.made: set[Message] = set()
        self.sent: dict[Message, float] = {}
        self.arrived: dict[Message, float] = {}
        self.in_transit: defaultdict[tuple[int, int], deque[Message]] = defaultdict(deque)
        self.link_free: defaultdict[tuple[int, int], float] = defaultdict(float)
        self.copies: list[list[tuple[Action, float, float]]] = [[] for _ in programs]
        self.copied: dict[Moved, float] = {}  # the end of the latest copy
        self.host_link_free: defaultdict[tuple[int, str], float] = defaultdict(float)
        self.runnable = deque(range(len(programs)))

    def run(self) -> Timeline:
        while self.runnable:
            self._advance(self.runnable.popleft())
        stuck = [
            f"stage {stage} at {program[len(spans)]}"
            for stage, (program, spans) in enumerate(zip(self.programs, self.spans, strict=True))
            if len(spans) < len(program)
        ]
        if stuck:
            raise UnsoundPlan(f"The plan hangs: {'; '.join(stuck)}.")
        update = max(self.costs.update_seconds(stage) for stage in range(self.layout.stages))
        return Timeline(tuple(map(tuple, self.spans)), max(self.now) + update, tuple(map(tuple, self.copies)))

    def _advance(self, stage: int) -> None:
        program, spans, passes, chunks = self.programs[stage], self.spans[stage], self.passes[stage], self.layout.chunks
        for index in range(len(spans), len(program)):
            action = program[index]
            span: tuple[float, float] | None
            if (field := _DURATION.get(action.kind)) is not None:
                start = self.now[stage]
                if needed := needs(action, chunks):
                    if needed not in self.arrived:
                        return
                    start = max(start, self.arrived[needed])
                if self.copied:
                    start = max(start, *(self.copied.get(each, 0.0) for each in Moved.used_by(action)))
                span = start, start + max(passes[action.chunk, action.micro_batch][field], _MIN_SECONDS)
                if made := makes(action, chunks):
                    self._make(stage, made, span[1])
            elif action.kind in RECEIVES:
                span = self._receive(stage, message_of(action))
            elif action.kind in SENDS:
                span = self._send(stage, message_of(action))
            else:
                span = self._transfer(stage, action)
            if span is None:
                return
            spans.append(span)
            self.now[stage] = span[1]

    def _transfer(self, stage: int, action: Action) -> tuple[float, float]:
        verb, moved, now = TRANSFERS[action.kind][0], Moved.by(action), self.now[stage]
        if verb == "free":
            now = max(now, self.copied.get(moved, 0.0))
        else:
            start = max(now, self.host_link_free[stage, verb])
            end = start + moved_bytes(moved, self.passes[stage], self.costs) * self.costs.host_seconds_per_byte()
            self.copied[moved] = self.host_link_free[stage, verb] = end
            self.copies[stage].append((action, start, end))
        return now, now

    def _make(self, stage: int, message: Message, time: float) -> None:
        self.made.add(message)
        peer = self.layout.stage_of[message.target]
        if peer == stage:
            self.arrived[message] = time
        elif not self.has_traffic:
            link = self.costs.link(stage, peer)
            size = self.costs.message_bytes(*message)
            self.arrived[message] = time + link.latency + 2 * link.overhead + size * link.seconds_per_byte
            self.runnable.append(peer)

    def _send(self, stage: int, message: Message) -> tuple[float, float] | None:
        if message not in self.made:
            return None
        peer, start = self.layout.stage_of[message.target], self.now[stage]
        if message not in self.sent:
            self.sent[message] = start + self.costs.link(stage, peer).overhead
            self.in_transit[min(stage, peer), max(stage, peer)].append(message)
            self.runnable.append(peer)
        end = self.arrived.get(message) if self.blocking else self.sent[message]
        return None if end is None else (start, end)

    def _receive(self, stage: int, message: Message) -> tuple[float, float] | None:
        peer = self.layout.stage_of[message.source]
        pair = min(stage, peer), max(stage, peer)
        if not self.in_transit[pair] or self.in_transit[pair][0] != message:
            return None
        self.in_transit[pair].popleft()
        link = self.costs.link(stage, peer)
        start = max(self.now[stage], self.sent[message] + link.latency)
        posted = start + link.overhead
        transfer = self.costs.message_bytes(*message) * link.seconds_per_byte
        self.arrived[message] = self.link_free[pair] = max(posted, self.link_free[pair]) + transfer
        self.runnable.append(peer)
        return start, posted
