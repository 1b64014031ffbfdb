"""On GPUs: the plain loop's results, the random streams, the budget, and several ranks."""

import gc
import multiprocessing
import os
import sys

import pytest
import torch
from support.commands import stagewise
from support.dropout import train_with_dropout, train_with_masks
from support.plain import train_plainly
from support.training import MODES, assert_same, build, make_engine
from torch import nn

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


def train_under_autocast():
    case, batches = build("token_ids", 4)
    autocast = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
    engine = make_engine(case.layers, 1, case.loss_fn, MODES["non-reentrant"], config=autocast)
    engine.train_batch(iter(batches))

    def cast(function):
        return torch.autocast("cuda", torch.bfloat16)(function)

    layers = [layer.cuda() for layer in build("token_ids", 0)[0].layers]
    for layer in layers:
        layer.forward = cast(layer.forward)
    state, _ = train_plainly(layers, cast(case.loss_fn), [(x.cuda(), y.cuda()) for x, y in batches], 4)
    return engine.full_state_dict(), {name: tensor.cpu() for name, tensor in state.items()}


def test_autocast(on_gpu):
    assert_same(*on_gpu(train_under_autocast))


def peak_within(budget):
    layers = [nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range(6)]
    example = tuple(torch.randn(2, 8192, 512))
    engine = make_engine(layers, 1, nn.MSELoss(), {"memory_budget": budget}, {"example": example})
    gc.collect()
    others = torch.cuda.memory_allocated() - sum(parameter.nbytes for parameter in engine.module.parameters())
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        engine.train_batch(iter([example] * 4))
    return torch.cuda.max_memory_allocated() - others


def test_the_budget_holds_by_the_allocators_count(on_gpu):
    budget = 700 * 2**20
    assert on_gpu(peak_within, budget) <= 1.05 * budget < on_gpu(peak_within, 100 * budget)


RANK = """
import sys, torch, test_gpu
from support.dropout import train_with_dropout
test_gpu.be_deterministic()
pipeline = {"schedule": "zb-h1"} | test_gpu.MODES["non-reentrant"]
state = train_with_dropout(int(sys.argv[1]), pipeline, int(sys.argv[2]))[0]
if state is not None:
    torch.save(state, "state.pt")
"""


@pytest.mark.parametrize(("shared", "replicas"), [(True, 1), (True, 2), (False, 1), (False, 2)])
def test_several_ranks(on_gpu, tmp_path, shared, replicas):
    """On one card over gloo, and on all cards over NCCL."""
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))).split(",")
    stages = 2 if shared else min(len(cards) // replicas, 6)
    if not stages:
        pytest.skip("needs two GPUs")
    (tmp_path / "rank.py").write_text(RANK)
    variables = {
        "CUDA_VISIBLE_DEVICES": cards[0] if shared else ",".join(cards),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    code, out, err = stagewise(tmp_path, "run", "--ranks", stages * replicas, "rank.py", stages, replicas, **variables)
    assert code == 0, err
    assert f"on cuda with {'gloo' if shared else 'nccl'}" in out
    assert_same(torch.load(tmp_path / "state.pt"), on_gpu(train_with_dropout, 1, {})[0], rounding=replicas > 1)
