"""The ways of recomputing a chunk that are worth a look: those that no other beats in both time and memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stagewise.plan.actions import Block, Method
from stagewise.plan.estimates import BlockCost, recomputed, whole
from stagewise.plan.profile import LayerCost

_BLOCK_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_STEPS = 12  # on each trade-off between time and memory


class _Way(NamedTuple):
    seconds: float
    saved: int
    peak: int
    saved_output: int
    blocks: "_Chain"  # counted from the chunk's first layer


_Chain = tuple["_Chain", Block] | None  # the earlier blocks, which many ways share, and the last


@dataclass(slots=True)
class _Row:
    """The ways for a row of layers, and the rows that are one layer longer, by that layer's kind."""

    modes: list[_Way]
    longer: dict[int, "_Row"] = field(default_factory=dict)


# With one micro-batch in flight the peak is all that counts; with many, what each one saves.
_NEEDS: tuple[Callable[[_Way], tuple[int, int]], ...] = (
    lambda mode: (mode.peak, mode.saved),
    lambda mode: (mode.peak + mode.saved, mode.saved),
    lambda mode: (mode.saved, mode.peak),
)


class Options:
    """Built layer by layer. Rows of layers that cost the same share their work, wherever they lie."""

    def __init__(self, layers: Sequence[LayerCost], longest_block: int | None) -> None:
        self._layers = layers
        self._lengths = [length for length in _BLOCK_LENGTHS if length <= (longest_block or length)]
        kinds: dict[LayerCost, int] = {}
        self._kinds = tuple(kinds.setdefault(layer, len(kinds)) for layer in layers)
        self._empty = _Row([_Way(0.0, 0, 0, 0, None)])
        self._endings: dict[tuple[int, ...], list[tuple[BlockCost, Method | None]]] = {}

    def __call__(self, start: int, stop: int) -> list[tuple[Block, ...]]:
        """The fastest first."""
        rows = [self._empty]
        for kind in self._kinds[start:stop]:
            if kind not in rows[-1].longer:
                rows[-1].longer[kind] = _Row(self._extend(start, rows))
            rows.append(rows[-1].longer[kind])
        return [_unchained(mode.blocks, start) for mode in rows[-1].modes]

    def _extend(self, start: int, rows: list[_Row]) -> list[_Way]:
        """The ways for one layer more than the last of `rows`, which begin at `start`."""
        found, end = [], start + len(rows)
        for first in (end - length for length in self._lengths if end - length >= start):
            for piece, method in self._pieces(first, end):
                block = Block(first - start, end - start, method) if method else None
                seconds = piece.forward + piece.replay
                peak = max(piece.forward_peak, piece.backward_peak)
                for mode in rows[first - start].modes:
                    beneath = mode.saved - min(mode.saved_output, piece.saved_input)
                    highest = max(mode.peak, beneath + peak)
                    blocks, saved = (mode.blocks, block) if block else mode.blocks, beneath + piece.saved
                    found.append(_Way(mode.seconds + seconds, saved, highest, piece.saved_output, blocks))
        found.sort(key=lambda mode: (bool(mode.blocks), mode.seconds))
        useful = {id(mode) for need in _NEEDS for mode in _staircase(found, need)}
        return [mode for mode in found if id(mode) in useful]

    def _pieces(self, first: int, end: int) -> list[tuple[BlockCost, Method | None]]:
        key, layers = self._kinds[first:end], self._layers[first:end]
        if key not in self._endings:
            pieces: list[tuple[BlockCost, Method | None]] = [(whole(layers[0]), None)] if len(layers) == 1 else []
            if layers[0].can_recompute:
                pieces.append((recomputed(layers, Method.FULL), Method.FULL))
                if len(layers) == 1 and layers[0].gains_from_selective():
                    pieces.append((recomputed(layers, Method.CHEAP), Method.CHEAP))
            self._endings[key] = pieces
        return self._endings[key]


def _unchained(chain: _Chain, start: int) -> tuple[Block, ...]:
    blocks = []
    while chain:
        chain, (first, last, method) = chain
        blocks.append(Block(start + first, start + last, method))
    return tuple(reversed(blocks))


def _staircase(by_time: list[_Way], need: Callable[[_Way], tuple[int, int]]) -> list[_Way]:
    steps = [by_time[0]]
    least = need(by_time[0])
    for mode in by_time:
        if (own := need(mode)) < least:
            steps.append(mode)
            least = own
    if len(steps) <= _MOST_STEPS:
        return steps
    return [steps[round(index * (len(steps) - 1) / (_MOST_STEPS - 1))] for index in range(_MOST_STEPS)]
