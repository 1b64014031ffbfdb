"""What layers and the loss report is averaged over the step, and every rank gets it."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support.cases import ROWS, WIDTH, Dense
from support.ranks import on_ranks
from support.training import MODES, make_engine, own_share
from torch.utils.checkpoint import checkpoint

from stagewise import Mean, report


def run(pipeline, module=None):
    def first(linear, x):
        number = x[0, 0]
        report("number", number)
        report("weighted", Mean(number * number, number))
        if number == 3:
            report("rare", 7)
        report("shared", 1.0)
        return torch.tanh(linear(x))

    def loss(output, labels):
        report("shared", 4.0)
        return F.mse_loss(output, labels)

    engine = make_engine([Dense(first), Dense()], 2, loss, pipeline, module)
    per_step = 4 * engine.grid.get_data_parallel_world_size()
    batches = [(torch.full((ROWS, WIDTH), float(index)), torch.zeros(ROWS, WIDTH)) for index in range(3 * per_step)]
    data, seen = own_share(engine, batches), []
    for call in (engine.train_batch, engine.train_batch, engine.eval_batch):
        call(data)
        seen.append(dict(engine.metrics))
    return seen


def expected(per_step):
    for step in range(3):
        numbers = range(step * per_step, (step + 1) * per_step)
        # A layer and the loss both report "shared", so it would move if recomputation reported again.
        metrics = {"number": sum(numbers) / per_step, "weighted": sum(n * n for n in numbers) / sum(numbers)}
        yield pytest.approx(metrics | {"shared": 2.5} | ({"rare": 7} if 3 in numbers else {}))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("replicas", [1, 2])
def test_metrics_are_averaged_over_the_step_and_counted_once(replicas, mode):
    for seen in on_ranks(2 * replicas, run, MODES[mode]):
        assert seen == list(expected(4 * replicas))


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_function_does_not_double_them(use_reentrant):
    module = {"activation_checkpoint_func": functools.partial(checkpoint, use_reentrant=use_reentrant)}
    assert on_ranks(2, run, MODES["reentrant"], module)[0] == list(expected(4))


def test_a_layer_that_reports_also_runs_without_an_engine():
    assert report("anything", torch.ones(3)) is None
