"""Add sends and receives to the stages' computations.

All messages of a step are put in one global order: the order in which the simulator expects them to be produced.
Every stage posts its sends and receives in that order, so both ends of the earliest unfinished message are waiting
for it and for nothing else. The step therefore finishes even if every send blocks, whatever the real times are.
NCCL requires this.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from stagewise.plan.actions import Action, Kind, Message, Program, makes, needs
from stagewise.plan.costs import Costs
from stagewise.plan.layout import Layout
from stagewise.plan.simulator import simulate


def add_traffic(computations: Sequence[Program], layout: Layout, costs: Costs) -> tuple[Program, ...]:
    spans = simulate(computations, layout, costs).spans
    made = sorted(
        (end, message)
        for stage, program in enumerate(computations)
        for action, (_, end) in zip(program, spans[stage], strict=True)
        if (message := makes(action, layout.chunks)) and layout.stage_of[message.target] != stage
    )
    position = {message: index for index, (_, message) in enumerate(made)}
    incoming: list[deque[tuple[float, Message]]] = [deque() for _ in computations]
    for entry in made:
        incoming[layout.stage_of[entry[1].target]].append(entry)

    def interleave(stage: int) -> Iterator[Action]:
        waiting = incoming[stage]
        for action, (start, _) in zip(computations[stage], spans[stage], strict=True):
            needed = needs(action, layout.chunks)
            last = position.get(needed, -1) if needed else -1
            # Messages that are already sent are received now, so that the transfer overlaps the computation.
            while waiting and (position[waiting[0][1]] <= last or waiting[0][0] < start):
                yield _receive(waiting.popleft()[1])
            yield action
            if (message := makes(action, layout.chunks)) and message in position:
                while waiting and position[waiting[0][1]] < position[message]:
                    yield _receive(waiting.popleft()[1])
                kind = Kind.SEND_GRADIENT if message.is_gradient else Kind.SEND_OUTPUT
                yield Action(kind, action.chunk, action.micro_batch)

    return tuple(tuple(interleave(stage)) for stage in range(layout.stages))


def _receive(message: Message) -> Action:
    kind = Kind.RECEIVE_GRADIENT if message.is_gradient else Kind.RECEIVE_INPUT
    return Action(kind, message.target, message.micro_batch)
