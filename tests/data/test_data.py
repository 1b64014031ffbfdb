"""How micro-batches reach the stages, and what happens when they run out."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.cases import ROWS, WIDTH, Dense, vectors
from support.plain import train_plainly
from support.ranks import on_ranks
from support.training import assert_same, build, held_state, make_engine, own_share
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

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


def train_with_labels_from(source):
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
    assert_same(*on_ranks(3, train_with_labels_from, source)[0])


def samples_seen(stages, samples, pipeline, config=None):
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


def samples_in_order(stages, replicas, *arguments):
    by_replica = on_ranks(stages * replicas, samples_seen, stages, *arguments)[-replicas:]
    return [batch for turn in zip(*by_replica, strict=True) for batch in turn]


@pytest.mark.parametrize("drop_last", [False, True])
def test_training_data_repeats_in_order(drop_last):
    epoch = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]][: 3 - drop_last]
    assert samples_in_order(1, 1, 10, {}, {"dataloader_drop_last": drop_last}) == (epoch * 6)[:12]


@pytest.mark.parametrize("pipeline", [{}, {"shuffle": True}, {"shuffle": True, "labels": "last_stage"}], ids=str)
@pytest.mark.parametrize(("stages", "replicas"), [(2, 1), (1, 2), (2, 2), (1, 4)])
def test_training_data_order_does_not_depend_on_the_number_of_replicas(stages, replicas, pipeline):
    assert samples_in_order(stages, replicas, 18, pipeline) == samples_in_order(1, 1, 18, pipeline)


def test_shuffling_gives_each_epoch_and_seed_its_own_order():
    epochs = []
    for seed in (1, 2):
        batches = samples_in_order(1, 1, 24, {"shuffle": True, "shuffle_seed": seed})
        samples = [sample for batch in batches for sample in batch]
        epochs += [samples[:24], samples[24:]]
    assert all(sorted(epoch) == list(range(24)) != epoch for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4


def test_a_repeating_loader_starts_again():
    loader = stagewise.RepeatingLoader([1, 2])
    assert [next(loader) for _ in range(5)] == [1, 2, 1, 2, 1]


class Rows(torch.utils.data.IterableDataset):
    """Shuffled by its epoch or, without `set_epoch`, by the generator that the engine seeds."""

    def __init__(self, by_epoch):
        self.epoch = 0
        if by_epoch:
            self.set_epoch = functools.partial(setattr, self, "epoch")

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.epoch) if hasattr(self, "set_epoch") else None
        return iter([(torch.ones(1), row) for row in torch.randperm(11, generator=generator).tolist()])


def rows_after_resuming(folder, data, sizes, shuffle=False):
    """Three steps of one micro-batch a replica with each size, each in a new engine."""
    seen = []

    def loss(output, labels):
        seen.append(labels.tolist())
        return output.mean()

    for size in sizes:
        config = {"train_micro_batch_size_per_gpu": size}
        options = {"micro_batches": 1, "config": config, "training_data": data()}
        engine = make_engine([nn.Linear(1, 1)], 1, loss, {"shuffle": shuffle}, **options)
        engine.load_checkpoint(folder)
        for _ in range(3):
            engine.train_batch()
        engine.save_checkpoint(folder)
    return seen


def listed_rows():
    return [(torch.ones(1), row) for row in range(11)]


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    ("data", "shuffle"),
    [
        (listed_rows, False),
        (listed_rows, True),
        (functools.partial(Rows, True), False),
        (functools.partial(Rows, False), False),
    ],
    ids=["list", "shuffled list", "stream with set_epoch", "stream that draws"],
)
def test_another_micro_batch_size_repeats_and_skips_no_row(tmp_path, data, shuffle, replicas):
    by_replica = on_ranks(replicas, rows_after_resuming, tmp_path, data, [1, 2, 4, 3, 5], shuffle)
    rows = [row for turn in zip(*by_replica, strict=True) for batch in turn for row in batch]
    passes = [rows[start : start + 11] for start in range(0, 33, 11)]
    assert all(sorted(each) == list(range(11)) for each in passes)
    assert len(set(map(tuple, passes))) == (1 if data is listed_rows and not shuffle else 3)


def test_a_repeating_loader_sets_the_sampler_epoch():
    def loader():
        return DataLoader(range(8), 8, sampler=DistributedSampler(range(8), num_replicas=1, rank=0))

    def order(epoch):
        (own := loader()).sampler.set_epoch(epoch)
        return next(iter(own)).tolist()

    repeating = stagewise.RepeatingLoader(loader())
    assert [next(repeating).tolist() for _ in range(3)] == [order(0), order(1), order(2)]
    repeating.loader.sampler.set_epoch(7)  # a script that keeps its own count
    assert [next(repeating).tolist() for _ in range(2)] == [order(7), order(8)]


class Resumable:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch])

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        assert state == {}


def test_a_repeating_loader_resumes_in_its_epoch():
    first, second = stagewise.RepeatingLoader(Resumable()), stagewise.RepeatingLoader(Resumable())
    assert [next(first) for _ in range(3)] == [0, 1, 2]
    second.load_state_dict(first.state_dict())
    assert [next(second) for _ in range(2)] == [2, 3]
