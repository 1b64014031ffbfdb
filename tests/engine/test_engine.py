"""Making an engine: optimizers and schedulers in each form, the whole state, and the process around it."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.cases import ROWS, dense, vectors
from support.plain import sgd, train_plainly, whole_model
from support.ranks import on_fresh_ranks, on_ranks
from support.training import assert_same, build, make_engine
from torch import nn

import stagewise

adamw = functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
halving = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)


def train_with(form):
    layers, batches = nn.Sequential(*dense(4)), [vectors(index) for index in range(12)]
    want, _ = train_plainly(copy.deepcopy(layers), F.mse_loss, batches, 4, optimizer=adamw, scheduler=halving)
    model = stagewise.PipelineModule(layers, num_stages=2, loss_fn=F.mse_loss)
    config = {"train_batch_size": 4 * ROWS, "train_micro_batch_size_per_gpu": ROWS, "gradient_clipping": 0}
    config["optimizer"] = {"type": "SGD", "params": {"lr": 1.0}}  # an argument beats this
    optimizer, scheduler = adamw, halving
    if form == "config":
        config["optimizer"], optimizer = {"type": "AdamW", "params": adamw.keywords}, None
    elif form != "callable":
        optimizer = adamw((model if form == "object" else layers).parameters())
        scheduler = halving(optimizer)
    engine, *returned = stagewise.initialize(model=model, config=config, optimizer=optimizer, lr_scheduler=scheduler)
    assert returned == [engine.optimizer, None, engine.lr_scheduler]
    assert "object" not in form or returned == [optimizer, None, scheduler]
    data = iter(batches)
    for _ in range(3):
        engine.train_batch(data)
    assert (engine.global_steps, engine.global_samples, engine.get_lr()) == (3, 12 * ROWS, [0.01 / 8])
    return engine.full_state_dict(), want


@pytest.mark.parametrize("form", ["config", "callable", "object", "object over the whole model"])
def test_an_optimizer_and_a_scheduler_in_any_form(form):
    assert_same(*on_ranks(2, train_with, form)[0])


def train_defaults():
    """With no loss_fn the last layer returns the loss, and with no word on clipping the norm is cut to 1."""
    layers = [*dense(3), lambda x: 100 * x.square().mean()]
    batches = [(vectors(index)[0], None) for index in range(4)]
    want, _ = train_plainly(copy.deepcopy(layers), lambda loss, _: loss, batches, 4, clipping=1.0)
    config = {"train_micro_batch_size_per_gpu": ROWS, "gradient_accumulation_steps": 4}
    engine, *_ = stagewise.initialize(model=stagewise.PipelineModule(layers, 2), optimizer=sgd, config=config)
    engine.train_batch(iter(batches))
    assert engine.get_global_grad_norm() > 1
    return engine.full_state_dict(), want


def test_the_defaults_are_deepspeeds():
    assert_same(*on_ranks(2, train_defaults)[0])


def state_before_a_step(stages):
    case, batches = build("batch_norm", 4)
    case.layers[4].register_buffer("scratch", torch.ones(2), persistent=False)
    case.layers.insert(2, torch.sin)
    want = copy.deepcopy(whole_model(case.layers).state_dict())
    engine = make_engine(case.layers, stages, case.loss_fn)
    state = engine.full_state_dict()
    engine.train_batch(iter(batches))
    return state, want


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (3, 3), (4, 2)])
def test_rank_0_alone_gets_a_copy_of_the_state_named_as_a_sequential(ranks, stages):
    (got, want), *others = on_ranks(ranks, state_before_a_step, stages)
    assert list(got) == list(want)
    assert_same(got, want)
    assert all(state is None for state, _ in others)


def take_turns():
    runs = []
    for name, stages in (("plain", 2), ("batch_norm", 2), ("token_ids", 1)):
        case, batches = build(name, 8)
        want, _ = train_plainly(build(name, 0)[0].layers, case.loss_fn, batches, 4)
        runs.append((make_engine(case.layers, stages, case.loss_fn), iter(batches), want))
    for engine, data, _ in runs * 2:
        engine.train_batch(data)

    spare = make_engine(dense(2), 2, F.mse_loss)
    spare.destroy()
    with pytest.raises(stagewise.PipelineError, match=r"after engine\.destroy"):
        spare.train_batch(map(vectors, range(4)))
    ones = torch.ones(())
    dist.all_reduce(ones)
    assert ones == 2, "the script's own group must still work"
    return [(engine.full_state_dict(), want) for engine, _, want in runs]


def test_several_engines_take_turns_in_one_process():
    first, second, replicated = on_ranks(2, take_turns)[0]
    assert_same(*first)
    assert_same(*second)
    assert_same(*replicated, rounding=True)


def train_alone(stages):
    assert not dist.is_initialized()
    case, batches = build("token_ids", 4)
    engine = make_engine(case.layers, stages, case.loss_fn)
    engine.train_batch(iter(batches))
    return engine.full_state_dict(), train_plainly(build("token_ids", 0)[0].layers, case.loss_fn, batches, 4)[0]


def test_a_process_with_no_launcher_is_one_stage():
    (ending,) = on_fresh_ranks(1, train_alone, 1, joined=False)
    assert (ending.error, ending.exit_code) == (None, 0)
    assert_same(*ending.result)


def test_a_process_with_no_launcher_is_told_how_to_get_two_stages():
    (ending,) = on_fresh_ranks(1, train_alone, 2, joined=False)
    assert ending.error.startswith("ConfigError")
    assert "stagewise run --ranks 2" in ending.error
