"""The reference: a plain loop in one process. It imports nothing from the engine."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Tied:
    """The reference's equivalent of TiedLayerSpec(key, SharedTable, weight, forward_fn=forward_fn)."""

    key: str
    weight: nn.Parameter
    forward_fn: Callable | None = None


class SharedTable(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, ids):
        return F.embedding(ids, self.weight)


def sgd(parameters):
    """Unlike Adam's, SGD's update is proportional to the gradient, so it reveals a wrongly scaled gradient."""
    return torch.optim.SGD(list(parameters) or [{"params": []}], lr=0.1, momentum=0.9, weight_decay=0.01)


def whole_model(layers):
    """Return a Sequential for its names and tensors only. An Identity replaces each function."""
    modules = (SharedTable(layer.weight) if isinstance(layer, Tied) else layer for layer in layers)
    return nn.Sequential(*(module if isinstance(module, nn.Module) else nn.Identity() for module in modules))


def forward(layers, value):
    for layer in layers:
        if isinstance(layer, Tied):
            value = (layer.forward_fn or nn.Module.__call__)(SharedTable(layer.weight), value)
        else:
            value = layer(value)
    return value


def train_plainly(layers, loss_fn, batches, per_step, *, clipping=0.0, replicas=1, optimizer=sgd, scheduler=None):
    """Train the layers in place, `per_step` micro-batches to a step. Return the state and each step's loss."""
    model, losses = whole_model(layers), []
    optimizer = optimizer(model.parameters())
    scheduler = scheduler and scheduler(optimizer)
    for start in range(0, len(batches), per_step):
        step = batches[start : start + per_step]
        before = {name: buffer.clone() for name, buffer in model.named_buffers()}
        total, counted = 0.0, []
        # Each replica starts from the same buffers. Replica 0 goes last, so that its buffers stay.
        for replica in reversed(range(replicas)):
            for name, buffer in model.named_buffers() if replicas > 1 else ():
                buffer.data.copy_(before[name])
            for inputs, labels in step[replica::replicas]:
                loss = loss_fn(forward(layers, inputs), labels)
                if isinstance(loss, torch.Tensor):
                    (loss / per_step).backward()
                    total += loss.item() / per_step
                else:
                    counted.append(loss)
        if counted:
            mean = sum(loss.total for loss in counted) / sum(loss.count for loss in counted)
            mean.backward()
            total = mean.item()
        if clipping:
            nn.utils.clip_grad_norm_(model.parameters(), clipping)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        losses.append(total)
    return model.state_dict(), losses
