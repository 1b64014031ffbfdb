import math

import pytest
import torch

from stagewise.config import Choice
from stagewise.errors import ConfigError
from stagewise.optim.optimizers import build_optimizer

DENSE = ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "SGD"]


def weight():
    return torch.nn.Parameter(torch.linspace(-1, 1, 6))


def trained(make_optimizer):
    parameter = weight()
    optimizer = make_optimizer([parameter])
    for _ in range(3):
        optimizer.zero_grad()
        parameter.exp().sum().backward()
        optimizer.step()
    return parameter


@pytest.mark.parametrize(
    ("name", "params", "reference", "arguments"),
    [
        ("Adam", {}, "AdamW", {"weight_decay": 0}),
        ("adamw", {"bias_correction": True}, "AdamW", {"weight_decay": 0}),
        ("Adam", {"weight_decay": 0.5}, "AdamW", {"weight_decay": 0.5}),
        ("Adam", {"weight_decay": 0.5, "adam_w_mode": False}, "Adam", {"weight_decay": 0.5}),
        ("Adam", {"weight_decay": 0.5, "decoupled_weight_decay": False}, "Adam", {"weight_decay": 0.5}),
        ("AdamW", {"weight_decay": 0.5, "adam_w_mode": False}, "AdamW", {"weight_decay": 0.5}),
        ("Adam", {"torch_adam": True}, "AdamW", {"weight_decay": 0.01}),
        ("Adam", {"torch_adam": True, "adam_w_mode": False}, "Adam", {}),
        ("Adam", {"betas": [0, 0.5]}, "Adam", {"betas": (0.0, 0.5)}),
        ("ADAGRAD", {"lr": 1}, "Adagrad", {"lr": 1.0}),
        ("sgd", {"momentum": 0.9, "nesterov": True}, "SGD", {"momentum": 0.9, "nesterov": True}),
        (
            "Adafactor",
            {"beta2_decay": -0.5, "eps": [None, 0.1]},
            "Adafactor",
            {"beta2_decay": -0.5, "eps": (None, 0.1)},
        ),
    ],
)
def test_deepspeeds_meanings(name, params, reference, arguments):
    got = trained(lambda parameters: build_optimizer(Choice(name, params), parameters))
    want = trained(lambda parameters: getattr(torch.optim, reference)(parameters, **arguments))
    assert torch.equal(got, want)


@pytest.mark.parametrize("name", [*DENSE, "Rprop"])
def test_a_stage_without_parameters_gets_a_working_optimizer(name):
    optimizer = build_optimizer(Choice(name, {"lr": 0.5}), [])
    optimizer.step()
    optimizer.zero_grad()
    optimizer.load_state_dict(optimizer.state_dict())
    assert [(group["params"], group["lr"]) for group in optimizer.param_groups] == [([], 0.5)]


@pytest.mark.parametrize("name", DENSE)
def test_torchs_own_defaults_pass_the_checks(name):
    defaults = getattr(torch.optim, name)([weight()]).defaults
    assert build_optimizer(Choice(name, defaults), [weight()]).defaults["lr"] == defaults["lr"]


def test_groups_keep_their_own_settings():
    groups = [{"params": [weight()]}, {"params": [weight()], "weight_decay": 0.0}]
    optimizer = build_optimizer(Choice("Adam", {"weight_decay": 0.1}), groups)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0.0]


def test_a_tensor_rate_is_copied():
    lr = torch.tensor(0.5)
    build_optimizer(Choice("Adam", {"lr": lr}), [weight()]).param_groups[0]["lr"].zero_()
    assert lr == 0.5


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("RMSporp", {}, "Did you mean 'RMSprop'"),
        ("Optimizer", {}, "not a known optimizer"),
        *((name, {}, f"'{name}', a DeepSpeed optimizer") for name in ("OneBitAdam", "muadam")),
        ("LBFGS", {}, "closure"),
        ("Adam", {"weight_decy": 0}, "Did you mean 'weight_decay'"),
        ("Adam", {"max_grad_norm": 1}, "'gradient_clipping'"),
        ("Adam", {"bias_correction": False}, "bias_correction"),
        ("Adam", {"adam_w_mode": True, "decoupled_weight_decay": False}, "disagree"),
        ("Adam", {"lr": "1e-3"}, "write 0.001 without quotes"),
        ("Adam", {"lr": True}, "'optimizer.params.lr'"),
        ("SGD", {"lr": math.nan}, "'optimizer.params.lr'"),
        ("SGD", {"momentum": -1}, "'optimizer.params.momentum'"),
        ("SGD", {"nesterov": "no"}, "true or false"),
        ("Adam", {"betas": 0.9}, "a pair"),
        ("Adam", {"betas": [0.9, 1.5]}, "optimizer.params.*1.5"),
    ],
)
def test_refusals(name, params, message):
    with pytest.raises(ConfigError, match=message):
        build_optimizer(Choice(name, params), [weight()])


def by_formula(name):
    """Three steps on single numbers, at a learning rate of 0.1, a decay of 0.5 and the default betas."""
    weights, means, squares = weight().tolist(), [0.0] * 6, [0.0] * 6
    for step in (1, 2, 3):
        gradients = list(map(math.exp, weights))
        blended = [0.9 * mean + 0.1 * gradient for mean, gradient in zip(means, gradients, strict=True)]
        if name == "Lion":
            weights = [w * 0.95 - math.copysign(0.1, b) for w, b in zip(weights, blended, strict=True)]
            means = [0.999 * mean + 0.001 * gradient for mean, gradient in zip(means, gradients, strict=True)]
            continue
        means, squares = blended, [0.999 * s + 0.001 * g * g for s, g in zip(squares, gradients, strict=True)]
        changes = [m / (s**0.5 + 1e-8) + 0.5 * w for m, s, w in zip(means, squares, weights, strict=True)]
        lr = 0.1 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * math.hypot(*weights) / math.hypot(*changes)
        weights = [w - lr * change for w, change in zip(weights, changes, strict=True)]
    return weights


@pytest.mark.parametrize("name", ["Lion", "Lamb"])
def test_lion_and_lamb(name):
    got = trained(lambda parameters: build_optimizer(Choice(name, {"lr": 0.1, "weight_decay": 0.5}), parameters))
    assert got.tolist() == pytest.approx(by_formula(name), abs=1e-6)
