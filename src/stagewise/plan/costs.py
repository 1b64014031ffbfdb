"""What the simulator is told about time and memory."""

from typing import NamedTuple, Protocol

from stagewise.plan.actions import Blocks

HEADERS_AHEAD = 32  # the most headers that the wire awaits from one peer at a time


class PassCost(NamedTuple):
    """One micro-batch through one chunk. Times are seconds; the rest is bytes that this pass alone holds."""

    forward: float
    backward: float  # with all recomputation that is not done early, and the weights unless they are deferred
    recompute: float = 0.0
    weights: float = 0.0
    forward_peak: int = 0
    kept: int = 0  # from the forward to the next action on this pass
    recompute_peak: int = 0
    recomputed: int = 0  # from an early recomputation to the backward
    backward_peak: int = 0
    deferred: int = 0  # from the backward to the weight gradient
    weights_peak: int = 0


class Link(NamedTuple):
    latency: float = 0.0
    seconds_per_byte: float = 0.0
    overhead: float = 0.0  # what a message takes from the host at each end
    envelope: float = 0.0  # the part of that which messages in one envelope share


class Costs(Protocol):
    def of_pass(self, chunk: int, micro_batch: int, blocks: Blocks, *, early: bool, deferring: bool) -> PassCost: ...

    def message_bytes(self, cut: int, micro_batch: int, is_gradient: bool) -> int: ...

    def header_bytes(self) -> int:
        """What a sender holds beside each message, until it knows that the message was taken."""

    def link(self, stage: int, other: int) -> Link: ...

    def resting_bytes(self, stage: int) -> int:
        """What a stage holds through the whole step."""

    def gradient_bytes(self, chunk: int) -> int:
        """What a chunk's first backward pass adds for good."""

    def update_bytes(self, stage: int) -> int:
        """The temporaries of the optimizer step."""

    def update_seconds(self, stage: int) -> float: ...


class UnitCosts:
    """Stands in where nothing was measured: equal chunks, whose three passes take a second each.

    A chunk's activations for one micro-batch count as one byte.
    """

    def of_pass(self, chunk: int, micro_batch: int, blocks: Blocks, *, early: bool, deferring: bool) -> PassCost:
        return PassCost(1.0, 2.0 - deferring, 0.0, float(deferring), 1, 1, 1, 1, 1, int(deferring), 1)

    def message_bytes(self, cut: int, micro_batch: int, is_gradient: bool) -> int:
        return 0

    def header_bytes(self) -> int:
        return 0

    def link(self, stage: int, other: int) -> Link:
        return Link()

    def resting_bytes(self, stage: int) -> int:
        return 0

    def gradient_bytes(self, chunk: int) -> int:
        return 0

    def update_bytes(self, stage: int) -> int:
        return 0

    def update_seconds(self, stage: int) -> float:
        return 0.0
