"""Half precision on GPUs: a loop with master weights, autocast, and overflows that skip the step."""

import pytest
import torch
import torch.nn.functional as F
from gpu_cases import PER_STEP, STEPS, ZERO, gpu_engine, plainly, to_cpu, to_gpu
from support.gpus import on_gpus
from support.plain import sgd, train_plainly
from support.training import MODES, assert_same, build, make_engine, own_share
from torch import nn

BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 8}}
AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}


def float_loss(outputs, labels):
    return F.mse_loss(outputs.float(), labels)


def train(name, stages, pipeline, config, poisoned=()):
    """In the `poisoned` steps, one gradient on one rank is infinite."""
    case, batches = build(name, (STEPS + len(poisoned)) * PER_STEP)
    case.loss_fn = float_loss
    engine = gpu_engine(case, stages, pipeline, config=config)
    if poisoned and engine.global_rank == 1:
        next(engine.module.parameters()).register_hook(
            lambda g: g * torch.inf if engine.global_steps in poisoned else g
        )
    data = own_share(engine, batches)
    for _ in range(STEPS + len(poisoned)):
        engine.train_batch(data)
    return engine.full_state_dict(), engine.skipped_steps, engine.loss_scale


def train_with_masters(name, dtype, scales):
    """Steps whose scale is None are skipped."""
    case, batches = build(name, len(scales) * PER_STEP)
    model = nn.Sequential(*case.layers).to("cuda", dtype)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    masters = [weight.detach().float() for weight in weights]
    optimizer = sgd(masters)
    for step, scale in enumerate(scales):
        if scale is None:
            continue
        for inputs, labels in to_gpu(batches[step * PER_STEP :][:PER_STEP]):
            loss = float_loss(model(inputs.to(dtype) if inputs.is_floating_point() else inputs), labels)
            for master, gradient in zip(masters, torch.autograd.grad(loss * scale / PER_STEP, weights), strict=True):
                master.grad = gradient.float() / scale + (0 if master.grad is None else master.grad)
        if case.clipping:
            nn.utils.clip_grad_norm_(masters, case.clipping)
        optimizer.step()
        optimizer.zero_grad()
        for weight, master in zip(weights, masters, strict=True):
            weight.data.copy_(master)
    return to_cpu(model.state_dict())


@pytest.mark.parametrize("name", ["token_ids", "batch_norm", "gradient_clipping"])
@pytest.mark.parametrize(
    ("config", "dtype", "scale"), [(BF16, torch.bfloat16, 1), (FP16, torch.float16, 256)], ids=["bf16", "fp16"]
)
def test_any_split_equals_a_loop_with_master_weights(name, config, dtype, scale):
    want = on_gpus(1, train_with_masters, name, dtype, [scale] * STEPS)[0]
    for stages, pipeline in [(1, {}), (3, MODES["non-reentrant"] | {"schedule": "zb-v"})]:
        assert_same(on_gpus(stages, train, name, stages, pipeline, config)[0][0], want)


def test_bf16_with_replicas_and_zero():
    want = on_gpus(1, train_with_masters, "token_ids", torch.bfloat16, [1] * STEPS)[0]
    got = on_gpus(4, train, "token_ids", 2, {}, BF16 | ZERO)[0][0]
    # The replicas' sum rounds in fp32, which can move a weight to the next bf16 number.
    torch.testing.assert_close(dict(got), want, rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize(
    ("config", "dtype", "scales"),
    [(FP16, torch.float16, [256, None, None, 128]), (BF16, torch.bfloat16, [1, None, None, 1])],
    ids=["fp16", "bf16"],
)
def test_an_overflow_on_one_stage_skips_the_step_everywhere(config, dtype, scales):
    ranks = on_gpus(3, train, "batch_norm", 3, {}, config, (1, 2))
    assert [rank[1:] for rank in ranks] == [(2, scales[-1])] * 3
    assert_same(ranks[0][0], on_gpus(1, train_with_masters, "batch_norm", dtype, scales)[0])


def train_plainly_under_autocast():
    def cast(function):
        return torch.autocast("cuda", torch.bfloat16)(function)

    case, batches = build("token_ids", STEPS * PER_STEP)
    for layer in case.layers:
        layer.cuda().forward = cast(layer.forward)
    return to_cpu(train_plainly(case.layers, cast(float_loss), to_gpu(batches), PER_STEP)[0])


@pytest.mark.parametrize(("stages", "mode"), [(1, "non-reentrant"), (2, "reentrant"), (3, "off")])
def test_autocast(stages, mode):
    got = on_gpus(stages, train, "token_ids", stages, MODES[mode], AUTOCAST)[0][0]
    assert_same(got, on_gpus(1, train_plainly_under_autocast)[0])


@pytest.mark.parametrize("config", [BF16, AUTOCAST], ids=["bf16", "autocast"])
def test_bf16_is_near_fp32_but_not_the_same(config):
    got, want = on_gpus(3, train, "token_ids", 3, {}, config)[0][0], plainly("token_ids")[0]
    torch.testing.assert_close(dict(got), want, rtol=0.01, atol=0.01, check_dtype=False)
    assert not torch.equal(got["1.linear.weight"].float(), want["1.linear.weight"])


class Repeated(nn.Linear):
    """The gradients of its three uses are 256, 1 and -256, whose sum in bf16 is 0. Zeros take one use."""

    def forward(self, x):
        if not x.any():
            return super().forward(x)
        return sum(super(Repeated, self).forward(x * factor) for factor in (256.0, 1.0, -256.0))


def gradient_of_a_reused_weight():
    engine = make_engine([Repeated(1, 1, bias=False)], 1, lambda outputs, _: outputs.sum(), config=BF16)
    engine.train_batch((torch.full((1, 1), x), torch.ones(1)) for x in (0.0, 1.0, 1.0, 1.0))
    return engine.get_global_grad_norm()


def test_a_weights_uses_are_summed_in_fp32_in_every_micro_batch():
    assert on_gpus(1, gradient_of_a_reused_weight) == [0.75]
