"""Group rows into micro-batches of a fixed size, epoch after epoch, from a position that can be saved.

A grouper decides where each micro-batch starts and ends, and asks `rows.py` for those rows. `number()` is the index
of the next micro-batch in the whole run, which keys the dataset's random draws.
"""

import contextlib
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from stagewise.config import Settings
from stagewise.data.rows import MapRows, StreamRows
from stagewise.errors import ConfigError
from stagewise.utils.rng import RNG


class MapGrouper:
    """Groups the rows of a map-style dataset."""

    def __init__(self, rows: MapRows, size: int, drop_last: bool) -> None:
        self._rows, self._size, self._min_size = rows, size, size if drop_last else 1
        self._epoch = self._samples = 0

    def per_epoch(self) -> int:
        return (len(self._rows.dataset) - self._min_size) // self._size + 1

    def number(self) -> int:
        return self._epoch * self.per_epoch() + self._samples // self._size

    def advance(self, reads: bool) -> list[Any]:
        """Move past the next micro-batch, and return its rows if `reads` is set."""
        rows = self._rows.fetch(self._epoch, self._samples, self._size) if reads else []
        self._move_to(self._epoch, self._samples + self._size)
        return rows

    def _move_to(self, epoch: int, samples: int) -> None:
        is_over = len(self._rows.dataset) - samples < self._min_size
        self._epoch, self._samples = (epoch + 1, 0) if is_over else (epoch, samples)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "samples": self._samples}

    def load_state_dict(self, state: dict[str, Any], _rng: RNG) -> None:
        self._move_to(state["epoch"], state["samples"])


class StreamGrouper:
    """Groups the rows of an `IterableDataset`."""

    def __init__(self, rows: StreamRows, size: int, drop_last: bool) -> None:
        self._rows, self._size, self._drop_last = rows, size, drop_last
        self._is_started = False
        self._runs: list[list[int]] = []  # [size, count] for each run of micro-batches of one size

    def per_epoch(self) -> int:
        return len(self._rows.dataset) // self._size if self._drop_last else -(-len(self._rows.dataset) // self._size)

    def number(self) -> int:
        return sum(count for _, count in self._runs)

    def advance(self, reads: bool, size: int = 0) -> list[Any]:
        """Return the rows of the next micro-batch. A stream cannot skip rows, so `reads` has no effect."""
        size = size or self._size
        min_size = size if self._drop_last else 1
        if not self._is_started:
            self._rows.start(0)
            self._is_started = True
        if len(rows := self._rows.fetch(size)) < min_size:
            self._rows.start(self._rows.epochs.current + 1)
            if len(rows := self._rows.fetch(size)) < min_size:
                raise StopIteration
        if not self._runs or self._runs[-1][0] != size:
            self._runs.append([size, 0])
        self._runs[-1][1] += 1
        return rows

    def state_dict(self) -> dict[str, Any]:
        samples = sum(size * count for size, count in self._runs)
        return {"epoch": 0, "samples": samples, "micro_batches": [list(run) for run in self._runs]}

    def load_state_dict(self, state: dict[str, Any], rng: RNG) -> None:
        """Replay the stream with the original micro-batch sizes, since its random draws are keyed by micro-batch."""
        count, rest = divmod(state["samples"], self._size)
        runs = state.get("micro_batches", [[self._size, count], [rest, int(rest > 0)]])
        wanted, done = ([size for size, count in each for _ in range(count)] for each in (runs, self._runs))
        if wanted[: len(done)] != done:
            self._is_started, self._runs = False, []
        with rng.fork_rng(), contextlib.suppress(StopIteration):
            for size in wanted[self.number() :]:
                rng.start("data", self.number())
                self.advance(True, size)


def grouper_for(dataset: Any, settings: Settings, rng: RNG) -> MapGrouper | StreamGrouper:
    size, drop_last, pipeline = settings.batch.micro_batch_size, settings.dataloader_drop_last, settings.pipeline
    if isinstance(dataset, DataLoader):
        raise ConfigError("training_data is a DataLoader. Pass its dataset, or pass iter(loader) to train_batch.")
    if isinstance(dataset, IterableDataset):
        if pipeline.shuffle:
            raise ConfigError("'pipeline.shuffle' cannot shuffle an IterableDataset. Shuffle inside the dataset.")
        return StreamGrouper(StreamRows(dataset), size, drop_last)
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ConfigError(f"training_data is a {type(dataset).__name__}, but must be a dataset or a list.")
    if len(dataset) < (size if drop_last else 1):
        raise ConfigError(f"training_data has {len(dataset)} samples, too few for a micro-batch of {size}.")
    shuffler = rng if pipeline.shuffle_seed is None else RNG(pipeline.shuffle_seed, torch.device("cpu"))
    return MapGrouper(MapRows(dataset, shuffler if pipeline.shuffle else None), size, drop_last)
