"""Whatever a layer returns reaches the next stage unchanged, or raises an error that names the layer."""

import dataclasses
import enum
import os
import threading
from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.cases import Dense, Pair, Record, vectors
from support.ranks import on_fresh_ranks, on_ranks
from support.training import MODES, make_engine

DTYPES = [
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


def local_classes(index):
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        tensor: torch.Tensor

    class Bag:
        def __init__(self, tensor):
            self.tensor, self.index = tensor, index

    return Frozen(torch.randn(2)), Bag(torch.randn(3)), namedtuple("Point", "x y")(torch.randn(1), index)


VALUES = {
    "every dtype": lambda index: [(torch.rand(3) * 100).to(dtype) for dtype in DTYPES],
    "no dimensions": lambda index: (torch.tensor(index), torch.tensor(True), torch.randn(())),
    "empty": lambda index: (torch.empty(0), torch.empty(3, 0, 2), torch.randn(index, 2), (), [], {}),
    "transposed": lambda index: torch.randn(2, 3, index + 2).permute(2, 0, 1),
    "expanded": lambda index: torch.randn(3, 1).expand(2, 3, index + 2),
    "sliced": lambda index: (torch.randn(6, 9)[1::2, index : index + 3], torch.randn(9)[index:]),
    "overlapping": lambda index: torch.randn(9).unfold(0, 3, index + 1),
    "channels last": lambda index: torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "conjugate": lambda index: torch.randn(3, dtype=torch.complex64).conj(),
    "gradients": lambda index: (torch.randn(2, requires_grad=bool(index % 2)), torch.randn(2)),
    "records": lambda index: (Pair(torch.randn(2), index / 2), Record(torch.randn(2), [index, None], "note")),
    "dicts": lambda index: OrderedDict(b={1: torch.randn(1), (2, "x"): None}, a=defaultdict(list, k=[index])),
    "local classes": local_classes,
    "plain values": lambda index: [None, True, 2**70 + index, -0.0, float("nan"), "é" * index, b"\xff", 1j][index:],
    "library values": lambda index: (Colour(index % 2 + 1), torch.Size([index]), torch.int8, np.arange(index)),
    "large tensors": lambda index: (torch.randn(1 + 3000 * index), torch.ones(3, dtype=torch.bool)),
    "long description": lambda index: ("x" * 9000 * (index % 2), [torch.randn(1) for _ in range(60 * index)]),
}


def describe(value):
    """Types, values and layout, in a form that can be compared between processes."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.requires_grad, value.tolist()
    if isinstance(value, dict):
        parts = [describe(part) for pair in value.items() for part in pair]
    elif isinstance(value, tuple | list):
        parts = [describe(part) for part in value]
    elif hasattr(value, "__dict__") and not isinstance(value, enum.Enum):
        parts = describe(vars(value))
    else:
        parts = repr(value)
    return type(value).__qualname__, parts


def hand_over(name, pipeline):
    """What the first layer returned, and what the last one got, two stages later."""
    values, seen = [VALUES[name](index) for index in range(4)], []

    def last(pair):
        seen.append(describe(pair[1]))
        return pair[0]

    first = Dense(lambda linear, pair: (linear(pair[0]), values[pair[1]]))
    engine = make_engine([first, Dense(lambda linear, pair: (linear(pair[0]), pair[1])), last], 3, F.mse_loss, pipeline)
    engine.train_batch(((x, index), y) for index, (x, y) in enumerate(map(vectors, range(4))))
    return seen if engine.is_last_stage() else [describe(value) for value in values]


@pytest.mark.parametrize("mode", ["off", "reentrant"])
@pytest.mark.parametrize("name", VALUES)
def test_a_value_arrives_as_it_was_sent(name, mode):
    sent, _, arrived = on_ranks(3, hand_over, name, MODES[mode])
    assert len(sent) == 4
    assert arrived == sent


STRANDED = {
    "sparse": lambda: torch.eye(2).to_sparse(),
    "TextIOWrapper": lambda: open(os.devnull),  # noqa: SIM115
    "lock": threading.Lock,
}


def strand(name, stages):
    made = Dense(lambda linear, x: {"hidden": linear(x), "extra": [None, STRANDED[name]()]})
    engine = make_engine([Dense(), made, lambda value: value["hidden"]], stages, F.mse_loss)
    return float(engine.train_batch(map(vectors, range(4))))


@pytest.mark.parametrize("name", STRANDED)
def test_what_cannot_be_sent_is_named_with_its_layer(name):
    for ending in on_fresh_ranks(2, strand, name, 2):
        assert ending.error.startswith("PipelineError")
        for part in ("layer 1 (Dense)", "['extra'][1]", name, "cannot be sent"):
            assert part in ending.error


@pytest.mark.parametrize("name", STRANDED)
def test_anything_may_pass_between_the_layers_of_one_stage(name):
    assert on_ranks(1, strand, name, 1)[0] > 0
