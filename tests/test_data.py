"""How micro-batches reach the stages, and what happens when they run out."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.cases import ROWS, WIDTH, Dense, vectors
from support.plain import train_plainly
from support.ranks import on_ranks
from support.training import assert_same, build, held_state, make_engine, own_share
from torch import nn

import stagewise


def train_with_a_gap(short_replica):
    """Two steps. Between them, unless `short_replica` is None, one that this replica's data cannot fill."""
    layers = [Dense(), nn.BatchNorm1d(WIDTH), nn.Dropout(), Dense(), nn.BatchNorm1d(WIDTH)]
    batches = [vectors(index) for index in range(16)]
    engine = make_engine(layers, 2, F.mse_loss)
    data = own_share(engine, batches)
    engine.train_batch(data)
    if short_replica is not None:
        with pytest.raises(stagewise.EndOfData) as caught:
            engine.train_batch(iter(batches[: 3 if engine.grid.get_data_parallel_id() == short_replica else 4]))
        assert isinstance(caught.value, StopIteration)
    engine.train_batch(data)
    assert engine.global_steps == 2
    return held_state(engine)


@pytest.mark.parametrize(("ranks", "short_replica"), [(2, 0), (4, 0), (4, 1)])
def test_the_end_of_data_reaches_every_rank_and_changes_nothing(ranks, short_replica):
    interrupted, whole = (on_ranks(ranks, train_with_a_gap, each) for each in (short_replica, None))
    for got, want in zip(interrupted, whole, strict=True):
        assert_same(got, want)


def refilling(batches):
    inputs, labels = vectors(0)
    for x, y in batches:
        yield inputs.copy_(x), labels.copy_(y)


def feed(source):
    case, batches = build("plain", 8)
    wrong = torch.zeros(ROWS, WIDTH)
    by_stage = {
        "first stage alone": [batches, None, None],
        "last stage's are ignored": [batches, None, [(x, wrong) for x, _ in batches]],
        "none on the first stage": [[(x, None) for x, _ in batches], None, [(None, y) for _, y in batches]],
        "last_stage": [[(x, wrong) for x, _ in batches], None, [(wrong, y) for _, y in batches]],
        "batch_fn": [[{"x": x, "y": y} for x, y in batches], None, None],
        "refilled tensors": [refilling(batches), None, None],
    }
    engine = make_engine(case.layers, 3, case.loss_fn, {"labels": source} if source == "last_stage" else {})
    if source == "batch_fn":
        engine.set_batch_fn(lambda item: (item["x"], item["y"]))
    own = by_stage[source][engine.stage_id]
    engine.set_dataiterator(own and iter(own))
    for _ in range(2):
        engine.train_batch()
    return engine.full_state_dict(), train_plainly(build("plain", 0)[0].layers, case.loss_fn, batches, 4)[0]


@pytest.mark.parametrize(
    "source",
    [
        "first stage alone",
        "last stage's are ignored",
        "none on the first stage",
        "last_stage",
        "batch_fn",
        "refilled tensors",
    ],
)
def test_the_loss_gets_the_right_labels(source):
    assert_same(*on_ranks(3, feed, source)[0])


def deal(stages, samples, pipeline, config=None):
    """The samples of each micro-batch that reached this rank's loss in three steps."""
    seen = []

    def loss(output, labels):
        assert torch.equal(output[0].long(), labels), "the inputs and the labels are out of step"
        seen.append(labels.tolist())
        return output[1].square().mean()

    layers = [Dense(lambda linear, x: (x[:, 0], linear(x))), lambda pair: pair]
    data = [(torch.full((WIDTH,), float(index)), index) for index in range(samples)]
    count = 4 * stages // dist.get_world_size()
    engine = make_engine(layers, stages, loss, pipeline, micro_batches=count, config=config, training_data=data)
    for _ in range(3):
        engine.train_batch()
    return seen


def dealt(stages, replicas, *arguments):
    hands = on_ranks(stages * replicas, deal, stages, *arguments)[-replicas:]
    return [batch for turn in zip(*hands, strict=True) for batch in turn]


@pytest.mark.parametrize("drop_last", [False, True])
def test_training_data_goes_round_in_order(drop_last):
    epoch = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]][: 3 - drop_last]
    assert dealt(1, 1, 10, {}, {"dataloader_drop_last": drop_last}) == (epoch * 6)[:12]


@pytest.mark.parametrize("pipeline", [{}, {"shuffle": True}, {"shuffle": True, "labels": "last_stage"}], ids=str)
@pytest.mark.parametrize(("stages", "replicas"), [(2, 1), (1, 2), (2, 2), (1, 4)])
def test_training_data_is_dealt_alike_to_any_number_of_replicas(stages, replicas, pipeline):
    assert dealt(stages, replicas, 18, pipeline) == dealt(1, 1, 18, pipeline)


def test_shuffling_gives_each_epoch_and_seed_its_own_order():
    epochs = []
    for seed in (1, 2):
        samples = [sample for batch in dealt(1, 1, 24, {"shuffle": True, "shuffle_seed": seed}) for sample in batch]
        epochs += [samples[:24], samples[24:]]
    assert all(sorted(epoch) == list(range(24)) != epoch for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4


def test_a_repeating_loader_starts_again():
    loader = stagewise.RepeatingLoader([1, 2])
    assert [next(loader) for _ in range(5)] == [1, 2, 1, 2, 1]
