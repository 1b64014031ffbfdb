"""Compiled layers learn what they do in a plain loop, with and without recomputation."""

import functools

import pytest
import torch
from support.cases import Case, dense, tokens
from support.training import MODES, check_case
from torch import nn


def compiled(backend, lengths):
    torch.compiler.reset()
    layers = [nn.Embedding(11, 8), *dense(3)]
    for layer in layers[1:]:
        layer.compile(backend=backend)
    return Case(layers, lambda index: tokens(index, lengths[index % len(lengths)]), rounding=True)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
@pytest.mark.parametrize("mode", MODES)
def test_lengths_that_vary(mode, schedule):
    check_case(functools.partial(compiled, "aot_eager", (5, 3, 4)), 2, MODES[mode] | {"schedule": schedule})


def test_under_the_planner():
    check_case(
        functools.partial(compiled, "aot_eager", (5,)), 2, {"memory_budget": "1GiB"}, {"partition_method": "auto"}
    )
