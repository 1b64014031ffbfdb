"""One unmodified script under DeepSpeed and under stagewise. `make test-peers` installs DeepSpeed and runs this."""

import pytest
import torch
from support.scripts import ADAM, SAVED, SCRIPT, gpt_job, run_jobs, run_script

from stagewise.cli import main
from stagewise.compat import patches

pytestmark = pytest.mark.timeout(1200)  # DeepSpeed compiles its CPU kernels at first use

WARM = {"warmup_num_steps": 3, "total_num_steps": 8}
SCHEDULERS = {
    "WarmupLR": {"warmup_num_steps": 3, "warmup_type": "linear"},
    "WarmupDecayLR": WARM | {"warmup_max_lr": 0.01},
    "WarmupCosineLR": WARM | {"warmup_min_ratio": 0.1},
    "LRRangeTest": {"lr_range_test_step_size": 2, "lr_range_test_staircase": True},
    "OneCycle": {"cycle_min_lr": 1e-3, "cycle_max_lr": 1e-2, "cycle_first_step_size": 2, "decay_step_size": 1},
    "StepLR": {"step_size": 2},
}
# DeepSpeed's Lamb and Lion have no CPU kernels.
OPTIMIZERS = {
    "Adam": ("Adam", {}),
    "coupled": ("Adam", {"adam_w_mode": False}),
    "torch_adam": ("Adam", {"torch_adam": True}),
    "AdamW": ("AdamW", {"betas": [0.8, 0.9]}),
    "Adagrad": ("Adagrad", {}),
    "SGD": ("SGD", {"momentum": 0.9}),
    "Muon": ("Muon", {"adam_lr": 3e-3}),
}
CONFIGS = {name: ADAM | {"scheduler": {"type": name, "params": params}} for name, params in SCHEDULERS.items()} | {
    name: {"optimizer": {"type": kind, "params": {"lr": 1e-2, "weight_decay": 0.1} | params}}
    for name, (kind, params) in OPTIMIZERS.items()
}
MOMENTUM = {"optimizer": {"type": "SGD", "params": {"lr": 0.01, "momentum": 0.9}}}
JOBS = {name: {"model": "gpt", "stages": 2, "steps": 8, "config": config} for name, config in CONFIGS.items()}
JOBS["alexnet"] = {"model": "alexnet", "stages": 2, "steps": 12, "config": MOMENTUM}


def assert_alike(got, want, steps=slice(None), rough=False):
    assert got["steps"] == want["steps"]
    assert got["losses"] == pytest.approx(want["losses"][steps], rel=5e-3 if rough else 1e-5)
    torch.testing.assert_close(got["lrs"], want["lrs"][steps], rtol=1e-12, atol=0)
    torch.testing.assert_close(
        got["weights"], want["weights"], rtol=1e-2 if rough else 1e-4, atol=1e-2 if rough else 5e-5
    )


@pytest.fixture(scope="module", params=[2, 4], ids=["one replica", "two replicas"])
def both(request):
    return run_jobs("stagewise", request.param, JOBS), run_jobs("deepspeed", request.param, JOBS)


@pytest.mark.parametrize("name", JOBS)
def test_the_same_losses_lrs_and_weights(both, name):
    assert_alike(both[0][name], both[1][name])


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    theirs = {name: gpt_job(name, 2, 7, save=folder / name, save_at=3) for name in SAVED}
    ours = {name: gpt_job(name, 3, 4, load=folder / name, skip=3) for name in SAVED}
    return run_jobs("deepspeed", 4, theirs), run_jobs("stagewise", 3, ours)


@pytest.mark.parametrize("name", SAVED)
def test_a_run_on_two_stages_resumes_here_on_three(resumed, name):
    assert resumed[1][name]["epoch"] == 7
    assert_alike(resumed[1][name], resumed[0][name], slice(3, None), rough="bf16" in name)


def test_deepspeed_loads_exported_weights(tmp_path):
    ours = run_jobs("stagewise", 3, {"job": gpt_job("fp32", 3, 3, save=tmp_path / "ours", save_at=3)})["job"]
    assert main(["export", str(tmp_path / "ours"), str(tmp_path / "theirs"), "--format", "deepspeed"]) == 0
    job = gpt_job("fp32", 2, 0, load=tmp_path / "theirs", options={"load_module_only": True})
    theirs = run_jobs("deepspeed", 2, {"job": job})["job"]
    torch.testing.assert_close(theirs["weights"], ours["weights"], rtol=0, atol=0)


def test_a_project_with_converters_shards_and_the_rng_tracker(tmp_path):
    for trainer in ("deepspeed", "stagewise"):
        (tmp_path / trainer).mkdir()
        run_script(trainer, 4, SCRIPT.with_name("project.py"), tmp_path / trainer)
    for rank in range(4):
        ours, theirs = (torch.load(tmp_path / trainer / f"{rank}.pt") for trainer in ("stagewise", "deepspeed"))
        assert ours.pop("facts") == theirs.pop("facts")
        assert len(theirs["files"]) == 6
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5, check_dtype=False)


def test_each_guarded_method_is_one_that_deepspeed_has():
    from deepspeed import PipelineEngine, PipelineModule

    for kind, names in ((PipelineEngine, patches.ENGINE_HOOKS), (PipelineModule, patches.MODULE_HOOKS)):
        assert [name for name in names.split() if not hasattr(kind, name)] == []
    assert {name for name in vars(PipelineEngine) if name.startswith("_exec_")} <= set(patches.ENGINE_HOOKS.split())


def test_deepspeed_loads_the_layer_files_of_a_checkpoint(tmp_path):
    ours = run_jobs("stagewise", 3, {"job": gpt_job("fp32", 3, 3, save=tmp_path, save_at=3)})["job"]
    theirs = run_jobs("deepspeed", 2, {"job": gpt_job("fp32", 2, 0, load=tmp_path, options={"load_module_only": True})})
    torch.testing.assert_close(theirs["job"]["weights"], ours["weights"], rtol=0, atol=0)
