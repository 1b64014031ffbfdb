"""What projects built on DeepSpeed's pipeline rely on. `make test-peers` compares the same with DeepSpeed itself."""

import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from support.commands import stagewise as command
from support.ranks import on_ranks
from torch import nn

import stagewise
from stagewise.compat import checkpointing
from stagewise.compat.checkpointing import TRACKER
from stagewise.compat.engine import PipelineEngine, initialize
from stagewise.compat.module import PipelineModule
from stagewise.optim.algorithms import DeepSpeedCPUAdam

CONFIG = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3, "gradient_clipping": 0}
CONFIG["optimizer"] = {"type": "SGD", "params": {"lr": 0.1}}
DATA = [tuple(pair) for pair in torch.randn(3, 2, 2, 4, generator=torch.Generator().manual_seed(0))]


class Noisy(nn.Linear):
    """Each draws from its own stream, so that the order of the stages does not matter."""

    def __init__(self, name, is_inner):
        super().__init__(4, 4)
        self.name, self.is_inner = name, is_inner

    def noisy(self, value):
        for _ in range(2):
            with TRACKER.fork(self.name):
                value = F.dropout(super().forward(value).tanh(), 0.3)
        return (value,)

    def forward(self, value):
        return checkpointing.checkpoint(self.noisy, value=value) if self.is_inner else self.noisy(value)[0]


def reseed():
    TRACKER.reset()
    for number in range(4):
        TRACKER.add(str(number), number)


def train_with_the_tracker(is_inner, arguments, pipeline):
    layers = [Noisy(str(number), is_inner) for number in range(4)]
    plain, generators = copy.deepcopy(layers), [torch.Generator().manual_seed(number) for number in range(4)]
    for _ in range(2):
        for value, target in DATA:
            for layer, generator in zip(plain, generators, strict=True):
                for _ in range(2):
                    value = F.linear(value, layer.weight, layer.bias).tanh()
                    value = value * torch.empty_like(value).bernoulli_(0.7, generator=generator) / 0.7
            (F.mse_loss(value, target) / 3).backward()
        (optimizer := torch.optim.SGD(nn.ModuleList(plain).parameters(), 0.1)).step()
        optimizer.zero_grad()
    reseed()
    engine = initialize(
        model=PipelineModule(layers, 2, loss_fn=F.mse_loss, **arguments), config=CONFIG | {"pipeline": pipeline}
    )[0]
    for _ in range(2):
        engine.train_batch(iter(DATA))
    for name, parameter in engine.module.named_parameters():
        torch.testing.assert_close(parameter, nn.ModuleList(plain).get_parameter(name))


@pytest.mark.parametrize(
    ("is_inner", "arguments", "pipeline"),
    [
        (False, {}, {}),
        (True, {}, {}),
        (False, {"activation_checkpoint_interval": 2}, {"use_reentrant": True}),
        (True, {"activation_checkpoint_interval": 1}, {"use_reentrant": False}),
        (False, {"activation_checkpoint_interval": 1, "activation_checkpoint_func": checkpointing.checkpoint}, {}),
    ],
)
def test_the_tracker_is_replayed_under_any_recomputation(is_inner, arguments, pipeline):
    on_ranks(2, train_with_the_tracker, is_inner, arguments, pipeline)


def test_the_tracker_is_replayed_outside_the_engine():
    results = []
    for is_inner in (False, True):
        torch.manual_seed(0)
        reseed()
        layer = Noisy("0", is_inner)
        layer(layer(DATA[0][0])).sum().backward()
        results.append((layer.weight.grad, TRACKER.get_states()))
    TRACKER.reset()
    torch.testing.assert_close(*results, rtol=0, atol=0)


class ByHand(PipelineModule):
    def __init__(self, method, bounds=(0, 3, 4)):
        self.bounds, self.seen, self.side = bounds, [], None
        layers = [self.add, nn.Linear(4, 4), nn.Dropout(0.0), nn.Linear(4, 4)]
        super().__init__(
            layers, 2, loss_fn=self.error, partition_method=method, activation_checkpoint_func=self.counted
        )

    def add(self, pair):
        self.seen.append(type(pair))
        return pair[0] + pair[1]

    def counted(self, function, *inputs):
        self.seen.append("checkpoint")
        return function(*inputs)

    def error(self, output, target):
        self.side = {"mean": target.mean()}
        return F.mse_loss(output, target)

    def get_additional_losses(self):
        return self.side

    def _count_layer_params(self):
        return [9, 1, 1, 1]

    def _partition_layers(self, method):
        if method != "by hand":
            return super()._partition_layers(method)
        return self._set_bounds(*self.bounds[self._topo.get_coord(self.global_rank).pipe :][:2])


def train_by_hand():
    assert ByHand("parameters").parts == [0, 1, 4]
    assert "from 0 to 4" in refusal(ByHand, "by hand", (1, 2, 4))
    module, data = ByHand("by hand"), itertools.cycle([([value, value], target) for value, target in DATA])
    config = {key: value for key, value in CONFIG.items() if key != "optimizer"} | {"zero_optimization": {"stage": 1}}
    engine = initialize(model=module, config=config | {"pipeline": {"activation_checkpoint_interval": 1}})[0]
    engine._configure_optimizer(functools.partial(DeepSpeedCPUAdam, lr=0.1), list(module.parameters()))
    engine.lr_scheduler = torch.optim.lr_scheduler.StepLR(engine.optimizer, 1, 0.5)
    module.get_submodule("2" if engine.stage_id == 0 else "3").eval()
    engine.train_batch(data)
    assert module.parts == [0, 3, 4]
    assert all(part.training for part in module.modules())
    assert set(module.seen) == ({tuple, "checkpoint"} if engine.stage_id == 0 else {"checkpoint"})
    torch.testing.assert_close(engine.get_additional_losses(), {"mean": torch.stack([each[1] for each in DATA]).mean()})
    module.activation_checkpoint_interval = 0
    module.seen.clear()
    engine.train_batch(data)
    assert "checkpoint" not in module.seen
    wrapper = engine.optimizer
    assert (type(wrapper.optimizer), hasattr(wrapper.optimizer, "optimizer")) == (DeepSpeedCPUAdam, False)
    assert (wrapper.cur_scale, wrapper.overflow, engine.was_step_applied(), engine.get_lr()) == (
        1,
        False,
        True,
        [0.025],
    )
    with pytest.warns(RuntimeWarning) if engine.global_rank == 0 else torch.enable_grad():
        engine.train_batch(itertools.repeat(([DATA[0][0] * torch.inf] * 2, DATA[0][1])))
    assert (wrapper.overflow, engine.was_step_applied()) == (True, False)


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_subclass_with_deepspeeds_habits(ranks):
    on_ranks(ranks, train_by_hand)


def train_once(kind=PipelineModule, on_engine=None):
    engine = initialize(model=kind([nn.Linear(4, 4)], 1, loss_fn=F.mse_loss), config=CONFIG)[0]
    vars(engine).update(on_engine or {})
    return engine.train_batch(iter(DATA))


def refusal(function, *arguments):
    with pytest.raises(stagewise.ConfigError) as caught:
        function(*arguments)
    return str(caught.value)


def patch_everywhere():
    places = (PipelineEngine, "_exec_forward_pass"), (PipelineEngine, "step"), (PipelineModule, "load_state_dir")
    for owner, name in places:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, functools.partial(getattr(owner, name)))
            assert f"{owner.__name__}.{name}, which stagewise would never" in refusal(train_once)
    subclass = type("Mine", (PipelineModule,), {"_is_checkpointable": print})
    assert "Mine._is_checkpointable: Pass PipelineModule checkpointable_layers" in refusal(train_once, subclass)
    assert "_report_progress" in refusal(train_once, PipelineModule, {"_report_progress": print})
    assert "_exec_schedule" in refusal(type("Mine", (PipelineEngine,), {"_exec_schedule": print}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PipelineEngine._INSTRUCTION_MAP, int, print)
        assert "_INSTRUCTION_MAP" in refusal(train_once)
    with pytest.MonkeyPatch.context() as patch:
        original = PipelineEngine.train_batch
        patch.setattr(PipelineEngine, "train_batch", lambda *arguments: -original(*arguments))
        assert train_once(on_engine={"_support_torch_style_backward": True, "_my_helper": print}) < 0


def test_a_patch_is_called_or_refused():
    on_ranks(1, patch_everywhere)


PROJECT = """
import abc, itertools, pytest, torch, deepspeed, mine
from deepspeed.checkpoint import UNIVERSAL_CHECKPOINT_INFO
from deepspeed.moe.layer import MoE
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.pipe import p2p, schedule
from deepspeed.utils.timer import SynchronizedWallClockTimer

from deepspeed.runtime.pipe.schedule import ForwardPass

class Experts(MoE, abc.ABC):
    pass

def train():
    with deepspeed.zero.Init(enabled=False):
        model = deepspeed.PipelineModule([torch.nn.Linear(1, 1)], 1, loss_fn=torch.nn.MSELoss())
    engine = deepspeed.initialize(model=model, config={"train_batch_size": 1, "optimizer": {"type": "SGD"}})[0]
    engine.train_batch(itertools.repeat([torch.ones(1, 1)] * 2))
    assert not isinstance(engine.optimizer, BF16_Optimizer)
    return engine

assert mine.has_started and not hasattr(deepspeed, "a_name_of_some_fork")
for line, message in {
    "Experts()": "deepspeed.moe.layer.MoE is",
    "p2p.send(1)": "p2p.send is .* sends activations",
    "SynchronizedWallClockTimer()": "engine.trace",
    "{}.get(UNIVERSAL_CHECKPOINT_INFO)": "UNIVERSAL_CHECKPOINT_INFO",
    "f'{UNIVERSAL_CHECKPOINT_INFO}'": "UNIVERSAL_CHECKPOINT_INFO",
}.items():
    pytest.raises(ValueError, exec, line, globals()).match(message)
schedule.TrainSchedule.steps = print
deepspeed.DeepSpeedEngine.clip_fp32_gradients = deepspeed.DeepSpeedEngine.load_checkpoint = print
with pytest.warns(UserWarning, match="ignores PipelineEngine.clip_fp32_gradients, .*TrainSchedule.steps"):
    engine = train()
engine.save_checkpoint("run")
assert engine.load_checkpoint("run")[0]
schedule.InferenceSchedule = Experts
deepspeed.runtime.utils.clip_grad_norm_ = print
pytest.raises(ValueError, train).match("--ignore_patches InferenceSchedule,clip_grad_norm_'")
"""


def test_imports_waivers_and_a_copy_of_deepspeed_beside_the_script(tmp_path):
    for folder in ("deepspeed", "site"):
        (tmp_path / folder).mkdir()
    (tmp_path / "deepspeed" / "__init__.py").write_text("raise SystemExit('the copy was imported')")
    (tmp_path / "site" / "sitecustomize.py").write_text("import mine; mine.has_started = True")
    (tmp_path / "site" / "mine.py").touch()
    (tmp_path / "train.py").write_text(PROJECT)
    flags = (
        "--no_layer_files",
        "--ignore_patches=TrainSchedule.steps,DeepSpeedEngine.clip_fp32_gradients,load_checkpoint",
    )
    code, out, err = command(tmp_path, "deepspeed", *flags, "train.py", PYTHONPATH=str(tmp_path / "site"))
    assert code == 0, err
    assert f"{tmp_path / 'deepspeed'} is not used" in out + err
    assert not list(tmp_path.glob("run/*/*.pt"))
