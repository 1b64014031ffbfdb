"""Random layers draw the same on any split, and the user's own generators are left alone."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.cases import WIDTH, vectors
from support.dropout import CLIPPING, PER_STEP, STEPS, train_with_dropout, train_with_masks
from support.ranks import on_ranks
from support.training import MODES, assert_same, make_engine
from torch import nn

from stagewise import LayerSpec


@pytest.fixture(scope="module")
def masks():
    """By layer and micro-batch, from one stage without checkpointing."""
    return on_ranks(1, train_with_dropout, 1, {})[0][1]


@pytest.fixture(scope="module")
def want(masks):
    return on_ranks(1, train_with_masks, masks)[0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_dropout_and_clipping_give_identical_weights(want, stages, mode):
    state, _, norm = on_ranks(stages, train_with_dropout, stages, MODES[mode])[0]
    assert norm > CLIPPING
    assert_same(state, want)


def test_masks_differ_between_layers_micro_batches_and_steps(masks):
    distinct = {mask.numpy().tobytes() for layer in masks for mask in layer}
    assert len(distinct) == len(masks) * STEPS * PER_STEP


@pytest.mark.parametrize(("stages", "replicas"), [(1, 2), (2, 2), (1, 4)])
def test_replicas_draw_the_masks_of_their_places(want, stages, replicas):
    state, _, _ = on_ranks(stages * replicas, train_with_dropout, stages, MODES["reentrant"], replicas)[0]
    assert_same(state, want, rounding=True)


def noise(x):
    return x + torch.rand(()) + random.random() + np.random.rand()


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def train_noisily(stages, pipeline, seed=0):
    """The state, and the generators' next draws: after the engine has run, and if it had not."""
    data = [tuple(row[0] for row in vectors(index)) for index in range(32)]
    seed_all(seed)
    layers = [LayerSpec(nn.Linear, WIDTH, WIDTH), noise, nn.Dropout(), LayerSpec(nn.Linear, WIDTH, WIDTH), noise] * 2
    module = {"partition_method": "parameters"}
    engine = make_engine(layers, stages, F.mse_loss, pipeline | {"shuffle": True}, module, training_data=data)
    engine.train_batch()
    engine.eval_batch(engine.training_dataloader)
    after = noise(0)
    seed_all(seed)
    return engine.full_state_dict(), after, noise(0)


@pytest.mark.parametrize("mode", MODES)
def test_the_users_generators_are_left_as_they_were(mode):
    for _, after, untouched in on_ranks(2, train_noisily, 2, MODES[mode]):
        assert after == untouched


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_draws_from_python_and_numpy_are_the_same_on_any_split(use_reentrant):
    pipeline = {"activation_checkpoint_interval": 4, "use_reentrant": use_reentrant}
    assert_same(on_ranks(3, train_noisily, 3, pipeline)[0][0], on_ranks(1, train_noisily, 1, {})[0][0])


@pytest.mark.parametrize("seed", [1, 2**32])
def test_another_seed_gives_another_run(seed):
    one, other = (on_ranks(1, train_noisily, 1, {}, each)[0][0] for each in (0, seed))
    assert not any(torch.equal(one[name], other[name]) for name in one)
