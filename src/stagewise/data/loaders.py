"""Endless iterators of micro-batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from stagewise.config import Settings
from stagewise.errors import ConfigError
from stagewise.streams import Streams


class RepeatingLoader:
    """Starts `loader` again each time it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._items = iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        try:
            return next(self._items)
        except StopIteration:
            self._items = iter(self.loader)
            return next(self._items)


class TrainingLoader:
    """Deals `training_data` to the replicas in whole micro-batches, as cards are dealt.

    The epochs make one endless row of micro-batches that does not depend on the number of replicas,
    and neither do the dataset's own random draws. So the model learns the same with any number.
    """

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any] | None,
        settings: Settings,
        streams: Streams,
        replica: int,
        replicas: int,
    ) -> None:
        self.dataset = dataset
        self._collate, self._streams = collate or default_collate, streams
        self._size, self._drop_last = settings.batch.micro_batch_size, settings.dataloader_drop_last
        self._replica, self._replicas = replica, replicas
        self._dealt = 0  # micro-batches so far, to all replicas together
        self._shuffler: Streams | None = None
        if settings.pipeline.shuffle:
            seed = settings.pipeline.shuffle_seed
            self._shuffler = Streams(streams.seed if seed is None else seed, torch.device("cpu"))
        self._peeked: list[Any] = []
        self._order: tuple[int, Any] = -1, None
        self._stream = self._check_and_open()

    def _check_and_open(self) -> Iterator[list[Any]] | None:
        dataset = self.dataset
        if isinstance(dataset, DataLoader):
            raise ConfigError("training_data is a DataLoader. Pass its dataset, or give train_batch iter(loader).")
        if isinstance(dataset, IterableDataset):
            if self._shuffler:
                raise ConfigError("'pipeline.shuffle' cannot shuffle an IterableDataset. Shuffle inside the dataset.")
            return self._streamed_samples()
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise ConfigError(f"training_data is a {type(dataset).__name__}, but must be a dataset or a list.")
        if not self._per_epoch():
            raise ConfigError(f"training_data has {len(dataset)} samples, too few for a micro-batch of {self._size}.")
        return None

    def _per_epoch(self) -> int:
        return len(self.dataset) // self._size if self._drop_last else -(-len(self.dataset) // self._size)

    def __len__(self) -> int:
        """This replica's micro-batches in one epoch."""
        return -(-self._per_epoch() // self._replicas)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> "TrainingLoader":
        return self

    def peek(self) -> Any:
        """The next micro-batch, which stays the next. It is kept, since a stream may be readable only once."""
        self._peeked = [next(self)]
        return self._peeked[0]

    def __next__(self) -> Any:
        if self._peeked:
            return self._peeked.pop()
        own = self._dealt + self._replica
        with self._streams.borrowed():
            for number in range(self._dealt, self._dealt + self._replicas) if self._stream else (own,):
                self._streams.start("data", number)
                samples = next(self._stream) if self._stream else self._samples(number)
                if number == own:
                    batch = self._collate(samples)
        self._dealt += self._replicas
        return batch

    def _samples(self, number: int) -> list[Any]:
        epoch, position = divmod(number, self._per_epoch())
        indices: Any = range(len(self.dataset))
        if self._shuffler:
            if self._order[0] != epoch:
                with self._shuffler.borrowed():
                    self._shuffler.start("shuffle", epoch)
                    self._order = epoch, torch.randperm(len(self.dataset), device="cpu").numpy()
            indices = self._order[1]
        return [self.dataset[int(index)] for index in indices[position * self._size : (position + 1) * self._size]]

    def _streamed_samples(self) -> Iterator[list[Any]]:
        while True:
            samples, found = iter(self.dataset), False
            while len(batch := list(itertools.islice(samples, self._size))) >= (self._size if self._drop_last else 1):
                found = True
                yield batch
            if not found:
                return
