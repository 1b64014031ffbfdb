"""Where a run is in its data: in `training_data`, or in the user's own loader, if that has a `state_dict`."""

import warnings
from collections.abc import Mapping
from typing import Any

from stagewise.data.loaders import TrainingLoader
from stagewise.model.stage import PipelineStage


class DataPosition:
    def __init__(self, stage: PipelineStage, training_data: TrainingLoader | None) -> None:
        self.iterator: Any = training_data
        self._stage, self._training_data = stage, training_data
        self._waiting: list[Any] = []  # a loaded state, until there is a loader to take it

    def roles(self) -> list[str]:
        """What this rank's loader is known as, on any layout."""
        stage_id, replica = self._stage.id, self._stage.grid.data_parallel_id
        ends = {"first": 0, "last": self._stage.layout.stage_of[-1]}
        return [f"replica {replica}, {end} stage" for end, its in ends.items() if its == stage_id]

    def of_training_data(self) -> dict[str, int] | None:
        return None if self._training_data is None else self._training_data.state_dict()

    def own_loaders(self) -> dict[str, Any]:
        if self._waiting:
            return dict.fromkeys(self.roles(), self._waiting[0])
        if self.iterator is self._training_data or not hasattr(self.iterator, "state_dict") or not self.roles():
            return {}
        return dict.fromkeys(self.roles(), self.iterator.state_dict())

    def restore(self, training_data: dict[str, int] | None, own: Mapping[str, Any]) -> None:
        if training_data is not None and self._training_data is not None:
            self._training_data.load_state_dict(training_data)
        self._waiting = list(own.values())[:1]
        if self._waiting and self.iterator is not self._training_data and hasattr(self.iterator, "load_state_dict"):
            self.iterator.load_state_dict(self._waiting.pop())

    def current(self) -> Any:
        """The iterator to train on. Scripts hand theirs to `train_batch`, and so only after they have loaded."""
        if self._waiting and self.iterator is not None and self.iterator is not self._training_data:
            state = self._waiting.pop()
            if hasattr(self.iterator, "load_state_dict"):
                self.iterator.load_state_dict(state)
            else:
                warnings.warn(
                    "The checkpoint has a position in the data, but this iterator has no load_state_dict. Give "
                    "train_batch stagewise.RepeatingLoader(loader) in place of iter(loader).",
                    RuntimeWarning,
                    stacklevel=3,
                )
        return self.iterator
