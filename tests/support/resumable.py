"""A run that depends on every part of a checkpoint: dropout, Adam, a warm-up and shuffled data."""

import torch
import torch.nn.functional as F
from torch import nn

import stagewise


def make_run(layout, config, seed=0):
    data = [(torch.arange(8.0).mul(index).sin(), torch.arange(8.0).add(index).cos()) for index in range(50)]
    torch.manual_seed(seed)
    layers = [stagewise.LayerSpec(nn.Linear, 8, 8), nn.Dropout(0.2), nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)]
    model = stagewise.PipelineModule(
        layers, loss_fn=lambda out, labels: F.mse_loss(out.float(), labels), **{"partition_method": "uniform"} | layout
    )
    config = {
        "train_batch_size": 16,
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-2, "weight_decay": 0.1}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10, "warmup_min_lr": 1e-3}},
        "pipeline": {"shuffle": True},
    } | config
    return stagewise.initialize(model=model, training_data=data, config=config)[0]


def train(engine, steps):
    losses = [float(engine.train_batch()) for _ in range(steps)]
    return engine.full_state_dict(), losses, engine.get_lr(), (engine.loss_scale, engine.global_samples)
