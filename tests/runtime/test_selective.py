"""Selective recomputation gives the plain loop's bits, whichever operators it keeps."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cases import CASES
from support.plain import sgd
from support.ranks import on_ranks
from support.training import assert_same, build, check_case, make_engine
from torch import nn

from stagewise.plan.actions import Block, Method
from stagewise.plan.layout import Layout
from stagewise.plan.plan import unmeasured_plan
from stagewise.profiling.selection import choose_selections, work_of
from stagewise.runtime.activations.tape import Tape

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def selective_plan(layers, keep, schedule="1f1b"):
    bounds = 0, (layers + 1) // 2, layers
    blocks = [
        tuple(Block(at, at + 1, Method.CHEAP, keep) for at in range(*part)) for part in itertools.pairwise(bounds)
    ]
    return unmeasured_plan(Layout(2), bounds, schedule, 4, blocks)


@pytest.mark.parametrize(("keep", "schedule"), [((), "1f1b"), (("addmm", "convolution", "add_"), "zb-h1")])
@pytest.mark.parametrize("case", CASES)
def test_every_case(case, keep, schedule):
    layers = len(build(case, 0)[0].layers)
    check_case(case, 2, {"plan": selective_plan(layers, keep, schedule)})


class Transformer(nn.Module):
    def __init__(self, width=16, dropout=0.0):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.up, self.down, self.dropout = nn.Linear(width, 4 * width), nn.Linear(4 * width, width), dropout

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.down(F.dropout(F.gelu(self.up(x)), self.dropout))


def taped(function, x, keep, parameters=()):
    tape = Tape(keep, parameters, [torch.default_generator])
    tape.work = lambda *call: work_of(x.device, *call)
    with tape.recording(), tape:
        output = function(x)
    tape.finish([output])
    return output, tape


def operators_in_backward(output):
    with torch.profiler.profile() as profile:
        output.sum().backward()
    return [event.name.removeprefix("aten::") for event in profile.events()]


@pytest.mark.parametrize("autocast", [False, True])
def test_kept_and_unneeded_results_are_not_recomputed(autocast):
    block, x = Transformer(), torch.randn(1, 8, 16)
    for keep, attentions in (((), 1), ((ATTENTION,), 0)):
        with torch.autocast("cpu", enabled=autocast):
            output, _ = taped(block, x, keep)
        names = operators_in_backward(output)
        assert names.count(ATTENTION) == attentions
        assert names.count("addmm") == 2  # nothing saves the last one's result


def test_attention_is_the_first_to_be_kept_at_long_lengths():
    block = Transformer()
    output, tape = taped(block, torch.randn(1, 1024, 16), (), block.parameters())
    selections = choose_selections(tape.saved_values())
    assert [key.partition("@")[0] for key in selections[0]] == [ATTENTION]
    assert all(set(smaller) < set(larger) for smaller, larger in itertools.pairwise(selections))
    assert output.requires_grad


def _write_into_a_slice(x, _):
    out = torch.empty_like(x)
    out[:, :2], out[:, 2:] = x[:, 2:].exp(), x[:, :2]
    return out


def _outside_torch(x, _):
    out = torch.empty(x.shape)
    out.numpy()[...] = x.detach().numpy() * 2  # as a custom kernel would
    return x * out


OPERATIONS = [
    lambda x, _: x.sin(),
    lambda x, y: x * y,
    lambda x, _: F.dropout(x, 0.5),
    lambda x, y: (x + y).relu_(),
    lambda x, y: (x * 1).mul_(y.detach()).add_(1),
    lambda x, y: (x @ y.t()).softmax(-1),
    lambda x, _: x.t()[torch.randperm(4)],
    lambda x, y: torch.where(y > 0, x, x[y > 0].sum()),
    lambda x, _: F.batch_norm(x, None, None, training=True),
    lambda x, _: x.to(torch.bfloat16).square().float(),
    _write_into_a_slice,
    _outside_torch,
]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    steps=st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 9)), min_size=1, max_size=8),
    keep=st.sets(st.sampled_from(["mul", "mul_", "add", "relu_", "mm", "bernoulli_", "copy_", "sin", "empty_like"])),
    is_early=st.booleans(),
)
def test_any_program(steps, keep, is_early):
    def function(x):
        values = [x]
        for operation, other in steps:
            values.append(operation(values[-1], values[other % len(values)]))
        return values[-1]

    gradients = []
    for is_taped in (False, True):
        torch.manual_seed(0)
        x = torch.randn(4, 4, requires_grad=True)
        output, tape = taped(function, x, keep) if is_taped else (function(x), None)
        after = torch.get_rng_state()
        if tape is not None and is_early:
            tape.recompute()
        output.backward(torch.arange(16.0).view(4, 4))
        assert torch.equal(after, torch.get_rng_state())
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients, rtol=0, atol=0, equal_nan=True)


def test_a_deep_block_does_not_overflow_the_stack():
    def function(x):
        for _ in range(3000):
            x = x + 0.001
        return x.sin()

    x = torch.zeros(2, requires_grad=True)
    taped(function, x, ())[0].sum().backward()
    assert x.grad.tolist() == pytest.approx([torch.tensor(3.0).cos().item()] * 2, abs=1e-3)


def _train(plan, config, module):
    torch.manual_seed(0)
    layers = [Transformer(dropout=0.2) for _ in range(4)]
    batches = [(torch.randn(2, 6, 16), torch.randn(2, 6, 16)) for _ in range(4)]
    pipeline = {"plan": plan or unmeasured_plan(Layout(2), (0, 2, 4), "1f1b", 4, [(), ()])}
    engine = make_engine(layers, 2, F.mse_loss, pipeline, module, config=config, optimizer=sgd)
    for _ in range(2):
        engine.train_batch(iter(batches))
    return engine.full_state_dict()


@pytest.mark.parametrize(
    ("ranks", "config", "module"),
    [
        (2, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, {}),
        (4, {}, {"shards": 2, "tensor_parallel": {"up": "colwise", "down": "rowwise"}}),
    ],
)
def test_dropout_under_autocast_and_tensor_parallelism(ranks, config, module):
    expected = on_ranks(ranks, _train, None, config, module)[0]
    assert_same(on_ranks(ranks, _train, selective_plan(4, (ATTENTION,)), config, module)[0], expected)


class _InPlaceKernel(nn.Module):
    """It modifies a tensor without torch's knowledge, which a tape cannot repeat."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 256), nn.Linear(256, 16)

    def forward(self, x):
        hidden = self.up(x)
        hidden.detach().numpy()[...] *= -1  # its norm stays
        return self.down(hidden.sin().tanh())


class _CallsCompiledCode(_InPlaceKernel):
    def forward(self, x):
        return self.down(torch.compile(torch.sin, backend="eager")(self.up(x)).tanh())


def _selections():
    example = torch.randn(1, 64, 16), torch.randn(1, 64, 16)
    module = {"partition_method": "auto", "example": example}
    layers = [Transformer(), _InPlaceKernel(), _CallsCompiledCode()]
    engine = make_engine(layers, 1, F.mse_loss, {"memory_budget": "64MiB"}, module)
    return [(layer.can_recompute, bool(layer.selections())) for layer in engine._parts.budget._measured.latest.layers]


def test_a_block_that_a_tape_cannot_repeat_is_recomputed_whole():
    assert on_ranks(1, _selections)[0] == [(True, True), (True, False), (True, False)]
