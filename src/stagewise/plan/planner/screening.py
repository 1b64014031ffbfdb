"""A quick estimate of one stage's time and memory, with every micro-batch of a chunk treated alike.

Under a given schedule, a stage's memory can peak at only a few moments, and each is a count of the
passes in flight. So a split can be evaluated without simulating the step.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from stagewise.plan.actions import TRANSFERS, Block, Kind, Program, with_kind
from stagewise.plan.estimates import Estimator

Range = tuple[int, int]
OptionsOf = Callable[[int, int], list[tuple[Block, ...]]]
_Table = tuple[np.ndarray, np.ndarray]  # the seconds of each option, and its sizes by column
# What a stage holds for a chunk, and then the peak of the computation that is running.
_HELD = _UNMOVABLE, _OFFLOADABLE, _DEFERRED, _FETCHED_WEIGHTS, _FETCHED_GRADIENTS = range(5)
_PEAKS = _FORWARD, _BACKWARD, _DEFERRING, _WEIGHTS = range(5, 9)
_TRANSFERRED = {"activations": _OFFLOADABLE, "weights": _FETCHED_WEIGHTS, "gradients": _FETCHED_GRADIENTS}
_IN_TRANSFER = 2  # passes whose activations are on both the host and the device


class Estimate(NamedTuple):
    seconds: float  # for each micro-batch
    bytes: int
    blocks: tuple[tuple[Block, ...], ...]  # by chunk


def moments_of(program: Program, chunks: Sequence[int]) -> np.ndarray:
    """Return how many times each of a pass's sizes counts, indexed by chunk, column and moment."""
    deferring, slot_of = with_kind(program, Kind.WEIGHTS), {chunk: slot for slot, chunk in enumerate(chunks)}
    held = [0] * (len(_HELD) * len(chunks))
    seen: dict[tuple[int, int], set[tuple[int, ...]]] = {}
    for kind, chunk, number, _ in program:
        slot, defers = slot_of[chunk], (chunk, number) in deferring
        first = len(_HELD) * slot
        if kind in TRANSFERS:
            verb, what = TRANSFERS[kind]
            held[first + _TRANSFERRED[what]] += (verb == "fetch") - (verb == "free")
            continue
        column = _FORWARD if kind is Kind.FORWARD else _WEIGHTS if kind is Kind.WEIGHTS else _BACKWARD + defers
        if kind is Kind.BACKWARD:
            held[first + _UNMOVABLE] -= 1
            held[first + _OFFLOADABLE] -= 1
            held[first + _FETCHED_GRADIENTS] = held[first + _FETCHED_WEIGHTS]
        held[first + _DEFERRED] -= kind is Kind.WEIGHTS
        seen.setdefault((slot, column), set()).add(tuple(held))
        held[first + _UNMOVABLE] += kind is Kind.FORWARD
        held[first + _OFFLOADABLE] += kind is Kind.FORWARD
        held[first + _DEFERRED] += column == _DEFERRING
    moments = []
    for (slot, column), states in seen.items():
        highest: list[tuple[int, ...]] = []
        for state in sorted(states, reverse=True):
            if not any(all(map(int.__ge__, other, state)) for other in highest):
                highest.append(state)
                moments.append(np.zeros((len(chunks), len(_HELD) + len(_PEAKS))))
                moments[-1][:, : len(_HELD)] = np.reshape(state, (-1, len(_HELD)))
                moments[-1][slot, column] = 1
    return np.stack(moments, axis=-1)


class Screen:
    """Estimates stages. Ranges whose layers have equal costs share cached results, wherever they start."""

    def __init__(
        self, estimator: Estimator, options_of: OptionsOf, is_positional: bool, host_budget: float = math.inf
    ) -> None:
        """With `is_positional`, a range's options depend on more than its layers' costs."""
        self._estimator, self._is_positional, self._host_budget = estimator, is_positional, host_budget
        self.options = functools.cache(options_of)
        self._kind = functools.cache(self._kind_of)
        self._kinds: dict[Hashable, int] = {}
        self._tables: dict[int, _Table] = {}
        self._results: dict[Hashable, tuple[float, int, list[int]]] = {}

    def _kind_of(self, part: Range) -> int:
        profile, (start, stop) = self._estimator.profile, part
        is_special = self._is_positional or start == 0 or stop == len(profile.layers)
        is_special |= any(start <= layer < stop for weight in profile.shared for layer in weight.layers)
        return self._kinds.setdefault(part if is_special else profile.layers[start - 1 : stop], len(self._kinds))

    def _table(self, part: Range) -> _Table:
        if (kind := self._kind(part)) not in self._tables:
            seconds, sizes = [], []
            for blocks in self.options(*part):
                plain, split = (self._estimator.of_range(*part, blocks, False, defers) for defers in (False, True))
                seconds.append(plain.forward + plain.backward)
                peaks = plain.forward_peak, plain.backward_peak, split.backward_peak, split.weights_peak
                kept = plain.kept - plain.offloadable, plain.offloadable, split.deferred
                sizes.append((*kept, *self._estimator.offloaded((part,)), *peaks))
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
        ranks, chosen = [seconds for seconds, _ in tables], [0] * len(parts)
        if "activations" in self._estimator.profile.offload:
            tables, ranks = self._with_copies(parts, tables, moments)
            chosen = [int(each.argmin()) for each in ranks]
        own, end = self._estimator.static_memory(parts), len(self._estimator.profile.layers)
        edges = (edge for part in parts for edge in part if 0 < edge < end)
        static = sum(own) - own.update + max((self._estimator.messages(edge)[0] for edge in edges), default=0)
        shares = [sizes @ counts for (_, sizes), counts in zip(tables, moments, strict=True)]
        total = sum((share[option] for share, option in zip(shares, chosen, strict=True)), np.array(static))
        while (need := total.max()) > budget:
            best = math.inf, 0, 0
            for slot, (share, seconds) in enumerate(zip(shares, ranks, strict=True)):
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

    def _with_copies(
        self, parts: tuple[Range, ...], tables: list[_Table], moments: np.ndarray
    ) -> tuple[list[_Table], list[np.ndarray]]:
        """Return the tables for a stage that may offload activations, and the cost by which to choose their options."""
        profile, on_host = self._estimator.profile, (moments[:, _UNMOVABLE] - moments[:, _OFFLOADABLE]).sum(0).max()
        if not on_host:
            return tables, [seconds for seconds, _ in tables]
        most = (self._host_budget - self._estimator.host_bytes(parts)) / (on_host + _IN_TRANSFER)
        timed, ranks = [], []
        for seconds, sizes in tables:
            moved = sizes[:, _OFFLOADABLE]
            timed.append((np.maximum(seconds, moved * profile.host_seconds_per_byte), sizes))
            # The link is the bottleneck if weights use it too. An option that passes the host's budget comes last.
            ranks.append(moved if "weights" in profile.offload else timed[-1][0] + 1e9 * np.maximum(moved - most, 0))
        return timed, ranks
