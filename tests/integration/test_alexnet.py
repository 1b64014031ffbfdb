"""The test of DeepSpeed's pull request 4224, which there asks only that the loss converges.

Set STAGEWISE_CIFAR10 to a folder of CIFAR-10's binary files to train on those.
"""

import hashlib
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.ranks import on_ranks
from support.training import held_state
from torch import nn
from torch.utils.data import TensorDataset

import stagewise
from stagewise import LayerSpec

STEPS, BATCH = 100, 16


def alexnet():
    return [
        LayerSpec(nn.Conv2d, 3, 64, kernel_size=11, stride=4, padding=5),
        LayerSpec(nn.ReLU, inplace=True),
        LayerSpec(nn.MaxPool2d, kernel_size=2, stride=2),
        LayerSpec(nn.Conv2d, 64, 192, kernel_size=5, padding=2),
        F.relu,
        LayerSpec(nn.MaxPool2d, kernel_size=2, stride=2),
        LayerSpec(nn.Conv2d, 192, 384, kernel_size=3, padding=1),
        LayerSpec(nn.ReLU, inplace=True),
        LayerSpec(nn.Conv2d, 384, 256, kernel_size=3, padding=1),
        LayerSpec(nn.ReLU, inplace=True),
        LayerSpec(nn.Conv2d, 256, 256, kernel_size=3, padding=1),
        LayerSpec(nn.ReLU, inplace=True),
        LayerSpec(nn.MaxPool2d, kernel_size=2, stride=2),
        lambda x: x.view(x.size(0), -1),
        LayerSpec(nn.Linear, 256, 10),
    ]


def images(folder, count):
    if not folder:
        labels = torch.randint(10, (count,))
        patterns = F.interpolate(torch.randn(10, 3, 4, 4), size=32)
        return TensorDataset(0.5 * (patterns[labels] + torch.randn(count, 3, 32, 32)), labels)
    records = np.fromfile(Path(folder, "data_batch_1.bin"), np.uint8, count * 3073).reshape(count, 3073)
    records = torch.from_numpy(records)
    return TensorDataset(records[:, 1:].reshape(count, 3, 32, 32) / 127.5 - 1, records[:, 0].long())


def digests(engine):
    return {name: hashlib.sha256(tensor.numpy().tobytes()).digest() for name, tensor in held_state(engine).items()}


def train(pipe, data, use_reentrant, folder):
    config = {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": 4,
        "grandient_accumulation_steps": 1,
        "steps_per_print": 20,
        "optimizer": {
            "type": "Adam",
            "params": {"lr": 0.001, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 3e-7},
        },
        "zero_optimization": {"stage": 0},
        "fp16": {"enabled": False},
        "pipeline": {"seed_layers": True, "activation_checkpoint_interval": 1, "use_reentrant": use_reentrant},
        "local_rank": torch.distributed.get_rank(),
    }
    topology = stagewise.PipeDataParallelTopology(num_pp=pipe, num_dp=data)
    model = stagewise.PipelineModule(alexnet(), topology=topology, loss_fn=nn.CrossEntropyLoss())
    dataset = images(folder, STEPS * BATCH)
    with pytest.warns(UserWarning, match="grandient_accumulation_steps"):
        engine, *_ = stagewise.initialize(
            config=config, model=model, model_parameters=model.parameters(), training_data=dataset
        )
    before = digests(engine)
    losses = [float(engine.train_batch()) for _ in range(STEPS)]
    return losses, before, digests(engine)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("pipe", "data"), [(1, 4), (2, 2), (4, 1)])
def test_use_reentrant_changes_no_bit(pipe, data):
    folder = os.environ.get("STAGEWISE_CIFAR10")
    reentrant, non_reentrant = (on_ranks(4, train, pipe, data, each, folder, seconds=420) for each in (True, False))

    assert reentrant == non_reentrant
    assert len({name for _, _, after in reentrant for name in after}) == 12
    for losses, before, after in reentrant:
        assert all(after[name] != before[name] for name in after)
        assert np.mean(losses[-20:]) < np.mean(losses[:10]) - 0.1
