"""Form the micro-batches of each step from its rows, for `"train_micro_batch_size_per_gpu": "auto"`."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from stagewise.data.balancing import Balancer, Group
from stagewise.data.collation import Collator
from stagewise.data.fetcher import MicroBatch
from stagewise.data.loaders import TrainingLoader
from stagewise.errors import ConfigError, EndOfData, PipelineError
from stagewise.model.definition import ModelDefinition


class Limits(NamedTuple):
    """The micro-batches that the plan is known to fit."""

    balancer: Balancer
    longest: int  # of the rows that were profiled

    def cover(self, lengths: list[int], batch: MicroBatch) -> bool:
        """Rows that could not be packed have been padded."""
        is_packed = self.balancer.packs and all(len(each) == 1 for each in batch.inputs.tensors if each.dim() > 1)
        if is_packed:
            return sum(lengths) <= self.balancer.capacity
        is_within = len(lengths) * max(lengths) <= self.balancer.capacity
        return is_within and not self.balancer.packs and max(lengths) <= self.longest


class StepRows(NamedTuple):
    rows: list[Any]
    lengths: list[int]
    replicas: int  # that share these rows


class RowBatcher:
    """All ranks make every call. Only the first stage reads rows.

    With `training_data`, each replica reads all rows of a step and takes its share. With an iterator of the script's
    own, each replica divides the rows that it reads.
    """

    def __init__(self, definition: ModelDefinition, collator: Collator) -> None:
        self.collator = collator
        self.limits: Limits | None = None
        self._definition, self._grid, self._comm = definition, definition.grid, definition.grid.comm

    def read(self, iterator: Any, per_replica: int) -> StepRows:
        found, error = StepRows([], [], 1), None
        try:
            if self._grid.stage_id == 0:
                self._comm.begin("the loader")
                found = self._read(iterator, per_replica)
        except Exception as caught:
            text = f"the loader failed: {type(caught).__name__}: {caught}"
            error = caught if isinstance(caught, ConfigError) else PipelineError(text)
            error.__cause__ = None if error is caught else caught
        lacking = per_replica * found.replicas - len(found.rows) if self._grid.stage_id == 0 else 0
        for rank, (count,) in enumerate(self._comm.check_same_call("train_batch", lacking, error=error)):
            if count:
                text = f"The data of {self._comm.names[rank]} ended {count} rows short of a step."
                raise self._comm.mark_collective(EndOfData(text))
        return found

    def _read(self, iterator: Any, per_replica: int) -> StepRows:
        if not hasattr(iterator, "__next__"):
            raise ConfigError("train_batch needs an iterator of rows, or training_data in initialize().")
        if isinstance(iterator, TrainingLoader):
            replicas = self._grid.data_parallel_size
            rows = iterator.next_rows(per_replica * replicas)
        else:
            rows, replicas = list(itertools.islice(iterator, per_replica)), 1
        return StepRows(rows, list(map(self.collator.length, rows)), replicas)

    def divide(self, step: StepRows, fixed_count: int | None) -> tuple[int, list[Group]]:
        """Return the number of micro-batches, which all replicas agree on, and this rank's groups of rows."""
        if self.limits is None:
            raise PipelineError("The size of the micro-batches has not been chosen.")
        balancer = self.limits.balancer
        own = (fixed_count or balancer.count_for(step.lengths, step.replicas)) if step.rows else 0
        count = max(row[0] for row in self._comm.check_same_call("train_batch", own))
        shares = balancer.divide(step.lengths, step.replicas, count) if step.rows else [[]]
        return count, shares[self._grid.data_parallel_id % len(shares)]

    def collated(self, step: StepRows, groups: list[Group], steps: int) -> Iterator[Any]:
        rng = self._definition.rng
        for group in groups:
            rows = [step.rows[row] for row in group]
            if self.collator.is_builtin:
                yield self.collator(rows)
                continue
            with rng.fork_rng():
                rng.start("collate", steps, group[0], self._grid.data_parallel_id * (step.replicas == 1))
                batch = self.collator(rows)
            yield batch
