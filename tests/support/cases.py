"""Ordinary models that a pipeline must train exactly as a plain loop does.

Each has six layers, so the uniform split points are 3 (two stages) or 2 and 4 (three stages).
As in DeepSpeed, a layer takes one argument: whatever the layer before it returned.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from support.plain import Tied

WIDTH, ROWS, LENGTH, VOCAB = 8, 4, 5, 11


def vectors(index):
    return torch.randn(ROWS, WIDTH), torch.randn(ROWS, WIDTH)


def tokens(index, length=LENGTH):
    return torch.randint(VOCAB, (ROWS, length)), torch.randn(ROWS, length, WIDTH)


def images(index):
    return torch.randn(ROWS, 3, 6, 6), torch.randn(ROWS, WIDTH)


@dataclass
class Case:
    layers: list
    batch: Callable[[int], tuple[Any, Any]] = vectors  # micro-batch number -> (inputs, labels)
    loss_fn: Callable = F.mse_loss
    clipping: float = 0.0
    replicas: int = 1
    rounding: bool = False  # a sum is split across ranks, so the last bits may differ


class Dense(nn.Module):
    """A linear layer, and a function that says how it is used."""

    def __init__(self, use=lambda linear, x: torch.tanh(linear(x))):
        super().__init__()
        self.linear, self.use = nn.Linear(WIDTH, WIDTH), use

    def forward(self, value):
        return self.use(self.linear, value)


class Adapted(nn.Module):
    """A frozen linear layer with a trainable low-rank adapter."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        return torch.tanh(self.base(x) + self.up(self.down(x)))


def dense(count, *use):
    return [Dense(*use) for _ in range(count)]


def carrying(pack, unpack, batch=vectors):
    """A model whose layers return pack(hidden) and read their input with unpack."""
    middle = dense(4, lambda linear, value: pack(torch.tanh(linear(unpack(value)))))
    return Case(
        [Dense(lambda linear, x: pack(linear(x))), *middle, Dense(lambda linear, value: linear(unpack(value)))], batch
    )


def masked(dtype):
    """(hidden, mask) comes from the data, and the mask is passed on to the last layer."""

    def batch(index):
        x, y = vectors(index)
        return (x, (torch.rand(ROWS, 1) < 0.7).to(dtype)), y

    middle = dense(5, lambda linear, pair: (torch.tanh(linear(pair[0])) * pair[1], pair[1]))
    return Case([*middle, Dense(lambda linear, pair: linear(pair[0]) * pair[1])], batch)


CASES: dict[str, Callable[[], Case]] = {}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def plain():
    return Case(dense(6))


@case
def token_ids():
    return Case([nn.Sequential(nn.Embedding(VOCAB, WIDTH), Dense()), *dense(5)], tokens)


@case
def adapters_on_frozen_embedding():
    return Case([nn.Embedding(VOCAB, WIDTH).requires_grad_(False), *(Adapted() for _ in range(5))], tokens)


@case
def frozen_first_stage():
    return Case(
        [
            nn.Embedding(VOCAB, WIDTH).requires_grad_(False),
            *(layer.requires_grad_(False) for layer in dense(2)),
            *dense(3),
        ],
        tokens,
    )


@case
def frozen_last_stage():
    return Case([*dense(3), *(layer.requires_grad_(False) for layer in dense(3))])


@case
def stage_without_parameters():
    return Case([*dense(2), torch.sin, nn.Tanh(), lambda x: 2 * x, nn.Softsign()])


@case
def integer_mask():
    return masked(torch.int64)


@case
def boolean_mask():
    return masked(torch.bool)


@case
def float_mask():
    return masked(torch.float32)


@case
def table_made_in_a_layer():
    return carrying(lambda h: (h, torch.linspace(0.5, 1, WIDTH)), lambda v: v[0] * v[1])


@case
def none_in_tuple():
    return carrying(lambda h: (h, None), lambda v: v[0])


@case
def dict_between_layers():
    return carrying(
        lambda h: {"hidden": h, "extra": {"scale": h.abs().mean()}}, lambda v: v["hidden"] * v["extra"]["scale"]
    )


@case
def dict_changed_in_place():
    def update(linear, state):
        state["hidden"] = torch.tanh(linear(state["hidden"]))
        return state

    return Case(
        [
            Dense(lambda linear, x: {"hidden": linear(x)}),
            *dense(4, update),
            Dense(lambda linear, state: linear(state["hidden"])),
        ]
    )


@case
def unused_output():
    return carrying(lambda h: (h, h.square()), lambda v: v[0])


@case
def same_tensor_twice():
    made = carrying(lambda h: (h, h), lambda v: v[0] + 0.5 * v[1])
    made.rounding = True
    return made


@case
def transposed_output():
    return carrying(lambda h: h.t(), lambda v: v.t())


@case
def skip_connection():
    return Case(
        [
            Dense(lambda linear, x: (torch.tanh(h := linear(x)), h.cos())),
            *dense(4, lambda linear, v: (torch.tanh(linear(v[0])), v[1])),
            Dense(lambda linear, v: linear(v[0]) + v[1]),
        ]
    )


@case
def in_place_relu():
    def first_in_place():
        return nn.Sequential(nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH))

    return Case([nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), *(first_in_place() for _ in range(4))])


@case
def batch_norm():
    def block(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())

    return Case([block(3), *(block(4) for _ in range(4)), nn.Sequential(nn.Flatten(), nn.Linear(144, WIDTH))], images)


@case
def lengths_that_vary():
    return Case([nn.Embedding(VOCAB, WIDTH), *dense(5)], lambda index: tokens(index, 2 + index * 3 % 5))


@case
def dict_batch():
    def batch(index):
        x, y = vectors(index)
        return {"x": x, "gain": torch.rand(ROWS, 1)}, {"y": y}

    return Case(
        [Dense(lambda linear, d: linear(d["x"]) * d["gain"]), *dense(5)],
        batch,
        lambda out, labels: F.mse_loss(out, labels["y"]),
    )


@case
def parameter_never_used():
    layers = dense(6)
    layers[1].spare = nn.Linear(WIDTH, WIDTH)  # gets no gradient, so no weight decay either
    return Case(layers)


def next_token(index):
    return tuple(torch.randint(VOCAB, (2, ROWS, LENGTH)))


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@case
def tied_by_spec():
    weight = nn.Parameter(torch.randn(VOCAB, WIDTH))
    head = Tied("table", weight, lambda table, x: F.linear(x, table.weight))
    return Case([Tied("table", weight), *dense(4), head], next_token, token_loss, rounding=True)


@case
def tied_by_sharing_a_parameter():
    table, head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
    head.weight = table.weight
    return Case([table, *dense(4), head], next_token, token_loss, rounding=True)


@case
def gradient_clipping():
    return Case(dense(6), clipping=0.05)


@case
def two_replicas():
    return Case(dense(6), replicas=2)


class Pair(NamedTuple):
    hidden: torch.Tensor
    gain: float


@dataclass
class Record:
    hidden: torch.Tensor
    extras: list
    note: str | None = None


@case
def named_tuple():
    return carrying(lambda h: Pair(h, 0.5), lambda v: v.hidden * v.gain)


@case
def dataclass_between_layers():
    return carrying(lambda h: Record(h, [h.detach() > 0]), lambda v: v.hidden * v.extras[0])


@case
def structure_that_varies():
    """The data decides what the containers are, and the plain values in them."""

    def batch(index):
        x, y = vectors(index)
        return (x, index), y

    def use(linear, value):
        h, index = (value["h"], value["index"]) if isinstance(value, dict) else value[:2]
        h = torch.tanh(linear(h)) * (1 + index / 8)
        return {"h": h, "index": index} if index % 2 else [h, index, *["pad"] * index]

    return Case([*dense(5, use), Dense(lambda linear, v: linear(v["h"] if isinstance(v, dict) else v[0]))], batch)


@case
def sliced_output():
    return carrying(lambda h: h.repeat(1, 3)[:, 1::3], lambda v: v)


@case
def expanded_output():
    return carrying(lambda h: h[:, None].expand(-1, 3, -1), lambda v: v.square().mean(1))


@case
def half_precision_between_layers():
    return carrying(lambda h: h.bfloat16(), lambda v: v.float())


@case
def channels_last():
    convolutions = [nn.Conv2d(inputs, 4, 3, padding=1) for inputs in (3, 4, 4, 4)]
    head = nn.Sequential(nn.Flatten(), nn.Linear(144, WIDTH))
    return Case([lambda x: x.contiguous(memory_format=torch.channels_last), *convolutions, head], images)


@case
def large_activations():
    """In every other micro-batch, the activation is too large to fit in the message header."""
    return Case([nn.Embedding(VOCAB, WIDTH), *dense(5)], lambda index: tokens(index, 300 if index % 2 else 3))


@case
def gradient_cut_off_midway():
    """The first layers get no gradient at all, so weight decay must leave them alone."""
    return Case([*dense(3), Dense(lambda linear, x: linear(x.detach())), *dense(2)])


@case
def tied_by_sharing_a_module():
    shared = Dense()
    return Case([shared, Dense(), shared, *dense(2), shared], rounding=True)


class Running(nn.Module):
    """Scales by a running statistic, which the backward pass therefore reads."""

    def __init__(self, update):
        super().__init__()
        self.linear, self.update = nn.Linear(WIDTH, WIDTH), update
        self.register_buffer("scale", torch.ones(WIDTH))

    def forward(self, x):
        self.update(self, 0.5 * self.scale + x.detach().abs().mean(0))
        return torch.tanh(self.linear(x) * self.scale)


@case
def statistic_updated_in_place():
    return Case([Running(lambda layer, new: layer.scale.copy_(new)) for _ in range(6)])


@case
def statistic_written_through_data():
    return Case([Running(lambda layer, new: layer.scale.data.copy_(new)) for _ in range(6)])


@case
def statistic_assigned_to_data():
    return Case([Running(lambda layer, new: setattr(layer.scale, "data", new)) for _ in range(6)])


@case
def statistic_rebound():
    return Case([Running(lambda layer, new: setattr(layer, "scale", new)) for _ in range(6)])
