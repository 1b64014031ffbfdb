"""A plan: where the layers lie, and what each stage does in a step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from stagewise.plan.actions import Block, Kind, Method, Program
from stagewise.plan.costs import UnitCosts
from stagewise.plan.layout import Layout
from stagewise.plan.schedules import SCHEDULES, computations, forward_only
from stagewise.plan.traffic import add_traffic
from stagewise.text import format_range, format_table


@dataclass(frozen=True, repr=False)
class Plan:
    layout: Layout
    bounds: tuple[int, ...]  # chunk i holds layers bounds[i] to bounds[i + 1] - 1
    schedule: str
    micro_batches: int
    programs: tuple[Program, ...]  # by stage

    def __repr__(self) -> str:
        rows = [["stage", "layers", "recomputed"]]
        rows += [[str(stage), self.layers_of(stage), self.recomputed_by(stage)] for stage in range(self.layout.stages)]
        return f"{self.headline()}\n{format_table(rows)}"

    def headline(self) -> str:
        return f"{self.schedule} on a {self.layout.placement}, {self.micro_batches} micro-batches"

    def layers_of(self, stage: int) -> str:
        chunks = self.layout.chunks_of(stage)
        return ", ".join(format_range(self.bounds[chunk], self.bounds[chunk + 1]) for chunk in chunks)

    def recomputed_by(self, stage: int) -> str:
        """The stage's recomputed layers, with the count of micro-batches where it is not all of them."""
        counts = Counter(
            (layer, block.method is Method.CHEAP)
            for action in self.programs[stage]
            for block in action.blocks
            for layer in range(block.start, block.stop)
        )
        runs: list[list[int]] = []
        for (layer, cheap), count in sorted(counts.items(), key=lambda item: item[0][::-1]):
            if runs and runs[-1][1:] == [layer, cheap, count]:
                runs[-1][1] += 1
            else:
                runs.append([layer, layer + 1, cheap, count])
        parts = [
            format_range(start, stop) + " cheaply" * cheap + f" ({count}×)" * (count < self.micro_batches)
            for start, stop, cheap, count in sorted(runs)
        ]
        return ", ".join(parts) or "none"


def unmeasured_plan(
    layout: Layout, bounds: Sequence[int], schedule: str, count: int, blocks: Sequence[tuple[Block, ...]]
) -> Plan:
    """The plan for a named schedule, in which every micro-batch recomputes its chunk's `blocks`."""
    order = [
        tuple(action._replace(blocks=blocks[action.chunk]) if action.kind is Kind.FORWARD else action for action in own)
        for own in computations(SCHEDULES[schedule].order, layout, count)
    ]
    return Plan(layout, tuple(bounds), schedule, count, add_traffic(order, layout, UnitCosts()))


def evaluation(layout: Layout, count: int) -> tuple[Program, ...]:
    return add_traffic(computations(forward_only, layout, count), layout, UnitCosts())
