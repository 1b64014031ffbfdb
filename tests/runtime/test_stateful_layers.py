"""Layers that keep state or have side effects learn what they do in a plain loop, or are named in a warning."""

import functools
import random
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.plain import train_plainly
from support.ranks import on_ranks
from support.training import MODES, assert_same, make_engine
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def batches():
    generator = torch.Generator().manual_seed(1)
    return [tuple(torch.randn(2, rows, 8, generator=generator)) for rows in (5, 3, 4, 3, 5, 3, 2, 5)]


def train(make, pipeline, loss_fn=F.mse_loss):
    """The pipeline's weights, the plain loop's, and this rank's warnings."""

    def build():
        torch.manual_seed(0)
        return [nn.Linear(8, 8), make(), nn.Linear(8, 8), nn.Linear(8, 8)]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine = make_engine(build(), 2, loss_fn, pipeline | {"schedule": "gpipe"}, {"example": batches()[0]})
        data = iter(batches())
        for _ in range(2):
            engine.train_batch(data)
    got, said = engine.full_state_dict(), [str(each.message) for each in caught]
    return got, train_plainly(build(), loss_fn, batches(), 4)[0], said


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.numpy, self.python = np.random.default_rng(0), random.Random(0)
        self.helper = types.SimpleNamespace(legacy=np.random.RandomState(0))
        self.listed = [torch.Generator().manual_seed(0)]

    def forward(self, x):
        noise = self.numpy.random() + self.python.random() + self.helper.legacy.rand()
        return (super().forward(x) * (noise + torch.rand((), generator=self.listed[0]))).tanh()


def noisy_function():
    generator = np.random.default_rng(0)
    return lambda x: (x * generator.random()).tanh()


class SafeNorm(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.norm, self.use = nn.BatchNorm1d(8), use

    def forward(self, x):
        if self.use == "small batches":
            return self.norm.train(len(x) > 3)(x)
        x = self.norm(x)
        if self.use == "functional":
            return F.batch_norm(x, self.norm.running_mean, self.norm.running_var, self.norm.weight)
        return x * self.norm.running_var


class Clamped(nn.Linear):
    """Its write changes nothing after a step's first pass."""

    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        self.weight.data.clamp_(-0.2, 0.2)
        self.last_output = super().forward(x)  # for logging: the loss does not read it
        return self.last_output


EXACT = {"generators": Noisy, "a closure's generator": noisy_function, "clamped weights": Clamped}
EXACT |= {use: functools.partial(SafeNorm, use) for use in ("small batches", "functional", "product")}
PIPELINES = {"profiled": {"memory_budget": "1GiB"}, "recomputed": MODES["non-reentrant"]}


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("kind", EXACT)
def test_state_is_as_in_a_plain_loop(kind, pipeline):
    got, want, said = on_ranks(2, train, EXACT[kind], PIPELINES[pipeline])[0]
    assert_same(got, want)
    assert not said


class Shrinking(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        self.weight.data.mul_(0.9)
        return super().forward(x)


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8), requires_grad=False)

    def forward(self, x):
        self.weight.data = self.weight.lerp(x.detach().mean(0), 0.1)
        return x * self.weight


def constrained_by_a_hook():
    def shrink(module, _inputs):
        module.weight.data *= 0.9

    (layer := nn.Linear(8, 8)).register_forward_pre_hook(shrink)
    return layer


@pytest.mark.parametrize("make", [Shrinking, Codebook, constrained_by_a_hook])
def test_a_weight_that_forward_writes_is_named(make):
    (text,) = on_ranks(2, train, make, {})[0][2]
    assert text.startswith("layer 1 (") and "writes into its parameter 'weight'" in text


PENALTIES = []


def with_auxiliary_loss(where):
    table, layers = {}, []

    class Penalized(nn.Linear):
        def forward(self, x):
            penalty = (x := super().forward(x)).square().mean()
            if where == "global list":
                PENALTIES.append(penalty)
            elif where == "dict":
                table[id(self)] = penalty
            else:
                self.penalty = penalty
            return x

    def make():
        layers[:] = [Penalized(8, 8)]
        return layers[0]

    def loss_fn(outputs, labels):
        terms = [*PENALTIES, *table.values(), *(getattr(layer, "penalty", 0.0) for layer in layers)]
        PENALTIES.clear()
        table.clear()
        return F.mse_loss(outputs, labels) + sum(term.detach() if torch.is_tensor(term) else term for term in terms)

    return train(make, {}, loss_fn)[2]


@pytest.mark.parametrize("where", ["global list", "dict", "attribute"])
def test_an_auxiliary_loss_that_stays_behind_is_named(where):
    (text,) = on_ranks(2, with_auxiliary_loss, where)[0]
    assert "Penalized" in text and "auxiliary loss" in text


def causal(_row, _head, query, key):
    return query >= key


class Attention(nn.Linear):
    def forward(self, carried):
        x, mask = carried
        heads = x.detach()[None, None]  # FlexAttention has no backward pass on a CPU
        return x + super().forward(flex_attention(heads, heads, heads, block_mask=mask)[0, 0])


def with_block_mask(kind, pipeline):
    def add_mask(x):
        documents = (x[:, 0] > 0).cumsum(0)
        masks = {
            "function": causal,
            "closure": lambda row, head, query, key: (
                causal(row, head, query, key) & (documents[query] == documents[key])
            ),
        }
        return x, create_block_mask(masks[kind], None, None, len(x), len(x), device="cpu")

    def build():
        torch.manual_seed(0)
        return [nn.Linear(8, 8), add_mask, Attention(8, 8), nn.Linear(8, 8)]

    engine = make_engine(build(), 2, F.mse_loss, pipeline, {"example": batches()[0]}, micro_batches=2)
    engine.train_batch(iter(batches()))
    return engine.full_state_dict(), train_plainly(build(), F.mse_loss, batches()[:2], 2)[0]


@pytest.mark.parametrize(("kind", "pipeline"), [("function", "recomputed"), ("closure", "profiled")])
def test_a_block_mask_reaches_a_later_stage(kind, pipeline):
    assert_same(*on_ranks(2, with_block_mask, kind, PIPELINES[pipeline])[0])


def resume_noisy(folder):
    def start():
        torch.manual_seed(0)
        layers = [Noisy(), Noisy()]
        for layer in layers:  # a checkpoint holds those that are attributes
            layer.legacy, layer.torch = layer.helper.legacy, layer.listed[0]
        return make_engine(layers, 2, F.mse_loss)

    first, second = start(), start()
    first.train_batch(iter(batches()))
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    return [float(engine.train_batch(iter(batches()))) for engine in (first, second)]


def test_a_layers_own_generators_resume(tmp_path):
    unbroken, resumed = on_ranks(2, resume_noisy, tmp_path)[0]
    assert unbroken == resumed
