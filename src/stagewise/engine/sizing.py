"""Choose the number and size of automatic micro-batches, and plan for them. All ranks make every call."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from stagewise.config import Settings
from stagewise.data.automatic import Limits, RowBatcher
from stagewise.data.balancing import Balancer
from stagewise.data.collation import is_token_row
from stagewise.data.loaders import TrainingLoader
from stagewise.engine.planning import Planner
from stagewise.errors import ConfigError
from stagewise.model.definition import ModelDefinition
from stagewise.model.rows import IGNORED_LABEL
from stagewise.plan.plan import Plan
from stagewise.profiling.profiler import Example
from stagewise.utils.tree import flatten

_SAMPLED_ROWS = 256  # at least, in whole steps
_SCANNED_ROWS = 20_000  # of a dataset that is not a list, to find its longest row
# In tokens: the fixed cost of a micro-batch, and the size past which a larger one is no more efficient.
_OVERHEAD, _LARGE = {"cpu": 24}, {"cpu": 2048}
_GPU_OVERHEAD, _GPU_LARGE = 256, 8192
_BUBBLE = 0.5  # micro-batches for each stage after the first, between that of 1F1B and none
_ATTENTION_WIDTHS = 8  # a row's attention costs as much as the rest of it at this many times the model's width
_SPARE = 1.15  # capacity, since rows do not fill their micro-batches exactly
_PER_STAGE = 4  # micro-batches, for rows that are not tokens


class Sample(NamedTuple):
    steps: list[list[Any]]  # the rows of some steps
    replicas: int  # that share a step's rows
    longest: Any  # row


def sample_of(loader: TrainingLoader, batcher: RowBatcher, settings: Settings, replicas: int) -> Sample:
    size = settings.batch.train_batch_size
    rows = loader.sample(size * math.ceil(_SAMPLED_ROWS / size), size)
    steps = [rows[start : start + size] for start in range(0, len(rows) - size + 1, size)]
    if not steps:
        raise ConfigError(f"training_data has {len(rows)} rows, too few for a step of {size}.")
    scanned = loader.scan(_SCANNED_ROWS) if settings.pipeline.memory_budget is not None else ()
    longest = max((*rows, max(scanned, key=batcher.collator.length, default=rows[0])), key=batcher.collator.length)
    return Sample(steps, replicas, longest)


class Sizing:
    def __init__(self, definition: ModelDefinition, settings: Settings, planner: Planner, batcher: RowBatcher) -> None:
        self._definition, self._settings, self._planner, self._batcher = definition, settings, planner, batcher
        self._comm, self._collator = definition.grid.comm, batcher.collator

    def plan(self, sample: Sample | None, given: Example | None, is_strict: bool = True) -> Plan:
        """Set the batcher's limits, and return a plan for them. `sample` is None on ranks that read no data.

        The micro-batches are halved until a plan fits. That does not depend on measured times. Offloading is slower
        than small micro-batches, so it comes last.
        """
        planner, comm = self._planner, self._comm
        with comm.propagate_errors("initialize"):
            own = None if comm.rank or sample is None else self._first_choice(sample)
        *fields, longest, tokens, per_replica = comm.broadcast_json(own)
        balancer = Balancer(*fields)
        if planner.is_fixed:
            plan = planner.load(None)
            self._batcher.limits = Limits(dataclasses.replace(balancer, count=plan.micro_batches), 0)
            return plan
        if planner.limits.may_offload:
            with contextlib.suppress(ConfigError):
                return self._largest_that_fits(sample, given, balancer, (longest, tokens, per_replica), True, False)
        return self._largest_that_fits(sample, given, balancer, (longest, tokens, per_replica), is_strict, True)

    def _largest_that_fits(
        self,
        sample: Sample | None,
        given: Example | None,
        balancer: Balancer,
        step: tuple[int, float, int],
        is_strict: bool,
        offloads: bool,
    ) -> Plan:
        planner, (longest, tokens, per_replica) = self._planner, step
        while True:
            self._batcher.limits = Limits(balancer, longest)
            is_smallest = balancer.capacity <= longest or balancer.count >= per_replica
            self._measure(sample, balancer, given)
            try:
                return planner.compute(balancer.count, is_strict or not is_smallest, offloads=offloads)
            except ConfigError:
                if is_smallest or planner.budget is None:
                    raise
            capacity = self._capped(max(balancer.capacity // 2, longest), longest, balancer.packs)
            count = min(max(balancer.count, math.ceil(_SPARE * tokens / capacity)), per_replica)
            balancer = dataclasses.replace(
                balancer, count=count, capacity=longest if count == per_replica else capacity
            )

    def _first_choice(self, sample: Sample) -> list[Any]:
        """Balance the bubble, which more micro-batches shrink, against their fixed cost."""
        collator, device, stages = self._collator, self._comm.device.type, self._definition.grid.pipe_parallel_size
        rows, per_replica = [row for step in sample.steps for row in step], len(sample.steps[0]) // sample.replicas
        tokens = per_replica * statistics.fmean(map(collator.length, rows))
        count = _PER_STAGE * stages
        if all(map(is_token_row, rows)):
            count = round(math.sqrt(_BUBBLE * (stages - 1) * tokens / _OVERHEAD.get(device, _GPU_OVERHEAD)))
            count = max(count, 2 * (stages - 1), math.ceil(tokens / _LARGE.get(device, _GPU_LARGE)))
        count = min(self._settings.batch.least_micro_batches or count, per_replica)
        longest, packs = collator.length(sample.longest), collator.packs(rows)
        slack = 2.0 if self._planner.budget is None else 1.25 if packs else 1.5
        capacity = longest if count == per_replica else max(longest, math.ceil(slack * tokens / count))
        if (capped := self._capped(capacity, longest, packs)) < capacity:
            capacity, count = capped, min(max(count, math.ceil(_SPARE * tokens / capped)), per_replica)
        return [packs, float(_ATTENTION_WIDTHS * collator.format.width), count, capacity, longest, tokens, per_replica]

    def _capped(self, capacity: int, longest: int, packs: bool) -> int:
        """Keep a pack, and the example of whole rows that covers it, within the model's limit."""
        limit = self._collator.format.longest_pack if packs else math.inf
        return capacity if math.ceil(capacity / longest) * longest <= limit else max(int(limit) // longest, 1) * longest

    def _measure(self, sample: Sample | None, balancer: Balancer, given: Example | None) -> None:
        """Take the sizes from the largest micro-batches, and the times from a typical one."""
        measurements, is_bounded = self._planner.measurements, self._planner.budget is not None
        examples: list[Example | None] = [None] * (1 + is_bounded * (2 - balancer.packs))
        scales: list[float] = []
        with self._comm.propagate_errors("initialize"):
            if sample is not None:
                typical, scales = self._typical(sample, balancer)
                groups = [*self._largest(sample, balancer) * is_bounded, typical]
                with self._definition.rng.fork_rng():
                    self._definition.rng.start("example")
                    examples = [Example.of(self._definition, self._collator(rows), True) for rows in groups]
        measurements.clear()
        size = max((tensor.numel() for tensor in flatten(given.inputs).tensors), default=0) if given else 0
        is_larger = sample is not None and size > self._collator.length(sample.longest)
        if is_bounded and all(self._comm.all_gather_json(given is not None and (is_larger or sample is None))):
            measurements.add_example(given)
        for example in examples[:-1]:
            measurements.add_example(example)
        measurements.add_example(examples[-1], is_typical=True)
        measurements.scales = tuple(self._comm.broadcast_json(scales))

    def _largest(self, sample: Sample, balancer: Balancer) -> list[list[Any]]:
        """Return micro-batches that are full of the longest row and, if rows are padded, of the shortest."""
        most = len(sample.steps[0])
        shortest = min((row for step in sample.steps for row in step), key=self._collator.length)
        rows = [sample.longest] if balancer.packs else [sample.longest, shortest]
        return [[row] * min(math.ceil(balancer.capacity / self._collator.length(row)), most) for row in rows]

    def _typical(self, sample: Sample, balancer: Balancer) -> tuple[list[Any], list[float]]:
        """Return the micro-batch nearest to the mean, and the cost of each of a middling step's relative to it."""
        steps = []
        for rows in sample.steps:
            lengths = list(map(self._collator.length, rows))
            groups = balancer.divide(lengths, sample.replicas, balancer.count)[0]
            steps.append(
                [(balancer.cost([lengths[at] for at in group]), [rows[at] for at in group]) for group in groups]
            )
        batches = [(cost, _labelled(rows) / cost, rows) for step in steps for cost, rows in step]
        mean = statistics.fmean(cost for cost, _, _ in batches)
        share = sum(cost * own for cost, own, _ in batches) / (mean * len(batches)) or 1.0
        cost, _, rows = min(batches, key=lambda each: abs(each[0] / mean - 1) + 3 * abs(each[1] / share - 1))
        return rows, [statistics.median(own for own, _ in same) / cost for same in zip(*steps, strict=True)]


def _labelled(rows: Sequence[Any]) -> int:
    """Count the tokens that the head runs on."""
    labels = (row.get("labels") for row in rows if is_token_row(row))
    lists = (each.tolist() if hasattr(each, "tolist") else each for each in labels)
    return sum(len(each) - each.count(IGNORED_LABEL) for each in lists if isinstance(each, list))
