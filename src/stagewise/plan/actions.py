"""The actions, blocks and messages that a plan is made of."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    FORWARD = "forward"
    RECOMPUTE = "recompute"  # recompute the chunk's last checkpointed block ahead of its backward pass
    BACKWARD = "backward"
    WEIGHTS = "weight gradient"  # compute the weight gradients that the backward pass deferred
    SEND_OUTPUT = "send output"
    RECEIVE_INPUT = "receive input"
    SEND_GRADIENT = "send gradient"
    RECEIVE_GRADIENT = "receive gradient"
    # An offload starts a copy to the host, and a fetch one to the device. Freeing device memory waits for its copy.
    OFFLOAD_ACTIVATIONS = "offload activations"
    FREE_ACTIVATIONS = "free activations"
    FETCH_ACTIVATIONS = "fetch activations"
    OFFLOAD_GRADIENTS = "offload gradients"
    FREE_GRADIENTS = "free gradients"
    FETCH_GRADIENTS = "fetch gradients"
    FREE_WEIGHTS = "free weights"
    FETCH_WEIGHTS = "fetch weights"


SENDS = frozenset({Kind.SEND_OUTPUT, Kind.SEND_GRADIENT})
RECEIVES = frozenset({Kind.RECEIVE_INPUT, Kind.RECEIVE_GRADIENT})
COMPUTATIONS = frozenset({Kind.FORWARD, Kind.RECOMPUTE, Kind.BACKWARD, Kind.WEIGHTS})
# The kinds that move tensors between the device and the host, each as a verb and its object.
TRANSFERS = {kind: tuple(kind.split()) for kind in Kind if kind not in SENDS | RECEIVES | COMPUTATIONS}
OFFLOADABLE = "activations", "optimizer", "weights"


class Method(StrEnum):
    """How a block is checkpointed. Saved plans store the values."""

    FULL = "full"  # non-reentrant: save only the block's input
    CHEAP = "cheap"  # selective, non-reentrant: also save the results of the operators in the block's `keep`
    REENTRANT = "reentrant"
    CUSTOM = "custom"  # the user's activation_checkpoint_func


class Block(NamedTuple):
    """Layers `start` to `stop - 1`, checkpointed together."""

    start: int
    stop: int
    method: Method = Method.FULL
    keep: tuple[str, ...] = ()  # keys or names of operators


Blocks = tuple[Block, ...]


class Action(NamedTuple):
    kind: Kind
    chunk: int
    micro_batch: int
    blocks: Blocks = ()  # of a forward pass: the blocks that it checkpoints

    def __str__(self) -> str:
        if self.kind in TRANSFERS and TRANSFERS[self.kind][1] != "activations":
            return f"{self.kind} of chunk {self.chunk}"
        return f"{self.kind} of micro-batch {self.micro_batch}, chunk {self.chunk}"


Program = tuple[Action, ...]  # one stage's actions for one step, in order


class Message(NamedTuple):
    """An output or gradient sent between chunks `cut` and `cut + 1`. Sender and receiver use the same value."""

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
    """Return the message that a send or receive action transfers."""
    kind, chunk, micro_batch, _ = action
    cut = chunk if kind is Kind.SEND_OUTPUT or kind is Kind.RECEIVE_GRADIENT else chunk - 1
    return Message(cut, micro_batch, kind is Kind.SEND_GRADIENT or kind is Kind.RECEIVE_GRADIENT)


def needs(action: Action, chunks: int) -> Message | None:
    """Return the message that a computation must wait for, if any."""
    kind, chunk, micro_batch, _ = action
    if kind is Kind.FORWARD and chunk > 0:
        return Message(chunk - 1, micro_batch, False)
    if kind is Kind.BACKWARD and chunk < chunks - 1:
        return Message(chunk, micro_batch, True)
    return None


def makes(action: Action, chunks: int) -> Message | None:
    """Return the message that a computation produces, if any."""
    kind, chunk, micro_batch, _ = action
    if kind is Kind.FORWARD and chunk < chunks - 1:
        return Message(chunk, micro_batch, False)
    if kind is Kind.BACKWARD and chunk > 0:
        return Message(chunk - 1, micro_batch, True)
    return None


class Moved(NamedTuple):
    """The tensors that a transfer moves. Only activations belong to a micro-batch."""

    what: str
    chunk: int
    micro_batch: int = -1

    @classmethod
    def by(cls, action: Action) -> "Moved":
        what = TRANSFERS[action.kind][1]
        return cls(what, action.chunk, action.micro_batch if what == "activations" else -1)

    @classmethod
    def used_by(cls, action: Action) -> tuple["Moved", ...]:
        """Return what must be on the device for a computation."""
        kind, chunk, micro_batch, _ = action
        later = () if kind is Kind.FORWARD else (cls("gradients", chunk), cls("activations", chunk, micro_batch))
        return cls("weights", chunk), *later


def with_kind(program: Program, kind: Kind) -> set[tuple[int, int]]:
    """Return the (chunk, micro-batch) pairs that have an action of this kind."""
    return {(action.chunk, action.micro_batch) for action in program if action.kind is kind}


def with_blocks(program: Program, blocks: Mapping[int, Blocks], early: Collection[int] = ()) -> Program:
    """Set each forward pass's `blocks`. Chunks in `early` recompute their last one while waiting for a gradient."""
    result = []
    for action in program:
        kind, chunk, micro_batch, _ = action
        if kind is Kind.BACKWARD and chunk in early and blocks[chunk]:
            result.append(Action(Kind.RECOMPUTE, chunk, micro_batch))
        result.append(Action(kind, chunk, micro_batch, blocks[chunk]) if kind is Kind.FORWARD else action)
    return tuple(result)


def bundled(program: Program, size: int) -> Program:
    """Expand each action into `size` consecutive micro-batches."""
    if size == 1:
        return program
    return tuple(action._replace(micro_batch=action.micro_batch * size + i) for action in program for i in range(size))
