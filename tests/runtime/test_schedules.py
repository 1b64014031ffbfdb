"""Every schedule, and every plan that the planner makes, learns what the plain loop does."""

import pytest
import torch
import torch.nn.functional as F
from support.cases import CASES, Case
from support.ranks import on_ranks
from support.training import MODES, check_case, make_engine
from torch import nn

from stagewise.plan.schedules import SCHEDULES

SPLIT = ["zb-h1", "interleaved", "zb-v", "v-half", "dualpipev"]


def placed(schedule):
    return {"placement": SCHEDULES[schedule].placement}


@pytest.mark.parametrize("mode", ["off", "non-reentrant"])
@pytest.mark.parametrize("case", CASES)
def test_every_case_with_deferred_weight_gradients(case, mode):
    check_case(case, 2, MODES[mode] | {"schedule": "zb-v"}, placed("zb-v"))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("micro_batches", [1, 5, 9])
@pytest.mark.parametrize("schedule", SPLIT)
def test_any_count_of_micro_batches(schedule, micro_batches, mode):
    pipeline = MODES[mode] | {"schedule": schedule}
    check_case("large_activations", 3, pipeline, placed(schedule), micro_batches=micro_batches)


@pytest.mark.parametrize("schedule", ["interleaved", "zb-v", "v-half"])
@pytest.mark.parametrize("chunks", [1, 3])
def test_other_counts_of_chunks(schedule, chunks):
    check_case("batch_norm", 2, {"schedule": schedule}, placed(schedule) | {"chunks_per_stage": chunks})


@pytest.mark.parametrize("schedule", SPLIT)
def test_ties_and_replicas(schedule):
    check_case("tied_by_spec", 2, {"schedule": schedule}, placed(schedule), replicas=2)


class Awkward(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.linear, self.way = nn.Linear(8, 8), way
        if way == "parametrized":
            nn.utils.parametrizations.weight_norm(self.linear)
        if way == "hooked":
            self.linear.weight.register_hook(lambda gradient: 2 * gradient)

    def forward(self, x):
        if self.way == "autocast":
            with torch.autocast("cpu", torch.bfloat16):
                return self.linear(x).float().tanh()
        if self.way == "transposed":
            return self.linear(x.t().contiguous().t()).tanh()
        if self.way == "twice":
            return self.linear(self.linear(x).tanh()).tanh()
        if self.way == "also plain":
            return (self.linear(x) + x @ self.linear.weight).tanh()
        if self.way == "own checkpoint":
            return torch.utils.checkpoint.checkpoint(self.linear, x, use_reentrant=False).tanh()
        return self.linear(x).tanh()


class AwkwardCase:
    def __init__(self, way):
        self.way = way

    def __call__(self):
        def batch(index):
            return torch.randn(4, 8), torch.randn(4, 8)

        layers = [Awkward(self.way) for _ in range(4)]
        return Case(layers, batch, F.mse_loss, rounding=self.way in ("twice", "also plain"))


@pytest.mark.parametrize("mode", ["off", "non-reentrant"])
@pytest.mark.parametrize(
    "way", ["parametrized", "hooked", "autocast", "transposed", "twice", "also plain", "own checkpoint"]
)
def test_weights_that_are_awkward_to_defer(way, mode):
    check_case(AwkwardCase(way), 2, MODES[mode] | {"schedule": "zb-v"}, placed("zb-v"))


def count_forwards(schedule):
    layers, calls = [nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(4)], [0] * 4

    def count(index):
        calls[index] += 1

    for index, layer in enumerate(layers):
        layer.register_forward_pre_hook(lambda *_, index=index: count(index))
    engine = make_engine(layers, 2, F.mse_loss, MODES["non-reentrant"] | {"schedule": schedule}, placed(schedule))
    engine.train_batch(iter([(torch.randn(4, 8), torch.randn(4, 8))] * 4))
    return calls


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_recomputed_block_runs_twice(schedule):
    assert [sum(calls) for calls in zip(*on_ranks(2, count_forwards, schedule), strict=True)] == [2 * 4] * 4
