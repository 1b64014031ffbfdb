"""Half precision: fp32 masters and sums, the same weights on any split, and overflows that skip the step."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.cases import CASES, vectors
from support.plain import forward, sgd
from support.ranks import on_ranks
from support.training import MODES, assert_same, build, held_state, make_engine
from torch import nn

import stagewise

BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 8}}


def float_loss(outputs, labels):
    return F.mse_loss(outputs.float(), labels)


def train(name, stages, pipeline, module, config):
    case, batches = build(name, 12)
    module = {"example": batches[0]} | module
    engine = make_engine(case.layers, stages, float_loss, pipeline, module, config=config | {"gradient_clipping": 0.1})
    data = iter(batches)
    for _ in range(3):
        engine.train_batch(data)
    return engine.full_state_dict()


def train_with_masters(name, dtype, scale):
    case, batches = build(name, 12)
    model = nn.Sequential(*case.layers).to(dtype)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    masters = [weight.detach().float() for weight in weights]
    optimizer = sgd(masters)
    for step in range(3):
        for inputs, labels in batches[4 * step : 4 * step + 4]:
            loss = float_loss(model(inputs.to(dtype) if inputs.is_floating_point() else inputs), labels)
            for master, gradient in zip(masters, torch.autograd.grad(loss * scale / 4, weights), strict=True):
                master.grad = gradient.float() / scale + (0 if master.grad is None else master.grad)
        nn.utils.clip_grad_norm_(masters, 0.1)
        optimizer.step()
        optimizer.zero_grad()
        for weight, master in zip(weights, masters, strict=True):
            weight.data.copy_(master)
    return model.state_dict()


@pytest.mark.parametrize("name", ["plain", "token_ids", "batch_norm", "adapters_on_frozen_embedding"])
@pytest.mark.parametrize(("config", "dtype", "scale"), [(BF16, torch.bfloat16, 1), (FP16, torch.float16, 256)])
def test_any_split_equals_a_loop_with_master_weights(name, config, dtype, scale):
    want = on_ranks(1, train_with_masters, name, dtype, scale)[0]
    for stages, pipeline, module in [
        (1, {}, {}),
        (2, MODES["reentrant"], {}),
        (3, MODES["non-reentrant"] | {"schedule": "zb-v"}, {"placement": "v"}),
        (2, {"memory_budget": "1GiB"}, {"partition_method": "auto"}),
    ]:
        assert_same(on_ranks(stages, train, name, stages, pipeline, module, config)[0], want)


def train_under_autocast():
    case, batches = build("plain", 12)
    model = nn.Sequential(*case.layers)
    optimizer = sgd(model.parameters())
    for step in range(3):
        for inputs, labels in batches[4 * step : 4 * step + 4]:
            with torch.autocast("cpu", torch.bfloat16):
                loss = float_loss(forward(case.layers, inputs), labels)
            (loss / 4).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("mode", MODES)
def test_autocast(mode):
    config = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
    got = on_ranks(2, train, "plain", 2, MODES[mode] | {"schedule": "zb-h1"}, {}, config)[0]
    assert_same(got, on_ranks(1, train_under_autocast)[0])


def overflow_on_the_middle_stage(config):
    (case, batches), poisoned = build("batch_norm", 4), []
    scheduler = {"scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.01}}}
    engine = make_engine(case.layers, 3, float_loss, config=config | scheduler)
    if engine.stage_id == 1:
        next(engine.module.parameters()).register_hook(lambda g: g * torch.inf if poisoned else g)
    history = []
    for step in range(4):
        poisoned[:] = [True] * (step in (1, 2))
        before = held_state(engine)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            engine.train_batch(iter(batches))
        moved = any(not torch.equal(before[name], tensor) for name, tensor in held_state(engine).items())
        history.append((moved, engine.loss_scale, len(caught)))
    return history, engine.global_steps, engine.skipped_steps, engine.lr_scheduler.last_batch_iteration


@pytest.mark.parametrize(("config", "scales"), [(FP16, [256, 256, 128, 128]), (BF16, [1] * 4), ({}, [1] * 4)])
def test_an_overflow_on_one_stage_skips_the_step_everywhere(config, scales):
    for rank, (history, *counts) in enumerate(on_ranks(3, overflow_on_the_middle_stage, config)):
        warned = int(rank == 0 and config is not FP16)
        assert history == list(zip([True, False, False, True], scales, [0, warned, warned, 0], strict=True))
        assert counts == [4, 2, 1]


def find_the_scale():
    config = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1, "loss_scale_window": 2}}
    engine = make_engine(CASES["plain"]().layers, 2, lambda out, labels: F.mse_loss(out, labels.half()), config=config)
    scales = []
    for _ in range(7):
        engine.train_batch(map(vectors, range(4)))
        scales.append(int(engine.loss_scale).bit_length() - 1)
    engine = make_engine(
        CASES["plain"]().layers, 2, float_loss, config={"fp16": FP16["fp16"] | {"min_loss_scale": 256}}
    )
    broken = [(torch.full((4, 8), torch.nan), torch.zeros(4, 8))] * 8
    engine.train_batch(data := iter(broken))
    with pytest.raises(stagewise.PipelineError, match="minimum loss scale"):
        engine.train_batch(data)
    return scales


def test_the_scale_falls_until_it_fits_and_rises_again():
    assert on_ranks(2, find_the_scale) == [[19, 18, 17, 17, 17, 18, 17]] * 2


def load_weights_midway():
    layer = nn.Linear(8, 8)
    engine = make_engine([layer], 1, float_loss, config=BF16, optimizer=torch.optim.SGD(layer.parameters(), lr=1e-6))
    engine.train_batch(map(vectors, range(4)))
    other = copy.deepcopy(nn.Linear(8, 8).bfloat16().state_dict())
    layer.load_state_dict(other)
    engine.train_batch(map(vectors, range(4)))
    torch.testing.assert_close(layer.state_dict(), other, rtol=0, atol=1e-4)


def test_masters_follow_weights_that_the_user_loads():
    on_ranks(1, load_weights_midway)


class Recurrent(nn.Linear):
    def forward(self, x):
        return sum(super(Recurrent, self).forward(x).float() for _ in range(600)) / 600


def norm_and_hook_calls(schedule):
    layers, calls = [nn.Linear(8, 8), Recurrent(8, 8)], []
    layers[0].weight.register_post_accumulate_grad_hook(lambda weight: calls.append(weight.grad is not None))
    engine = make_engine(
        layers, 1, float_loss, {"schedule": schedule}, {"chunks_per_stage": 2} | PLACED[schedule], config=BF16
    )
    engine.train_batch(map(vectors, range(4)))
    return engine.get_global_grad_norm(), calls


PLACED = {"interleaved": {"placement": "loop"}, "zb-v": {"placement": "v"}}


def test_deferred_gradients_are_summed_in_fp32_and_hooks_fire_once():
    (want, _), (got, calls) = (on_ranks(1, norm_and_hook_calls, schedule)[0] for schedule in PLACED)
    assert got == pytest.approx(want, rel=1e-5)
    assert calls == [True] * 4


def write_behind_autograds_back():
    layers = [nn.Embedding(4, 8, max_norm=1.0), nn.Linear(8, 8)]
    engine = make_engine(layers, 1, float_loss, config=BF16, optimizer=lambda p: torch.optim.SGD(p, 1e-4))
    for _ in range(2):
        assert layers[1].weight.abs().max() > 0.02
        batch = torch.arange(4), torch.ones(4, 8)
        engine.train_batch(iter([batch] * 4))
    layers[1].weight.data.clamp_(-0.01, 0.01)
    engine.train_batch(iter([batch] * 4))
    assert layers[1].weight.abs().max() < 0.02
    assert layers[0].weight.norm(dim=1).max() < 1.02


def test_master_weights_follow_every_write():
    on_ranks(1, write_behind_autograds_back)
