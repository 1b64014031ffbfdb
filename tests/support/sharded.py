"""Models for tensor parallelism: one for DTensor to shard, and one that shards itself as in Megatron."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from support.cases import Case

WIDTH, VOCAB = 8, 11
STYLES = {"up": "colwise", "down": "rowwise", "table": "rowwise", "head": "colwise_gather"}


class Mlp(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)
        self.inner, self.outer = nn.Dropout(dropout), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.outer(self.down(self.inner(self.up(self.norm(x)).tanh_())))


class Named(nn.Module):
    def __init__(self, name, module):
        super().__init__()
        self.add_module(name, module)

    def forward(self, x):
        return next(self.children())(x)


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def token_batch(index):
    return tuple(torch.randint(VOCAB, (2, 4, 5)))


def language_model(dropout=0.0):
    """Its vocabulary does not divide evenly, and its embedding and head are tied."""
    table, head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
    head.weight = table.weight
    layers = [Named("table", table), *(Mlp(dropout) for _ in range(4)), Named("head", head)]
    return Case(layers, token_batch, token_loss, clipping=0.5, rounding=True)


class Gated(nn.Module):
    """`both` is two matrices side by side, so a shard of it has a stride of two."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.both, self.down = nn.Parameter(torch.randn(16, WIDTH) / 3), nn.Parameter(torch.randn(WIDTH, 8) / 3)
        self.bias, self.group = nn.Parameter(torch.randn(WIDTH)), None
        self.inner, self.outer = nn.Dropout(dropout), nn.Dropout(dropout)

    def shard(self, group):
        self.group, rank, size = group, group.rank(), group.size()
        self.both.data = torch.cat([half.chunk(size)[rank] for half in self.both.data.chunk(2)])
        self.down.data = self.down.data.chunk(size, 1)[rank].clone()
        for weight, dim, stride in ((self.both, 0, 2), (self.down, 1, 1)):
            weight.tensor_model_parallel, weight.partition_dim, weight.partition_stride = True, dim, stride

    def forward(self, x):
        gate, value = F.linear(_Sum.apply(x, self.group, False), self.both).chunk(2, -1)
        partial = F.linear(self.inner(gate.sigmoid() * value), self.down)
        return self.outer(_Sum.apply(partial, self.group, True) + self.bias)


class _Sum(torch.autograd.Function):
    """All-reduce over the group, either in the forward pass or in the backward pass."""

    @staticmethod
    def forward(ctx, x, group, now):
        ctx.group, x = None if now else group, x.clone()
        if now and group is not None:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, gradient):
        if ctx.group is not None:
            dist.all_reduce(gradient := gradient.clone(), group=ctx.group)
        return gradient, None, None
