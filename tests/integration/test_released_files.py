"""Checkpoints and a plan written by an earlier release load, and training continues as it did in that release."""

import json

import pytest
import torch
from fixtures.release.make import CHECKPOINTS, FOLDER, RANKS, arithmetic, make_engine, resume
from safetensors.torch import load_file
from support.ranks import on_ranks

from stagewise.plan.plan import FORMAT

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
# Absolute tolerances for CPUs whose kernels round differently from those that wrote the files.
TOLERANCES = {"fp32": 1e-4, "bf16-zero1": 2e-2, "fp16": 4e-3, "lora": 1e-4, "plan": 1e-4}


def expected_weights(name):
    tensors = load_file(FOLDER / "expected.safetensors")
    return {key.removeprefix(f"{name}/"): value for key, value in tensors.items() if key.startswith(f"{name}/")}


@pytest.mark.parametrize("name", TOLERANCES)
def test_training_continues_as_in_the_release(name):
    same_kernels = on_ranks(1, arithmetic) == [EXPECTED["arithmetic"]]
    tolerance = 0 if same_kernels else TOLERANCES[name]

    ranks = on_ranks(RANKS, resume, name, seconds=120)

    for results, _ in ranks:
        assert results["state"] == EXPECTED[name]["state"]
        assert results["lr"] == pytest.approx(EXPECTED[name]["lr"], rel=1e-12)
        assert results["losses"] == pytest.approx(EXPECTED[name]["losses"], rel=0, abs=tolerance)
    torch.testing.assert_close(dict(ranks[0][1]), expected_weights(name), rtol=0, atol=tolerance)


def resume_without(name, missing):
    if missing == "optimizer state":
        return resume(name, load_optimizer_states=False)[1]
    dropout = torch.nn.functional.dropout

    def dropout_with_other_masks(*args, **kwargs):
        torch.rand(1)
        return dropout(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "dropout", dropout_with_other_masks)
        return resume(name)[1]


@pytest.mark.parametrize("missing", ["optimizer state", "dropout masks"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_tolerance_detects_lost_state(name, missing):
    weights = on_ranks(RANKS, resume_without, name, missing, seconds=120)[0]
    error = max((weights[key] - value).abs().max() for key, value in expected_weights(name).items())
    assert error > 2 * TOLERANCES[name]


def save_loaded_plan(path):
    make_engine("plan", 0, {"plan": str(FOLDER / "plan.json")}).plan.save(path)


def test_saving_the_plan_again_keeps_every_released_field(tmp_path):
    on_ranks(RANKS, save_loaded_plan, tmp_path / "plan.json")
    saved, released = (json.loads((folder / "plan.json").read_text()) for folder in (tmp_path, FOLDER))
    assert (released.pop("stagewise_plan"), saved["stagewise_plan"]) == (1, FORMAT)
    for block in (block for program in released["programs"] for action in program for block in action[3]):
        block.append(["addmm", "convolution", "mm"] if block[2] == "cheap" else [])  # what format 1 kept
    released["prediction"]["host_bytes"] = []  # it offloaded nothing
    assert {key: saved[key] for key in released} == released
