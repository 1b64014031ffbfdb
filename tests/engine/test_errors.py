"""A failure on one rank ends every rank, and each of them says where it began."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.cases import ROWS, WIDTH, Dense, dense, vectors
from support.ranks import on_fresh_ranks, on_ranks
from support.training import MODES, make_engine

from stagewise import ConfigError, PipelineError


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise ValueError("out of luck")


def fail(where, stages, culprit, pipeline):
    """Fail at micro-batch 2, on the rank `culprit`: in layer 3, the loss or the loader."""

    def strikes(place, number):
        return where == place and number == 2 and dist.get_rank() == culprit

    def layer(linear, pair):
        x, number = pair
        if strikes("forward", number):
            raise ValueError("out of luck")
        if strikes("killed", number):
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.tanh(FailsInBackward.apply(linear(x)) if strikes("backward", number) else linear(x)), number

    def loss(pair, labels):
        if strikes("loss", pair[1]):
            raise ValueError("out of luck")
        return F.mse_loss(pair[0], labels)

    def loader():
        for number in range(4):
            if strikes("loader", number):
                raise ValueError("out of luck")
            yield (torch.randn(ROWS, WIDTH), number), torch.randn(ROWS, WIDTH)

    layers = dense(6, lambda linear, pair: (linear(pair[0]), pair[1]))
    layers[3] = Dense(layer)
    make_engine(layers, stages, loss, pipeline).train_batch(loader())


def assert_all_say(endings, *parts):
    for ending in endings:
        assert ending.exit_code == 1
        assert ending.error.startswith("PipelineError"), ending.error
        for part in parts:
            assert part in ending.error


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_exception_in_a_layer(where, mode):
    endings = on_fresh_ranks(3, fail, where, 3, 1, MODES[mode])
    assert_all_say(endings, "rank 1 ", "layer 3 (Dense)", where, "micro-batch 2", "ValueError: out of luck")


@pytest.mark.parametrize(("ranks", "stages", "culprit"), [(1, 1, 0), (3, 3, 2), (4, 2, 3)])
def test_an_exception_in_the_loss(ranks, stages, culprit):
    endings = on_fresh_ranks(ranks, fail, "loss", stages, culprit, {})
    assert_all_say(endings, f"rank {culprit} ", "the loss", "micro-batch 2", "ValueError: out of luck")


@pytest.mark.parametrize(
    ("ranks", "stages", "culprit", "pipeline"), [(3, 3, 0, {}), (4, 2, 1, {}), (2, 2, 1, {"labels": "last_stage"})]
)
def test_an_exception_in_the_loader(ranks, stages, culprit, pipeline):
    endings = on_fresh_ranks(ranks, fail, "loader", stages, culprit, pipeline)
    assert_all_say(endings, f"rank {culprit} ", "the loader", "micro-batch 2", "ValueError: out of luck")


def test_a_rank_that_is_killed():
    first, killed, last = on_fresh_ranks(3, fail, "killed", 3, 1, {})
    assert killed.exit_code == -signal.SIGKILL
    assert_all_say([first, last], "rank 1 ", "died")


def disagree(odd):
    """Rank 1 alone gets the arguments `odd`. Afterwards the ranks must still be in step."""
    usual = {"layers": dense(4), "stages": 2, "loss_fn": F.mse_loss}
    with pytest.raises(ConfigError) as caught:
        make_engine(**usual | (odd if dist.get_rank() == 1 else {}))
    assert make_engine(**usual).train_batch(map(vectors, range(4))) > 0
    return str(caught.value)


@pytest.mark.parametrize(
    ("odd", "parts"),
    [
        ({"layers": [torch.sin] * 5}, ["number of layers", "rank 0 has 4", "rank 1 has 5"]),
        ({"config": {"gradient_clipping": 0.5}}, ["'gradient_clipping'", "rank 0 has 0", "rank 1 has 0.5"]),
        ({"pipeline": {"use_reentrant": False}}, ["'pipeline.use_reentrant'", "rank 1 has false"]),
        ({"micro_batches": 3}, ["'gradient_accumulation_steps'", "rank 1 has 3"]),
        ({"module": {"partition_method": [1]}}, ["split points", "rank 1 has [1]"]),
        ({"pipeline": {"use_rentrant": False}}, ["rank 1 ", "use_reentrant"]),
    ],
)
def test_ranks_that_disagree_are_told_at_start_up(odd, parts):
    for text in on_ranks(2, disagree, odd):
        for part in parts:
            assert part in text


def make_different_calls():
    engine = make_engine(dense(2), 2, F.mse_loss)
    with pytest.raises(PipelineError) as caught:
        engine.full_state_dict() if dist.get_rank() else engine.train_batch(map(vectors, range(4)))
    return str(caught.value)


def test_ranks_that_make_different_calls_are_told():
    for text in on_ranks(2, make_different_calls):
        assert "called train_batch" in text
        assert "called full_state_dict" in text
