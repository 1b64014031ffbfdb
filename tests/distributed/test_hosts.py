"""Training on two hosts, simulated by linked network namespaces, gives the same weights as on one."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
from support.training import assert_same

SCRIPT = """
import sys, torch, stagewise
from torch import nn

torch.manual_seed(0)
data = [(torch.randn(512), torch.randn(512)) for _ in range(64)]
layers = [nn.Linear(512, 512), nn.Dropout(), nn.Linear(512, 512)]
model = stagewise.PipelineModule(layers, num_stages=2, loss_fn=nn.MSELoss())
config = {"train_batch_size": 32, "gradient_accumulation_steps": 4, "optimizer": {"type": "Adam"}}
engine, *_ = stagewise.initialize(model=model, training_data=data, config=config)
for _ in range(3):
    engine.train_batch()
if (weights := engine.full_state_dict()) is not None:
    torch.save(weights, sys.argv[1])
"""
ADDRESSES = "10.77.0.1", "10.77.0.2"


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"stagewise-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
            ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2 and the right to make network namespaces")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")
        yield names


def test_two_hosts_get_the_weights_of_one(hosts, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    run = [sys.executable, "-m", "stagewise", "run"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*run, "--ranks", "2", "train.py", "one.pt"], cwd=tmp_path, env=environment, check=True)

    with contextlib.ExitStack() as cleanup:
        jobs = []
        for number, name in enumerate(hosts):
            options = ["--ranks=1", "--nnodes=2", f"--node-rank={number}", f"--master-addr={ADDRESSES[0]}"]
            command = ["ip", "netns", "exec", name, *run, *options, "train.py", "two.pt"]
            jobs.append(subprocess.Popen(command, cwd=tmp_path, env=environment | {"GLOO_SOCKET_IFNAME": "cable"}))
            cleanup.callback(jobs[-1].terminate)
        assert [job.wait(120) for job in jobs] == [0, 0]
    assert_same(torch.load(tmp_path / "two.pt"), torch.load(tmp_path / "one.pt"))
