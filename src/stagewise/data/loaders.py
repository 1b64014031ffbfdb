"""Endless iterators of micro-batches."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import default_collate

from stagewise.config import Settings
from stagewise.data.sources import Epochs, MapSource, source_of
from stagewise.utils.rng import RNG

_EPOCH = "stagewise_epoch"


class RepeatingLoader:
    """Starts `loader` again each time it ends, after calling `set_epoch` on it, its sampler and its dataset."""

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
        """A loader that can save its position lends this one its methods."""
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
    """Deals `training_data` to the replicas in whole micro-batches, as cards are dealt.

    The epochs make one endless row of micro-batches that does not depend on the number of replicas,
    and neither do the dataset's own random draws. So the model learns the same with any number.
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
        self._source = source_of(dataset, settings, rng)
        self._peeked: list[tuple[Any, dict[str, Any]]] = []  # a micro-batch, and the position before it

    def __len__(self) -> int:
        """This replica's micro-batches in one epoch."""
        return -(-self._source.per_epoch() // self._replicas)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> "TrainingLoader":
        return self

    def peek(self) -> Any:
        """The next micro-batch, which stays the next. It is kept, since a stream may be readable only once."""
        position = self.state_dict()
        self._peeked = [(next(self), position)]
        return self._peeked[0][0]

    def __next__(self) -> Any:
        if self._peeked:
            return self._peeked.pop()[0]
        with self._rng.fork_rng():
            for replica in range(self._replicas):
                self._rng.start("data", self._source.number())
                samples = self._source.advance(reads=replica == self._replica)
                if replica == self._replica:
                    batch = self._collate(samples)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """In samples, so that it holds for any number of replicas and any size of micro-batch."""
        return self._peeked[0][1] if self._peeked else self._source.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A stream is read again from its start, up to the position."""
        if isinstance(self._source, MapSource) or state["samples"] or self.state_dict()["samples"]:
            self._source.load_state_dict(state, self._rng)
            self._peeked = []
