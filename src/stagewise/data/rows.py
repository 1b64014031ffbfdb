"""Fetch rows from a dataset, in the order of an epoch. `grouping.py` decides which rows form a micro-batch."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from stagewise.utils.rng import RNG


class Epochs:
    """Calls `set_epoch` on the objects that have it, since a script cannot see where an epoch ends."""

    def __init__(self, *candidates: Any) -> None:
        targets = {id(each): each for each in candidates if hasattr(each, "set_epoch")}.values()
        # Each object counts from the epoch that the script has set on it.
        self._starts = [(each, start if type(start := getattr(each, "epoch", 0)) is int else 0) for each in targets]
        self.current = 0

    def __bool__(self) -> bool:
        return bool(self._starts)

    def enter(self, epoch: int) -> None:
        for target, start in self._starts if epoch != self.current else ():
            target.set_epoch(start + epoch)
        self.current = epoch

    def advance(self) -> None:
        """Enter the next epoch. If the script has called `set_epoch` itself, continue from its value."""
        for index, (target, start) in enumerate(self._starts):
            if type(now := getattr(target, "epoch", None)) is int and now != start + self.current:
                self._starts[index] = target, now - self.current - 1
        self.enter(self.current + 1)


class MapRows:
    """Random access to the rows of a map-style dataset. With `shuffler`, each epoch has its own order."""

    def __init__(self, dataset: Any, shuffler: RNG | None) -> None:
        self.dataset, self._shuffler, self._epochs = dataset, shuffler, Epochs(dataset)
        self._order: tuple[tuple[int, int] | None, Any] = None, None  # a permutation, after its seed and epoch

    def fetch(self, epoch: int, start: int, count: int) -> list[Any]:
        """Return up to `count` rows, from position `start` in the epoch's order."""
        self._epochs.enter(epoch)
        return [self.dataset[int(index)] for index in self._indices(epoch)[start : start + count]]

    def _indices(self, epoch: int) -> Any:
        if self._shuffler is None:
            return range(len(self.dataset))
        if self._order[0] != (key := (self._shuffler.seed, epoch)):  # loading a checkpoint may change the seed
            with self._shuffler.fork_rng():
                self._shuffler.start("shuffle", epoch)
                self._order = key, torch.randperm(len(self.dataset), device="cpu").numpy()
        return self._order[1]


class StreamRows:
    """Sequential access to the rows of an `IterableDataset`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.epochs = dataset, Epochs(dataset)
        self._items: Iterator[Any] = iter(())

    def start(self, epoch: int) -> None:
        self.epochs.enter(epoch)
        self._items = iter(self.dataset)

    def fetch(self, count: int) -> list[Any]:
        """Return the next `count` rows, or fewer at the end of the epoch."""
        return list(itertools.islice(self._items, count))
