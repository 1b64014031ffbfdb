"""`split` with `compute_loss` gives the plain loop's weights, for each kind of model and under each kind of plan."""

import collections
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.memory import peak_bytes
from support.modules import HAND_WRITTEN, MODELS, WIDTH, Block, Model, Net, regression, vectors
from support.ranks import on_ranks
from support.splitting import MICRO_BATCHES, build, compare, engine_of, train_plainly, trained
from support.training import MODES, assert_same
from torch import nn

import stagewise

UNIFORM = {"partition_method": "uniform"}
SEVERAL_ROUNDS = {"siamese", "own_teacher", "two_settings", "preference_loss", "continued_from_a_cache"}


@pytest.mark.parametrize(("stages", "mode"), [(2, "off"), (3, "non-reentrant")])
@pytest.mark.parametrize("name", MODELS)
def test_equals_the_plain_loop(name, stages, mode):
    for plan, share in on_ranks(stages, compare, name, stages, MODES[mode], UNIFORM):
        assert share < 1
        assert plan.layout.chunks_per_stage == (2 if name in SEVERAL_ROUNDS else 1)


@pytest.mark.parametrize("name", sorted(HAND_WRITTEN.keys() - SEVERAL_ROUNDS))
def test_several_chunks_with_deferred_weight_gradients(name):
    on_ranks(2, compare, name, 2, {"schedule": "zb-v"}, UNIFORM | {"placement": "v"})


def _calls_in_backward(name):
    """Return how often each block of the model runs during a backward pass."""
    model, compute_loss, batches = build(name)
    engine = engine_of(model, compute_loss, batches[0], 2, MODES["reentrant"], UNIFORM)
    calls = collections.Counter()

    def count(module, _args):
        calls[module] += torch._C._current_graph_task_id() != -1

    with nn.modules.module.register_module_forward_pre_hook(count):
        engine.train_batch(iter(batches))
    return calls.total()


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"state_in_an_object", "without_a_list"}))
def test_blocks_are_really_recomputed(name):
    assert sum(on_ranks(2, _calls_in_backward, name)) >= MICRO_BATCHES


def _wide():
    def block():
        return nn.Sequential(nn.Linear(WIDTH, 256), nn.GELU(), nn.Tanh(), nn.Linear(256, WIDTH))

    def body(net, x):
        skip = net.blocks[0](x)
        for block in net.blocks[1:]:
            x = block(x) + skip
        return x

    return Model(Net(body, block, 6), regression, lambda n: (torch.randn(256, WIDTH), torch.randn(256, WIDTH)))


def _wide_twice():
    return _wide()._replace(compute_loss=lambda model, batch: (model(batch[0]) * model(batch[1])).square().mean())


def _within_a_budget(factory):
    module = {"partition_method": "auto"}
    roomy, _ = compare(factory, 2, {"memory_budget": "1GiB"}, module)
    with pytest.raises(stagewise.ConfigError, match="The least that would fit") as refusal:
        trained(factory, 2, {"memory_budget": 1000}, module)
    budget = int(str(refusal.value).split("would fit is ")[1].split()[0])
    tight, share = compare(factory, 2, {"memory_budget": budget}, module)
    model, compute_loss, batches = build(factory)
    engine = engine_of(model, compute_loss, batches[0], 2, {"memory_budget": budget}, module)
    return roomy, tight, share, budget, peak_bytes(engine, iter(batches))


@pytest.mark.parametrize("factory", [_wide, _wide_twice])
def test_the_planner_splits_and_recomputes_within_a_budget(factory):
    for roomy, tight, share, budget, peak in on_ranks(2, _within_a_budget, factory, seconds=120):
        assert not any(action.blocks for program in roomy.programs for action in program)
        assert any(action.blocks for program in tight.programs for action in program)
        assert peak <= budget < 0.7 * max(roomy.prediction.peak_bytes)
        assert share < 1


@pytest.mark.parametrize("name", ["llava", "late_branch", "caches_and_buffers", "losses_in_a_list", "u_net"])
def test_profiling_leaves_no_trace(name):
    on_ranks(2, compare, name, 2, {"memory_budget": "64MiB"}, {"partition_method": "auto", "placement": "line"})


@pytest.mark.parametrize("name", ["gpt", "late_branch", "siamese", "tower_not_in_the_example"])
def test_replicas_with_zero(name):
    on_ranks(4, compare, name, 2, None, UNIFORM, {"zero_optimization": {"stage": 1}}, 2)


@pytest.mark.parametrize(
    ("name", "pipeline", "method"),
    [
        ("plain", {}, "uniform"),
        ("losses_in_a_list", MODES["non-reentrant"], "uniform"),
        ("siamese", {"memory_budget": "64MiB"}, "auto"),
    ],
)
def test_tensor_parallelism(name, pipeline, method):
    styles = {"stem": "colwise_gather", "head": "colwise_gather"}
    styles |= {"up": "colwise_gather"} if name == "losses_in_a_list" else {"up": "colwise", "blocks.*.down": "rowwise"}
    on_ranks(4, compare, name, 2, pipeline, {"shards": 2, "tensor_parallel": styles, "partition_method": method})


def _random_everywhere():
    def body(net, x):
        x = x + torch.randn(WIDTH)
        for block in net.blocks:
            if random.random() < 0.8 and torch.rand(()) < 0.8:
                x = F.dropout(block(block(x)), 0.1)
        return x

    def compute_loss(model, batch):
        return F.mse_loss(F.dropout(model(batch[0]), 0.1) + model(batch[0]), batch[1])

    return Model(Net(body, functools.partial(Block, 0.3), 5), compute_loss, vectors)


def _state(factory, stages, pipeline):
    engine, losses = trained(factory, stages, pipeline, UNIFORM)
    return engine.full_state_dict(), losses


def test_dropout_is_the_same_on_any_split():
    expected, losses = on_ranks(1, _state, _random_everywhere, 1, {})[0]
    for stages, mode in ((2, "off"), (3, "reentrant")):
        found, own = on_ranks(stages, _state, _random_everywhere, stages, MODES[mode])[0]
        assert_same(found, expected, rounding=True)
        assert own == pytest.approx(losses, rel=1e-6)


def _masks():
    masks = []

    def body(net, x):
        for block in (net.blocks[0], *net.blocks):
            x = block(x)
            masks.append(tuple(F.dropout(torch.ones(64)).tolist()))
        return x

    net = Net(body, functools.partial(Block, 0.5))
    engine = engine_of(net, regression, vectors(0), 1)
    for block in net.blocks:
        block.dropout.register_forward_hook(lambda *call: masks.append(tuple((call[2] == 0).flatten().tolist())))
    masks.clear()
    engine.train_batch(iter([vectors(0)] * MICRO_BATCHES))
    return masks


def test_every_call_has_its_own_random_numbers():
    masks = on_ranks(1, _masks)[0]
    assert len(set(masks)) == len(masks) == 10 * MICRO_BATCHES


def _graph(steps):
    def body(net, x):
        values = [x]
        for block, first, second, threshold in steps:
            result = net.blocks[block](values[first % len(values)])
            values.append(result * values[second % len(values)].tanh() if len(x) > threshold else result)
        return values[-1] + (values[len(values) // 2] if len(x) == 5 else 0)

    return Model(Net(body), regression, vectors)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    steps=st.lists(
        st.tuples(st.integers(0, 3), st.integers(-1, 5), st.integers(0, 5), st.integers(2, 5)), min_size=1, max_size=6
    ),
    mode=st.sampled_from(sorted(MODES)),
)
def test_any_graph_of_block_calls(steps, mode):
    on_ranks(2, compare, functools.partial(_graph, steps), 2, MODES[mode], UNIFORM | {"blocks": ["blocks"]})


def _half(name, config, dtype):
    engine, losses = trained(name, 2, MODES["non-reentrant"], UNIFORM, config)
    model, compute_loss, batches = build(name)
    with torch.autocast("cpu", torch.bfloat16):
        expected = [compute_loss(model, batch).item() for batch in batches[:MICRO_BATCHES]]
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert {parameter.dtype for parameter in engine.module.parameters()} == {dtype}
    assert losses[0] == pytest.approx(sum(expected) / MICRO_BATCHES, rel=2e-2 if dtype is torch.bfloat16 else 1e-5)
    assert losses[1] == pytest.approx(train_plainly(*build(name))[1], rel=3e-2)


@pytest.mark.parametrize("name", ["u_net", "llava"])
@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"bf16": {"enabled": True}}, torch.bfloat16),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, torch.float32),
    ],
)
def test_half_precision(name, config, dtype):
    on_ranks(2, _half, name, config, dtype)


def _reporting():
    def compute_loss(model, batch):
        stagewise.report("rows", len(batch[0]))
        stagewise.report("input", stagewise.Mean(batch[0].sum(), batch[0].numel()))
        loss = regression(model, batch)
        stagewise.report("target", batch[0][0, 0] + 0 * loss)
        return loss

    return MODELS["late_branch"]()._replace(compute_loss=compute_loss)


def _evaluate():
    model, compute_loss, batches = build(_reporting, MICRO_BATCHES)
    reference = build(_reporting)[0].eval()
    model.blocks[0].dropout.eval()
    engine = engine_of(model, compute_loss, batches[0], 3, None, UNIFORM)
    loss, output = engine.eval_batch(iter(batches), return_logits=True)
    assert float(loss) == pytest.approx(sum(regression(reference, each).item() for each in batches) / 3, rel=1e-6)
    inputs = torch.cat([batch[0] for batch in batches])
    first = sum(batch[0][0, 0].item() for batch in batches) / 3
    assert engine.metrics == pytest.approx({"rows": 4, "input": inputs.mean().item(), "target": first}, rel=1e-5)
    if engine.is_last_stage():
        torch.testing.assert_close(output, reference(batches[-1][0]))
    assert [part for part in model.modules() if not part.training] == [model.blocks[0].dropout]


def test_evaluation_and_metrics():
    on_ranks(3, _evaluate)


def _resume(name, folder, stages, saves):
    model, compute_loss, batches = build(name)
    engine = engine_of(model, compute_loss, batches[0], stages, None, UNIFORM)
    if saves:
        engine.train_batch(iter(batches))
        engine.save_checkpoint(folder)
    else:
        engine.load_checkpoint(folder)
    engine.train_batch(iter(batches[MICRO_BATCHES:]))
    return engine.full_state_dict()


@pytest.mark.parametrize("name", ["gpt", "caches_and_buffers", "tower_not_in_the_example", _random_everywhere])
def test_a_checkpoint_resumes_on_another_split(name, tmp_path):
    expected = on_ranks(2, _resume, name, tmp_path, 2, True)[0]
    assert_same(on_ranks(3, _resume, name, tmp_path, 3, False)[0], expected, rounding=True)


def _sent_shapes(name):
    model, compute_loss, batches = build(name)
    engine = engine_of(model, compute_loss, batches[0], 2, None, UNIFORM)
    p2p, shapes = engine._parts.executor.p2p, []
    put = p2p.put
    p2p.put = lambda key, flat: (shapes.append([(list(t.shape), t.dtype) for t in flat.tensors]), put(key, flat))
    engine.train_batch(iter(batches[1:]))
    return shapes[0], [parameter.untyped_storage().nbytes() for parameter in engine.module.parameters()], model


def _sent(name):
    shapes, _, model = _sent_shapes(name)
    with pytest.raises(stagewise.PipelineError, match="is held by another stage"):
        model.state_dict()
    with torch._C.DisableTorchFunctionSubclass():
        return shapes, sum(each.untyped_storage().nbytes() for each in model.parameters()) / sum(
            each.nbytes for each in model.parameters()
        )


def test_only_what_later_stages_need_is_sent_or_kept():
    (shapes, first), (_, second) = on_ranks(2, _sent, "llama")
    assert shapes == [([3, 7], torch.int64)] * 3 + [([3, 7, 16], torch.float32)]
    assert first + second < 1.01


def _compiled():
    model, compute_loss, batches = build("plain")
    split = stagewise.split(model, 2, example=batches[0], compute_loss=compute_loss)
    graphs = []
    split.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    config = {
        "train_batch_size": 3,
        "gradient_accumulation_steps": 3,
        "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
    }
    loss = stagewise.initialize(model=split, config=config)[0].train_batch(iter(batches))
    assert graphs
    assert float(loss) == pytest.approx(train_plainly(*build("plain"))[0], rel=1e-6)


def test_compiled_blocks():
    on_ranks(2, _compiled)
