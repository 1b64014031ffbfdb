"""`stagewise.launch`, from a script and from a notebook."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
import torch.distributed as dist
from support.families import make_tokenizer, tiny_model

import stagewise

WAITS = """
import os, pathlib, time, stagewise

def wait():
    pathlib.Path(f"{os.getpid()}.pid").touch()
    time.sleep(600)

stagewise.launch(wait)
"""


def test_a_closure_with_its_output_and_results(capsys):
    scale = torch.tensor(10)

    def add(offset):
        dist.all_reduce(total := scale * dist.get_rank() + offset)
        print(f"café {dist.get_rank()}")
        print("a warning", file=sys.stderr)
        return dist.get_rank(), total

    assert stagewise.launch(add, args=[1]) == [(0, 12), (1, 12)]
    out, err = capsys.readouterr()
    assert ("café 0" in out, "café 1" in out, err.count("a warning")) == (True, True, 2)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: 1 / 0, "(?s)Rank 1 failed.*ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), 9), "Rank 1 died of signal 9"),
    ],
)
def test_the_first_failure_is_raised(action, message):
    with pytest.raises(stagewise.PipelineError, match=message):
        stagewise.launch(lambda: action() if dist.get_rank() else dist.barrier())


def test_bad_arguments():
    lock = threading.Lock()
    for arguments, message in {
        (lambda: lock,): "cannot be copied",
        (print, 0): "positive",
        (None,): "without calling",
    }.items():
        with pytest.raises(stagewise.ConfigError, match=message):
            stagewise.launch(*arguments)


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_ranks_end_with_the_launcher(tmp_path, number):
    with subprocess.Popen(
        [sys.executable, "-c", WAITS], cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as job:
        while job.poll() is None and len(pids := [path.stem for path in tmp_path.glob("*.pid")]) < 2:
            time.sleep(0.1)
        job.send_signal(number)
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert (len(pids), any(map(is_running, pids))) == (2, False)


def test_the_example_notebook_in_a_real_kernel(tmp_path, monkeypatch):
    for part in (tiny_model("llama"), make_tokenizer()):  # a local folder takes precedence over the Hub
        part.save_pretrained(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "notebook.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    shown = "".join(each.get("text", "") for cell in notebook.cells for each in cell.get("outputs", ()))
    assert "'mean_token_accuracy'" in shown  # rank 0's log
    assert "The reply after training" in shown
    assert (tmp_path / "tuned" / "adapter_model.safetensors").exists()
