"""When a rank dies, freezes or is stuck, the others stop in time and name it."""

import os
import signal
import time

import pytest
import torch.distributed as dist
import torch.nn.functional as F
from support.cases import vectors
from support.faults import die, ending_a_frozen_rank, freeze
from support.ranks import on_fresh_ranks, on_ranks
from support.training import make_engine
from torch import nn

import stagewise


class Failing(nn.Linear):
    def __init__(self, act):
        super().__init__(8, 8)
        self.act, self.calls = act, 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 6 and self.act:
            self.act()
        return super().forward(x)


def sleep():
    time.sleep(3)


def train_with(victim, act, pipeline):
    with ending_a_frozen_rank(victim, act):
        layers = [Failing(act if stage == victim else None) for stage in range(3)]
        engine = make_engine(layers, 3, F.mse_loss, pipeline)
        for _ in range(3):
            engine.train_batch(map(vectors, range(4)))


@pytest.mark.parametrize("victim", [0, 1, 2])
@pytest.mark.parametrize(("act", "pipeline", "text"), [(die, {}, "died"), (freeze, {"timeout": 2}, "no sign of life")])
def test_the_survivors_name_the_rank(victim, act, pipeline, text):
    endings = on_fresh_ranks(3, train_with, victim, act, pipeline, seconds=30)
    del endings[victim]
    for ending in endings:
        assert ending.error.startswith(f"PipelineError: rank {victim} (stage {victim}, host ")
        assert text in ending.error


def test_a_slow_rank_is_not_a_dead_one():
    on_ranks(3, train_with, 1, sleep, {"timeout": 2})


def stuck_loader():
    def batches():
        yield vectors(0)
        time.sleep(600)

    make_engine([nn.Linear(8, 8), nn.Linear(8, 8)], 2, F.mse_loss, {"timeout": 2, "stall_timeout": 3}).train_batch(
        batches()
    )


def test_a_stuck_loader_is_shown_and_ended():
    stuck, other = on_fresh_ranks(2, stuck_loader, seconds=30)
    assert "time.sleep(600)" in stuck.output
    assert stuck.exit_code == 1
    assert "stall_timeout): rank 0 (stage 0" in other.error
    assert "the loader, for micro-batch 1" in other.error


def train_or_save(folder):
    engine = make_engine([nn.Linear(8, 8), nn.Linear(8, 8)], 2, F.mse_loss)
    with pytest.raises(stagewise.PipelineError, match=r"called train_batch, but rank 1 .* called save_checkpoint"):
        engine.save_checkpoint(folder) if dist.get_rank() else engine.train_batch(map(vectors, range(4)))


def test_one_rank_trains_and_one_saves(tmp_path):
    on_ranks(2, train_or_save, tmp_path)


def save_in_background(folder, act, waits):
    ids = [None] * 2
    dist.all_gather_object(ids, os.getpid())
    engine = make_engine([nn.Linear(8, 8), nn.Linear(8, 8)], 2, F.mse_loss, {"timeout": 2})
    if dist.get_rank() == 1:
        os.fsync = lambda _: act()
    engine.save_checkpoint(folder, background=True)
    try:
        if waits:
            engine.wait_for_checkpoint()
    finally:
        if act is freeze and dist.get_rank() == 0:
            os.kill(ids[1], signal.SIGKILL)


def fill_the_disk():
    raise OSError("No space left on device")


def test_a_rank_that_freezes_in_a_background_save_is_named(tmp_path):
    ending = on_fresh_ranks(2, save_in_background, tmp_path, freeze, True, seconds=30)[0]
    assert ending.error.startswith("PipelineError: rank 1 (stage 1")


def test_a_job_whose_last_save_fails_exits_with_an_error(tmp_path):
    for ending in on_fresh_ranks(2, save_in_background, tmp_path, fill_the_disk, False, seconds=30):
        assert (ending.error, ending.exit_code) == (None, 1)
        assert "No space left" in ending.output
