"""What the planner is asked for, and its refusal."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stagewise.plan.actions import Block
from stagewise.plan.balance import Bounds
from stagewise.plan.estimates import StaticMemory
from stagewise.plan.layout import Layout
from stagewise.plan.plan import Plan
from stagewise.utils.text import format_bytes


@dataclass(frozen=True, kw_only=True)
class Request:
    """The choices and limits that the planner is given. All layouts have the same number of stages."""

    layouts: Sequence[Layout]  # to choose from
    micro_batches: int
    budgets: tuple[float, ...] = ()  # bytes, by stage; unlimited by default
    speeds: tuple[float, ...] = ()  # by stage, in place of the profile's
    bounds: Bounds | None = None  # if the split points are fixed
    rounds: int = 1  # the layers are this many copies of one sequence, which must all be split in the same way
    schedule: str = "auto"
    # Maps a chunk's (start, stop) to its checkpointed blocks, if the planner is not to choose them.
    blocks: Callable[[int, int], tuple[Block, ...]] | None = None
    may_offload: tuple[str, ...] = ()
    must_offload: tuple[str, ...] = ()
    host_budget: float = math.inf  # of each rank
    may_add_chunks: bool = False  # to offload weights, since the user has not chosen the layout
    is_quick: bool = False  # estimate only the usual schedules, and refine none


class NothingFits(Exception):
    """No plan fits. In `leanest`, the plan with the lowest peak, `stage` is furthest over budget, at `least` bytes.

    With `is_host`, that plan fits the devices, and `least` is host memory.
    """

    def __init__(
        self, leanest: Plan, stage: int, least: int, static_memory: StaticMemory, is_host: bool = False
    ) -> None:
        super().__init__(least)
        self.leanest, self.stage, self.least, self.static_memory = leanest, stage, least, static_memory
        self.is_host = is_host

    def explain(self, setting: str, budget: int) -> str:
        start = (
            f"No plan fits {setting}, which is {format_bytes(budget)}. The least that would fit is {self.least} bytes "
            f"({format_bytes(self.least)}). Stage {self.stage}, with layers {self.leanest.layers_of(self.stage)}, then"
        )
        offloaded = " and ".join(self.leanest.offload)
        if self.is_host:
            return f"{start} keeps its {offloaded} in host memory. Raise the budget, or use more or larger devices."
        own = self.static_memory
        parts = {"weights": own.weights, "gradients": own.gradients, "optimizer state": own.optimizer}
        listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items())
        rest = f"{'fetched chunks, ' * ('weights' in self.leanest.offload)}activations, messages and temporaries"
        return (
            f"{start} {f'offloads its {offloaded}, and ' * bool(offloaded)}holds {listed}, and {rest} "
            f"{format_bytes(max(self.least - sum(parts.values()), 0))}. Raise the budget, use more stages, or make the "
            "micro-batches smaller."
        )
