"""The commands, run as a user runs them."""

import json
import os
import re
import signal
import sys
import time

import pytest
import torch
from support.commands import stagewise, started

from stagewise.cli import main
from stagewise.cli.demo import corpus
from stagewise.cli.demo.comparison import Run, show
from stagewise.cli.demo.meter import ActivationMeter
from stagewise.distributed.init import threads_per_rank
from stagewise.errors import ConfigError

TEXT = "A café's naïve menu,\nwith €5 soup and 寿司.\n" * 4
RECORD = """
import json, os, sys
with open(f"{os.environ['RANK']}.json", "w") as file:
    names = ("WORLD_SIZE", "MASTER_ADDR", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME")
    json.dump({"arguments": sys.argv[1:], **{name: os.environ.get(name) for name in names}}, file)
"""
LINGER = """
import os, pathlib, signal, time
rank = os.environ["RANK"]
pathlib.Path(f"{rank}.new").write_text(str(os.getpid()))
os.rename(f"{rank}.new", f"{rank}.pid")
while not (rank == "1" and os.path.exists("0.pid")):
    time.sleep(0.05)
"""


def assert_ranks_are_gone(folder):
    for rank in range(2):
        with pytest.raises(ProcessLookupError):
            os.kill(int((folder / f"{rank}.pid").read_text()), 0)


def test_run_hands_the_script_its_arguments_untouched(tmp_path):
    (tmp_path / "my script.py").write_text(RECORD)
    arguments = ["--", "--ranks", "9", "-m", "--help", "--r", "", "a b", "$$", "${local_rank}", "--version"]

    code, _, err = stagewise(tmp_path, "run", "--ranks", "2", "my script.py", *arguments)

    assert (code, err) == (0, "")
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == {
            "arguments": arguments,
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "OMP_NUM_THREADS": str(threads_per_rank(2)),
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else None,
        }


def test_run_starts_a_module_and_keeps_the_users_variables(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "train.py").write_text(RECORD)
    variables = {"OMP_NUM_THREADS": "7", "GLOO_SOCKET_IFNAME": "mine"}

    code, _, err = stagewise(tmp_path, "run", "--ranks", "1", "-m", "project.train", "--ranks", "3", **variables)

    assert code == 0, err
    seen = json.loads((tmp_path / "0.json").read_text())
    assert seen.items() >= (variables | {"arguments": ["--ranks", "3"], "WORLD_SIZE": "1"}).items()


@pytest.mark.parametrize(
    ("ending", "want", "last_lines"),
    [
        ("raise KeyError('mine')", 1, "KeyError: 'mine'\nstagewise: rank 1 exited with code 1."),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "stagewise: rank 1 died of signal 9"),
    ],
)
def test_a_failing_rank_ends_the_job_with_its_own_error(tmp_path, ending, want, last_lines):
    (tmp_path / "script.py").write_text(LINGER + ending)

    code, _, err = stagewise(tmp_path, "run", "--ranks", "2", "script.py")

    assert time.time() - (tmp_path / "1.pid").stat().st_mtime < 15
    assert code == want
    assert last_lines in err
    assert len(err.splitlines()) <= 6, err
    assert_ranks_are_gone(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_rank_behind(tmp_path, number):
    (tmp_path / "script.py").write_text(LINGER + "time.sleep(600)")
    with started(tmp_path, "run", "--ranks", "2", "script.py") as job:
        while len(list(tmp_path.glob("*.pid"))) < 2:
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.05)
        job.send_signal(number)
        _, err = job.communicate(timeout=20)

    assert job.returncode == 128 + number
    assert err.endswith(f"stagewise: stopped by {number.name}.\n")
    assert "elastic" not in err
    assert_ranks_are_gone(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --ranks 2 absent.py", "'absent.py' does not exist"),
        ("run --ranks 2 python script.py", "Leave 'python' out"),
        ("run --ranks 2 .", "is a folder"),
        ("run --ranks 2 -m absent.train", "no module 'absent.train'"),
        ("run --ranks 2", "Name what to run"),
        ("run script.py --ranks 2", "--ranks before the script"),
        ("run --ranks 0 script.py", "1 or more, not '0'"),
        ("run --ranks -1 script.py", "1 or more, not '-1'"),
        ("run --ranks two script.py", "1 or more, not 'two'"),
        ("demo --steps 0", "1 or more, not '0'"),
        ("demo --text absent.txt", "'absent.txt' does not exist"),
        ("demo --text .", "cannot be read"),
        ("walk", "invalid choice"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").touch()

    assert main(line.split()) == 2

    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


def test_the_demo_learns_the_same_weights_in_less_memory(tmp_path):
    (tmp_path / "menu.txt").write_text(TEXT, encoding="utf-16")

    code, out, err = stagewise(tmp_path, "demo", "--text", "menu.txt", "--steps", "6")

    assert code == 0, err
    losses = re.findall(r"loss at step \d+ +(\S+) +(\S+)", out)
    assert all(one == other for one, other in losses)
    assert float(losses[-1][0]) < float(losses[0][0]) - 1
    assert 0 < int(re.search(r"holds (\d+)% as much", out)[1]) < 50
    assert "identical, bit for bit" in out
    assert "6/6" in err


@pytest.mark.parametrize("other", [{"w": torch.tensor([1.0, 1e-30])}, {"w": torch.tensor([1.0, -0.0])}, {}])
def test_the_demo_fails_if_the_weights_differ(capsys, other):
    assert show(Run([1.0], {"w": torch.tensor([1.0, 0.0])}, 8), Run([1.0], other, 4)) == 1
    assert "DIFFER" in capsys.readouterr().out


def test_the_meter_counts_what_a_graph_keeps_alive():
    weight, meter = torch.ones(1000, requires_grad=True), ActivationMeter()
    meter.parameters = [weight]
    with meter:
        weight.exp().sum().backward()  # leaves a gradient, which is no activation
        loss = (weight.view(10, 100) + 1).exp().sum()  # exp keeps its result, and nothing keeps the sum before it
        meter.take_reading(None)
    assert meter.most_bytes == weight.nbytes + loss.nbytes


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", [TEXT, "Съешь ещё этих мягких французских булок.\n" * 4], ids=["Latin", "Cyrillic"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, text, encoding, mark, line_end):
    (tmp_path / "text").write_bytes((mark + text.replace("\n", line_end)).encode(encoding))
    assert corpus.read_text(str(tmp_path / "text")) == text.encode()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (" \r\n".encode("utf-16") * 100, "is empty"),
        (("x" * (corpus.MIN_BYTES - 1)).encode("utf-32"), "too short: it has 64 bytes"),
        (b"plain\n" * 20 + "café au lait".encode("cp1252"), "not valid UTF-8 at line 21"),
        (bytes(range(256)), "binary data"),
        (b"x" * 1001, "over the limit"),
    ],
    ids=["empty", "blank", "short", "legacy", "binary", "large"],
)
def test_unusable_text_is_refused(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(corpus, "MAX_BYTES", 1000)
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        corpus.read_text(str(tmp_path / "text"))


def test_the_default_text_is_there():
    assert len(corpus.python_documentation()) > 100_000
