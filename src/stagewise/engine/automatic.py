"""Automatic micro-batches, from the choice of their size to each step's fetch. All ranks make every call."""

from stagewise.config import Settings
from stagewise.data.automatic import RowBatcher
from stagewise.data.collation import Collate, Collator
from stagewise.data.fetcher import MicroBatch
from stagewise.data.loaders import TrainingLoader
from stagewise.engine.independence import refuse_known_dependence, require_independent_rows
from stagewise.engine.parts import EngineParts
from stagewise.engine.planning import Planner
from stagewise.engine.sizing import Sample, Sizing, sample_of
from stagewise.errors import ConfigError
from stagewise.model.definition import ModelDefinition
from stagewise.plan.plan import Plan
from stagewise.profiling.profiler import Example


class AutomaticBatches:
    """Without `training_data`, the size is chosen from the first step's rows."""

    def __init__(self, definition: ModelDefinition, settings: Settings, collate: Collate | None) -> None:
        self.collator = Collator(definition.row_format(), collate)
        self._definition, self._settings, self._batcher = definition, settings, RowBatcher(definition, self.collator)
        self.sample: Sample | None = None
        self.example: Example | None = None  # the user's
        self._is_checked = False
        refuse_known_dependence(self.collator)
        if settings.pipeline.labels == "last_stage":
            raise ConfigError(
                "With \"auto\" micro-batches, the first stage reads the labels. Leave 'pipeline.labels' out."
            )

    def read_sample(self, loader: TrainingLoader) -> None:
        try:
            self.sample = sample_of(loader, self._batcher, self._settings, self._definition.grid.data_parallel_size)
        except TypeError as error:
            raise ConfigError(f"training_data cannot be used: {error}.") from None

    def use(self, planner: Planner, example: Example | None) -> None:
        self.example = example
        self._planner, self._sizing = planner, Sizing(self._definition, self._settings, planner, self._batcher)

    def plan(self, is_strict: bool = True) -> Plan:
        return self._sizing.plan(self.sample, self.example, is_strict)

    def check(self, parts: EngineParts, plan: Plan) -> None:
        rows = [row for step in self.sample.steps for row in step] if self.sample else []
        require_independent_rows(parts, plan, self.collator, rows)
        self.sample, self.example, self._is_checked = None, None, True

    def fetch(self, parts: EngineParts, plan: Plan, rows: int) -> tuple[int, list[MicroBatch]]:
        """Return the number of a step's micro-batches, and those that this rank read. `rows` is for each replica."""
        batcher, step = self._batcher, self._batcher.read(parts.data.current(), rows)
        if not self._is_checked:
            if step.rows:
                self.sample = Sample([step.rows], step.replicas, step.rows[step.lengths.index(max(step.lengths))])
            parts.budget.adopt(plan := self.plan())
            self.check(parts, plan)
        if self._planner.is_fixed and plan.micro_batches > rows:
            text = f"The saved plan has {plan.micro_batches} micro-batches, but a replica has only {rows} rows."
            raise self._definition.grid.comm.mark_collective(ConfigError(text))
        count, groups = batcher.divide(step, plan.micro_batches if self._planner.is_fixed else None)
        batches = parts.fetcher.fetch("train_batch", batcher.collated(step, groups, parts.progress.steps), count)[0]
        if self._planner.is_fixed or batcher.limits is None or not self.collator.is_builtin:
            return count, batches  # the budget goes by their shapes
        covered = map(batcher.limits.cover, ([step.lengths[row] for row in group] for group in groups), batches)
        return count, [batch._replace(is_planned=flag) for batch, flag in zip(batches, covered, strict=False)]
