"""A spec's weights depend on the seed and its place in the list, never on the rank that builds it."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.cases import VOCAB, WIDTH, Dense, next_token, token_loss
from support.plain import train_plainly
from support.ranks import on_ranks
from support.training import assert_same, held_state, make_engine, own_share
from torch import nn

from stagewise import LayerSpec, TiedLayerSpec


def first_weights(stages, module=None):
    torch.manual_seed(7 + dist.get_rank())
    engine = make_engine([LayerSpec(nn.Linear, WIDTH, WIDTH)] * 6, stages, F.mse_loss, module=module)
    return engine.full_state_dict(), held_state(engine)


@pytest.mark.parametrize(("ranks", "stages", "method"), [(2, 2, "uniform"), (3, 3, [1, 5]), (4, 2, "parameters")])
def test_weights_are_the_same_on_any_split(ranks, stages, method):
    want, _ = on_ranks(1, first_weights, 1)[0]
    assert len({tensor.numpy().tobytes() for tensor in want.values()}) == 12
    results = on_ranks(ranks, first_weights, stages, {"partition_method": method})
    assert_same(results[0][0], want)
    for _, held in results:
        assert_same(held, {name: want[name] for name in held})


def test_seed_layers_gives_deepspeeds_weights():
    want = nn.Sequential()
    for index in range(6):
        torch.manual_seed(99 + index)
        want.append(nn.Linear(WIDTH, WIDTH))
    assert_same(on_ranks(2, first_weights, 2, {"seed_layers": True, "base_seed": 99})[0][0], want.state_dict())


def specs_built(method):
    built = []

    class Noted(nn.Linear):
        def __init__(self, index):
            super().__init__(WIDTH, WIDTH)
            built.extend([] if self.weight.is_meta else [index])

    make_engine([LayerSpec(Noted, index) for index in range(6)], 3, F.mse_loss, module={"partition_method": method})
    return built


@pytest.mark.parametrize("method", ["uniform", "parameters", "type:Noted"])
def test_a_rank_builds_only_its_own_specs(method):
    assert on_ranks(3, specs_built, method) == [[0, 1], [2, 3], [4, 5]]


def modules_used():
    layers = [Dense() for _ in range(4)]
    return [layers.index(function) for function in make_engine(layers, 2, F.mse_loss).module.forward_funcs]


def test_a_built_module_is_not_copied():
    assert on_ranks(2, modules_used) == [[0, 1], [2, 3]]


def start_unequal():
    torch.manual_seed(dist.get_rank())
    shared = Dense()
    shared.register_buffer("table", torch.randn(3))
    return held_state(make_engine([shared, Dense(), Dense(), shared], 2, F.mse_loss))


def test_replicas_and_ties_start_equal_though_built_from_other_seeds():
    first, first_replica, last, last_replica = on_ranks(4, start_unequal)
    assert_same(first_replica, first)
    assert_same(last_replica, last)
    for name in ("linear.weight", "linear.bias", "table"):
        assert torch.equal(first[f"0.{name}"], last[f"3.{name}"])


def train_tied(stages, per_replica):
    """One table is read by the first, the middle and the last layer, the last being of another class."""
    table = TiedLayerSpec("table", nn.Embedding, VOCAB, WIDTH)
    mix = TiedLayerSpec("table", nn.Embedding, VOCAB, WIDTH, forward_fn=lambda table, x: x * table.weight[0])
    layers = [table, LayerSpec(Dense), mix, TiedLayerSpec("table", nn.Linear, WIDTH, VOCAB)]
    engine = make_engine(layers, stages, token_loss, micro_batches=per_replica, config={"gradient_clipping": 0.05})
    start, batches = engine.full_state_dict(), [next_token(index) for index in range(8)]
    data = own_share(engine, batches)
    for _ in range(2):
        engine.train_batch(data)
    state = engine.full_state_dict()
    if state is None:
        return None

    class Mix(nn.Embedding):
        def forward(self, x):
            return x * self.weight[0]

    model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), Dense(), Mix(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB))
    model[2].weight = model[3].weight = model[0].weight
    model.load_state_dict(start)
    return state, train_plainly(model, token_loss, batches, 4, clipping=0.05)[0]


@pytest.mark.parametrize(("stages", "replicas"), [(1, 1), (2, 1), (3, 1), (4, 1), (2, 2), (3, 2)])
def test_tied_specs_train_as_one_weight_that_is_clipped_once(stages, replicas):
    got, want = on_ranks(stages * replicas, train_tied, stages, 4 // replicas)[0]
    assert_same(got, want, rounding=True)
    assert torch.equal(got["0.weight"], got["2.weight"])
    assert torch.equal(got["0.weight"], got["3.weight"])
