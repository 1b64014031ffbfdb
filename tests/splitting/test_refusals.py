"""What `split` cannot do rightly is an error on every rank that names the cause."""

import contextvars
import copy
import functools
import random
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.modules import WIDTH, Block, Model, Net, regression, vectors
from support.ranks import on_fresh_ranks, on_ranks
from support.splitting import build, compare, engine_of, trained
from support.training import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import stagewise

UNIFORM = {"partition_method": "uniform"}


def _with(body=None, compute_loss=regression, **arguments):
    return Model(Net(body, **arguments), compute_loss, vectors)


def _reentrant():
    return _with(lambda net, x: checkpoint(net.in_order, x, use_reentrant=True))


def _gradient_penalty():
    def compute_loss(model, batch):
        x = batch[0].requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].norm()

    return _with(compute_loss=compute_loss)


def _parameter_outside():
    temperature = nn.Parameter(torch.ones(()))
    return _with(compute_loss=lambda model, batch: regression(model, batch) / temperature)


def _vmap_between_blocks():
    return _with(lambda net, x: net.in_order(torch.vmap(torch.sin)(x.detach())))


def _batch_norm_twice():
    return _with(lambda net, x: net.in_order(net.in_order(x)), block=lambda: nn.BatchNorm1d(WIDTH))


def _average_in_the_loss():
    def compute_loss(model, batch):
        model.blocks[3].up.weight.data.lerp_(model.blocks[0].up.weight.data, 0.1)
        return regression(model, batch)

    return _with(compute_loss=compute_loss)


def _shared_generator():
    generator = torch.Generator()
    return _with(lambda net, x: net.in_order(x + torch.rand(1, generator=generator)).normal_(generator=generator))


def _many_rounds():
    def body(net, x):
        for _ in range(20):
            x = net.in_order(x)
        return x

    return _with(body)


def _lazy():
    return _with(block=lambda: nn.LazyLinear(WIDTH))


def _on_meta():
    with torch.device("meta"):
        return _with()


def _compiled_block():
    made = _with()
    made.model.blocks[1].compile()
    return made


def _annealed():
    class Tempered(Block):
        def forward(self, x):
            return super().forward(x) / self.temperature

    def compute_loss(model, batch):
        loss = regression(model, batch)
        for block in model.blocks:
            block.temperature *= 0.9
        return loss

    made = _with(compute_loss=compute_loss, block=Tempered)
    for block in made.model.blocks:
        block.temperature = 1.0
    return made


def _hidden_store():
    store = contextvars.ContextVar("store")
    return _with(lambda net, x: (store.set(x), net.in_order(x))[1])


AT_SPLIT = {
    "annealed": (_annealed, {}, "changes 'temperature' after 'blocks.0' has run"),
    "hidden store": (_hidden_store, {}, "in a place that split cannot find"),
    "reentrant": (_reentrant, {}, "'blocks.0' is called inside .* use_reentrant=False"),
    "gradient": (_gradient_penalty, {}, r"calls grad\(\)"),
    "outside": (_parameter_outside, {}, "not in the model, so it would not be trained"),
    "vmap": (_vmap_between_blocks, {}, "aten.sin.* before the first block.* blocks="),
    "batch norm": (_batch_norm_twice, {}, "modifies 'blocks.0.num_batches_tracked'.* one batch"),
    "average": (_average_in_the_loss, {}, "modifies 'blocks.3.up.weight'.* between steps"),
    "generator": (_shared_generator, {}, "torch.Generator that earlier blocks use"),
    "rounds": (_many_rounds, {}, "20 times, and the limit is 16"),
    "lazy": (_lazy, {}, "'blocks.0.weight' belongs to a lazy module"),
    "meta": (_on_meta, {}, "on the meta device. Pass weights="),
    "compiled": (_compiled_block, {}, "'blocks.1' is compiled"),
    "not a loss": (lambda: _with(compute_loss=lambda model, batch: model(batch[0])), {}, r"shape \[3, 8\]"),
    "fails": (lambda: _with(compute_loss=lambda model, batch: batch["x"]), {}, "failed on the example: TypeError"),
    "on one rank": (lambda: _with(lambda net, x: x[:, dist.get_rank() :]), {}, "failed on the example"),
    "other models": (lambda: _with(depth=3 + dist.get_rank()), {}, "the model's tensors"),
    "object": (lambda: _with()._replace(batch=lambda n: [*vectors(n), object()]), {}, r"batch\[2\] is a object"),
    "unknown block": (_with, {"blocks": ["block.*"]}, "'block.\\*', which is no submodule"),
    "nested blocks": (_with, {"blocks": ["blocks.0", "blocks.0.up"]}, "which is inside it"),
    "loss_fn": (_with, {"loss_fn": F.mse_loss}, "loss_fn"),
    "placement": (lambda: _with(lambda net, x: net.in_order(net.in_order(x))), {"placement": "v"}, "blocks 2 times"),
    "split points": (_with, {"partition_method": [9]}, "splitting 6 layers"),
}


def _refused(name):
    factory, arguments, message = AT_SPLIT[name]
    model, compute_loss, batches = build(factory, 1)
    before = None if name in ("lazy", "meta") else copy.deepcopy(model.state_dict())
    with pytest.raises((stagewise.ConfigError, stagewise.PipelineError), match=message):
        stagewise.split(model, 2, example=batches[0], compute_loss=compute_loss, **UNIFORM | arguments)
    if before is not None:
        assert_same(model.state_dict(), before)


@pytest.mark.parametrize("name", AT_SPLIT)
def test_split_refuses_and_leaves_the_model_as_it_was(name):
    on_ranks(2, _refused, name)


def _counter_at_the_end():
    def compute_loss(model, batch):
        loss = F.mse_loss(model(batch[0] * (1 + model.calls)), batch[1])
        model.calls += 1
        return loss

    made = _with(compute_loss=compute_loss)
    made.model.calls = 0
    return made


def _extra_round():
    return _with(lambda net, x: net.in_order(net.in_order(x) if len(x) == 4 else x))


def _weight_elsewhere():
    return _with(lambda net, x: net.stem(net.in_order(x)) if len(x) == 4 else net.in_order(x))


def _checkpoint_of_two_blocks():
    return _with(lambda net, x: checkpoint(lambda x: net.in_order(x).sin(), x, use_reentrant=False))


def _write_through_an_index():
    def body(net, x):
        table = torch.zeros(2, WIDTH)
        table[x[0, :2].argmax()].copy_(x[0])
        return net.in_order(x) + table.sum(0)

    return _with(body)


def _late_hook():
    def body(net, x):
        y = net.in_order(x)
        x.register_hook(lambda gradient: 2 * gradient)
        return x + y

    return _with(body)


def _backward_hooks(path):
    made = _with()
    made.model.get_submodule(path).register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],))
    return made


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (_late_hook, "hook on an activation that an earlier stage has used"),
        (functools.partial(_backward_hooks, "blocks.2"), "'blocks.2' has a backward hook"),
        (_counter_at_the_end, "calls mul in layer 0 where that stage passed other arguments"),
        (_extra_round, "returns to the block 'blocks.0' more often"),
        (_weight_elsewhere, "'stem.weight' at a point where the example did not"),
        (_checkpoint_of_two_blocks, "own checkpoint recomputes 'blocks.0' together with other code"),
        (_write_through_an_index, r"calls copy_\(\) on a view that was selected with an activation"),
    ],
)
def test_what_shows_later_ends_the_job_on_every_rank(factory, message):
    for ending in on_fresh_ranks(2, trained, factory, 2, None, UNIFORM):
        assert re.search(message, ending.error or ""), ending


def _vmap_in_a_block():
    class Sine(nn.Module):
        def forward(self, x):
            return torch.vmap(torch.sin)(x)

    made = _with(lambda net, x: net.in_order(net.sine(x)))
    made.model.sine = Sine()
    return made


def _own_generator():
    generator = torch.Generator().manual_seed(1)
    return _with(lambda net, x: net.in_order(x + torch.rand(WIDTH, generator=generator)))


def _counter_for_the_loss():
    def compute_loss(model, batch):
        model.calls += 1
        return made.compute_loss(model, batch) * model.calls

    made = _with(lambda net, x: (lambda y: y + x if len(x) == 5 else y)(net.in_order(x)), block=Block)
    made.model.calls = 0
    return made._replace(compute_loss=compute_loss)


@pytest.mark.parametrize(
    ("factory", "arguments"),
    [
        (_vmap_in_a_block, {"blocks": ["sine", "blocks"]}),
        (functools.partial(_backward_hooks, "blocks.0"), {}),
        (_own_generator, {"partition_method": "auto"}),
        (_counter_for_the_loss, {"placement": "loop"}),
    ],
)
def test_the_nearest_thing_that_can_be_split(factory, arguments):
    on_ranks(2, compare, factory, 2, None, UNIFORM | arguments)


def _misuse():
    model, compute_loss, batches = build("siamese")
    with pytest.raises(stagewise.ConfigError, match="only 'interleaved' can run"):
        engine_of(model, compute_loss, batches[0], 2, {"schedule": "gpipe"})
    with pytest.raises(stagewise.ConfigError, match="split already"):
        engine_of(model, compute_loss, batches[0], 2)
    with pytest.raises(stagewise.PipelineError, match="is held by another stage"):
        model(batches[0][0])


def test_misuse_after_the_split():
    on_ranks(2, _misuse)


def _self_conditioning(is_likely):
    def compute_loss(model, batch):
        x = batch[0]
        if (random.random() < 0.5) == is_likely:
            with torch.no_grad():
                x = x + model(x)
        return regression(model, (x, batch[1]))

    return _with(compute_loss=compute_loss)


def _rounds(is_likely):
    return trained(functools.partial(_self_conditioning, is_likely), 2)[0].plan.layout.chunks_per_stage


@pytest.mark.parametrize("is_likely", [True, False])
def test_a_random_second_round_is_found_whichever_way_the_first_draw_falls(is_likely):
    assert on_ranks(2, _rounds, is_likely) == [2, 2]


def _write_between_steps():
    model, compute_loss, batches = build("plain")
    engine = engine_of(model, compute_loss, batches[0], 2)
    for parameter in model.parameters():
        parameter.data.clamp_(-0.01, 0.01)
    if (state := engine.full_state_dict()) is not None:
        assert max(tensor.abs().max() for tensor in state.values()) == pytest.approx(0.01)


def test_every_rank_may_write_to_every_weight_between_steps():
    on_ranks(2, _write_between_steps)
