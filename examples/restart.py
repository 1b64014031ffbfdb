"""Survive kills and preemption: go on from the last save, and save at the next step's end on SIGTERM.

torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/restart.py runs/restart
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch import nn

import stagewise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=50)
    options = parser.parse_args()

    told_to_stop = torch.zeros(())
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.fill_(1))

    torch.manual_seed(0)
    data = [(point, point.prod(0, keepdim=True)) for point in torch.randn(4096, 2)]
    layers = [nn.Linear(2, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)]
    model = stagewise.PipelineModule(layers, num_stages=2, loss_fn=nn.MSELoss())
    config = {
        "train_batch_size": 128,
        "train_micro_batch_size_per_gpu": 16,
        "optimizer": {"type": "Adam", "params": {"lr": 3e-3}},
        "pipeline": {"shuffle": True},
        "steps_per_print": options.save_every,
    }
    engine, *_ = stagewise.initialize(model=model, training_data=data, config=config)
    engine.load_checkpoint(options.folder)  # does nothing the first time
    print(f"rank {engine.global_rank}, process {os.getpid()}, starts at step {engine.global_steps}", flush=True)

    while engine.global_steps < options.steps:
        engine.train_batch()
        # The signal reaches the ranks at different moments, and all must stop after the same step.
        stop = told_to_stop.clone()
        dist.all_reduce(stop)
        if stop or engine.global_steps % options.save_every == 0 or engine.global_steps == options.steps:
            engine.save_checkpoint(options.folder, keep=2)
        if stop:
            raise SystemExit(128 + signal.SIGTERM)  # not 0, or a scheduler would take the job for finished


if __name__ == "__main__":
    main()
