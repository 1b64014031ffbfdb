"""DeepSpeed's layer files: written beside a checkpoint in one atomic save, and read from converters."""

import itertools
import os
import shutil
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from support.ranks import on_fresh_ranks, on_ranks
from torch import nn

import stagewise
from stagewise.compat.engine import initialize
from stagewise.compat.layer_files import SWITCHED_OFF
from stagewise.compat.module import PipelineModule

CHANGES = {"open", "os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "os.mkdir"}
NAMES = [f"layer_{index:02}-model_states.pt" for index in range(3)]


def start(stages, layers=None, **arguments):
    module = PipelineModule(layers or [nn.Linear(2, 2) for _ in range(3)], stages, loss_fn=nn.MSELoss(), **arguments)
    return initialize(model=module, config={"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "Adam"}})[0]


def save(engine, folder, step, tag, **options):
    """Every weight holds the step."""
    engine.global_steps = step
    for parameter in engine.module.parameters():
        parameter.data.fill_(step)
    engine.save_checkpoint(folder, tag, **options)
    engine.wait_for_checkpoint()


def steps_seen(engine, folder):
    """Return the steps that a converter and the engine find in each tag. Either raises for a tag that is not whole."""
    found = {}
    for tag in (path for path in folder.glob("[!.]*") if path.is_dir()):
        if paths := [path for path in sorted(tag.glob("layer_*")) if path.exists()]:
            assert [path.name for path in paths] == NAMES
            (found[tag.name],) = {
                value for path in paths for each in torch.load(path).values() for value in each.flatten().tolist()
            }
            engine.load_checkpoint(folder, tag.name)
            assert {engine.global_steps, *(each.flatten()[0].item() for each in engine.module.parameters())} == {
                found[tag.name]
            }
        else:
            assert not (tag / "manifest.json").exists()
    return found


def interrupt_everywhere(root, tag, has_own_file):
    engine, folder, copies, is_copying = start(1), root / "run", [], [True]

    def copy_before_each_change(event, arguments):
        if event in CHANGES and not is_copying and (event != "open" or "w" in str(arguments[1])):
            is_copying.append(True)
            copies.append(shutil.copytree(folder, root / str(len(copies)), symlinks=True))
            is_copying.clear()

    save(engine, folder, 1, "first")
    if has_own_file:
        (folder / "first" / "notes.txt").write_text("mine")
    sys.addaudithook(copy_before_each_change)
    is_copying.clear()
    save(engine, folder, 2, tag, keep=1)
    is_copying.append(True)

    latest = [steps_seen(engine, each)[(each / "latest").read_text()] for each in (*copies, folder)]
    assert [step for step, _ in itertools.groupby(latest)] == [1, 2]
    for each in copies:
        save(engine, each, 3, tag, keep=1)
        assert steps_seen(engine, each) == {tag: 3}
        assert not [path for path in each.rglob("*") if path.is_symlink() or path.name.startswith(".")]
        assert (each / "first" / "notes.txt").exists() == has_own_file
    return len(copies)


@pytest.mark.parametrize("has_own_file", [False, True])
@pytest.mark.parametrize("tag", ["first", "second"])
def test_every_moment_of_a_save_has_one_whole_step(tmp_path, tag, has_own_file):
    (ending,) = on_fresh_ranks(1, interrupt_everywhere, tmp_path, tag, has_own_file)
    assert (ending.error, ending.result > 15) == (None, True)


def die_in_a_save(folder, renames):
    save(engine := start(2), folder, 1, "only")
    count = itertools.count(1)
    sys.addaudithook(
        lambda event, _: event == "os.rename" and next(count) == renames and os.kill(os.getpid(), signal.SIGKILL)
    )
    save(engine, folder, 2, "only")


def step_on_one_rank(folder):
    return steps_seen(start(1), folder)["only"]


@pytest.mark.parametrize(("renames", "step"), [(4, 1), (9, 2)])
def test_a_killed_job(tmp_path, renames, step):
    assert on_fresh_ranks(2, die_in_a_save, tmp_path, renames)[0].exit_code == -signal.SIGKILL
    assert on_ranks(1, step_on_one_rank, tmp_path) == [step]


def save_in_three_ways(folder):
    engine = start(2)
    plain = stagewise.PipelineModule([nn.Linear(2, 2) for _ in range(3)], 2)
    own = stagewise.initialize(model=plain, config={"train_batch_size": 2})[0]
    engine.save_checkpoint(folder, "tag", background=True)
    (folder / "tag" / "notes.txt").touch()
    save(engine, folder, 1, "tag", background=True)
    assert steps_seen(engine, folder) == {"tag": 1}
    with pytest.raises(stagewise.CheckpointError, match="would stay at the old step"):
        own.save_checkpoint(folder, "tag")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SWITCHED_OFF, "1")
        save(engine, folder, 2, "tag")
    assert not list(folder.glob("tag/*.pt"))
    own.load_checkpoint(folder)
    own.save_checkpoint(folder, "own")
    assert (own.global_steps, list(folder.glob("own/*.pt"))) == (2, [])


def test_they_can_be_switched_off_and_leave_no_stale_ones(tmp_path):
    on_ranks(4, save_in_three_ways, tmp_path)


class Shard(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.scale = nn.Parameter(torch.randn(2, 3) + dist.get_rank()), nn.Parameter(torch.ones(1))
        self.rows.model_parallel, self.rows.partition_dim = True, 0


def converted(folder, shards, stubs):
    (folder / "start").mkdir()
    (folder / "latest").write_text("start")
    for index, shard in itertools.product(range(2), range(shards)):
        state = {"rows": torch.full((2, 3), 10.0 * index + shard), "scale": torch.full((1,), 7.0)}
        torch.save(state, folder / "start" / f"layer_{index:02}-model_{shard:02}-model_states.pt")
    stub = {
        "module": None,
        "optimizer": None,
        "dp_world_size": 1,
        "mp_world_size": 2,
        "global_steps": 5,
        "skipped_steps": 1,
    }
    for number in range(stubs):
        torch.save(stub, folder / "start" / f"mp_rank_{number:02}_model_states.pt")


def load_converted(folder, shards):
    topology = stagewise.PipeModelDataParallelTopology(2, shards, 1) if shards else None
    engine = start(2, [Shard(), Shard()], topology=topology)
    with pytest.raises(stagewise.CheckpointError, match="load_module_only"):
        engine.load_checkpoint(folder)
    engine.load_checkpoint(folder, load_optimizer_states=False)
    (rows, scale), expected = engine.module.parameters(), 10 * engine.stage_id + engine.grid.get_slice_parallel_rank()
    assert (rows.unique().tolist(), scale.item(), engine.global_steps, engine.global_samples) == ([expected], 7, 5, 5)
    engine.save_checkpoint(folder, "again")


@pytest.mark.parametrize("shards", [0, 1, 2], ids=["no model axis", "one shard", "two shards"])
def test_a_converters_checkpoint(tmp_path, shards):
    converted(tmp_path, max(shards, 1), stubs=2)
    on_ranks(2 * max(shards, 1), load_converted, tmp_path, shards)
    for path in tmp_path.glob("start/layer_*"):
        name = path.name if shards else path.name.replace("-model_00", "")
        torch.testing.assert_close(torch.load(tmp_path / "again" / name), torch.load(path))


def load_weights(folder):
    try:
        return start(1, [Shard(), Shard()]).load_checkpoint(folder, load_module_only=True) and "loaded"
    except stagewise.CheckpointError as error:
        return str(error)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (None, "loaded"),
        ("layer_00-model_01", "one of 2 shards"),
        ("layer_00", "for the same layer"),
        ("layer_00-model_02", "for shard 1"),
    ],
)
def test_files_that_do_not_fit(tmp_path, other, message):
    converted(tmp_path, 1, stubs=1)
    if other:
        shutil.copy(tmp_path / "start/layer_00-model_00-model_states.pt", tmp_path / f"start/{other}-model_states.pt")
    assert message in on_ranks(1, load_weights, tmp_path)[0]
