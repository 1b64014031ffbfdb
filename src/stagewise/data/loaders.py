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

    def __getattr__(self, name: str) -> Any:
        """A loader that can save its position lends this one its methods."""
        if name not in ("state_dict", "load_state_dict"):
            raise AttributeError(f"'RepeatingLoader' object has no attribute {name!r}")
        method = getattr(self.loader, name)

        def load_state_dict(state: Any) -> None:
            method(state)
            self._items = iter(self.loader)

        return method if name == "state_dict" else load_state_dict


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
            self._shuffler = streams if seed is None else Streams(seed, torch.device("cpu"))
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

    def state_dict(self) -> dict[str, int]:
        """In samples, so that it holds for any number of replicas and any size of micro-batch."""
        dealt = self._dealt - self._replicas * len(self._peeked)
        epoch, position = (0, dealt) if self._stream else divmod(dealt, self._per_epoch())
        return {"epoch": epoch, "samples": position * self._size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """A stream is read again from its start, up to the position."""
        position = state["samples"] // self._size
        if self._stream is None:
            self._dealt, self._peeked = state["epoch"] * self._per_epoch() + min(position, self._per_epoch()), []
            self._order = -1, None
        elif state != self.state_dict():
            if position < self._dealt:
                self._stream, self._dealt = self._streamed_samples(), 0
            with self._streams.borrowed():
                for number in range(self._dealt, position):
                    self._streams.start("data", number)
                    next(self._stream, None)
            self._dealt, self._peeked = position, []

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
