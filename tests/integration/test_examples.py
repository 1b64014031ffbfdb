"""The examples. CIFAR-10's runs on generated files."""

import contextlib
import io
import math
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from support.ranks import on_ranks

from stagewise.cli.verify.rank import verify

EXAMPLE = Path(__file__).parents[2] / "examples" / "cifar10.py"


def records(shades, labels):
    """Noisy images, dark for shade 0 and bright for shade 1."""
    shades, labels = torch.tensor(shades)[:, None], torch.tensor(labels)[:, None]
    noise = torch.randint(60, (len(shades), 3072), generator=torch.Generator().manual_seed(0))
    return torch.cat([labels, 190 * shades + noise], dim=1).to(torch.uint8).numpy().tobytes()


@pytest.fixture
def folder(tmp_path):
    for number in (1, 3):
        (tmp_path / f"data_batch_{number}.bin").write_bytes(records([0, 1] * 75, [0, 1] * 75))
    # The last three labels are wrong, so a model that has learned scores 100 of 103, if each image counts once.
    (tmp_path / "test_batch.bin").write_bytes(records([0, 1] * 50 + [0] * 3, [0, 1] * 50 + [1] * 3))
    return tmp_path


@pytest.mark.parametrize("stages", [2, 1])
def test_alexnet_learns_and_is_scored_on_every_test_image(folder, stages):
    options = ["--epochs", "4", "--stages", str(stages)]
    command = [sys.executable, "-m", "stagewise", "run", "--ranks", "2", EXAMPLE, folder, *options]
    job = subprocess.run(command, capture_output=True, text=True)

    assert job.returncode == 0, job.stderr
    assert f"stagewise: {stages} stage" in job.stdout
    assert "300 training images, 103 test images" in job.stdout
    assert re.findall(r"epoch 4: .* test accuracy (\S+),", job.stdout) == [f"{100 / 103:.2%}"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("data_batch_3.bin", records([0], [0])[:-1], "data_batch_3.bin' has 3,072 bytes"),
        ("data_batch_3.bin", b"", "data_batch_3.bin' has 0 bytes"),
        ("test_batch.bin", records([0, 0], [9, 10]), "record 2 has the label 10"),
        ("test_batch.bin", None, "test_batch.bin' cannot be read"),
        ("data_batch_*.bin", None, "holds no data_batch_"),
    ],
    ids=["truncated", "empty", "bad label", "no test file", "no training files"],
)
def test_damaged_files_are_named(folder, monkeypatch, name, data, message):
    for path in folder.glob(name):
        if data is None:
            path.unlink()
        else:
            path.write_bytes(data)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(folder)])

    with pytest.raises(SystemExit, match=message):
        runpy.run_path(str(EXAMPLE), run_name="__main__")


def run_example(name, *options):
    """Return the losses that it prints."""
    path = str(EXAMPLE.with_name(f"{name}.py"))
    with mock.patch.object(sys, "argv", [path, *options]), contextlib.redirect_stdout(io.StringIO()) as out:
        runpy.run_path(path, run_name="__main__")
    return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", out.getvalue())]


@pytest.mark.parametrize(
    ("name", "untrained"),
    [("gpt", math.log(256)), ("diffusion_transformer", 1.0)],  # the loss of a uniform guess, and of predicting zero
)
def test_the_model_learns(name, untrained):
    losses = on_ranks(2, run_example, name, "--steps=20", "--depth=2")[0]
    assert losses[1] < losses[0] < untrained


def test_the_saved_vision_language_model_reads_pictures(tmp_path):
    on_ranks(2, run_example, "vision_language", "--steps=40", f"--out={tmp_path}")
    sample = runpy.run_path(str(EXAMPLE.with_name("vision_language.py")))["sample"]
    torch.manual_seed(1)
    batch = torch.utils.data.default_collate([sample() for _ in range(16)])
    guesses = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)(**batch).logits.argmax(-1)
    assert torch.equal(guesses[:, -5:-1], batch["labels"][:, -4:])


@pytest.mark.parametrize("name", ["gpt", "vision_language", "diffusion_transformer"])
def test_the_model_matches_one_process(name):
    for is_sound, text in on_ranks(2, verify, f"{EXAMPLE.with_name(name)}.py:build"):
        assert is_sound, text
