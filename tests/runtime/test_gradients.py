"""Between the last backward pass and the optimizer: clipping, absent gradients and `Mean` losses."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support.cases import ROWS, WIDTH, Case, Dense, dense, vectors
from support.plain import forward, sgd, whole_model
from support.ranks import on_ranks
from support.training import MODES, assert_same, build, check_case, held_state, make_engine, own_share
from torch import nn

from stagewise import Mean


def norms(stages):
    case, batches = build("plain", 4)
    for inputs, labels in batches:
        (case.loss_fn(forward(case.layers, inputs), labels) / 4).backward()
    want = nn.utils.clip_grad_norm_(whole_model(case.layers).parameters(), 0.05)
    engine = make_engine(build("plain", 0)[0].layers, stages, case.loss_fn, config={"gradient_clipping": 0.05})
    engine.train_batch(iter(batches))
    return engine.get_global_grad_norm(), float(want)


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_every_rank_clips_by_the_plain_loops_very_norm(stages):
    for got, want in on_ranks(stages, norms, stages):
        assert got == want > 0.05


@pytest.mark.parametrize(("stages", "replicas"), [(1, 2), (2, 2)])
def test_clipping_with_replicas(stages, replicas):
    check_case("gradient_clipping", stages, replicas=replicas)


class Routed(nn.Module):
    """Uses its expert only where the micro-batch asks for it, and its spare never."""

    def __init__(self):
        super().__init__()
        self.always, self.expert, self.spare = Dense(), Dense(), Dense()

    def forward(self, pair):
        x, asks = pair
        return self.expert(self.always(x)) if asks else self.always(x), asks


def routed(*asking):
    def batch(index):
        x, y = vectors(index)
        return (x, index in asking), y

    return Case([Routed() for _ in range(4)], batch, lambda pair, labels: F.mse_loss(pair[0], labels))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("asking", [0, 3, 13])
def test_a_gradient_that_one_replica_gets_in_one_step(asking, mode):
    check_case(functools.partial(routed, asking), 2, MODES[mode], replicas=2)


def without_gradient(pipeline):
    """The parts of the layers that had no gradient, at each optimizer step."""
    case, batches = build(functools.partial(routed, 3), 16)
    engine, seen = make_engine(case.layers, 2, case.loss_fn, pipeline), []
    engine.optimizer.register_step_pre_hook(
        lambda *_: seen.append({name.split(".")[1] for name, p in engine.module.named_parameters() if p.grad is None})
    )
    data = own_share(engine, batches)
    for _ in range(2):
        engine.train_batch(data)
    return seen


@pytest.mark.parametrize("mode", MODES)
def test_a_parameter_that_got_no_gradient_keeps_none(mode):
    assert on_ranks(4, without_gradient, MODES[mode]) == [[{"spare"}, {"spare", "expert"}]] * 4


def padded_loss(logits, labels):
    return Mean(F.cross_entropy(logits, labels, reduction="sum"), (labels >= 0).sum())


def padded_batch(index):
    """The first micro-batch is all padding, and the others count unequally."""
    labels = torch.randint(WIDTH, (ROWS,))
    labels[index * 3 % 5 :] = -100
    return torch.randn(ROWS, WIDTH), labels


def padded(clipping):
    return Case(dense(6), padded_batch, padded_loss, clipping, rounding=True)


@pytest.mark.parametrize("clipping", [0.0, 0.05])
@pytest.mark.parametrize(("stages", "replicas"), [(1, 1), (3, 1), (1, 3), (2, 2)])
def test_a_mean_is_taken_over_the_whole_step(stages, replicas, clipping):
    check_case(functools.partial(padded, clipping), stages, MODES["non-reentrant"], replicas=replicas)


def count_nothing():
    layers = [Dense(), nn.BatchNorm1d(WIDTH), Dense(), nn.BatchNorm1d(WIDTH)]
    halving = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    engine = make_engine(layers, 2, padded_loss, lr_scheduler=halving)
    engine.train_batch(map(padded_batch, range(4)))
    before = held_state(engine), engine.get_lr(), engine.global_steps
    loss = engine.train_batch(map(padded_batch, [0] * 4))
    return before, (held_state(engine), engine.get_lr(), engine.global_steps), float(loss)


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_step_that_counts_nothing_changes_nothing(ranks):
    for before, after, loss in on_ranks(ranks, count_nothing):
        assert_same(after[0], before[0])
        assert after[1:] == before[1:] == ([0.05], 1)
        assert loss == 0


def train_in_half_precision():
    layer = nn.Linear(1, 1, bias=False).half()
    nn.init.ones_(layer.weight)
    engine = make_engine([layer], 1, lambda out, _: Mean(out.float().sum(), len(out)), optimizer=sgd)
    engine.train_batch(iter([(torch.full((2000, 1), 16.0).half(), 0)] * 4))
    return engine.get_global_grad_norm()


def test_a_large_total_does_not_overflow_half_precision():
    assert on_ranks(1, train_in_half_precision) == [pytest.approx(16, rel=0.01)]
