"""Fetch all micro-batches of a step, and check that every rank has enough, before any layer runs.

An exhausted or failing loader therefore ends the step on every rank at once, before any state has changed.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.data.collation import is_token_row
from stagewise.errors import ConfigError, EndOfData, PipelineError
from stagewise.model.stage import PipelineStage
from stagewise.utils.strides import pinned_copy, strided_copy
from stagewise.utils.tree import Flat, flatten, map_tensors


class MicroBatch(NamedTuple):
    inputs: Flat
    labels: Any
    is_planned: bool = False  # known to be no larger than what was profiled, whatever its shapes


class BatchFetcher:
    def __init__(self, stage: PipelineStage, last_stage_reads: bool) -> None:
        self.collate_row: Callable[[list[Any]], Any] | None = None  # lets a row of tokens stand for a micro-batch
        self.batch_fn: Callable[[Any], Any] | None = None
        self._stage, self._grid, self._last_stage_reads = stage, stage.grid, last_stage_reads
        self._decisions: deque[tuple[Callable[[], Any], bool]] = deque(maxlen=8)
        self._is_copying = False  # whether a copy from the device is in progress

    def fetch(self, call: str, iterator: Any, count: int, needs_labels: bool = True) -> tuple[list[MicroBatch], bool]:
        """Return the micro-batches that this rank read, and whether the loss uses this rank's own labels."""
        grid, stage = self._grid, self._stage
        is_first, last = grid.stage_id == 0, stage.layout.stage_of[-1]
        computes_loss = grid.stage_id == last and stage.definition.has_loss
        # The last stage reads even if no loss is requested. Otherwise its iterator would fall behind the first's.
        may_read = computes_loss and (iterator is not None or self.batch_fn is not None)
        if self._last_stage_reads:
            reads = is_first or (computes_loss and needs_labels) or may_read
            return self._fetch_all(call, iterator, count, reads)[0], stage.definition.has_loss
        batches, unlabelled = self._fetch_all(call, iterator, count, is_first)
        if not (any(unlabelled) and stage.definition.has_loss and last):
            return batches, False
        reads = may_read and unlabelled[grid.pp_group[0]]
        own, _ = self._fetch_all(call, iterator, count, reads)
        return batches or own, reads

    def _omits_labels(self, iterator: Any, batches: list[MicroBatch]) -> bool:
        """Decide once per iterator: a last stage that started reading later would get stale labels."""
        for reference, omits in self._decisions:
            if iterator is not None and reference() is iterator:
                return omits
        omits = all(batch.labels is None for batch in batches)
        try:
            self._decisions.append((weakref.ref(iterator), omits))  # so that a loader's workers can end
        except TypeError:
            self._decisions.append((lambda: iterator, omits))
        return omits

    def _fetch_all(self, call: str, iterator: Any, count: int, reads: bool) -> tuple[list[MicroBatch], list[bool]]:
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
        unlabelled = self._grid.stage_id == 0 and bool(batches) and self._omits_labels(iterator, batches)
        flags = comm.check_same_call(call, count, ended, len(batches), unlabelled, error=error)
        for rank, (other_count, other_ended, fetched, _) in enumerate(flags):
            if other_count != flags[0][0]:
                text = f"Rank 0 called {call} with {flags[0][0]} micro-batches, but rank {rank} with {other_count}."
                raise comm.mark_collective(ConfigError(f"{text} Use the same count on every rank."))
            if other_ended:
                text = f"The data of {comm.names[rank]} ended after {fetched} of a step's {count} micro-batches."
                raise comm.mark_collective(EndOfData(text))
        return batches, [bool(row[3]) for row in flags]

    def _read(self, call: str, iterator: Any, index: int) -> MicroBatch:
        if iterator is None and self.batch_fn is None:
            raise ConfigError(f"{call} has no data. Pass it an iterator, or pass training_data to initialize().")
        if iterator is not None and not hasattr(iterator, "__next__"):
            raise ConfigError(
                f"{call} takes an iterator, but got a {type(iterator).__name__}. Create one with iter(...) before the "
                "loop, or with stagewise.RepeatingLoader(...) for one that never ends."
            )
        try:
            item = None if iterator is None else next(iterator)
            item = self.collate_row([item]) if self.collate_row and is_token_row(item) else item
            inputs, labels = self._stage.definition.parse_batch(self.batch_fn(item) if self.batch_fn else item)
            flat = flatten(inputs if self._grid.stage_id == 0 else None)
            copies = [self._copy(tensor).requires_grad_(tensor.requires_grad) for tensor in flat.tensors]
            return MicroBatch(Flat(flat.structure, copies, flat.others), map_tensors(self._copy, labels))
        except StopIteration:
            raise
        except Exception as error:
            raise PipelineError(f"the loader failed at micro-batch {index}: {type(error).__name__}: {error}") from error

    def _copy(self, tensor: Tensor) -> Tensor:
        """Always copy, since a loader may reuse the same tensor for its next item."""
        device = self._grid.comm.device
        if not (tensor.is_cpu or tensor.device == device):
            return tensor.detach().cpu()
        self._is_copying |= not tensor.is_cpu
        return strided_copy(tensor) if device.type == "cpu" else pinned_copy(tensor)
