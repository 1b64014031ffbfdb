"""The config's `wandb` section, with the real client in its offline mode."""

import itertools
import os
import sys

import pytest
import torch
from support.ranks import on_fresh_ranks
from torch import nn

import stagewise


def train(folder):
    module = stagewise.PipelineModule([nn.Linear(2, 2), nn.Linear(2, 2)], 2, loss_fn=nn.MSELoss())
    section = {"enabled": True, "project": "cats", "group": "small", "output_path": folder}
    config = {"train_batch_size": 3, "optimizer": {"type": "SGD", "params": {"lr": 0.5}}, "wandb": section}
    engine = stagewise.initialize(model=module, config=config)[0]
    return [engine.train_batch(itertools.repeat((torch.ones(3, 2),) * 2)).item() for _ in range(2)]


def log_offline(folder):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    os.environ.update(dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(folder)))
    import wandb

    losses = train(folder)
    if (run := wandb.run) is None:
        return None
    found = run.project, run.group, run.summary["samples"], run.summary["Train/Samples/train_loss"] - losses[-1]
    wandb.teardown()
    return found


def test_rank_0_logs_each_step(tmp_path):
    endings = on_fresh_ranks(2, log_offline, tmp_path)
    assert [each.result for each in endings] == [("cats", "small", 6, 0), None], endings[0].output
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1


def train_without_the_package(folder):
    sys.modules["wandb"] = None
    if torch.distributed.get_rank():
        return train(folder)
    with pytest.warns(RuntimeWarning, match="nothing is logged"):
        return train(folder)


def test_training_goes_on_without_the_package(tmp_path):
    first, second = on_fresh_ranks(2, train_without_the_package, tmp_path)
    assert (first.error, len(first.result), first.result) == (None, 2, second.result)
