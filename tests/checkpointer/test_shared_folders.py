"""Saving and loading on a file system that shows one host's files to another late, as NFS does."""

import builtins
import contextlib
import io
import os
import socket
import time
import types
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
import transformers
from support.families import tiny_model
from support.ranks import on_ranks
from support.resumable import make_run
from support.training import assert_same

import stagewise
from stagewise.checkpointer import directory as folder

TWO = {"num_stages": 2}


@contextlib.contextmanager
def on_own_host(late_rank=None, pattern="", seconds=60, in_listings=False):
    """For `late_rank`, matching paths are absent for `seconds` after its first look. The clock runs 100 times fast."""
    first_looks, real_scandir = {}, os.scandir
    clock = types.SimpleNamespace(monotonic=lambda: 100 * time.monotonic(), sleep=lambda span: time.sleep(span / 100))

    def matches(path):
        return dist.get_rank() == late_rank and not isinstance(path, int) and Path(path).match(pattern)

    def delayed(function):
        def look(path, *args, **kwargs):
            if matches(path) and clock.monotonic() - first_looks.setdefault(str(path), clock.monotonic()) < seconds:
                raise FileNotFoundError(2, "No such file or directory", str(path))
            return function(path, *args, **kwargs)

        return look

    @contextlib.contextmanager
    def stale_listing(path):
        with real_scandir(path) as entries:
            yield (entry for entry in entries if not matches(entry.path))

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(socket, "gethostname", lambda: f"host{dist.get_rank()}"))
        stack.enter_context(mock.patch.object(folder, "time", clock))
        for owner, name in [(os, "stat"), (os, "replace"), (io, "open"), (builtins, "open")]:
            stack.enter_context(mock.patch.object(owner, name, delayed(getattr(owner, name))))
        if in_listings:
            stack.enter_context(mock.patch.object(os, "scandir", stale_listing))
        yield
    assert first_looks or dist.get_rank() != late_rank


def save_and_load(path, saving, loading, background=False):
    saver, loader = make_run(TWO, {}), make_run(TWO, {}, seed=1)
    saver.train_batch()
    with on_own_host(*saving):
        saver.save_checkpoint(path, "a", background=background)
        saver.wait_for_checkpoint()
    with on_own_host(*loading):
        loader.load_checkpoint(path)
    return loader.full_state_dict(), saver.full_state_dict()


@pytest.mark.parametrize(
    ("late", "background"),
    [((1, ".saving-*"), False), ((1, "a"), False), ((0, "part-*-1-*"), False), ((0, "part-*-1-*"), True)],
)
def test_a_save_waits_for_late_files(tmp_path, late, background):
    assert_same(*on_ranks(2, save_and_load, tmp_path, late, (), background)[0])


@pytest.mark.parametrize("pattern", ["manifest.json", "part-*-0-*"])
def test_a_load_waits_for_late_files(tmp_path, pattern):
    assert_same(*on_ranks(2, save_and_load, tmp_path, (), (1, pattern))[0])


def load_with_latest_cached_as_absent(path):
    engine, listed, real_scandir = make_run(TWO, {}), set(), os.scandir
    engine.save_checkpoint(path)

    def scandir(directory):
        listed.add(Path(directory))
        return real_scandir(directory)

    def cached_open(file, *args):
        if file == path / "latest" and path not in listed:
            raise FileNotFoundError
        return open(file, *args)

    with mock.patch.object(os, "scandir", scandir), mock.patch.object(folder, "open", cached_open, create=True):
        return engine.load_checkpoint(path)[0]


def test_a_cached_absence_does_not_start_the_run_anew(tmp_path):
    assert all(on_ranks(2, load_with_latest_cached_as_absent, tmp_path))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tiny_model("llama").save_pretrained(path := tmp_path_factory.mktemp("base"))
    return path


def save_a_model(base, path, seconds):
    engine, *_ = stagewise.initialize(model=stagewise.from_pretrained(base, 2), config={"train_batch_size": 1})
    try:
        with on_own_host(0, "model-00006-*", seconds, in_listings=True):
            engine.save_pretrained(path)
    except stagewise.CheckpointError as error:
        return str(error)


def test_save_pretrained_moves_late_files_too(base, tmp_path):
    assert on_ranks(2, save_a_model, base, tmp_path, 60) == [None, None]
    got = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(got.state_dict(), tiny_model("llama").state_dict())


def test_a_file_that_never_shows_leaves_the_old_model(base, tmp_path):
    (tmp_path / "model.safetensors").write_text("old")
    assert all(
        "model-00006-of-00006.safetensors is missing" in text for text in on_ranks(2, save_a_model, base, tmp_path, 1e9)
    )
    assert (tmp_path / "model.safetensors").read_text() == "old"


def seconds_to_refuse(path, hosts):
    engine, start = make_run(TWO, {}), time.monotonic()
    place = on_own_host() if hosts > 1 else contextlib.nullcontext()
    with place, pytest.raises(stagewise.CheckpointError, match="hosts share"):
        engine.save_checkpoint(path / str(dist.get_rank()))
    return time.monotonic() - start


@pytest.mark.parametrize("hosts", [1, 2])
def test_the_wait_for_an_unshared_folder_ends(tmp_path, hosts):
    assert on_ranks(2, seconds_to_refuse, tmp_path, hosts)[0] < 30
