import pytest
import torch

from stagewise.config import Choice
from stagewise.errors import ConfigError
from stagewise.optim.schedulers import build_scheduler

# The learning rates of the first eight updates under DeepSpeed 0.20.3, for an optimizer with lr=0.5.
RECORDED = [
    ("WarmupLR", {"warmup_num_steps": 3}, [0.0, 0.0, 0.31546487678572865, 0.5, 0.5, 0.5, 0.5, 0.5]),
    (
        "WarmupLR",
        {"warmup_min_lr": 0.1, "warmup_max_lr": 0.3, "warmup_num_steps": 1, "warmup_type": "linear"},
        [0.1, 0.1, 0.2, 0.3, 0.3, 0.3, 0.3, 0.3],
    ),
    (
        "WarmupDecayLR",
        {"warmup_num_steps": 3, "total_num_steps": 5},
        [0.0, 0.0, 0.0006309297535714573, 0.001, 0.001, 0.0005, 0.0, 0.0],
    ),
    (
        "WarmupCosineLR",
        {"warmup_num_steps": 2, "total_num_steps": 6, "warmup_min_ratio": 0.2},
        [0.0, 0.1, 0.5, 0.4267840176271072, 0.250025, 0.0732659823728928, 5e-05, 5e-05],
    ),
    (
        "LRRangeTest",
        {"lr_range_test_step_size": 4},
        [0.001, 0.00125, 0.0015, 0.00175, 0.002, 0.0022500000000000003, 0.0025, 0.00275],
    ),
    (
        "LRRangeTest",
        {"lr_range_test_step_size": 3, "lr_range_test_staircase": True},
        [0.001, 0.001, 0.001, 0.002, 0.002, 0.002, 0.003, 0.003],
    ),
    (
        "OneCycle",
        {
            "cycle_min_lr": 0.1,
            "cycle_max_lr": 0.5,
            "cycle_first_step_size": 2,
            "decay_step_size": 2,
            "decay_lr_rate": 1,
        },
        [0.1, 0.30000000000000004, 0.5, 0.30000000000000004, 0.1, 0.06666666666666667, 0.05, 0.04],
    ),
    (
        "OneCycle",
        {
            "cycle_min_lr": 0.1,
            "cycle_max_lr": 0.5,
            "cycle_first_step_size": 4,
            "cycle_second_step_size": 3,
            "cycle_first_stair_count": 2,
        },
        [0.1, 0.1, 0.30000000000000004, 0.30000000000000004, 0.5, 0.30000000000000004, 0.1, 0.1],
    ),
]
CYCLE = {"cycle_min_lr": 0.1, "cycle_max_lr": 0.5, "cycle_first_step_size": 2}


def adam(*lrs):
    return torch.optim.Adam([{"params": [torch.zeros(1)], "lr": lr} for lr in lrs or [0.5]])


def used(scheduler, updates, key="lr"):
    values = []
    for _ in range(updates):
        groups = scheduler.optimizer.param_groups
        assert scheduler.get_last_lr() == [group["lr"] for group in groups]
        values.append(groups[0][key])
        scheduler.optimizer.step()
        scheduler.step()
    return values


@pytest.mark.parametrize(("name", "params", "want"), RECORDED)
def test_rates_are_deepspeeds(name, params, want):
    # One unit in the last place, since log and cos come from the platform's C library.
    assert used(build_scheduler(Choice(name, params), adam()), 8) == pytest.approx(want, rel=3e-16, abs=0)


@pytest.mark.parametrize(("name", "params", "want"), RECORDED)
def test_a_resumed_schedule_goes_on_from_its_next_update(name, params, want):
    first, loaded = (build_scheduler(Choice(name, params), adam()) for _ in range(2))
    used(first, 3)
    assert first.state_dict() == {"last_batch_iteration": 2}
    loaded.load_state_dict(first.state_dict())
    configured = build_scheduler(Choice(name.lower(), params | first.state_dict()), adam())
    assert used(loaded, 5) == used(configured, 5) == used(first, 5)


def test_one_cycle_moves_beta1_against_the_rate():
    params = CYCLE | {"decay_step_size": 1, "decay_mom_rate": 0.01}
    beta1, beta2 = zip(*used(build_scheduler(Choice("OneCycle", params), adam()), 7, "betas"), strict=True)
    assert beta1 == pytest.approx([0.8, 0.85, 0.8, 0.85, 0.9, 0.909, 0.918])
    assert set(beta2) == {0.99}
    still = build_scheduler(Choice("OneCycle", CYCLE | {"cycle_momentum": False}), adam())
    assert set(used(still, 3, "betas")) == {(0.9, 0.999)}


def test_one_cycle_leaves_an_optimizer_without_betas_alone():
    optimizer = torch.optim.SGD([torch.zeros(1)], momentum=0.5)
    assert used(build_scheduler(Choice("OneCycle", CYCLE), optimizer), 2, "momentum") == [0.5, 0.5]
    assert "betas" not in optimizer.param_groups[0]


def test_each_group_has_its_own_range():
    choice = Choice("WarmupLR", {"warmup_min_lr": [0.125, 0.25]})
    scheduler = build_scheduler(choice, adam(0.5, 1.0))
    assert scheduler.get_lr() == [0.125, 0.25]
    scheduler.step(1000)
    assert scheduler.get_lr() == [0.5, 1.0]
    assert build_scheduler(choice, torch.optim.Adam([{"params": []}])).get_lr() == [0.125]


def test_a_tensor_rate_is_written_in_place():
    lr = torch.tensor(0.5)
    scheduler = build_scheduler(Choice("WarmupLR"), adam(lr))
    assert lr == 0
    scheduler.step(1000)
    assert lr == 0.5


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("StepLR", {"step_size": 2, "gamma": 0.5}),
        ("MultiStepLR", {"milestones": [1, 3]}),
        ("CosineAnnealingWarmRestarts", {"T_0": 2, "last_epoch": -1}),
        ("OneCycleLR", {"max_lr": [0.1], "total_steps": 10, "anneal_strategy": "linear"}),
        ("CyclicLR", {"base_lr": 0.1, "max_lr": 0.2, "mode": "triangular2", "cycle_momentum": False}),
        ("LambdaLR", {"lr_lambda": lambda i: 1 / (i + 1)}),
    ],
)
def test_torchs_schedules(name, params):
    want = used(getattr(torch.optim.lr_scheduler, name)(adam(), **params), 5)
    assert used(build_scheduler(Choice(name.upper(), params), adam()), 5) == want


def test_a_run_shorter_than_its_warm_up_warns():
    with pytest.warns(UserWarning, match="is 100, but the warm-up takes 1000"):
        build_scheduler(Choice("WarmupDecayLR", {"total_num_steps": 100}), adam())


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("WarmupCosine", {}, "Did you mean 'WarmupCosineLR'"),
        ("WarmupLR", {"warmup_steps": 5}, "Did you mean 'warmup_num_steps'"),
        ("WarmupLR", {"warmup_type": "cosine"}, "'log', 'linear'"),
        ("WarmupLR", {"warmup_max_lr": [1, 2]}, r"each parameter group \(1 here\)"),
        ("WarmupLR", {"warmup_max_lr": [-1]}, "0 or more"),
        ("WarmupDecayLR", {}, "'scheduler.params.total_num_steps' is missing"),
        ("OneCycle", {"cycle_min_lr": 0}, "'scheduler.params.cycle_max_lr' is missing"),
        ("StepLR", {}, "'scheduler.params.step_size' is missing"),
        ("StepLR", {"step_size": True}, "'scheduler.params.step_size' is True"),
        ("LambdaLR", {"lr_lambda": "lambda i: 1"}, "a function"),
        ("LinearLR", {"start_factor": 2}, "is refused: Starting multiplicative factor"),
        ("ReduceLROnPlateau", {}, "needs a metric"),
        ("SequentialLR", {}, "other schedulers"),
    ],
)
def test_refusals(name, params, message):
    with pytest.raises(ConfigError, match=message):
        build_scheduler(Choice(name, params), adam())
