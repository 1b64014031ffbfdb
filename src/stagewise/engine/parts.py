"""The components that `initialize` builds and the engine drives."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from stagewise.checkpointer.saving import Saver
from stagewise.checkpointer.train_state import Progress
from stagewise.config import Settings
from stagewise.data.fetcher import BatchFetcher
from stagewise.data.position import DataPosition
from stagewise.engine.budget import BudgetGuard
from stagewise.model.stage import PipelineStage
from stagewise.optim.updater import Updater
from stagewise.reporting.monitors import Monitors
from stagewise.reporting.tracing import Tracer
from stagewise.runtime.executor import Executor

if TYPE_CHECKING:
    from stagewise.engine.automatic import AutomaticBatches


@dataclass(frozen=True, kw_only=True)
class EngineParts:
    stage: PipelineStage
    settings: Settings
    progress: Progress
    data: DataPosition
    fetcher: BatchFetcher
    automatic: "AutomaticBatches | None"
    updater: Updater
    executor: Executor
    budget: BudgetGuard
    saver: Saver
    tracer: Tracer
    monitors: Monitors
