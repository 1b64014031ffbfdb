"""One stage on a GPU equals the plain loop on that GPU."""

import multiprocessing
import os

import pytest
import torch
from support.dropout import train_with_dropout, train_with_masks
from support.plain import train_plainly
from support.training import MODES, assert_same, build, make_engine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def be_deterministic():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)


@pytest.fixture(scope="module")
def on_gpu():
    """A process of its own, since the shared ranks see no GPU and a fork cannot use one."""
    with multiprocessing.get_context("spawn").Pool(1, be_deterministic) as pool:
        yield lambda function, *args: pool.apply_async(function, args).get(120)


def train_both_ways(name, pipeline):
    case, batches = build(name, 8)
    engine = make_engine(case.layers, 1, case.loss_fn, pipeline, config={"gradient_clipping": case.clipping})
    assert all(parameter.is_cuda for parameter in engine.module.parameters())
    data = iter(batches)
    for _ in range(2):
        engine.train_batch(data)

    case = build(name, 0)[0]
    layers = [layer.cuda() for layer in case.layers]
    batches = [(inputs.cuda(), labels.cuda()) for inputs, labels in batches]
    state, _ = train_plainly(layers, case.loss_fn, batches, 4, clipping=case.clipping)
    return engine.full_state_dict(), {name: tensor.cpu() for name, tensor in state.items()}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", ["token_ids", "adapters_on_frozen_embedding", "batch_norm", "gradient_clipping"])
def test_one_stage_equals_the_plain_loop(on_gpu, case, mode):
    assert_same(*on_gpu(train_both_ways, case, MODES[mode]))


@pytest.mark.parametrize("mode", MODES)
def test_dropout_draws_the_same_when_recomputed(on_gpu, mode):
    _, masks, _ = on_gpu(train_with_dropout, 1, {})
    assert not torch.equal(masks[0][0], masks[0][1])
    assert_same(on_gpu(train_with_dropout, 1, MODES[mode])[0], on_gpu(train_with_masks, masks, "cuda"))
