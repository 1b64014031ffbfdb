"""Stages, replicas and shards, with or without ZeRO, learn what the plain loop does."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cases import ROWS, Case, vectors
from support.plain import train_plainly
from support.ranks import on_fresh_ranks, on_ranks
from support.sharded import STYLES, Gated, Mlp, language_model
from support.training import MODES, assert_same, build, check_case, make_engine, own_share
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import stagewise
from stagewise.optim.owners import balance

ZERO = {"zero_optimization": {"stage": 1}}


def train_sharded(stages, shards, pipeline, module, config):
    torch.manual_seed(0)
    places = 4 * dist.get_world_size() // stages // shards
    case, batches = build(language_model, 3 * places)
    module = {"shards": shards, "tensor_parallel": STYLES, "example": batches[0]} | module
    engine = make_engine(
        case.layers, stages, case.loss_fn, pipeline, module, config={"gradient_clipping": 0.5} | config
    )
    data = own_share(engine, batches)
    losses = [float(engine.train_batch(data)) for _ in range(3)]
    assert engine.get_global_grad_norm() > 0.5  # so the clipping counts
    if (got := engine.full_state_dict()) is not None:
        want, want_losses = train_plainly(
            build(language_model, 0)[0].layers, case.loss_fn, batches, places, clipping=0.5
        )
        assert_same(got, want, rounding=True)
        assert losses == pytest.approx(want_losses, rel=1e-5)


@pytest.mark.parametrize(("stages", "replicas", "shards"), [(2, 2, 2), (2, 2, 1), (2, 1, 2), (1, 2, 2)])
def test_all_axes_with_zero_clipping_and_checkpointing(stages, replicas, shards):
    on_ranks(stages * replicas * shards, train_sharded, stages, shards, MODES["non-reentrant"], {}, ZERO, seconds=180)


@pytest.mark.parametrize(
    ("pipeline", "module"),
    [
        (MODES["reentrant"], {}),
        ({"schedule": "zb-v"}, {"placement": "v"}),
        ({"memory_budget": "1GiB"}, {}),
        ({"memory_budget": "1GiB"}, {"partition_method": "auto"}),
        ({}, {"tensor_parallel": {"u?": ColwiseParallel(), "*own": RowwiseParallel()}}),
    ],
    ids=["reentrant", "zb-v", "budget", "auto", "style objects"],
)
def test_shards_under_any_plan(pipeline, module):
    on_ranks(4, train_sharded, 2, 2, pipeline, module, {}, seconds=120)


def self_sharded(layers, stages, pipeline=None, config=None):
    grid = stagewise.PipelineParallelGrid(stagewise.PipeModelDataParallelTopology(stages, 2, 1))
    for layer in layers:
        layer.shard(grid.get_slice_parallel_group())
    return grid, make_engine(layers, stages, F.mse_loss, pipeline, {"shards": 2}, config=config)


def gated_model():
    return Case([Gated() for _ in range(4)])


def train_megatron_style():
    case, batches = build(gated_model, 8)
    _grid, engine = self_sharded(case.layers, 2, MODES["non-reentrant"], {"gradient_clipping": 0.1})
    data = iter(batches)
    for _ in range(2):
        engine.train_batch(data)
    if (got := engine.full_state_dict()) is not None:
        want = train_plainly(build(gated_model, 0)[0].layers, F.mse_loss, batches, 4, clipping=0.1)[0]
        assert_same(got, want, rounding=True)


def test_layers_that_shard_themselves():
    on_ranks(4, train_megatron_style)


def masks_of_dropout(kind, mode):
    layer, masks = kind(0.5), {"inner": [], "outer": []}
    for name, found in masks.items():
        getattr(layer, name).register_forward_hook(lambda _, __, out, found=found: found.append(out.detach() == 0))
    if kind is Gated:
        _grid, engine = self_sharded([layer], 1, MODES[mode])
    else:
        styles = {"up": "colwise", "down": "rowwise"}
        engine = make_engine([layer], 1, F.mse_loss, MODES[mode], {"shards": 2, "tensor_parallel": styles})
    for _ in range(3):
        engine.train_batch(map(vectors, range(4)))
    return masks, engine.full_state_dict()


@pytest.mark.parametrize("kind", [Mlp, Gated])
def test_dropout_agrees_on_replicated_values_and_differs_between_shards(kind):
    (first, weights), (second, _) = on_ranks(2, masks_of_dropout, kind, "off")
    assert len(first["outer"]) == len(first["inner"]) == 12
    assert all(map(torch.equal, first["outer"], second["outer"]))
    assert not any(map(torch.equal, first["inner"], second["inner"]))
    assert_same(on_ranks(2, masks_of_dropout, kind, "non-reentrant")[0][1], weights)


class HeadNorm(Mlp):
    """One weight serves all heads, of which each shard has its own."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Unflatten(-1, (-1, 4)), nn.LayerNorm(4), nn.Flatten(-2))


def head_norm_model():
    return Case([HeadNorm()])


def train_head_norm(styles):
    case, batches = build(head_norm_model, 4)
    styles = {"up": "colwise", "down": "rowwise"} | styles
    engine = make_engine(case.layers, 1, F.mse_loss, None, {"shards": 2, "tensor_parallel": styles})
    engine.train_batch(iter(batches))
    if (got := engine.full_state_dict()) is not None:
        assert_same(got, train_plainly(build(head_norm_model, 0)[0].layers, F.mse_loss, batches, 4)[0], rounding=True)


def test_a_replicated_weight_on_sharded_values_is_summed_or_rejected():
    on_ranks(2, train_head_norm, {"inner": "partial"})
    assert all(
        "'inner.1." in rank.error and '"partial"' in rank.error for rank in on_fresh_ranks(2, train_head_norm, {})
    )


def config_error(styles, arguments):
    with pytest.raises(stagewise.ConfigError) as error:
        make_engine(language_model().layers, 2, F.mse_loss, None, {"shards": 2, "tensor_parallel": styles}, **arguments)
    return str(error.value)


@pytest.mark.parametrize(
    ("styles", "arguments", "text"),
    [
        ({"dwn": "rowwise"}, {}, "Did you mean 'down'"),
        ({"up": "columnwise"}, {}, "Did you mean 'colwise'"),
        ({"head": "colwise"}, {}, "11 features"),
        ({"table": "rowwise"}, {}, "sharded differently"),
        (STYLES, {"optimizer": torch.optim.Adafactor}, "whole matrices"),
    ],
)
def test_invalid_tensor_parallel_settings(styles, arguments, text):
    assert all(text in error for error in on_ranks(4, config_error, styles, arguments))


@pytest.mark.parametrize("case", ["tied_by_spec", "adapters_on_frozen_embedding", "gradient_cut_off_midway"])
@pytest.mark.parametrize(("stages", "replicas"), [(1, 3), (2, 2)])
def test_zero(case, stages, replicas):
    check_case(case, stages, replicas=replicas, config=ZERO)


def optimizer_bytes(config):
    layers, options = [nn.Linear(8, 8) for _ in range(6)], {"config": config, "optimizer": torch.optim.Adam}
    engine = make_engine(layers, 1, lambda out, labels: F.mse_loss(out.float(), labels), **options)
    engine.train_batch(map(vectors, range(4)))
    state = [value for each in engine.optimizer.state.values() for value in each.values() if value.dim()]
    own = set(engine.module.parameters())
    return sum(
        tensor.nbytes for tensor in state + [p for p in engine.optimizer.param_groups[0]["params"] if p not in own]
    )


@pytest.mark.parametrize(("config", "each"), [({}, 8), ({"bf16": {"enabled": True}}, 12)])
def test_zero_halves_the_optimizer_bytes(config, each):
    assert on_ranks(2, optimizer_bytes, config) == [6 * 72 * each] * 2
    assert on_ranks(2, optimizer_bytes, config | ZERO) == [3 * 72 * each] * 2


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=30), st.integers(1, 5))
def test_no_replica_is_ahead_by_more_than_one_parameter(sizes, replicas):
    owners = balance(sizes, replicas)
    loads = [sum(itertools.compress(sizes, [owner == rank for owner in owners])) for rank in range(replicas)]
    assert max(loads) - min(loads) <= max(sizes)


def test_owner_assignment_finds_the_even_split_that_a_greedy_one_misses():
    owners = balance([3, 3, 2, 2, 2], 2)
    assert owners[0] == owners[1] != owners[2] == owners[3] == owners[4]


def order_of_events():
    """Each layer fills a bucket."""
    layers, events = [nn.Linear(2048, 2048, bias=False) for _ in range(3)], []
    layers[0].weight.register_hook(lambda _: events.append("first layer"))
    engine, all_reduce = make_engine(layers, 1, F.mse_loss, micro_batches=2), dist.all_reduce

    def watched(tensor, *args, **kwargs):
        events.extend(["sum"] * (tensor.numel() == 2048**2))
        return all_reduce(tensor, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", watched)
        engine.train_batch(iter([tuple(torch.randn(2, 1, 2048))] * 2))
    return events


def test_all_reduce_overlaps_the_backward_pass():
    assert on_ranks(2, order_of_events) == [["first layer", "sum", "sum", "first layer", "sum"]] * 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", ["tied_by_sharing_a_module", "gradient_cut_off_midway"])
def test_gradients_that_come_twice_or_never(case, mode):
    check_case(case, 1, MODES[mode] | {"schedule": "zb-v"}, {"placement": "v"}, replicas=2)


def elements_summed(schedule):
    engine = make_engine([nn.Linear(64, 64, bias=False) for _ in range(2)], 2, F.mse_loss, {"schedule": schedule})
    sizes, all_reduce = [], dist.all_reduce

    def watched(tensor, *args, **kwargs):
        sizes.append(tensor.numel())
        return all_reduce(tensor, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", watched)
        engine.train_batch(iter([tuple(torch.randn(2, 4, 64))] * 4))
    return sum(size for size in sizes if size >= 64**2)


def test_a_deferred_gradient_is_summed_once():
    assert on_ranks(4, elements_summed, "zb-h1") == [64**2] * 4


class Offset(nn.Module):
    """Autograd adopts the incoming gradient as this weight's, which is alone in its bucket for its dtype."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.randn(ROWS * 8, dtype=torch.float64))

    def forward(self, x):
        return (x.double() + self.offset.view(ROWS, 8)).float()


def offset_model():
    return Case([nn.Linear(8, 8), Offset()])


def test_an_early_all_reduce_leaves_a_gradient_in_use_unchanged():
    check_case(offset_model, 1, replicas=2, micro_batches=1)


def dtypes_stepped():
    case, batches = build(language_model, 4)
    module = {"shards": 2, "tensor_parallel": STYLES}
    engine = make_engine(case.layers, 1, case.loss_fn, None, module, config={"bf16": {"enabled": True}})
    engine.train_batch(iter(batches))
    return {p.dtype for p in engine.optimizer.param_groups[0]["params"]}, {p.dtype for p in engine.module.parameters()}


def test_shards_in_half_precision_have_fp32_masters():
    assert on_ranks(2, dtypes_stepped) == [({torch.float32}, {torch.bfloat16})] * 2
