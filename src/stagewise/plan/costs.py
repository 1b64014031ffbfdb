"""The time and memory costs that the simulator takes as input."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from stagewise.plan.actions import Blocks

HEADERS_AHEAD = 32  # the maximum number of header receives posted for one peer at a time
BACKLOG = 2  # the messages that a sender may hold for one peer, where no reply would free them soon


class PassCost(NamedTuple):
    """The cost of one micro-batch in one chunk: four times in seconds, then bytes held by this pass alone."""

    forward: float
    backward: float  # includes recomputation unless it is early, and weight gradients unless they are deferred
    recompute: float = 0.0
    weights: float = 0.0
    forward_peak: int = 0
    kept: int = 0  # held from the forward pass until this micro-batch's next action
    recompute_peak: int = 0
    recomputed: int = 0  # held from an early recomputation until the backward pass
    backward_peak: int = 0
    deferred: int = 0  # held from the backward pass until the weight gradients
    weights_peak: int = 0
    offloadable: int = 0  # the part of `kept` that offloading frees


class Link(NamedTuple):
    latency: float = 0.0
    seconds_per_byte: float = 0.0
    overhead: float = 0.0  # host seconds per message, at each end
    envelope: float = 0.0  # the part of `overhead` that the messages of a bundle share


class Costs(Protocol):
    def of_pass(self, chunk: int, micro_batch: int, blocks: Blocks, *, early: bool, deferring: bool) -> PassCost:
        """Return the cost of a pass that checkpoints `blocks`.

        With `early`, the last block is recomputed in a separate action. With `deferring`, the weight gradients are
        computed in a separate action.
        """

    def message_bytes(self, cut: int, micro_batch: int, is_gradient: bool) -> int:
        """Return the size of the output or gradient sent between chunks `cut` and `cut + 1`."""

    def header_bytes(self) -> int:
        """Return the extra bytes that a sender holds per message, until it knows that the message was received."""

    def link(self, stage: int, other: int) -> Link: ...

    def resting_bytes(self, stage: int) -> int:
        """Return the bytes that a stage holds throughout the step."""

    def gradient_bytes(self, chunk: int) -> int:
        """Return the bytes of gradients that a chunk's first backward pass allocates for the rest of the step."""

    def update_bytes(self, stage: int) -> int:
        """Return the size of the optimizer step's temporaries."""

    def update_seconds(self, stage: int) -> float: ...

    def offloaded_bytes(self, what: str, chunk: int) -> int:
        """Return the size of a chunk's `"weights"` or `"gradients"` that are on the device only for its passes."""

    def host_bytes(self, stage: int) -> int:
        """Return the bytes that a stage offloads, other than activations."""

    def host_seconds_per_byte(self) -> float:
        """Return the time of a copy between the device and the host. The two directions run in parallel."""

    def backlog(self) -> int | None:
        """Return the limit on a sender's unacknowledged messages, if there is one."""


class UnitCosts:
    """Costs for an unprofiled model. Forward, input gradient and weight gradient take one second in every chunk.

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

    def offloaded_bytes(self, what: str, chunk: int) -> int:
        return 0

    def host_bytes(self, stage: int) -> int:
        return 0

    def host_seconds_per_byte(self) -> float:
        return 0.0

    def backlog(self) -> int | None:
        return None


def backlog_for(offload: Collection[str]) -> int | None:
    """Plans that offload run many forward passes ahead, whose messages would take the memory that they save."""
    return BACKLOG if "activations" in offload or "weights" in offload else None
