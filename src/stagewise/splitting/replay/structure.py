"""Turn the order in which a forward pass uses blocks and weights into a list of layers.

The layers are the code before the first block, each block with the code that follows it, and the code after the last
block. If the forward pass returns to an earlier block, this list is repeated, and a block is on the same stage in
every round.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stagewise.errors import ConfigError, PipelineError
from stagewise.splitting.replay.blocks import Named
from stagewise.splitting.replay.survey import Findings
from stagewise.splitting.replay.weights import Weights
from stagewise.utils.rng import RNG

MAX_ROUNDS = 16
_BRANCHES = 1 << 20  # apart, for the RNG streams within one layer


@dataclass(frozen=True)
class Structure:
    """A slot is a layer's index within its round."""

    blocks: dict[str, int]  # the slot of each block
    rounds: int
    owners: dict[int, tuple[int, ...]]  # the slots that hold each weight
    constants: frozenset[int]  # buffers that every stage has
    used: frozenset[tuple[int, int]]  # each layer and weight that the example used together
    written: frozenset[int]  # weights that the forward pass modifies
    unused: frozenset[int]  # weights outside the blocks that the example did not use. Every slot holds them.

    @property
    def slots(self) -> int:
        return len(self.blocks) + 2

    @property
    def layers(self) -> int:
        return self.slots * self.rounds

    def weights_of(self, layer: int) -> set[int]:
        held = {number for number, slots in self.owners.items() if layer % self.slots in slots}
        return held if layer < self.slots else {number for number in held if (layer, number) in self.used}


class Cursor:
    """The layer that a forward pass is in, which also selects its RNG streams. It does not depend on the split."""

    def __init__(self, structure: Structure, rng: RNG, stream: int) -> None:
        self.layer, self._calls = 0, 0
        self._structure, self._slots, self._rng, self._stream = structure, structure.slots, rng, stream
        self.seed(0)

    def layer_of_block(self, path: str) -> int:
        if (layer := self._next_among((self._structure.blocks[path],))) is None:
            raise PipelineError(
                f"the forward pass returns to the block {path!r} more often than it did for the example, or calls the "
                "blocks in another order. Give split an example that takes the longest path through the model"
            )
        return layer

    def layer_of_weight(self, number: int) -> int | None:
        """Return the first layer from here on that holds a weight."""
        return self._next_among(self._structure.owners[number])

    def _next_among(self, slots: Sequence[int]) -> int | None:
        slot = self.layer % self._slots
        index = bisect.bisect_left(slots, slot)
        layer = self.layer - slot + (slots[index] if index < len(slots) else self._slots + slots[0])
        return layer if layer < self._structure.layers else None

    def move_to(self, layer: int) -> None:
        self.layer, self._calls = layer, 0

    def next_branch(self) -> int:
        """Return the RNG branch of the next block call, or of the code after it."""
        self._calls += 1
        return self.layer + self._calls * _BRANCHES

    def seed(self, branch: int) -> None:
        self._rng.start_branch(self._stream, branch)


def repeated_blocks(runs: Sequence[Findings]) -> set[str]:
    """Return the blocks that a run calls again after another block."""
    counts = (Counter(path for path, _ in itertools.groupby(_calls(run))) for run in runs)
    return {path for each in counts for path, count in each.items() if count > 1}


def _calls(run: Findings) -> list[str]:
    return [event for event in run.events if isinstance(event, str)]


def build_structure(blocks: Named, weights: Weights, runs: Sequence[Findings]) -> Structure:
    slots = {path: slot for slot, path in enumerate(_in_order(list(blocks), runs), 1)}
    owners: dict[int, set[int]] = {}
    inside = {path: weights.numbers_in(block) for path, block in blocks.items()}
    for run in runs:
        for path, numbers in run.used_inside.items():
            inside[path].update(numbers)
    for path, own in inside.items():
        for number in own:
            owners.setdefault(number, set()).add(slots[path])

    buffers = {number for number, places in enumerate(weights.places) if places[0].is_buffer}
    saved = {number for number in buffers if any(place.is_persistent for place in weights.places[number])}
    written = frozenset(number for run in runs for number in run.written)
    constants = buffers.difference(saved, owners, written)
    # A module's buffers stay together, since it may replace them.
    together = {number: set(weights.buffers_beside(number)) - constants for number in buffers}

    count, used, last = len(slots) + 2, set[tuple[int, int]](), 0
    for run in runs:
        events = [event for event in run.events if isinstance(event, str) or event[0] not in constants]
        for layer, event in _placed(events, slots):
            last = max(last, layer)
            for number in inside[event] if isinstance(event, str) else together.get(event, [event]):
                owners.setdefault(number, set()).add(layer % count)
                used.add((layer, number))
    if (rounds := last // count + 1) > MAX_ROUNDS:
        raise ConfigError(
            f"The forward pass goes through its blocks {rounds} times, and the limit is {MAX_ROUNDS}. Put the loop in "
            "a module, and name that module in blocks=."
        )
    unused = set(range(len(weights))) - owners.keys() - constants
    held = {number: tuple(sorted(own)) for number, own in owners.items()} | dict.fromkeys(unused, tuple(range(count)))
    return Structure(slots, rounds, held, frozenset(constants), frozenset(used), written, frozenset(unused))


def _in_order(registered: list[str], runs: Sequence[Findings]) -> list[str]:
    """Order blocks by their first call. One that a run skips goes beside its neighbours in another run or the model."""
    order: list[str] = []
    for sequence in (*map(_calls, runs), registered):
        position = 0
        for at, path in enumerate(sequence := list(dict.fromkeys(sequence))):
            if path not in order:
                parent = path.rpartition(".")[0]
                siblings = [other for other in sequence if other in order and other.rpartition(".")[0] == parent]
                is_first = siblings and sequence.index(siblings[0]) > at
                order.insert(order.index(siblings[0]) if is_first else position, path)
            position = order.index(path) + 1
    return order


def _placed(events: list[Any], slots: dict[str, int]) -> Iterator[tuple[int, Any]]:
    """Yield the layer of each block call, with its path, and of each weight's use, with its number."""
    count, layer = len(slots) + 2, 0
    gaps: list[list[Any]] = [[]]  # the uses before each call, and after the last
    for event in events:
        gaps.append([]) if isinstance(event, str) else gaps[-1].append(event)
    calls = [event for event in events if isinstance(event, str)]
    only_at_start = {number for number, _ in gaps[0]} - {number for number, _ in gaps[-1]}
    repeated = Counter(number for gap in gaps for number in {number for number, _ in gap})
    for path, gap in zip((*calls, None), gaps, strict=True):
        start = layer - layer % count
        ends_round = layer > 0 and (path is None or slots[path] < layer % count)
        following = start + (count - 1 if path is None else count * ends_round + slots[path])
        for number, can_start in gap:
            if ends_round and can_start:
                layer = max(layer, start + count - 1 + (path is not None and number in only_at_start))
            yield layer, number
            # Another micro-batch may run the blocks that this one skipped before it uses the weight.
            skipped = range(layer + 1, min(following, layer - layer % count + count - 1))
            yield from ((other, number) for other in (skipped if repeated[number] > 1 else skipped[-1:]))
        if path is not None:
            yield (layer := following), path
