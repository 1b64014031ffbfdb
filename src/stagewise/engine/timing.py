"""Correct a plan's predicted time from the first real steps."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Iterator

from stagewise.distributed.context import DistributedContext
from stagewise.plan.plan import Plan, Prediction

_STEPS = 8


class StepTimer:
    """All ranks time the same steps. The correction is only reported, so that no result depends on a measured time."""

    def __init__(self, comm: DistributedContext) -> None:
        self._comm, self._ratios = comm, list[float]()
        self._is_warm = False
        self._corrected: tuple[Plan, Plan] | None = None

    @contextlib.contextmanager
    def timing(self, plan: Plan) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._is_warm and plan.prediction is not None and plan.prediction.seconds and len(self._ratios) < _STEPS:
            seconds = max(self._comm.all_gather_json(time.perf_counter() - start))
            self._ratios.append(seconds / plan.prediction.seconds)
            self._corrected = None
        self._is_warm = True

    def corrected(self, plan: Plan) -> Plan:
        if not self._ratios or plan.prediction is None:
            return plan
        if self._corrected is None or self._corrected[0] is not plan:
            ratio, (seconds, busy, *sizes) = statistics.median(self._ratios), plan.prediction
            prediction = Prediction(ratio * seconds, tuple(ratio * each for each in busy), *sizes)
            self._corrected = plan, dataclasses.replace(plan, prediction=prediction)
        return self._corrected[1]
