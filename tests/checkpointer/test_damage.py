"""Whenever a writer dies or the disk fills, one whole step loads. Damage is refused before anything changes."""

import builtins
import errno
import itertools
import os
import shutil
import signal
import subprocess

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.ranks import on_fresh_ranks, on_ranks
from support.resumable import make_run, train
from support.training import assert_same, held_state, make_engine
from torch import nn

import stagewise
from stagewise.cli import main

TWO = {"num_stages": 2}


def save_steps(folder, tags):
    engine, weights = make_run(TWO, {}), []
    for tag in tags:
        weights.append(train(engine, 1)[0])
        engine.save_checkpoint(folder, tag)
    return weights


class Saboteur:
    """Acts just before the so-manyth operation that changes a file. A write gets halfway first."""

    def __init__(self, patch, countdown, act):
        self.countdown, self.act, real_open, saboteur = countdown, act, open, self

        class File:
            def __init__(self, file):
                self.file, self.flush, self.fileno = file, file.flush, file.fileno

            def __enter__(self):
                return self

            def __exit__(self, *_):
                self.file.close()

            def write(self, data):
                self.file.write(data[: len(data) // 2])
                self.file.flush()
                saboteur.tick()
                self.file.write(data[len(data) // 2 :])

        def watched_open(path, mode="r", *args, **kwargs):
            return File(self.watch(real_open)(path, mode)) if "w" in mode else real_open(path, mode, *args, **kwargs)

        patch.setattr(builtins, "open", watched_open)
        for name in ("mkdir", "replace", "fsync", "unlink", "rmdir"):
            patch.setattr(os, name, self.watch(getattr(os, name)))

    def tick(self):
        self.countdown -= 1
        if self.countdown == -1:
            self.act()

    def watch(self, function):
        return lambda *args, **kwargs: self.tick() or function(*args, **kwargs)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def save_second_step(folder, tag, victim, countdown, act):
    """Return whether the saboteur got to act."""
    engine = make_run(TWO, {})
    train(engine, 2)
    with pytest.MonkeyPatch.context() as patch:
        saboteur = Saboteur(patch, countdown if dist.get_rank() == victim else 10**9, act)
        try:
            engine.save_checkpoint(folder, tag, keep=1)
        except stagewise.CheckpointError as error:
            assert "No space left" in str(error)
    train(engine, 1)
    return saboteur.countdown < 0


def load_and_save_again(folder):
    engine = make_run(TWO, {}, seed=1)
    engine.load_checkpoint(folder)
    loaded = engine.global_steps, engine.full_state_dict()
    engine.save_checkpoint(folder, "next", keep=1)
    return loaded


@pytest.mark.parametrize("act", [die, fill_the_disk])
@pytest.mark.parametrize(("tag", "victim"), [("old", 0), ("new", 0), ("old", 1)])
def test_a_save_that_stops_at_any_file_operation(tmp_path, tag, victim, act):
    weights, found = on_ranks(2, save_steps, tmp_path / "both", ["old", "new"])[0], set()
    on_ranks(2, save_steps, tmp_path / "start", ["old"])
    for countdown in itertools.count():
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(countdown))
        arguments = 2, save_second_step, folder, tag, victim, countdown, act
        acted = on_fresh_ranks(*arguments)[victim].exit_code if act is die else on_ranks(*arguments)[victim]
        steps, loaded = on_ranks(2, load_and_save_again, folder)[0]
        assert_same(loaded, weights[steps - 1])
        assert sorted(path.name for path in folder.iterdir()) == ["latest", "next"]
        assert len(list((folder / "next").iterdir())) == 3
        found.add(steps)
        if not acted:
            break
    assert countdown > 10
    assert found == {1, 2}


def save_onto_a_small_disk(folder):
    engine = make_engine([nn.Linear(200, 200) for _ in range(2)], 2, F.mse_loss)
    engine.save_checkpoint(folder, "a")
    with pytest.raises(stagewise.CheckpointError, match="No space left"):
        engine.save_checkpoint(folder, "a", {"ballast": torch.zeros(2**20)})
    assert engine.load_checkpoint(folder)[1] == {}
    engine.save_checkpoint(folder, "a")


def test_a_disk_that_is_really_full(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount a file system")
    try:
        on_ranks(2, save_onto_a_small_disk, tmp_path)
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def refusal(folder, layers=None, **arguments):
    engine = make_engine(layers, 2, F.mse_loss) if layers else make_run(TWO, {}, seed=1)
    before = held_state(engine)
    with pytest.raises(stagewise.CheckpointError) as error:
        engine.load_checkpoint(folder[dist.get_rank()] if isinstance(folder, list) else folder, **arguments)
    assert_same(held_state(engine), before)
    assert (engine.global_steps, len(engine.optimizer.state)) == (0, 0)
    return str(error.value)


def flip(share):
    def damage(path):
        data = bytearray(path.read_bytes())
        data[int(share * (len(data) - 1))] ^= 1
        path.write_bytes(data)

    return damage


DAMAGE = [flip(0), flip(0.3), flip(1), lambda path: path.write_bytes(path.read_bytes()[:-1]), os.unlink]


def test_damage_is_refused_by_name(tmp_path, capsys):
    on_ranks(2, save_steps, tmp_path, ["a", "b", "c"])
    flip(0.5)(next(tmp_path.glob("b/*.safetensors")))
    for path, damage in itertools.product(list((tmp_path / "c").iterdir()), DAMAGE):
        sound = path.read_bytes()
        damage(path)
        for text in on_ranks(2, refusal, tmp_path):
            assert path.name in text
            assert "The newest intact tag is 'a'" in text
        assert main(["export", str(tmp_path), str(tmp_path / "out.safetensors")]) == 2
        assert path.name in capsys.readouterr().err
        path.write_bytes(sound)
    manifest = tmp_path / "c" / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version":1', '"format_version":2'))
    assert all("has format 2" in text for text in on_ranks(2, refusal, tmp_path))


@pytest.mark.parametrize(
    ("last", "text"),
    [
        ([nn.Linear(8, 9)], "'4.weight' was saved with shape [8, 8], but has [9, 8]"),
        ([nn.Linear(8, 8), nn.Linear(8, 8)], "Missing keys in checkpoint: '5.bias', '5.weight'"),
        ([], "Unexpected keys in checkpoint: '4.bias', '4.weight'"),
        ([nn.Linear(8, 8)], "The saved optimizer is 'AdamW', not 'SGD'"),
    ],
)
def test_another_model_is_refused(tmp_path, last, text):
    on_ranks(2, save_steps, tmp_path, ["a"])
    layers = [nn.Linear(8, 8), nn.Dropout(), nn.LayerNorm(8), nn.Linear(8, 8), *last]
    assert all(text in error for error in on_ranks(2, refusal, tmp_path, layers))


def save_apart(folders):
    with pytest.raises(stagewise.CheckpointError, match="file system that their hosts share"):
        make_run(TWO, {}).save_checkpoint(folders[dist.get_rank()])


def test_ranks_that_share_no_folder_are_told_so(tmp_path):
    on_ranks(2, save_apart, [tmp_path / "one", tmp_path / "other"])
    on_ranks(2, save_steps, tmp_path / "one", ["a"])
    assert all("hosts share" in text for text in on_ranks(2, refusal, [tmp_path / "one", tmp_path / "other"]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_latest_as_people_write_it(tmp_path, encoding):
    on_ranks(2, save_steps, tmp_path, ["a", "b"])
    (tmp_path / "latest").write_text("# rolled back\r\n\r\n a \r\n", encoding=encoding)
    assert on_ranks(2, load_and_save_again, tmp_path)[0][0] == 1
