"""Iterators of micro-batches that restart at the end of each epoch."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import default_collate

from stagewise.config import Settings
from stagewise.data.grouping import MapGrouper, grouper_for
from stagewise.data.rows import Epochs
from stagewise.utils.rng import RNG

_EPOCH = "stagewise_epoch"


class RepeatingLoader:
    """An iterator that restarts a loader each time it is exhausted.

    Before each new epoch, `set_epoch` is called on the loader, its sampler and its dataset, if they define it. If the
    loader has `state_dict` and `load_state_dict`, so does this iterator, and checkpoints store its position.

    Args:
        loader: An iterable of micro-batches that can be iterated more than once, such as a `DataLoader`.

    Example:
        >>> batches = RepeatingLoader(DataLoader(dataset, batch_size=4))
        >>> loss = engine.train_batch(batches)
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        batches = getattr(loader, "batch_sampler", None)
        samplers = batches, getattr(batches, "sampler", None), getattr(loader, "sampler", None)
        self._epochs = Epochs(loader, *samplers, getattr(loader, "dataset", None))
        self._items = iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        try:
            return next(self._items)
        except StopIteration:
            self._epochs.advance()
            self._items = iter(self.loader)
            return next(self._items)

    def __getattr__(self, name: str) -> Any:
        """Provide `state_dict` and `load_state_dict` only if the wrapped loader has them."""
        if name not in ("state_dict", "load_state_dict"):
            raise AttributeError(f"'RepeatingLoader' object has no attribute {name!r}")
        method = getattr(self.loader, name)

        def state_dict() -> Any:
            return {_EPOCH: self._epochs.current, "loader": method()} if self._epochs else method()

        def load_state_dict(state: Any) -> None:
            if isinstance(state, dict) and _EPOCH in state:
                self._epochs.enter(state[_EPOCH])
                state = state["loader"]
            method(state)
            self._items = iter(self.loader)

        return state_dict if name == "state_dict" else load_state_dict


class TrainingLoader:
    """Distributes `training_data` over the replicas round-robin, in whole micro-batches.

    The epochs form one endless sequence of micro-batches. Neither that sequence nor the dataset's own random draws
    depend on the number of replicas, so the training result does not either.
    """

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any] | None,
        settings: Settings,
        rng: RNG,
        replica: int,
        replicas: int,
    ) -> None:
        self.dataset = dataset
        self._collate, self._rng = collate or default_collate, rng
        self._replica, self._replicas = replica, replicas
        self._grouper = grouper_for(dataset, settings, rng)
        self._peeked: list[tuple[Any, dict[str, Any]]] = []  # a micro-batch, and the position before it
        self._peeked_rows: deque[tuple[Any, dict[str, Any]]] = deque()

    def __len__(self) -> int:
        """Return the number of this replica's micro-batches in one epoch."""
        return -(-self._grouper.per_epoch() // self._replicas)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> "TrainingLoader":
        return self

    def peek(self) -> Any:
        """Return the next micro-batch without consuming it. It is cached, since a stream may be readable only once."""
        position = self.state_dict()
        self._peeked = [(next(self), position)]
        return self._peeked[0][0]

    def next_rows(self, count: int) -> list[Any]:
        """Return the next rows of all replicas, or fewer if the data ends. The micro-batch size must be one row."""
        rows = [self._peeked_rows.popleft()[0] for _ in range(min(count, len(self._peeked_rows)))]
        with self._rng.fork_rng(), contextlib.suppress(StopIteration):
            while len(rows) < count:
                self._rng.start("data", self._grouper.number())
                rows += self._grouper.advance(reads=True)
        return rows

    def sample(self, count: int, least: int) -> list[Any]:
        """Return the first rows without consuming them: `count` of a map-style dataset, and `least` of a stream."""
        if isinstance(self._grouper, MapGrouper):
            position, rows = self.state_dict(), self.next_rows(max(min(count, len(self.dataset)), least))
            self.load_state_dict(position)
            return rows
        peeked = [(self._grouper.state_dict(), self.next_rows(1)) for _ in range(least)]
        self._peeked_rows.extend((rows[0], position) for position, rows in peeked if rows)
        return [row for row, _ in self._peeked_rows]

    def scan(self, most: int) -> Iterator[Any]:
        """Yield all rows of a list, or evenly spaced rows of another map-style dataset."""
        if isinstance(self._grouper, MapGrouper):
            stride = 1 if isinstance(self.dataset, list | tuple) else -(-len(self.dataset) // most)
            with self._rng.fork_rng():
                self._rng.start("scan")
                yield from (self.dataset[index] for index in range(0, len(self.dataset), stride))

    def __next__(self) -> Any:
        if self._peeked:
            return self._peeked.pop()[0]
        if self._peeked_rows:
            return self._collate(self.next_rows(self._replicas)[self._replica :][:1])
        with self._rng.fork_rng():
            for replica in range(self._replicas):
                self._rng.start("data", self._grouper.number())
                samples = self._grouper.advance(reads=replica == self._replica)
                if replica == self._replica:
                    batch = self._collate(samples)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Return the position in samples, which is valid for any number of replicas and any micro-batch size."""
        peeked = self._peeked or self._peeked_rows
        return peeked[0][1] if peeked else self._grouper.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a position. An `IterableDataset` is read again from its start, up to that position."""
        if isinstance(self._grouper, MapGrouper) or state["samples"] or self.state_dict()["samples"]:
            self._grouper.load_state_dict(state, self._rng)
            self._peeked = []
            self._peeked_rows.clear()
