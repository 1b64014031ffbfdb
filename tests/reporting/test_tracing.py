"""Traces, the breakdown of the wall clock, labels in torch's profiler, and TensorBoard's files."""

import contextlib
import io
import json
import time

import pytest
import torch
import torch.nn.functional as F
from support.cases import vectors
from support.ranks import on_ranks
from support.training import make_engine
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import stagewise


def slow(value):
    time.sleep(0.02)
    return value


def engine_with(**config):
    pipeline = {"memory_budget": "1GiB", "schedule": "1f1b"}
    layers = [nn.Linear(8, 8), nn.Linear(8, 8), slow]
    return make_engine(layers, 2, F.mse_loss, pipeline, {"example": vectors(0)}, config=config)


def trace_to_the_end(path, offset):
    engine, data, clock = engine_with(), map(vectors, range(13)), time.perf_counter
    engine.train_batch(data)
    with pytest.raises(stagewise.ConfigError, match="cannot be written"), engine.trace(path.parent):
        pass
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: clock() + offset * engine.global_rank)
        with contextlib.suppress(stagewise.EndOfData), engine.trace(path) as trace:
            while True:
                engine.train_batch(data)
    return trace.verdict


@pytest.mark.parametrize("offset", [0, 1000], ids=["one clock", "two clocks"])
def test_a_trace_has_all_ranks_on_one_clock(tmp_path, offset):
    verdicts = on_ranks(2, trace_to_the_end, tmp_path / "trace.json", offset)
    assert verdicts[0] == verdicts[1]
    assert all(words in verdicts[0] for words in ("over 2 steps", "Stage 1 is the slowest", "predicted busy"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ends = {
        (rank, kind): [each["ts"] + each["dur"] for each in events if (each["pid"], each.get("cat")) == (rank, kind)]
        for rank in range(2)
        for kind in ("forward", "backward")
    }
    assert set(map(len, ends.values())) == {8}
    assert all(map(float.__lt__, ends[0, "forward"], ends[1, "forward"]))
    assert all(map(float.__lt__, ends[1, "forward"], [end + 10_000 for end in ends[0, "backward"]]))


def train_and_watch(folder):
    board = {"enabled": True, "output_path": str(folder), "job_name": "job"}
    engine = engine_with(wall_clock_breakdown=True, steps_per_print=2, tensorboard=board)
    with contextlib.redirect_stdout(io.StringIO()) as out, torch.profiler.profile() as profile:
        losses = [float(engine.train_batch(map(vectors, range(4)))) for _ in range(4)]
    return out.getvalue(), {event.name for event in profile.events()}, losses


def test_the_breakdown_the_labels_and_tensorboard(tmp_path):
    (out, labels, losses), (silence, _, _) = on_ranks(2, train_and_watch, tmp_path)
    assert (out.count("Stage 1 is the slowest"), silence) == (2, "")
    assert "stagewise: backward of micro-batch 3, chunk 0" in labels
    logged = EventAccumulator(str(tmp_path / "job")).Reload().Scalars("Train/Samples/train_loss")
    assert [(event.step, event.value) for event in logged] == list(zip(range(16, 80, 16), losses, strict=True))
