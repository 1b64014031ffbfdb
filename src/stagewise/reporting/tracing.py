"""Record what each rank does in a step, and say what held the step up."""

import contextlib
import json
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

MOST_SPANS = 200_000  # of one rank in one trace
_CLOCK_ROUNDS = 8
_WAITING = "waiting"


class _Span(NamedTuple):
    what: object  # an action or a text; a wait lies inside one of those
    start: float
    end: float


class _StepTime(NamedTuple):
    seconds: float
    busy: float


@dataclass(eq=False)
class _Record:
    room: int  # for spans
    spans: list[_Span] = field(default_factory=list)
    steps: list[_StepTime] = field(default_factory=list)


class Tracer:
    def __init__(self, grid: PipelineParallelGrid, breakdown_steps: int | None) -> None:
        """With `breakdown_steps`, a verdict is printed after each so many steps."""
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
        waited = sum(span.end - span.start for span in self._spans if span.what is _WAITING)
        for record in self.records:
            record.steps.append(_StepTime(seconds, seconds - waited))
            record.room -= len(self._spans)
            record.spans += self._spans if record.room >= 0 else []
        if len(self._breakdown.steps) == self._breakdown_steps:
            self.verdict(self._breakdown)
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
        if self._comm.device.type != "cpu":  # or the times would be those of queueing the kernels
            torch.accelerator.current_stream(self._comm.device).synchronize()
        return time.perf_counter()

    def verdict(self, record: _Record) -> str:
        """Called by all ranks. Rank 0 prints it."""
        by_rank = [[_StepTime(*step) for step in steps] for steps in self._comm.all_gather_json(record.steps)]
        by_stage = [[by_rank[rank] for rank in team] for team in self.grid.teams("data", "model")]
        text = _verdict(by_stage, self.plan) if record.steps and self.plan else "The trace holds no training step."
        if self._comm.rank == 0:
            print(f"stagewise: {text}", flush=True)
        return text


def _verdict(by_stage: Sequence[Sequence[Sequence[_StepTime]]], plan: Plan) -> str:
    seconds = statistics.median(step.seconds for ranks in by_stage for steps in ranks for step in steps)
    busy = [max(statistics.median(step.busy for step in steps) for steps in ranks) for ranks in by_stage]
    idle, slowest = [max(1 - own / seconds, 0) for own in busy], busy.index(max(busy))
    rows = [["stage", "layers", "busy", "idle", *(["predicted busy", "predicted memory"] if plan.prediction else [])]]
    for stage, own in enumerate(busy):
        rows.append([str(stage), plan.layers_of(stage), format_seconds(own), f"{idle[stage]:.0%}"])
        if plan.prediction:
            rows[-1] += [
                format_seconds(plan.prediction.busy_seconds[stage]),
                format_bytes(plan.prediction.peak_bytes[stage]),
            ]
    predicted = format_seconds(plan.prediction.seconds) if plan.prediction else "nothing, since no layer was profiled"
    return (
        f"over {counted(len(by_stage[0][0]), 'step')}, the median took {format_seconds(seconds)}; predicted: "
        f"{predicted}.\nStage {slowest} is the slowest. The stages idle for {statistics.fmean(idle):.0%} of a step.\n"
        + format_table(rows)
    )


class Trace:
    """Afterwards, every rank has the `verdict`."""

    def __init__(self, tracer: Tracer, path: Path) -> None:
        self.verdict = ""
        self._tracer, self._path, self._comm = tracer, path, tracer.grid.comm
        self._record = _Record(MOST_SPANS)

    def __enter__(self) -> "Trace":
        with self._comm.call("trace"):
            with self._comm.propagate_errors("trace"):
                self._write("")  # a bad path is better found before the steps
            self._start = self._common_start()
        self._tracer.records.append(self._record)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._tracer.records.remove(self._record)
        if kind not in (None, EndOfData):  # the other ranks may not be here, so rank 0 writes its own part
            with contextlib.suppress(ConfigError):
                self._write(json.dumps({"traceEvents": list(self._events())}))
            return
        with self._comm.call("trace"):
            self._comm.check_same_call("the end of a trace")
            self.verdict = self._tracer.verdict(self._record)
            if self._record.room < 0 and self._comm.rank == 0:
                print(f"stagewise: the trace has only the steps that fit into {MOST_SPANS:,} spans a rank.", flush=True)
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
        """Now on rank 0, by this rank's clock. No rank leaves a collective before all have entered it."""
        own = []
        for _ in range(_CLOCK_ROUNDS):
            entered = time.perf_counter()
            self._comm.all_reduce(torch.zeros(1, device="cpu"))
            own.append((entered, time.perf_counter()))
        pairs = list(zip(own, self._comm.broadcast_json(own), strict=True))
        least, most = max(mine[0] - first[1] for mine, first in pairs), min(mine[1] - first[0] for mine, first in pairs)
        return pairs[0][1][0] + (0.0 if least <= 0 <= most else (least + most) / 2)  # ranks on one host share a clock

    def _events(self) -> Iterator[dict[str, Any]]:
        rank = self._comm.rank
        place = {"pid": rank, "tid": rank}
        yield {"ph": "M", "name": "process_name", **place, "args": {"name": self._comm.names[rank]}}
        for what, start, end in sorted(self._record.spans, key=lambda span: (span.start, -span.end)):
            event = {"ph": "X", **place, "ts": 1e6 * (start - self._start), "dur": 1e6 * (end - start)}
            if isinstance(what, Action):
                details = {"micro_batch": what.micro_batch, "chunk": what.chunk}
                yield event | {"name": f"{what.kind} {what.micro_batch}", "cat": str(what.kind), "args": details}
            else:
                yield event | {"name": str(what), "cat": "idle" if what is _WAITING else "step"}
