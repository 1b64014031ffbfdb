"""A quick estimate of one stage's time and memory, with every micro-batch of a chunk treated alike.

Under a given schedule, a stage's memory can peak at only a few moments, and each is a count of the
passes in flight. So a split can be evaluated without simulating the step.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from stagewise.plan.actions import Block, Kind, Program, with_kind
from stagewise.plan.estimates import Estimator

Range = tuple[int, int]
OptionsOf = Callable[[int, int], list[tuple[Block, ...]]]
_KEPT, _DEFERRED, _FORWARD, _BACKWARD, _DEFERRING, _WEIGHTS = _COLUMNS = range(6)


class Estimate(NamedTuple):
    seconds: float  # for each micro-batch
    bytes: int
    blocks: tuple[tuple[Block, ...], ...]  # by chunk


def moments_of(program: Program, chunks: Sequence[int]) -> np.ndarray:
    """Return how many times each of a pass's sizes counts, indexed by chunk, column and moment."""
    deferring, slot_of = with_kind(program, Kind.WEIGHTS), {chunk: slot for slot, chunk in enumerate(chunks)}
    in_flight = [0] * (2 * len(chunks))
    seen: dict[tuple[int, int], set[tuple[int, ...]]] = {}
    for kind, chunk, number, _ in program:
        slot, defers = slot_of[chunk], (chunk, number) in deferring
        column = _FORWARD if kind is Kind.FORWARD else _WEIGHTS if kind is Kind.WEIGHTS else _BACKWARD + defers
        if kind is not Kind.FORWARD:
            in_flight[2 * slot + (kind is Kind.WEIGHTS)] -= 1
        seen.setdefault((slot, column), set()).add(tuple(in_flight))
        if kind is Kind.FORWARD or column == _DEFERRING:
            in_flight[2 * slot + (kind is Kind.BACKWARD)] += 1
    moments = []
    for (slot, column), states in seen.items():
        highest: list[tuple[int, ...]] = []
        for state in sorted(states, reverse=True):
            if not any(all(map(int.__ge__, other, state)) for other in highest):
                highest.append(state)
                moments.append(np.zeros((len(chunks), len(_COLUMNS))))
                moments[-1][:, :2] = np.reshape(state, (-1, 2))
                moments[-1][slot, column] = 1
    return np.stack(moments, axis=-1)


class Screen:
    """Estimates stages. Ranges whose layers have equal costs share cached results, wherever they start."""

    def __init__(self, estimator: Estimator, options_of: OptionsOf, is_positional: bool) -> None:
        """With `is_positional`, a range's options depend on more than its layers' costs."""
        self._estimator, self._is_positional = estimator, is_positional
        self.options = functools.cache(options_of)
        self._kind = functools.cache(self._kind_of)
        self._kinds: dict[Hashable, int] = {}
        self._tables: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._results: dict[Hashable, tuple[float, int, list[int]]] = {}

    def _kind_of(self, part: Range) -> int:
        profile, (start, stop) = self._estimator.profile, part
        is_special = self._is_positional or start == 0 or stop == len(profile.layers)
        is_special |= any(start <= layer < stop for weight in profile.shared for layer in weight.layers)
        return self._kinds.setdefault(part if is_special else profile.layers[start - 1 : stop], len(self._kinds))

    def _table(self, part: Range) -> tuple[np.ndarray, np.ndarray]:
        if (kind := self._kind(part)) not in self._tables:
            seconds, sizes = [], []
            for blocks in self.options(*part):
                plain, split = (self._estimator.of_range(*part, blocks, False, defers) for defers in (False, True))
                seconds.append(plain.forward + plain.backward)
                peaks = plain.forward_peak, plain.backward_peak, split.backward_peak, split.weights_peak
                sizes.append((plain.kept, split.deferred, *peaks))
            self._tables[kind] = np.array(seconds), np.array(sizes, dtype=float)
        return self._tables[kind]

    def estimate(self, parts: tuple[Range, ...], moments: np.ndarray, budget: float) -> Estimate:
        seconds, need, chosen = self.evaluate(parts, moments, budget)
        return Estimate(seconds, need, tuple(self.options(*part)[at] for part, at in zip(parts, chosen, strict=True)))

    def evaluate(self, parts: tuple[Range, ...], moments: np.ndarray, budget: float) -> tuple[float, int, list[int]]:
        """Return the seconds, the bytes and the index of each chunk's option. The caller must keep `moments` alive."""
        key = *map(self._kind, parts), id(moments), budget
        if key not in self._results:
            self._results[key] = self._shrink(parts, moments, budget)
        return self._results[key]

    def _shrink(self, parts: tuple[Range, ...], moments: np.ndarray, budget: float) -> tuple[float, int, list[int]]:
        """Trade time for memory, best ratio first, until the stage fits or can shrink no more."""
        tables = [self._table(part) for part in parts]
        own, end = self._estimator.static_memory(parts), len(self._estimator.profile.layers)
        edges = (edge for part in parts for edge in part if 0 < edge < end)
        static = sum(own) - own.update + max((self._estimator.messages(edge)[0] for edge in edges), default=0)
        shares = [sizes @ counts for (_, sizes), counts in zip(tables, moments, strict=True)]
        chosen = [0] * len(parts)
        total = sum((share[0] for share in shares), np.array(static))
        while (need := total.max()) > budget:
            best = math.inf, 0, 0
            for slot, (share, (seconds, _)) in enumerate(zip(shares, tables, strict=True)):
                gain = need - np.maximum((total - share[chosen[slot]] + share).max(axis=1), budget)
                ratios = np.where(gain > 0, (seconds - seconds[chosen[slot]]) / np.maximum(gain, 1), math.inf)
                option = int(ratios.argmin())
                best = min(best, (ratios[option], slot, option))
            ratio, slot, option = best
            if ratio == math.inf:
                break
            total = total - shares[slot][chosen[slot]] + shares[slot][option]
            chosen[slot] = option
        spent = sum(seconds[option] for (seconds, _), option in zip(tables, chosen, strict=True))
        return float(spent), max(int(need), sum(own)), chosen
