"""Divide a step's rows into micro-batches of equal cost.

The result depends only on the rows' lengths and on fixed limits, never on a measured time, so runs can be repeated.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

Group = list[int]  # indices of rows
_GROWTH = 1.25  # of the number of micro-batches, in steps so that few plans are needed


@dataclass(frozen=True)
class Balancer:
    packs: bool  # otherwise a micro-batch is padded to its longest row
    attention: float  # the length at which a row's attention costs as much as the rest of it
    count: int  # micro-batches of each replica, unless the rows need more
    capacity: int  # tokens in a micro-batch, with padding. A longer row gets a micro-batch to itself.

    def cost(self, lengths: Sequence[int]) -> float:
        return sum(map(self._row_cost, lengths)) if self.packs else len(lengths) * self._row_cost(max(lengths))

    def _row_cost(self, length: int) -> float:
        return length + length * length / self.attention

    def count_for(self, lengths: Sequence[int], replicas: int) -> int:
        """Return the number of micro-batches that each replica needs for these rows."""
        most = len(lengths) // replicas
        count = min(self.count, most)
        while count < most and self._groups(lengths, count * replicas, self.capacity) is None:
            count = min(math.ceil(count * _GROWTH), most)
        return count

    def divide(self, lengths: Sequence[int], replicas: int, count: int) -> list[list[Group]]:
        """Return each replica's micro-batches, in the order in which they run."""
        total = count * replicas
        groups = self._groups(lengths, total, self.capacity) or self._groups(lengths, total, math.inf) or []
        groups.sort(key=lambda group: -self.cost([lengths[row] for row in group]))
        rounds = (groups[start : start + replicas] for start in range(0, total, replicas))
        shares = zip(*(each[::-1] if number % 2 else each for number, each in enumerate(rounds)), strict=True)
        return [_small_at_the_ends([sorted(group) for group in share]) for share in shares]

    def _groups(self, lengths: Sequence[int], count: int, capacity: float) -> list[Group] | None:
        rows = sorted(range(len(lengths)), key=lambda row: -lengths[row])
        return (self._packed if self.packs else self._padded)(rows, lengths, count, capacity)

    def _packed(self, rows: list[int], lengths: Sequence[int], count: int, capacity: float) -> list[Group] | None:
        """Put each row, the longest first, into the cheapest micro-batch that has room."""
        groups: list[Group] = [[] for _ in range(count)]
        heap = [(0.0, number, 0) for number in range(count)]
        for row in rows:
            full = []
            while heap and heap[0][2] and heap[0][2] + lengths[row] > capacity:
                full.append(heapq.heappop(heap))
            if not heap:
                return None
            cost, number, tokens = heap[0]
            groups[number].append(row)
            heapq.heapreplace(heap, (cost + self._row_cost(lengths[row]), number, tokens + lengths[row]))
            for entry in full:
                heapq.heappush(heap, entry)
        return groups

    def _padded(self, rows: list[int], lengths: Sequence[int], count: int, capacity: float) -> list[Group] | None:
        """Cut the sorted rows into runs, with the lowest limit on a run's cost that gives few enough."""

        def runs(limit: float) -> list[Group]:
            found, start = [], 0
            while start < len(rows):
                length = lengths[rows[start]]
                size = max(int(min(limit / self._row_cost(length), capacity / length, len(rows))), 1)
                found.append(rows[start : start + size])
                start += size
            return found

        low, high = 0.0, len(rows) * self._row_cost(lengths[rows[0]]) + 1
        if len(runs(high)) > count:
            return None
        while high - low > 0.002 * high and high > 1:
            middle = (low + high) / 2
            low, high = (low, middle) if len(runs(middle)) <= count else (middle, high)
        groups = runs(high)
        while len(groups) < count:
            groups.sort(key=lambda group: (len(group) > 1, len(group) * self._row_cost(lengths[group[0]])))
            largest = groups.pop()
            groups += largest[: len(largest) // 2], largest[len(largest) // 2 :]
        return groups


def _small_at_the_ends(by_falling_cost: list[Group]) -> list[Group]:
    """The other stages wait while the first micro-batch fills the pipeline, and while the last one drains it."""
    rising = by_falling_cost[::-1]
    return rising[1::2] + rising[::2][::-1]
