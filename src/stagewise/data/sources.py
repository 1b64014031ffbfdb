"""Read a dataset in micro-batches, pass after pass, from a position that can be saved."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from stagewise.config import Settings
from stagewise.errors import ConfigError
from stagewise.utils.rng import RNG


class Epochs:
    """Tells those objects of each pass that shuffle by their `set_epoch`, since a script cannot see the passes."""

    def __init__(self, *candidates: Any) -> None:
        targets = {id(each): each for each in candidates if hasattr(each, "set_epoch")}.values()
        # They count from the epoch that the script has set.
        self._starts = [(each, start if type(start := getattr(each, "epoch", 0)) is int else 0) for each in targets]
        self.current = 0

    def __bool__(self) -> bool:
        return bool(self._starts)

    def enter(self, epoch: int) -> None:
        for target, start in self._starts if epoch != self.current else ():
            target.set_epoch(start + epoch)
        self.current = epoch

    def advance(self) -> None:
        """A script that has moved an object on itself keeps its own count."""
        for index, (target, start) in enumerate(self._starts):
            if type(now := getattr(target, "epoch", None)) is int and now != start + self.current:
                self._starts[index] = target, now - self.current - 1
        self.enter(self.current + 1)


class MapSource:
    """The micro-batches of a dataset that has a length."""

    def __init__(self, dataset: Any, size: int, drop_last: bool, shuffler: RNG | None) -> None:
        self._dataset, self._size, self._shuffler = dataset, size, shuffler
        self._least = size if drop_last else 1
        self._epochs = Epochs(dataset)
        self._epoch = self._samples = 0
        self._order: tuple[int, Any] = -1, None

    def per_epoch(self) -> int:
        return (len(self._dataset) - self._least) // self._size + 1

    def number(self) -> int:
        return self._epoch * self.per_epoch() + self._samples // self._size

    def advance(self, reads: bool) -> list[Any]:
        samples = []
        if reads:
            self._epochs.enter(self._epoch)
            samples = [self._dataset[int(index)] for index in self._indices()[self._samples :][: self._size]]
        self._move_to(self._epoch, self._samples + self._size)
        return samples

    def _move_to(self, epoch: int, samples: int) -> None:
        is_over = len(self._dataset) - samples < self._least
        self._epoch, self._samples = (epoch + 1, 0) if is_over else (epoch, samples)

    def _indices(self) -> Any:
        if self._shuffler is None:
            return range(len(self._dataset))
        if self._order[0] != self._epoch:
            with self._shuffler.fork_rng():
                self._shuffler.start("shuffle", self._epoch)
                self._order = self._epoch, torch.randperm(len(self._dataset), device="cpu").numpy()
        return self._order[1]

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "samples": self._samples}

    def load_state_dict(self, state: dict[str, Any], _rng: RNG) -> None:
        self._move_to(state["epoch"], state["samples"])
        self._order = -1, None  # the seed may have been loaded too


class StreamSource:
    """The micro-batches of an `IterableDataset`."""

    def __init__(self, dataset: Any, size: int, drop_last: bool) -> None:
        self._dataset, self._size, self._drop_last = dataset, size, drop_last
        self._epochs = Epochs(dataset)
        self._items: Iterator[Any] | None = None
        self._read: list[list[int]] = []  # [size, count] for each run of micro-batches of one size

    def per_epoch(self) -> int:
        return len(self._dataset) // self._size if self._drop_last else -(-len(self._dataset) // self._size)

    def number(self) -> int:
        return sum(count for _, count in self._read)

    def advance(self, reads: bool, size: int = 0) -> list[Any]:
        """A stream has to be read in any case."""
        size = size or self._size
        least = size if self._drop_last else 1
        if self._items is None:
            self._epochs.enter(0)
            self._items = iter(self._dataset)
        if len(samples := list(itertools.islice(self._items, size))) < least:
            self._epochs.enter(self._epochs.current + 1)
            self._items = iter(self._dataset)
            if len(samples := list(itertools.islice(self._items, size))) < least:
                raise StopIteration
        if not self._read or self._read[-1][0] != size:
            self._read.append([size, 0])
        self._read[-1][1] += 1
        return samples

    def state_dict(self) -> dict[str, Any]:
        samples = sum(size * count for size, count in self._read)
        return {"epoch": 0, "samples": samples, "micro_batches": [list(run) for run in self._read]}

    def load_state_dict(self, state: dict[str, Any], rng: RNG) -> None:
        """It is read again in micro-batches of the sizes that it was read in, since those key its random draws."""
        count, rest = divmod(state["samples"], self._size)
        runs = state.get("micro_batches", [[self._size, count], [rest, int(rest > 0)]])
        wanted, done = ([size for size, count in each for _ in range(count)] for each in (runs, self._read))
        if wanted[: len(done)] != done:
            self._items, self._read = None, []
        with rng.fork_rng(), contextlib.suppress(StopIteration):
            for size in wanted[self.number() :]:
                rng.start("data", self.number())
                self.advance(True, size)


def source_of(dataset: Any, settings: Settings, rng: RNG) -> MapSource | StreamSource:
    size, drop_last, pipeline = settings.batch.micro_batch_size, settings.dataloader_drop_last, settings.pipeline
    if isinstance(dataset, DataLoader):
        raise ConfigError("training_data is a DataLoader. Pass its dataset, or give train_batch iter(loader).")
    if isinstance(dataset, IterableDataset):
        if pipeline.shuffle:
            raise ConfigError("'pipeline.shuffle' cannot shuffle an IterableDataset. Shuffle inside the dataset.")
        return StreamSource(dataset, size, drop_last)
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ConfigError(f"training_data is a {type(dataset).__name__}, but must be a dataset or a list.")
    if len(dataset) < (size if drop_last else 1):
        raise ConfigError(f"training_data has {len(dataset)} samples, too few for a micro-batch of {size}.")
    shuffler = rng if pipeline.shuffle_seed is None else RNG(pipeline.shuffle_seed, torch.device("cpu"))
    return MapSource(dataset, size, drop_last, shuffler if pipeline.shuffle else None)
