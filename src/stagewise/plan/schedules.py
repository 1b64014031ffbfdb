"""Pipeline schedules. Each is a function that yields one stage's computations in order.

If a pass has a `WEIGHTS` action, its backward action computes only the input gradients.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from stagewise.plan.actions import Action, Kind, Program
from stagewise.plan.layout import PLACEMENTS, Layout

F, B, W = Kind.FORWARD, Kind.BACKWARD, Kind.WEIGHTS
Order = Callable[[Layout, int, int], Iterable[Action]]  # (layout, stage, micro-batches)


def gpipe(layout: Layout, stage: int, count: int) -> Iterator[Action]:
    for kind in (F, B):
        for micro_batch in range(count):
            yield Action(kind, stage, micro_batch)


def one_f_one_b(layout: Layout, stage: int, count: int, depth: int = 1) -> Iterator[Action]:
    """1F1B with `depth` warmup passes per later stage. A higher depth takes memory, but hides slow links and stages."""
    warmup = depth * (layout.stages - stage - 1)
    for turn in range(count + warmup):
        yield Action(F, stage, turn)
        yield Action(B, stage, turn - warmup)


def zb_h1(layout: Layout, stage: int, count: int, depth: int = 1) -> Iterator[Action]:
    """1F1B, in which each weight gradient trails by as many backward passes as there are earlier stages."""
    for action in one_f_one_b(layout, stage, count + stage, depth):
        yield action
        if action.kind is B:
            yield Action(W, stage, action.micro_batch - stage)


def interleaved(layout: Layout, stage: int, count: int) -> Iterator[Action]:
    """1F1B over rounds of as many micro-batches as there are stages, which go through one chunk at a time."""
    chunks = layout.chunks_of(stage)
    forwards, backwards = _rounds(F, chunks, layout.stages, count), _rounds(B, chunks[::-1], layout.stages, count)
    yield from itertools.islice(forwards, (len(chunks) - 1) * layout.stages + 2 * (layout.stages - stage - 1))
    for backward in backwards:
        yield from itertools.islice(forwards, 1)
        yield backward


def breadth_first(layout: Layout, stage: int, count: int, group: int) -> Iterator[Action]:
    """A group of micro-batches goes through one chunk at a time, so that one fetch of its weights serves them all."""
    chunks, last = layout.chunks_of(stage), layout.chunks - 1
    for first in range(0, count, group):
        numbers = range(first, first + group)
        for chunk in chunks:
            yield from (Action(kind, chunk, number) for number in numbers for kind in (F, B)[: 1 + (chunk == last)])
        yield from (Action(B, chunk, number) for chunk in reversed(chunks) if chunk != last for number in numbers)


def forward_only(layout: Layout, stage: int, count: int, group: int = 0) -> Iterator[Action]:
    return _rounds(F, layout.chunks_of(stage), group or layout.stages, count)


def _rounds(kind: Kind, chunks: tuple[int, ...], size: int, count: int) -> Iterator[Action]:
    for first in range(0, count, size):
        for chunk in chunks:
            for micro_batch in range(first, first + size):
                yield Action(kind, chunk, micro_batch)


def zb_v(layout: Layout, stage: int, count: int) -> Iterator[Action]:
    if layout.chunks_per_stage != 2:
        return _zigzag(layout, stage, count, stride=3)
    later, count = layout.stages - stage, max(count, 2 * layout.stages - 1)
    phases = [
        (2 * later - 1, "F0"),
        (stage, "F1 F0"),
        (later, "F1 B1 W"),
        (count - layout.stages, "F0 B0 W F1 B1 W"),
        (stage, "B0 B1"),
        (later, "B0 W"),
        (2 * stage, "W"),
    ]
    return _expand(phases, layout.chunks_of(stage))


def dualpipev(layout: Layout, stage: int, count: int) -> Iterator[Action]:
    if layout.chunks_per_stage != 2:
        return _zigzag(layout, stage, count, stride=3)
    later, count = layout.stages - stage - 1, max(count, 2 * layout.stages)
    cooldown = " ".join(f"{'X' if turn <= stage else 'B'}{1 - turn % 2}" for turn in range(2 * stage + 2))
    phases = [
        (2 * later, "F0"),
        (stage + 1, "F0 F1"),
        (later, "B1 W F1"),
        (count - 2 * layout.stages + stage + 1, "F0 X1 F1 X0"),
        (later, "X1 F1 X0"),
        (1, cooldown),
        (later, "W B0"),
        (stage + 1, "W"),
    ]
    return _expand(phases, layout.chunks_of(stage))


def _expand(phases: list[tuple[int, str]], chunks: tuple[int, ...]) -> Iterator[Action]:
    """Expand phases, each a repeat count and a pattern, into actions.

    F is a forward pass, X a full backward pass, and B a backward pass that defers its weight gradients. The digit
    selects one of the stage's chunks, whose next micro-batch is used. W is the oldest deferred weight gradient.
    """
    done: Counter[tuple[Kind, int]] = Counter()
    deferred: deque[Action] = deque()
    for times, pattern in phases:
        for token in pattern.split() * times:
            if token == "W":
                yield deferred.popleft()
                continue
            kind, chunk = F if token[0] == "F" else B, chunks[int(token[1])]
            yield Action(kind, chunk, done[kind, chunk])
            if token[0] == "B":
                deferred.append(Action(W, chunk, done[kind, chunk]))
            done[kind, chunk] += 1


def v_half(layout: Layout, stage: int, count: int) -> Iterator[Action]:
    if layout.chunks_per_stage != 2:
        return _zigzag(layout, stage, count, stride=1.5)
    stages, (down, up) = layout.stages, layout.chunks_of(stage)
    shift = 3 * stages + (0 if stages % 2 else 3)  # keeps the four kinds of pass in different slots
    first = {
        (F, down): 2 * stage,
        (F, up): 3 * stages - stage - 2,
        (B, up): shift + 2 * stage - 1,
        (B, down): shift + 3 * stages - stage - 2,
    }
    return _repeat(first, 6, count)


def _zigzag(layout: Layout, stage: int, count: int, stride: float) -> Iterator[Action]:
    """For `"v"` without exactly two chunks per stage: each pass comes `stride` slots after the one it depends on."""
    first = {(F, chunk): int(chunk * stride) for chunk in layout.chunks_of(stage)}
    first |= {(B, chunk): int((2 * layout.chunks - 1 - chunk) * stride) for chunk in layout.chunks_of(stage)}
    return _repeat(first, 3 * layout.chunks_per_stage, count)


def _repeat(first: dict[tuple[Kind, int], int], period: int, count: int) -> Iterator[Action]:
    """Repeat the first micro-batch's time slots with this period. Weight gradients fill the empty slots."""
    deferred: deque[Action] = deque()
    slots = ((slot + period * number, Action(*what, number)) for what, slot in first.items() for number in range(count))
    previous = 0
    for slot, action in sorted(slots):
        for _ in range(min(slot - previous - 1, len(deferred))):
            yield deferred.popleft()
        yield action
        if action.kind is B:
            deferred.append(action._replace(kind=W))
        previous = slot
    yield from deferred


class Schedule(NamedTuple):
    placement: str
    order: Order


SCHEDULES = {
    "1f1b": Schedule("line", one_f_one_b),
    "gpipe": Schedule("line", gpipe),
    "zb-h1": Schedule("line", zb_h1),
    "interleaved": Schedule("loop", interleaved),
    "zb-v": Schedule("v", zb_v),
    "v-half": Schedule("v", v_half),
    "dualpipev": Schedule("v", dualpipev),
}


def layouts_for(stages: int, placement: str | None, chunks: int | None, schedule: str) -> list[Layout]:
    """Return the layouts that the planner may try, within the user's placement, chunk count and schedule."""
    if needed := placement or (SCHEDULES[schedule].placement if schedule != "auto" else None):
        return [Layout.of(stages, needed, chunks)]
    # A single stage has no pipeline bubble, so more chunks would not help.
    placements = PLACEMENTS if stages > 1 or (chunks or 1) > 1 else ("line",)
    allowed = (each for each in placements if chunks is None or (each == "line") == (chunks == 1))
    return [Layout.of(stages, each, chunks) for each in allowed]


def computations(order: Order, layout: Layout, count: int, *, defer: bool = True) -> tuple[Program, ...]:
    """Return every stage's computations for `count` micro-batches.

    A schedule may yield micro-batches that do not exist. Dropping them leaves a valid order, so every schedule
    works for any count.
    """
    programs = []
    for stage in range(layout.stages):
        program: list[Action] = []
        for action in order(layout, stage, count):
            if not 0 <= action.micro_batch < count:
                continue
            # The first chunk sends no gradient, so it gains nothing from a weight gradient that follows at once.
            if action.kind is not W or (defer and (action.chunk or program[-1] != Action(B, 0, action.micro_batch))):
                program.append(action)
        programs.append(tuple(program))
    return tuple(programs)
