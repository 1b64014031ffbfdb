"""The restart example, under torchrun itself: after a kill and a preemption, it matches an uninterrupted run."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support.commands import stagewise, started
from support.training import assert_same

from stagewise.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "restart.py"


def start(folder, steps):
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 --max-restarts=1"
    command = [sys.executable, *torchrun.split(), EXAMPLE, folder, f"--steps={steps}", "--save-every=20"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def read_until(job, pattern):
    return next(found for line in job.stdout if (found := re.search(pattern, line)))


def weights(folder):
    assert main(["export", str(folder), str(folder / "model.safetensors")]) == 0
    return load_file(folder / "model.safetensors")


def test_a_kill_and_a_preemption(tmp_path):
    with start(tmp_path / "broken", 10**6) as job:
        try:
            victim = int(read_until(job, r"rank 1, process (\d+)")[1])
            read_until(job, "^step 40")
            os.kill(victim, signal.SIGKILL)
            resumed = int(read_until(job, r"starts at step (\d+)")[1])
            printed = int(read_until(job, r"^step (\d+)")[1])
        finally:
            job.terminate()
            job.communicate()
    stopped = int((tmp_path / "broken" / "latest").read_text().removeprefix("global_step"))
    assert 20 <= resumed < printed <= stopped
    with start(tmp_path / "unbroken", stopped) as job:
        job.communicate()
    assert_same(weights(tmp_path / "broken"), weights(tmp_path / "unbroken"))


LATE = """
import datetime, os, sys, time, torch, stagewise
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
time.sleep(attempt * int(os.environ["RANK"]))  # so that rank 0 comes to the store while it holds the old address
join = stagewise.init_distributed if sys.argv[1] == "stagewise" else torch.distributed.init_process_group
join(timeout=datetime.timedelta(seconds=30))
if sys.argv[1] == "torch, then a model":
    stagewise.PipelineModule([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)], num_stages=2)
torch.distributed.barrier()
sys.exit(attempt == 0)
"""


@pytest.mark.parametrize("joins", ["stagewise", "torch", "torch, then a model"])
def test_a_late_rank_is_waited_for_after_a_restart(tmp_path, joins):
    (tmp_path / "late.py").write_text(LATE)
    torchruns_store = {} if joins == "torch" else {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "0"}
    code, _, err = stagewise(tmp_path, "run", "--ranks=2", "--max-restarts=1", "late.py", joins, **torchruns_store)
    assert code == 0, err


STUBBORN = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
os.write(1, b"started" + bytes([10]))
time.sleep(100)
"""


def test_ranks_and_their_children_end_with_a_killed_launcher(tmp_path):
    (tmp_path / "stubborn.py").write_text(STUBBORN)
    with started(tmp_path, "run", "--ranks=2", "stubborn.py") as job:
        assert [job.stdout.readline() for _ in range(2)] == ["started\n"] * 2
        job.kill()
        job.communicate(timeout=60)  # the output closes only when every process that holds it has exited
