"""A quick estimate of one stage's time and memory, with every micro-batch of a chunk treated alike.

Under a given schedule, a stage's memory can peak at only a few moments, and each is a count of the
passes in flight. So a cut can be judged without walking through the step.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stagewise.plan.actions import Block, Kind, Program, with_kind
from stagewise.plan.estimates import Estimator

Range = tuple[int, int]
OptionsOf = Callable[[int, int], list[tuple[Block, ...]]]
_KEPT, _DEFERRED, _FORWARD, _BACKWARD, _DEFERRING, _WEIGHTS = _COLUMNS = range(6)


class Verdict(NamedTuple):
    seconds: float  # for each micro-batch
    bytes: int
    blocks: tuple[tuple[Block, ...], ...]  # by chunk


def moments_of(program: Program, chunks: Sequence[int]) -> np.ndarray:
    """Indexed by chunk, column and moment: how many times each of a pass's sizes counts."""
    deferring, lap_of = with_kind(program, Kind.WEIGHTS), {chunk: lap for lap, chunk in enumerate(chunks)}
    flying = [0] * (2 * len(chunks))
    seen: dict[tuple[int, int], set[tuple[int, ...]]] = {}
    for kind, chunk, number, _ in program:
        lap, defers = lap_of[chunk], (chunk, number) in deferring
        column = _FORWARD if kind is Kind.FORWARD else _WEIGHTS if kind is Kind.WEIGHTS else _BACKWARD + defers
        if kind is not Kind.FORWARD:
            flying[2 * lap + (kind is Kind.WEIGHTS)] -= 1
        seen.setdefault((lap, column), set()).add(tuple(flying))
        if kind is Kind.FORWARD or column == _DEFERRING:
            flying[2 * lap + (kind is Kind.BACKWARD)] += 1
    moments = []
    for (lap, column), states in seen.items():
        highest: list[tuple[int, ...]] = []
        for state in sorted(states, reverse=True):
            if not any(all(map(int.__ge__, other, state)) for other in highest):
                highest.append(state)
                moments.append(np.zeros((len(chunks), len(_COLUMNS))))
                moments[-1][:, :2] = np.reshape(state, (-1, 2))
                moments[-1][lap, column] = 1
    return np.stack(moments, axis=-1)


class Screen:
    def __init__(self, estimator: Estimator, options_of: OptionsOf) -> None:
        self._estimator, self._options_of = estimator, options_of
        self._tables: dict[Range, tuple[list[tuple[Block, ...]], np.ndarray, np.ndarray]] = {}
        self._standing: dict[tuple[Range, ...], tuple[int, int]] = {}

    def options(self, part: Range) -> list[tuple[Block, ...]]:
        return self._table(part)[0]

    def _table(self, part: Range) -> tuple[list[tuple[Block, ...]], np.ndarray, np.ndarray]:
        if part not in self._tables:
            options, seconds, sizes = self._options_of(*part), [], []
            for blocks in options:
                plain, split = (self._estimator.of_range(*part, blocks, False, defers) for defers in (False, True))
                seconds.append(plain.forward + plain.backward)
                peaks = plain.forward_peak, plain.backward_peak, split.backward_peak, split.weights_peak
                sizes.append((plain.kept, split.deferred, *peaks))
            self._tables[part] = options, np.array(seconds), np.array(sizes, dtype=float)
        return self._tables[part]

    def _standing_bytes(self, parts: tuple[Range, ...]) -> tuple[int, int]:
        """While micro-batches are in flight, and in the optimizer step."""
        if parts not in self._standing:
            own, end = self._estimator.holdings(parts), len(self._estimator.profile.layers)
            message = max(
                (self._estimator.messages(edge)[0] for part in parts for edge in part if 0 < edge < end), default=0
            )
            self._standing[parts] = sum(own) - own.update + message, sum(own)
        return self._standing[parts]

    def judge(self, parts: tuple[Range, ...], moments: np.ndarray, budget: float) -> Verdict:
        """Give up time for memory, at the best rate first, until the stage fits or can shrink no more."""
        tables = [self._table(part) for part in parts]
        standing, updating = self._standing_bytes(parts)
        shares = [sizes @ counts for (_, _, sizes), counts in zip(tables, moments, strict=True)]
        chosen = [0] * len(parts)
        total = sum(share[0] for share in shares) + standing
        while (need := np.max(total)) > budget:
            best = math.inf, 0, 0
            for lap, share in enumerate(shares):
                gain = need - np.maximum((total - share[chosen[lap]] + share).max(axis=1), budget)
                price = tables[lap][1] - tables[lap][1][chosen[lap]]
                rates = np.where(gain > 0, price / np.maximum(gain, 1), math.inf)
                best = min(best, (rates.min(), lap, int(rates.argmin())))
            rate, lap, option = best
            if rate == math.inf:
                break
            total = total - shares[lap][chosen[lap]] + shares[lap][option]
            chosen[lap] = option
        picks = list(zip(tables, chosen, strict=True))
        seconds = float(sum(table[1][option] for table, option in picks))
        return Verdict(seconds, max(int(need), updating), tuple(table[0][option] for table, option in picks))
