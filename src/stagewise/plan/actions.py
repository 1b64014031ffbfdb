"""The vocabulary of a plan."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    FORWARD = "forward"
    RECOMPUTE = "recompute"  # the chunk's last recomputed block, ahead of the backward pass that needs it
    BACKWARD = "backward"
    WEIGHTS = "weight gradient"  # the products that the backward pass put off
    SEND_OUTPUT = "send output"
    RECEIVE_INPUT = "receive input"
    SEND_GRADIENT = "send gradient"
    RECEIVE_GRADIENT = "receive gradient"


SENDS = frozenset({Kind.SEND_OUTPUT, Kind.SEND_GRADIENT})
RECEIVES = frozenset({Kind.RECEIVE_INPUT, Kind.RECEIVE_GRADIENT})


class Method(StrEnum):
    """How a block gives up its activations."""

    FULL = "full"  # non-reentrant: keep the block's input alone
    CHEAP = "cheap"  # non-reentrant: keep the results of matrix products and convolutions too
    REENTRANT = "reentrant"
    CUSTOM = "custom"  # the user's activation_checkpoint_func


class Block(NamedTuple):
    """Layers `start` to `stop - 1`, recomputed as one."""

    start: int
    stop: int
    method: Method = Method.FULL


Blocks = tuple[Block, ...]


class Action(NamedTuple):
    kind: Kind
    chunk: int
    micro_batch: int
    blocks: Blocks = ()  # on a forward: what it leaves to be recomputed

    def __str__(self) -> str:
        return f"{self.kind} of micro-batch {self.micro_batch}, chunk {self.chunk}"


Program = tuple[Action, ...]  # one stage's actions for one step, in order


class Message(NamedTuple):
    """What crosses the cut after chunk `cut`, named alike at both ends."""

    cut: int
    micro_batch: int
    is_gradient: bool

    @property
    def source(self) -> int:
        return self.cut + self.is_gradient

    @property
    def target(self) -> int:
        return self.cut + (not self.is_gradient)


def message_of(action: Action) -> Message:
    """The message that a send or a receive moves."""
    kind, chunk, micro_batch, _ = action
    cut = chunk if kind is Kind.SEND_OUTPUT or kind is Kind.RECEIVE_GRADIENT else chunk - 1
    return Message(cut, micro_batch, kind is Kind.SEND_GRADIENT or kind is Kind.RECEIVE_GRADIENT)


def needs(action: Action, chunks: int) -> Message | None:
    """The message without which a computation cannot start."""
    kind, chunk, micro_batch, _ = action
    if kind is Kind.FORWARD and chunk > 0:
        return Message(chunk - 1, micro_batch, False)
    if kind is Kind.BACKWARD and chunk < chunks - 1:
        return Message(chunk, micro_batch, True)
    return None


def makes(action: Action, chunks: int) -> Message | None:
    """The message that a computation hands on."""
    kind, chunk, micro_batch, _ = action
    if kind is Kind.FORWARD and chunk < chunks - 1:
        return Message(chunk, micro_batch, False)
    if kind is Kind.BACKWARD and chunk > 0:
        return Message(chunk - 1, micro_batch, True)
    return None


def with_kind(program: Program, kind: Kind) -> set[tuple[int, int]]:
    """The (chunk, micro-batch) pairs that have an action of this kind."""
    return {(action.chunk, action.micro_batch) for action in program if action.kind is kind}


def with_blocks(program: Program, blocks: Mapping[int, Blocks], early: Collection[int] = ()) -> Program:
    """Let each forward leave its chunk's `blocks`. The chunks in `early` recompute one while they await a gradient."""
    result = []
    for action in program:
        kind, chunk, micro_batch, _ = action
        if kind is Kind.BACKWARD and chunk in early and blocks[chunk]:
            result.append(Action(Kind.RECOMPUTE, chunk, micro_batch))
        result.append(Action(kind, chunk, micro_batch, blocks[chunk]) if kind is Kind.FORWARD else action)
    return tuple(result)


def bundled(program: Program, size: int) -> Program:
    """Let each action stand for `size` micro-batches in a row."""
    if size == 1:
        return program
    return tuple(action._replace(micro_batch=action.micro_batch * size + i) for action in program for i in range(size))
