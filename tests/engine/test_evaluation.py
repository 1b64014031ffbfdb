"""`eval_batch` and its options, against the model called plainly."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.cases import WIDTH, Dense, vectors
from support.ranks import on_ranks
from support.training import MODES, assert_same, held_state, make_engine, own_share
from torch import nn

from stagewise import ConfigError, EndOfData, Mean

LAYOUTS = pytest.mark.parametrize(("stages", "replicas"), [(1, 1), (3, 1), (2, 2)])


def model():
    return nn.Sequential(Dense(), nn.BatchNorm1d(WIDTH), nn.Dropout(), Dense(), nn.Dropout(), Dense())


def evaluate(stages, options, rows=(3,), loss_fn=F.mse_loss):
    """The result, whether this is the last stage, and the plain (output, labels) of all replicas and of this one."""
    layers = model()
    plain, engine = copy.deepcopy(layers).eval(), make_engine(layers, stages, loss_fn, MODES["reentrant"])
    replicas = engine.grid.get_data_parallel_world_size()
    count = options.get("num_micro_batches", 4) * replicas
    batches = [tuple(torch.randn(2, rows[index % len(rows)], WIDTH)) for index in range(count)]
    with torch.no_grad():
        everyone = [(plain(inputs), labels) for inputs, labels in batches]
    result = engine.eval_batch(own_share(engine, batches), **options)
    return result, engine.is_last_stage(), everyone, list(own_share(engine, everyone))


def losses(pairs):
    return torch.stack([F.mse_loss(*pair) for pair in pairs])


@LAYOUTS
@pytest.mark.parametrize("options", [{}, {"num_micro_batches": 1}, {"num_micro_batches": 9}], ids=str)
def test_every_rank_gets_the_mean_loss_for_any_sizes_and_count(stages, replicas, options):
    for loss, _, everyone, _ in on_ranks(stages * replicas, evaluate, stages, options, (1, 700, 5)):
        torch.testing.assert_close(loss, losses(everyone).mean())


def summed_error(output, labels):
    return Mean((output - labels).square().sum(), labels.numel())


@LAYOUTS
def test_a_mean_weighs_micro_batches_by_their_counts(stages, replicas):
    for loss, _, everyone, _ in on_ranks(stages * replicas, evaluate, stages, {}, (1, 9, 5), summed_error):
        torch.testing.assert_close(loss, F.mse_loss(*map(torch.cat, zip(*everyone, strict=True))))


@LAYOUTS
def test_return_logits_adds_the_last_output_on_the_last_stage(stages, replicas):
    for (loss, logits), is_last, everyone, own in on_ranks(
        stages * replicas, evaluate, stages, {"return_logits": True}
    ):
        torch.testing.assert_close(loss, losses(everyone).mean())
        assert torch.equal(logits, own[-1][0]) if is_last else logits is None


@LAYOUTS
def test_without_bcast_loss_only_the_last_stage_gets_it(stages, replicas):
    for loss, is_last, everyone, _ in on_ranks(stages * replicas, evaluate, stages, {"bcast_loss": False}):
        torch.testing.assert_close(loss, losses(everyone).mean() if is_last else None)


@LAYOUTS
@pytest.mark.parametrize("bcast_loss", [True, False])
def test_unreduced_losses_are_the_replicas_own(stages, replicas, bcast_loss):
    options = {"reduce_output": None, "bcast_loss": bcast_loss}
    for got, is_last, _, own in on_ranks(stages * replicas, evaluate, stages, options):
        assert torch.equal(torch.stack(got), losses(own)) if is_last or bcast_loss else got is None


@LAYOUTS
def test_without_compute_loss_the_outputs_are_averaged(stages, replicas):
    for got, is_last, everyone, _ in on_ranks(stages * replicas, evaluate, stages, {"compute_loss": False}):
        torch.testing.assert_close(got, torch.stack([output for output, _ in everyone]).mean(0) if is_last else None)


@LAYOUTS
def test_unreduced_outputs_may_differ_in_shape(stages, replicas):
    options = {"compute_loss": False, "reduce_output": None}
    for got, is_last, _, own in on_ranks(stages * replicas, evaluate, stages, options, (1, 2, 5)):
        torch.testing.assert_close(got, [output for output, _ in own] if is_last else None, rtol=0, atol=0)


def train(with_evaluations):
    layers, batches = model(), [vectors(index) for index in range(4)]
    layers[4].eval()
    engine = make_engine(layers, 2, F.mse_loss)
    for _ in range(2):
        if with_evaluations:
            engine.eval_batch(iter(batches))
            with pytest.raises(EndOfData):
                engine.eval_batch(iter(batches[:3]))
            with pytest.raises(ConfigError, match="reduce_output"):
                engine.eval_batch(iter(batches), reduce_output="sum")
            with pytest.raises(ConfigError, match="num_micro_batches"):
                engine.eval_batch(iter(batches), num_micro_batches=0)
        engine.train_batch(iter(batches))
    assert [layer.training for layer in layers] == [True] * 4 + [False, True]
    return held_state(engine)


def test_evaluations_leave_no_trace_on_training_even_when_refused():
    for got, want in zip(on_ranks(2, train, True), on_ranks(2, train, False), strict=True):
        assert_same(got, want)
