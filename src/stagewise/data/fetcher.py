"""Fetch a whole step's micro-batches, and agree that there are enough, before any layer runs.

So an empty or failing loader ends the step on every rank at once, with nothing half done.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.errors import ConfigError, EndOfData, PipelineError
from stagewise.model.stage import PipelineStage
from stagewise.utils.strides import faithful_copy, pinned_copy
from stagewise.utils.tree import Flat, flatten, map_tensors


class MicroBatch(NamedTuple):
    inputs: Flat
    labels: Any


class BatchFetcher:
    def __init__(self, stage: PipelineStage, last_stage_reads: bool) -> None:
        self.batch_fn: Callable[[Any], Any] | None = None
        self._stage, self._grid, self._last_stage_reads = stage, stage.grid, last_stage_reads
        self._verdicts: deque[tuple[Callable[[], Any], bool]] = deque(maxlen=8)
        self._is_copying = False  # from the device

    def fetch(self, call: str, iterator: Any, count: int, needs_labels: bool = True) -> tuple[list[MicroBatch], bool]:
        """The micro-batches that this rank read, and whether the loss takes its labels from its own rank's."""
        grid, stage = self._grid, self._stage
        is_first, last = grid.stage_id == 0, stage.layout.stage_of[-1]
        # Even where no loss is asked for, or the last stage's iterator would fall behind the first's.
        may_read = (
            grid.stage_id == last and stage.definition.has_loss and (iterator is not None or self.batch_fn is not None)
        )
        if self._last_stage_reads:
            must_read = is_first or (grid.stage_id == last and stage.definition.has_loss and needs_labels)
            return self._round(call, iterator, count, must_read or may_read)[0], stage.definition.has_loss
        batches, unlabelled = self._round(call, iterator, count, is_first)
        if not (any(unlabelled) and stage.definition.has_loss and last):
            return batches, False
        reads = may_read and unlabelled[grid.pp_group[0]]
        own, _ = self._round(call, iterator, count, reads)
        return batches or own, reads

    def _leaves_labels_out(self, iterator: Any, batches: list[MicroBatch]) -> bool:
        """An iterator's first step decides. A last stage that began to read later would read old labels."""
        for recall, verdict in self._verdicts:
            if iterator is not None and recall() is iterator:
                return verdict
        verdict = all(batch.labels is None for batch in batches)
        try:
            self._verdicts.append((weakref.ref(iterator), verdict))  # so that a loader's workers can end
        except TypeError:
            self._verdicts.append((lambda: iterator, verdict))
        return verdict

    def _round(self, call: str, iterator: Any, count: int, reads: bool) -> tuple[list[MicroBatch], list[bool]]:
        comm = self._grid.comm
        batches: list[MicroBatch] = []
        ended, error = False, None
        try:
            while reads and len(batches) < count:
                comm.begin(f"the loader, for micro-batch {len(batches)}")
                batches.append(self._read(call, iterator, len(batches)))
        except StopIteration:
            ended = True
        except Exception as caught:
            error = caught
        if self._is_copying:
            torch.accelerator.current_stream().synchronize()
            self._is_copying = False
        comm.begin(call)
        unlabelled = self._grid.stage_id == 0 and bool(batches) and self._leaves_labels_out(iterator, batches)
        rows = comm.check_same_call(call, count, ended, len(batches), unlabelled, error=error)
        for rank, (their_count, their_data_ended, fetched, _) in enumerate(rows):
            if their_count != rows[0][0]:
                text = f"Rank 0 asks {call} for {rows[0][0]} micro-batches, but rank {rank} for {their_count}."
                raise comm.mark_collective(ConfigError(f"{text} Give every rank the same count."))
            if their_data_ended:
                text = f"The data of {comm.names[rank]} ended after {fetched} of a step's {count} micro-batches."
                raise comm.mark_collective(EndOfData(text))
        return batches, [bool(row[3]) for row in rows]

    def _read(self, call: str, iterator: Any, number: int) -> MicroBatch:
        if iterator is None and self.batch_fn is None:
            raise ConfigError(f"{call} has no data. Pass it an iterator, or give initialize() training_data.")
        if iterator is not None and not hasattr(iterator, "__next__"):
            raise ConfigError(
                f"{call} takes an iterator, but got a {type(iterator).__name__}. Make one with iter(...) before the "
                "loop, or with stagewise.RepeatingLoader(...) for one that never ends."
            )
        try:
            item = None if iterator is None else next(iterator)
            inputs, labels = self._stage.definition.parse_batch(self.batch_fn(item) if self.batch_fn else item)
            flat = flatten(inputs if self._grid.stage_id == 0 else None)
            kept = [self._keep(tensor).requires_grad_(tensor.requires_grad) for tensor in flat.tensors]
            return MicroBatch(Flat(flat.structure, kept, flat.others), map_tensors(self._keep, labels))
        except StopIteration:
            raise
        except Exception as error:
            raise PipelineError(
                f"the loader failed at micro-batch {number}: {type(error).__name__}: {error}"
            ) from error

    def _keep(self, tensor: Tensor) -> Tensor:
        """Always a copy, since a loader may refill the same tensor for its next item."""
        device = self._grid.comm.device
        if not (tensor.is_cpu or tensor.device == device):
            return tensor.detach().cpu()
        self._is_copying |= not tensor.is_cpu
        return faithful_copy(tensor) if device.type == "cpu" else pinned_copy(tensor)
