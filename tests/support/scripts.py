"""Run jobs of tests/peers/script.py under DeepSpeed or under stagewise."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

SCRIPT = Path(__file__).parent.parent / "peers" / "script.py"
ADAM = {
    "optimizer": {"type": "Adam", "params": {"lr": 1e-2, "weight_decay": 0.1}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10, "warmup_min_lr": 1e-3}},
}
BF16, ZERO = {"bf16": {"enabled": True}}, {"zero_optimization": {"stage": 1}}
SAVED = {"fp32": ADAM, "groups": ADAM, "bf16": ADAM | BF16, "zero": ADAM | ZERO, "zero-bf16": ADAM | ZERO | BF16}


def run_script(trainer, ranks, script, *arguments):
    launcher = ["stagewise", "deepspeed", f"--num_gpus={ranks}", script]
    if trainer == "deepspeed":  # whose own launcher cannot start several ranks without GPUs
        launcher = ["torch.distributed.run", f"--nproc-per-node={ranks}", "--standalone", "--local-addr=127.0.0.1"]
        launcher += [script, "--local_rank=${local_rank}"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    command = [sys.executable, "-m", *launcher, *arguments]
    job = subprocess.run(command, env=environment | {"TORCHDYNAMO_DISABLE": "1"}, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr[-4000:]


def run_jobs(trainer, ranks, jobs):
    """Return each job's result by name, with the weights of all ranks."""
    with tempfile.TemporaryDirectory() as out:
        Path(out, "jobs.json").write_text(json.dumps([job | {"name": name} for name, job in jobs.items()], default=str))
        run_script(trainer, ranks, SCRIPT, Path(out, "jobs.json"), out)
        results = {name: [torch.load(Path(out, f"{name}.{rank}.pt")) for rank in range(ranks)] for name in jobs}
    return {
        name: ranks[0] | {"weights": {key: value for rank in ranks for key, value in rank["weights"].items()}}
        for name, ranks in results.items()
    }


def gpt_job(name, stages, steps, **more):
    return {"model": "gpt", "stages": stages, "steps": steps, "config": SAVED[name], "groups": name == "groups"} | more
