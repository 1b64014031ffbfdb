"""Checkpoints that DeepSpeed 0.20.3 wrote, on 2 stages × 2 replicas, opened where it is not installed."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.cases import vectors
from support.ranks import on_ranks
from support.scripts import gpt_job, run_jobs
from support.training import assert_same, make_engine
from torch import nn

import stagewise
from stagewise.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures" / "deepspeed"


def test_they_go_on_with_deepspeeds_own_losses():
    expected = json.loads((FIXTURES / "expected.json").read_text())
    results = run_jobs("stagewise", 3, {name: gpt_job(name, 3, 4, load=FIXTURES / name, skip=3) for name in expected})
    for name, losses in expected.items():
        assert (results[name]["epoch"], results[name]["steps"]) == (7, 7)
        assert results[name]["losses"] == pytest.approx(losses, rel=5e-3 if "bf16" in name else 1e-5)


def export(folder):
    engine = make_engine([nn.Linear(8, 8), nn.ReLU(), torch.tanh, nn.Linear(8, 8)], 2, F.mse_loss)
    engine.train_batch(map(vectors, range(4)))
    engine.save_checkpoint(folder)
    return engine.full_state_dict()


@pytest.fixture
def exported(tmp_path):
    weights = on_ranks(2, export, tmp_path / "ours")[0]
    assert main(["export", str(tmp_path / "ours"), str(tmp_path / "theirs"), "--format", "deepspeed"]) == 0
    return tmp_path / "theirs", weights


def test_the_export_has_a_file_for_each_module(exported):
    folder, weights = exported
    layers = {int(path.name[6:8]): torch.load(path) for path in folder.glob("layer_*-model_states.pt")}
    assert sorted(layers) == [0, 1, 3]
    assert_same({f"{index}.{name}": value for index, own in layers.items() for name, value in own.items()}, weights)


def refusal(folder, frozen=None):
    layers = [nn.Linear(8, 8), nn.ReLU(), torch.tanh, nn.Linear(8, 8)]
    engine = make_engine(layers, 2, F.mse_loss, optimizer=lambda p: torch.optim.Adam([*p][:: -1 if frozen else 1]))
    before = [parameter.clone() for parameter in engine.module.parameters()]
    with pytest.raises(stagewise.CheckpointError) as error:
        engine.load_checkpoint(folder)
    assert all(map(torch.equal, before, engine.module.parameters()))
    return str(error.value)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def with_state(folder, counts):
    """As if each stage's optimizer had held so many biases' worth of state."""
    stage = torch.load(folder / "mp_rank_00_model_states.pt") | {"mp_world_size": len(counts)}
    for number, count in enumerate(counts):
        state = {index: {"step": 1, "exp_avg": torch.zeros(8), "exp_avg_sq": torch.zeros(8)} for index in range(count)}
        optimizer = {"state": state, "param_groups": [{"params": list(range(count)), "betas": (0.9, 0.9), "eps": 0}]}
        torch.save(stage | {"optimizer": optimizer}, folder / f"mp_rank_{number:02}_model_states.pt")


def test_what_cannot_be_trusted_is_refused(exported, tmp_path):
    folder, _ = exported

    def refused(text, *arguments):
        assert all(text in error for error in on_ranks(2, refusal, folder, *arguments))

    refused("no optimizer state")
    with_state(folder, [2, 2])
    refused("No split of this model")
    refused("ambiguous", True)
    second = folder / "mp_rank_01_model_states.pt"
    torch.save(torch.load(second) | {"global_steps": 20, "out": Path("mine")}, second)
    refused("mixes two saves")
    second.unlink()
    refused("mp_rank_01_model_states.pt is missing")

    layer = folder / "layer_03-model_states.pt"
    shutil.copy(layer, tmp_path / "intact")
    data = bytearray(layer.read_bytes())
    data[data.index(torch.load(layer)["bias"].numpy().tobytes())] ^= 1
    layer.write_bytes(data)
    refused("layer_03-model_states.pt is damaged")
    torch.save({"weight": Trap(tmp_path / "sprung")}, layer)
    refused("could run code")
    assert not (tmp_path / "sprung").exists()
