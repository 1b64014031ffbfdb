"""Record what each rank does in a step, and report which stage is the bottleneck."""

import contextlib
import json
import logging
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stagewise.distributed.grid import PipelineParallelGrid
from stagewise.errors import ConfigError, EndOfData
from stagewise.plan.actions import Action
from stagewise.plan.plan import Plan
from stagewise.utils.text import counted, format_bytes, format_seconds, format_table

logger = logging.getLogger(__name__)
MAX_SPANS = 200_000  # per rank and trace
_CLOCK_ROUNDS = 8
_WAITING = "waiting"


class _Span(NamedTuple):
    activity: object  # an action or a description; waits are nested inside these
    start: float
    end: float


class _StepTime(NamedTuple):
    seconds: float
    busy: float


@dataclass(eq=False)
class _Record:
    capacity: int  # how many more spans fit
    spans: list[_Span] = field(default_factory=list)
    steps: list[_StepTime] = field(default_factory=list)


class Tracer:
    def __init__(self, grid: PipelineParallelGrid, breakdown_steps: int | None) -> None:
        """If `breakdown_steps` is set, a timing report is logged every `breakdown_steps` steps."""
        self.grid, self._comm, self._breakdown_steps = grid, grid.comm, breakdown_steps
        self._breakdown = _Record(0)
        self.records = [self._breakdown] if breakdown_steps else []
        self.plan: Plan | None = None
        self._spans: list[_Span] = []
        self._current = _Span("", 0.0, 0.0)

    def step(self, plan: Plan) -> contextlib.AbstractContextManager[None]:
        return self._recording(plan) if self.records else contextlib.nullcontext()

    @contextlib.contextmanager
    def _recording(self, plan: Plan) -> Iterator[None]:
        self.plan, self._spans, start = plan, [], self._now()
        self._current, self._comm.observer = _Span("the step's start", start, start), self
        try:
            yield
            self.begin("")
        finally:
            self._comm.observer = None
        seconds = self._current.start - start
        waited = sum(span.end - span.start for span in self._spans if span.activity is _WAITING)
        for record in self.records:
            record.steps.append(_StepTime(seconds, seconds - waited))
            record.capacity -= len(self._spans)
            record.spans += self._spans if record.capacity >= 0 else []
        if len(self._breakdown.steps) == self._breakdown_steps:
            self.report(self._breakdown)
            self._breakdown.steps.clear()

    def begin(self, activity: object) -> None:
        now = self._now()
        self._spans.append(self._current._replace(end=now))
        self._current = _Span(activity, now, now)

    def wait(self, work: Any) -> None:
        start = self._now()
        work.wait()
        self._spans.append(_Span(_WAITING, start, self._now()))

    def _now(self) -> float:
        if self._comm.device.type != "cpu":  # otherwise only the kernel launches would be timed
            torch.accelerator.current_stream(self._comm.device).synchronize()
        return time.perf_counter()

    def report(self, record: _Record) -> str:
        """Return the timing report, and log it on rank 0. All ranks must call this."""
        by_rank = [[_StepTime(*step) for step in steps] for steps in self._comm.all_gather_json(record.steps)]
        by_stage = [[by_rank[rank] for rank in ranks] for ranks in self.grid.rank_groups("data", "model")]
        text = _format_report(by_stage, self.plan) if record.steps and self.plan else "The trace has no training step."
        if self._comm.rank == 0:
            logger.info("stagewise: %s", text)
        return text


def _format_report(by_stage: Sequence[Sequence[Sequence[_StepTime]]], plan: Plan) -> str:
    seconds = statistics.median(step.seconds for ranks in by_stage for steps in ranks for step in steps)
    busy = [max(statistics.median(step.busy for step in steps) for steps in ranks) for ranks in by_stage]
    idle, slowest = [max(1 - own / seconds, 0) for own in busy], busy.index(max(busy))
    rows = [["stage", "layers", "busy", "idle", *(["predicted busy", "predicted memory"] if plan.prediction else [])]]
    for stage, own in enumerate(busy):
        rows.append([str(stage), plan.layers_of(stage), format_seconds(own), f"{idle[stage]:.0%}"])
        if estimate := plan.prediction:
            rows[-1] += [format_seconds(estimate.busy_seconds[stage]), format_bytes(estimate.peak_bytes[stage])]
    predicted = format_seconds(plan.prediction.seconds) if plan.prediction else "nothing, since no layer was profiled"
    return (
        f"over {counted(len(by_stage[0][0]), 'step')}, the median took {format_seconds(seconds)}; predicted: "
        f"{predicted}.\nStage {slowest} is the slowest. The stages idle for {statistics.fmean(idle):.0%} of a step.\n"
        + format_table(rows)
    )


class Trace:
    """The context manager that `engine.trace` returns. On exit, `verdict` holds the timing report on every rank."""

    def __init__(self, tracer: Tracer, path: Path) -> None:
        self.verdict = ""
        self._tracer, self._path, self._comm = tracer, path, tracer.grid.comm
        self._record = _Record(MAX_SPANS)

    def __enter__(self) -> "Trace":
        with self._comm.call("trace"):
            with self._comm.propagate_errors("trace"):
                self._write("")  # report a bad path before the steps run
            self._start = self._common_start()
        self._tracer.records.append(self._record)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._tracer.records.remove(self._record)
        if kind not in (None, EndOfData):  # other ranks may not get here, so rank 0 writes only its events
            with contextlib.suppress(ConfigError):
                self._write(json.dumps({"traceEvents": list(self._events())}))
            return
        with self._comm.call("trace"):
            self._comm.check_same_call("the end of a trace")
            self.verdict = self._tracer.report(self._record)
            if self._record.capacity < 0 and self._comm.rank == 0:
                logger.info(f"stagewise: the trace has only the steps that fit into {MAX_SPANS:,} spans per rank.")
            events = [event for own in self._comm.all_gather_json(list(self._events())) for event in own]
            with self._comm.propagate_errors("trace"):
                self._write(json.dumps({"traceEvents": events, "otherData": {"verdict": self.verdict}}))

    def _write(self, text: str) -> None:
        try:
            if self._comm.rank == 0:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with open(self._path, "w" if text else "a") as file:
                    file.write(text)
        except OSError as error:
            raise ConfigError(f"The trace cannot be written to {self._path}: {error.strerror}.") from None

    def _common_start(self) -> float:
        """Return rank 0's start time on this rank's clock.

        No rank leaves a collective before all have entered it, which bounds the offset between two clocks.
        """
        own = []
        for _ in range(_CLOCK_ROUNDS):
            entered = time.perf_counter()
            self._comm.all_reduce(torch.zeros(1, device="cpu"))
            own.append((entered, time.perf_counter()))
        pairs = list(zip(own, self._comm.broadcast_json(own), strict=True))
        lower = max(local[0] - first[1] for local, first in pairs)
        upper = min(local[1] - first[0] for local, first in pairs)
        return pairs[0][1][0] + (0.0 if lower <= 0 <= upper else (lower + upper) / 2)  # ranks on one host share a clock

    def _events(self) -> Iterator[dict[str, Any]]:
        rank = self._comm.rank
        ids = {"pid": rank, "tid": rank}
        yield {"ph": "M", "name": "process_name", **ids, "args": {"name": self._comm.names[rank]}}
        for activity, start, end in sorted(self._record.spans, key=lambda span: (span.start, -span.end)):
            event = {"ph": "X", **ids, "ts": 1e6 * (start - self._start), "dur": 1e6 * (end - start)}
            if isinstance(activity, Action):
                kind, details = str(activity.kind), {"micro_batch": activity.micro_batch, "chunk": activity.chunk}
                yield event | {"name": f"{activity.kind} {activity.micro_batch}", "cat": kind, "args": details}
            else:
                yield event | {"name": str(activity), "cat": "idle" if activity is _WAITING else "step"}
