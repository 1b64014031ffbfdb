"""Save and restore the position in `training_data`, or in the user's loader if it has a `state_dict`."""

import warnings
from collections.abc import Mapping
from typing import Any

from stagewise.data.loaders import TrainingLoader
from stagewise.model.stage import PipelineStage


class DataPosition:
    def __init__(self, stage: PipelineStage, training_data: TrainingLoader | None) -> None:
        self.iterator: Any = training_data
        self._stage, self._training_data = stage, training_data
        self._pending: list[Any] = []  # a loaded state, kept until there is a loader to restore

    def roles(self) -> list[str]:
        """Return the keys under which this rank's loader is saved. They do not depend on the layout."""
        stage_id, replica = self._stage.id, self._stage.grid.data_parallel_id
        ends = {"first": 0, "last": self._stage.layout.stage_of[-1]}
        return [f"replica {replica}, {end} stage" for end, end_stage in ends.items() if end_stage == stage_id]

    def of_training_data(self) -> dict[str, int] | None:
        return None if self._training_data is None else self._training_data.state_dict()

    def own_loaders(self) -> dict[str, Any]:
        if self._pending:
            return dict.fromkeys(self.roles(), self._pending[0])
        if self.iterator is self._training_data or not hasattr(self.iterator, "state_dict") or not self.roles():
            return {}
        return dict.fromkeys(self.roles(), self.iterator.state_dict())

    def restore(self, training_data: dict[str, int] | None, own: Mapping[str, Any]) -> None:
        if training_data is not None and self._training_data is not None:
            self._training_data.load_state_dict(training_data)
        self._pending = list(own.values())[:1]
        if self._pending and self.iterator is not self._training_data and hasattr(self.iterator, "load_state_dict"):
            self.iterator.load_state_dict(self._pending.pop())

    def current(self) -> Any:
        """Return the training iterator. A script passes its own after loading, so a pending state is applied here."""
        if self._pending and self.iterator is not None and self.iterator is not self._training_data:
            state = self._pending.pop()
            if hasattr(self.iterator, "load_state_dict"):
                self.iterator.load_state_dict(state)
            else:
                warnings.warn(
                    "The checkpoint has a position in the data, but this iterator has no load_state_dict. Pass "
                    "stagewise.RepeatingLoader(loader) to train_batch instead of iter(loader).",
                    RuntimeWarning,
                    stacklevel=4,
                )
        return self.iterator
