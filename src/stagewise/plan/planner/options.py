"""The Pareto-optimal options for checkpointing a chunk: those that no other option beats in both time and memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stagewise.plan.actions import Block, Method
from stagewise.plan.estimates import BlockCost, not_checkpointed, recomputed
from stagewise.plan.profile import LayerCost

_BLOCK_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_MAX_OPTIONS = 12  # options kept on each Pareto front


class _Option(NamedTuple):
    seconds: float
    saved: int
    peak: int
    saved_output: int
    blocks: "_Chain"  # counted from the chunk's first layer


_Chain = tuple["_Chain", Block] | None  # the earlier blocks, which many options share, and the last
_BlockCosts = list[tuple[BlockCost, Method | None, tuple[str, ...]]]  # no method if the layer is not checkpointed


@dataclass(slots=True)
class _Node:
    """A trie node: the options for a sequence of layers, and the nodes for one more layer, keyed by its kind."""

    options: list[_Option]
    children: dict[int, "_Node"] = field(default_factory=dict)


# With one micro-batch in flight only the peak matters; with many, the saved activations do.
_MEMORY_KEYS: tuple[Callable[[_Option], tuple[int, int]], ...] = (
    lambda option: (option.peak, option.saved),
    lambda option: (option.peak + option.saved, option.saved),
    lambda option: (option.saved, option.peak),
)


class Options:
    """Builds options layer by layer. Sequences of layers with equal costs share the work, wherever they start."""

    def __init__(self, layers: Sequence[LayerCost]) -> None:
        self._layers = layers
        kinds: dict[LayerCost, int] = {}
        self._kinds = tuple(kinds.setdefault(layer, len(kinds)) for layer in layers)
        self._empty = _Node([_Option(0.0, 0, 0, 0, None)])
        self._costs: dict[tuple[int, ...], _BlockCosts] = {}

    def __call__(self, start: int, stop: int) -> list[tuple[Block, ...]]:
        """Return the options for a range of layers, fastest first."""
        nodes = [self._empty]
        for kind in self._kinds[start:stop]:
            if kind not in nodes[-1].children:
                nodes[-1].children[kind] = _Node(self._extend(start, nodes))
            nodes.append(nodes[-1].children[kind])
        return [_unchained(option.blocks, start) for option in nodes[-1].options]

    def _extend(self, start: int, nodes: list[_Node]) -> list[_Option]:
        """Return the options for one layer more than the last of `nodes`, which begin at `start`."""
        found, end = [], start + len(nodes)
        for first in (end - length for length in _BLOCK_LENGTHS if end - length >= start):
            for cost, method, keep in self._block_costs(first, end):
                block = Block(first - start, end - start, method, keep) if method else None
                seconds = cost.forward + cost.replay
                peak = max(cost.forward_peak, cost.backward_peak)
                for option in nodes[first - start].options:
                    retained = option.saved - min(option.saved_output, cost.saved_input)
                    highest = max(option.peak, retained + peak)
                    blocks, saved = (option.blocks, block) if block else option.blocks, retained + cost.saved
                    found.append(_Option(option.seconds + seconds, saved, highest, cost.saved_output, blocks))
        found.sort(key=lambda option: (bool(option.blocks), option.seconds))
        useful = {id(option) for key in _MEMORY_KEYS for option in _pareto_front(found, key)}
        return [option for option in found if id(option) in useful]

    def _block_costs(self, first: int, end: int) -> _BlockCosts:
        key, layers = self._kinds[first:end], self._layers[first:end]
        if key not in self._costs:
            costs: _BlockCosts = [(not_checkpointed(layers[0]), None, ())] if len(layers) == 1 else []
            if layers[0].can_recompute and (len(layers) == 1 or not layers[0].is_segment):
                costs.append((recomputed(layers, Method.FULL), Method.FULL, ()))
                for keep in layers[0].selections() if len(layers) == 1 else ():
                    costs.append((recomputed(layers, Method.CHEAP, keep), Method.CHEAP, keep))
            self._costs[key] = costs
        return self._costs[key]


def _unchained(chain: _Chain, start: int) -> tuple[Block, ...]:
    blocks = []
    while chain:
        chain, (first, last, method, keep) = chain
        blocks.append(Block(start + first, start + last, method, keep))
    return tuple(reversed(blocks))


def _pareto_front(by_time: list[_Option], key: Callable[[_Option], tuple[int, int]]) -> list[_Option]:
    front, least = [by_time[0]], key(by_time[0])
    for option in by_time:
        if (own := key(option)) < least:
            front.append(option)
            least = own
    if len(front) <= _MAX_OPTIONS:
        return front
    return [front[round(index * (len(front) - 1) / (_MAX_OPTIONS - 1))] for index in range(_MAX_OPTIONS)]
