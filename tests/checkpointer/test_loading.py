"""Loading into a job that differs from the saved one: in its settings, compilation, frozen layers or quantization."""

import functools
import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.ranks import on_ranks
from support.training import assert_same, make_engine
from torch import nn
from torch.optim import lr_scheduler

import stagewise
from stagewise.checkpointer.manifest import manifest_text

BF16 = {"bf16": {"enabled": True}}


def layers(seed=0):
    torch.manual_seed(seed)
    made = [nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 8), nn.Linear(8, 8)]
    made[3].weight = made[0].weight
    return made


def loss_fn(outputs, labels):
    return F.mse_loss(outputs.float(), labels)


def vectors(index):
    return tuple(torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(index)))


def train(engine, steps):
    for _ in range(steps):
        engine.train_batch(map(vectors, range(4)))
    return engine.full_state_dict()


def rewrite(folder, change):
    (path,) = folder.glob("*/manifest.json")
    path.write_bytes(manifest_text(change(json.loads(path.read_text())["content"])))


def resume(folder, settings, scheduler=None):
    """`scheduler` is a config's section, a function for `initialize`, or "own" for one that the script steps."""
    config = {"optimizer": {"type": "AdamW", "params": {"lr": 0.125} | settings}}
    config |= {"scheduler": scheduler} if isinstance(scheduler, dict) else {}
    given = scheduler if callable(scheduler) else None
    engine = make_engine(layers(), 2, loss_fn, config=config, optimizer=None, lr_scheduler=given)
    own = lr_scheduler.LinearLR(engine.optimizer) if scheduler == "own" else None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.load_checkpoint(folder)
    for _ in range(2):
        train(engine, 1)
        if own:
            own.step()
    engine.save_checkpoint(folder, keep=1)
    return " ".join(str(each.message) for each in caught)


def cosine(length):
    return {"type": "CosineAnnealingLR", "params": {"T_max": length}}


def warm_up(lr):
    return {"type": "WarmupLR", "params": {"warmup_min_lr": lr, "warmup_max_lr": 0.1}}


def in_a_row(optimizer, gamma):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, gamma)]
    return lr_scheduler.SequentialLR(optimizer, parts, [1])


def without_initial_settings(content):
    for stage in content["state"]["stages"].values():
        stage["dict"] = [pair for pair in stage["dict"] if pair[0] != "initial"]
    return content


LR_CHANGE = "'lr' is 0.125 in the checkpoint, not 0.03"
ONE_CYCLE = functools.partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20)


@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        (({},), ({"lr": 0.03},), LR_CHANGE),
        (({},), ({"betas": [0.8, 0.9]},), "'betas' is [0.9, 0.999] in the checkpoint, not [0.8, 0.9]"),
        (({}, cosine(9)), ({"lr": 0.03}, cosine(9)), LR_CHANGE),
        (({}, cosine(9)), ({}, cosine(20)), "'T_max' is 9 in the checkpoint, not 20"),
        (({}, "own"), ({"lr": 0.03}, "own"), LR_CHANGE),
        (
            ({}, functools.partial(in_a_row, gamma=0.9)),
            ({}, functools.partial(in_a_row, gamma=0.5)),
            "'gamma' is 0.9 in the checkpoint, not 0.5",
        ),
        (({}, "own"), ({}, "own"), None),
        (({}, ONE_CYCLE), ({}, ONE_CYCLE), None),
        (({}, warm_up(0.01)), ({}, warm_up(0.02)), None),
    ],
)
def test_a_replaced_setting_is_named_with_both_values(tmp_path, before, after, text, is_older):
    on_ranks(2, resume, tmp_path, *before)
    if is_older:
        rewrite(tmp_path, without_initial_settings)
    for _ in range(2):  # the second time too, since the run still has the first value
        heard = on_ranks(2, resume, tmp_path, *after)[0]
        assert f"this job's: {text}. " in heard if text else not heard


def train_compiled(folder, how):
    model = layers()
    if how == "layers":
        model = [torch.compile(layer, backend="eager") for layer in model]
    if how == "submodules":
        model[1][0] = torch.compile(model[1][0], backend="eager")
    engine = make_engine(model, 2, loss_fn, config=BF16)
    engine.load_checkpoint(folder)
    with torch.compiler.set_stance("force_eager"):
        state = train(engine, 1)
    engine.save_checkpoint(folder, keep=1)
    return state


def with_wrappers(content):
    def wrapped(name):
        return name.replace(".", "._orig_mod.")

    for section, values in content["state"].items():
        if section in ("model", "ties", "masters", "groups") or section.startswith("optimizer/"):
            content["state"][section] = {
                wrapped(name): wrapped(value) if section == "ties" else value for name, value in values.items()
            }
    return content


def train_unbroken(steps):
    return train(make_engine(layers(), 2, loss_fn, config=BF16), steps)


def test_compilation_is_no_part_of_a_checkpoint(tmp_path):
    for number, how in enumerate(["layers", None, "submodules", None, "layers"]):
        if number >= 3:
            rewrite(tmp_path, with_wrappers)
        got = on_ranks(2, train_compiled, tmp_path, how)[0]
    assert_same(got, on_ranks(2, train_unbroken, 5)[0])


def unfreeze_in_the_loop(folder, steps, stages, config, adds_group):
    model = layers()
    late = list(model[1].requires_grad_(False).parameters())

    def adam(parameters):
        return torch.optim.Adam([each for each in parameters if each.requires_grad or not adds_group], 1e-3)

    engine = make_engine(model, stages, loss_fn, config=config, optimizer=adam)
    engine.load_checkpoint(folder)
    while engine.global_steps < steps:
        if engine.global_steps >= 1 and not late[0].requires_grad:
            model[1].requires_grad_(True)
            if adds_group and engine.stage_id == 0:
                engine.optimizer.add_param_group({"params": late})
        train(engine, 1)
    engine.save_checkpoint(folder)
    return engine.full_state_dict()


@pytest.mark.parametrize(
    "arguments",
    [(2, BF16, False), (2, BF16, True), (2, {}, True), (1, BF16 | {"zero_optimization": {"stage": 1}}, True)],
)
def test_layers_unfrozen_after_loading_get_their_state(tmp_path, arguments):
    for steps in (3, 3, 6):  # the second job saves before it unfreezes them
        got = on_ranks(2, unfreeze_in_the_loop, tmp_path / "resumed", steps, *arguments)[0]
    assert_same(got, on_ranks(2, unfreeze_in_the_loop, tmp_path / "unbroken", 6, *arguments)[0])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.refuses = 0, False

    def forward(self, x):
        self.calls += 1
        return x + 0.01 * self.calls

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        if self.refuses and state < self.calls:
            raise ValueError("too old")
        self.calls = state


class Refusing(lr_scheduler.ExponentialLR):
    def load_state_dict(self, state):
        if state["last_epoch"] < self.last_epoch and torch.distributed.get_rank() == 1:
            raise ValueError("too old")
        super().load_state_dict(state)


class Loader:
    def __init__(self):
        self.position = 0

    def __next__(self):
        self.position += 1
        return vectors(self.position)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        if state["position"] < self.position:
            raise ValueError("too old")
        self.position = state["position"]


def fail_to_load(folder, culprit):
    model, data = [Counting(), *layers(), Counting()], Loader()
    model[-1].refuses = culprit == "layer"
    scheduler = functools.partial(Refusing if culprit == "scheduler" else lr_scheduler.ExponentialLR, gamma=0.8)
    engine = make_engine(model, 2, loss_fn, config=BF16, lr_scheduler=scheduler)
    for number in range(5):
        engine.train_batch(data)
        if number == 0:
            engine.save_checkpoint(folder)
        if number == 2 and culprit:
            with pytest.raises(stagewise.CheckpointError, match=r"nothing is loaded.*too old"):
                engine.load_checkpoint(folder)
    return engine.full_state_dict(), engine.global_steps, engine.get_lr()


@pytest.mark.parametrize("culprit", ["layer", "scheduler", "loader"])
def test_a_failed_load_changes_nothing(tmp_path, culprit):
    got, want = (on_ranks(2, fail_to_load, tmp_path, each)[0] for each in (culprit, None))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


class Scales:
    def __init__(self, absmax):
        self.absmax = absmax

    @classmethod
    def from_dict(cls, values, device):
        return cls(values["absmax"].to(device))


class Quantized(nn.Module):
    """Keeps its scales as bitsandbytes' layers do: in the state dict, from which it does not load them."""

    def __init__(self, bits):
        super().__init__()
        self.weight, self.bits = nn.Parameter(torch.randint(-7, 8, (8, 8), dtype=torch.int8), requires_grad=False), bits
        if bits == 8:
            self.weight.SCB = torch.rand(8) / 8
        else:
            self.weight.quant_state = Scales(torch.rand(8) / 8)

    def scales(self):
        return self.weight.SCB if self.bits == 8 else self.weight.quant_state.absmax

    def forward(self, x):
        return x @ self.weight.float() * self.scales()

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + ("SCB" if self.bits == 8 else "weight.absmax")] = self.scales()


def load_quantized(folder, bits):
    def engine_of(seed):
        return make_engine([*layers(seed), Quantized(bits), nn.Sequential(Quantized(bits))], 2, loss_fn)

    first, second = engine_of(0), engine_of(1)
    train(first, 1)
    first.save_checkpoint(folder / "whole")
    first.save_checkpoint(folder / "adapter", exclude_frozen_parameters=True)
    own = {name: tensor.clone() for name, tensor in second.module.state_dict().items() if name[0] in "45"}
    second.load_checkpoint(folder / "adapter")
    assert_same({name: second.module.state_dict()[name] for name in own}, own)
    second.load_checkpoint(folder / "whole")
    assert_same(train(second, 2) or {}, train(first, 2) or {})

    plain = make_engine([*layers(), nn.Linear(8, 8), nn.Identity()], 2, loss_fn)
    with pytest.raises(stagewise.CheckpointError, match="Quantize the model as before"):
        plain.load_checkpoint(folder / "whole", load_module_strict=False)


@pytest.mark.parametrize("bits", [8, 4])
def test_scales_go_with_their_quantized_weights(tmp_path, bits):
    on_ranks(2, load_quantized, tmp_path, bits)
