"""A run that is saved goes on, on any layout, as if it had never stopped."""

import argparse
import json
import shutil
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from support.cases import vectors
from support.ranks import on_ranks
from support.resumable import make_run, train
from support.sharded import STYLES, Gated, language_model, token_batch
from support.training import assert_same, make_engine
from torch import nn

import stagewise
from stagewise.checkpointer.groups import regrouped
from stagewise.cli import main

ZERO, BF16 = {"zero_optimization": {"stage": 1}}, {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2}}


def start(folder, layout, config):
    engine = make_run(layout, config)
    train(engine, 3)
    engine.save_checkpoint(folder, client_state={"note": "x"})
    return train(engine, 4)


def resume(folder, layout, config):
    engine = make_run(layout, config, seed=99)
    path, client_state = engine.load_checkpoint(folder)
    assert (Path(path).parent.name, client_state, engine.global_steps) == ("global_step3", {"note": "x"}, 3)
    return train(engine, 4)


@pytest.mark.parametrize("config", [{}, BF16, FP16], ids=["fp32", "bf16", "fp16"])
def test_any_stage_count_goes_on_bit_for_bit(tmp_path, config):
    weights, *figures = on_ranks(2, start, tmp_path, {"num_stages": 2}, config)[0]
    layouts = [{"num_stages": 1}, {"num_stages": 2, "placement": "v"}, {"num_stages": 3, "partition_method": [1, 2]}]
    for layout in layouts:
        got = on_ranks(layout["num_stages"], resume, tmp_path, layout, config)[0]
        assert_same(got[0], weights)
        assert list(got[1:]) == figures


@pytest.mark.parametrize(
    ("before", "after"), [((2, 4, ZERO), (3, 3, {})), ((2, 2, {}), (1, 2, ZERO)), ((1, 4, ZERO), (2, 4, ZERO))]
)
def test_other_replica_counts_and_zero_settings(tmp_path, before, after):
    want = on_ranks(before[1], start, tmp_path, {"num_stages": before[0]}, before[2])[0][0]
    assert_same(on_ranks(after[1], resume, tmp_path, {"num_stages": after[0]}, after[2])[0][0], want, rounding=True)
    names = [name for file in tmp_path.glob("*/*.safetensors") for name in load_file(file)]
    assert len(names) == len(set(names))


def train_sharded(folder, stages, shards, kind, resumes):
    torch.manual_seed(0)
    grid = stagewise.PipelineParallelGrid(stagewise.PipeModelDataParallelTopology(stages, shards, 1))
    if kind == "dtensor":
        case, module = language_model(), {"shards": shards, "tensor_parallel": STYLES}
        layers, loss_fn, batches = case.layers, case.loss_fn, list(map(token_batch, range(4)))
    else:
        layers, loss_fn, batches, module = (
            [Gated(), Gated()],
            F.mse_loss,
            list(map(vectors, range(4))),
            {"shards": shards},
        )
        for layer in layers:
            layer.shard(grid.get_slice_parallel_group())
    engine = make_engine(layers, stages, loss_fn, None, module)
    if resumes:
        engine.load_checkpoint(folder)
    else:
        engine.train_batch(iter(batches))
        engine.save_checkpoint(folder)
    saved = engine.full_state_dict()
    engine.train_batch(iter(batches))
    return saved, engine.full_state_dict()


@pytest.mark.parametrize("kind", ["dtensor", "by hand"])
def test_other_shard_counts_and_the_export(tmp_path, kind):
    saved, want = on_ranks(4, train_sharded, tmp_path, 2, 2, kind, False)[0]
    for stages, shards in [(2, 1), (1, 4)]:
        loaded, got = on_ranks(stages * shards, train_sharded, tmp_path, stages, shards, kind, True)[0]
        assert_same(loaded, saved)
        assert_same(got, want, rounding=True)
    assert main(["export", str(tmp_path), str(tmp_path / "model.safetensors")]) == 0
    assert_same(load_file(tmp_path / "model.safetensors"), saved)


def train_in_groups(folder, stages, resumes):
    """A stage has only the groups that it has members for, so its scheduler's lists are its own."""
    torch.manual_seed(0)
    layers = [nn.Linear(8, 8, bias=False), nn.LayerNorm(8), nn.LayerNorm(8)]

    def optimizer(parameters):
        groups = [{"params": [p for p in parameters if p.dim() == dim], "lr": lr} for dim, lr in ((1, 0.1), (2, 0.01))]
        return torch.optim.RMSprop([group for group in groups if group["params"]])

    def scheduler(made):
        return torch.optim.lr_scheduler.LambdaLR(made, lambda step: 1 / (1 + step))

    engine = make_engine(layers, stages, F.mse_loss, optimizer=optimizer, lr_scheduler=scheduler)
    batches = list(map(vectors, range(4)))
    if resumes:
        engine.load_checkpoint(folder)
    else:
        engine.train_batch(iter(batches))
        engine.save_checkpoint(folder)
    for _ in range(2):
        engine.train_batch(iter(batches))
    return engine.full_state_dict()


def test_groups_follow_their_members(tmp_path):
    want = on_ranks(3, train_in_groups, tmp_path, 3, False)[0]
    assert_same(on_ranks(1, train_in_groups, tmp_path, 1, True)[0], want)


def test_a_schedulers_other_lists_stay():
    stages = [{"groups": [{}, {}], "schedule": {"base_lrs": [1, 2], "boundaries": [3, 6]}}]
    assert regrouped(stages, [(0, 1)], {"base_lrs": [0], "boundaries": [0, 0]}) == {
        "base_lrs": [2],
        "boundaries": [3, 6],
    }


class Counting:
    def __init__(self):
        self.position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield torch.full((4, 8), float(self.position)), torch.zeros(4, 8)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.calls, self.generator = 0, torch.Generator().manual_seed(0)
        self.register_buffer("table", torch.eye(3, dtype=torch.complex128).to_sparse())

    def forward(self, x):
        self.calls += 1
        return super().forward(x.sin()) + torch.rand((), generator=self.generator)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


CLIENT_STATE = {
    "arguments": argparse.Namespace(rate=float("inf"), out=Path("a/b")),
    "window": deque([1], 3),
    (1, "b"): [None, {2}, b"\0", torch.float16, np.float32(0.5), 2**80],
}


def restore_what_is_the_users(folder):
    def run(loader):
        engine = make_engine([Remembering(), Remembering()], 2, F.mse_loss)
        return engine, stagewise.RepeatingLoader(loader)

    (first, data), (second, other) = run(Counting()), run(loader := Counting())
    first.train_batch(data)
    own = {"rank": dist.get_rank(), "array": np.arange(3), "tensor": torch.get_rng_state()}
    first.save_checkpoint(folder, "a", CLIENT_STATE | own, background=True)
    loss = first.train_batch(data)
    with pytest.raises(stagewise.CheckpointError, match="client_state/model is a Linear"):
        first.save_checkpoint(folder, client_state={"model": nn.Linear(1, 1)})

    state = second.load_checkpoint(folder)[1]
    torch.testing.assert_close({key: state.pop(key) for key in own}, own)
    assert (state, state["window"].maxlen) == (CLIENT_STATE, 3)
    assert second.train_batch(other) == loss
    assert (loader.position, second.module.forward_funcs[0].calls) == ([8, 0][dist.get_rank()], 8)


def test_client_state_loaders_and_the_layers_own_state(tmp_path):
    on_ranks(2, restore_what_is_the_users, tmp_path)


def resume_noisy_replicas(folder):
    def run():
        layer = Remembering()
        del layer.table
        layer.generator.manual_seed(dist.get_rank())
        return make_engine([layer], 1, F.mse_loss)

    first, second, batches = run(), run(), list(map(vectors, range(4)))
    first.train_batch(iter(batches))
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    assert first.train_batch(iter(batches)) == second.train_batch(iter(batches))
    with pytest.raises(stagewise.ConfigError, match="disagree on the checkpoint's tag"):
        second.load_checkpoint(folder, dist.get_rank())


def test_each_replica_gets_its_own_generators(tmp_path):
    on_ranks(2, resume_noisy_replicas, tmp_path)


def keep_beside_links(folder):
    engine = make_run({"num_stages": 1}, {})
    engine.save_checkpoint(folder / "other", "final")
    engine.save_checkpoint(folder / "run", "a")
    (folder / "run" / "pretrained").symlink_to(folder / "other" / "final")
    (folder / "run" / "best").symlink_to("a")
    for tag in "abc":
        engine.save_checkpoint(folder / "run", tag, keep=1)
    assert not (folder / "run" / "b").exists()
    assert all(engine.load_checkpoint(folder / "run", tag)[0] for tag in ("pretrained", "best", "c"))


def test_keep_spares_links_and_what_they_name(tmp_path):
    on_ranks(1, keep_beside_links, tmp_path)


def load_in_part(folder):
    first = make_run({"num_stages": 2}, {})
    assert first.load_checkpoint(folder / "nothing") == (None, None)
    frozen = next(first.module.parameters()).requires_grad_(False)
    train(first, 2)
    for tag in range(4):
        first.save_checkpoint(folder, tag, exclude_frozen_parameters=True, keep=2)
    assert sorted(path.name for path in folder.iterdir()) == ["2", "3", "latest"]

    second = make_run({"num_stages": 2}, {}, seed=5)
    before = next(second.module.parameters()).clone()
    second.load_checkpoint(folder, load_module_only=True)
    assert (second.global_steps, len(second.optimizer.state)) == (0, 0)
    assert before.equal(next(second.module.parameters()))
    assert not before.equal(frozen)
    assert all(map(torch.equal, list(first.module.parameters())[1:], list(second.module.parameters())[1:]))


def load_into_a_longer_model(folder):
    def run(depth):
        config = {"scheduler": {"type": "WarmupLR"}}
        return make_engine([nn.Linear(8, 8) for _ in range(depth)], 1, F.mse_loss, config=config)

    first, second = run(1), run(2)
    first.train_batch(map(vectors, range(4)))
    first.save_checkpoint(folder, "a", save_latest=False)
    with pytest.warns(UserWarning, match="Pass tag='a'"):
        assert second.load_checkpoint(folder) == (None, None)
    second.load_checkpoint(folder, "a", load_module_strict=False, load_lr_scheduler_states=False)
    assert second.full_state_dict()["0.weight"].equal(first.full_state_dict()["0.weight"])
    assert (second.global_steps, second.lr_scheduler.last_batch_iteration) == (1, -1)


def test_a_part_is_loaded_on_request(tmp_path):
    on_ranks(1, load_into_a_longer_model, tmp_path)


def test_options(tmp_path):
    on_ranks(2, load_in_part, tmp_path)


def resume_the_fixture(folder):
    engine = make_run({"num_stages": 3}, BF16, seed=7)
    client_state = engine.load_checkpoint(folder)[1]
    return client_state, engine.full_state_dict(), train(engine, 2)


def test_format_1_opens(tmp_path):
    """Saved on 2 stages × 2 replicas with ZeRO and bf16. These files never change."""
    fixture = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1", tmp_path / "copy")
    client_state, loaded, (_, losses, rates, _) = on_ranks(3, resume_the_fixture, fixture)[0]
    expected = json.loads((fixture / "expected.json").read_text())
    assert client_state == {"epoch": 1}
    assert_same(loaded, load_file(fixture / "weights.safetensors"))
    assert losses == pytest.approx(expected["losses"], rel=1e-2)  # bf16 kernels differ between processors
    assert rates == pytest.approx(expected["rates"])
