"""An RNN's own dropout is exact on a GPU, and a warning reports its cost."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from support.gpus import on_gpus
from support.training import MODES, assert_same, make_engine
from torch import nn


class Recurrent(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.rnn = nn.RNN(8, 8, num_layers=2, dropout=dropout, batch_first=True)

    def forward(self, value):
        return self.rnn(value)[0]


def train(stages, pipeline, dropout):
    """Return the weights, and whether there was a warning."""
    torch.manual_seed(0)
    data = [(row, -row) for row in torch.randn(32, 3, 8)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine = make_engine([Recurrent(dropout), Recurrent(dropout)], stages, F.mse_loss, pipeline, training_data=data)
        engine.train_batch()
    state = {name: tensor.cpu() for name, tensor in (engine.full_state_dict() or {}).items()}
    return state, any("cuDNN rebuilds" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_only_an_rnn_with_dropout_is_warned_of(dropout):
    assert on_gpus(1, train, 1, {}, dropout)[0][1] is (dropout > 0)


def test_its_masks_are_the_same_when_split_and_recomputed():
    assert_same(on_gpus(2, train, 2, MODES["reentrant"], 0.5)[0][0], on_gpus(1, train, 1, {}, 0.5)[0][0])
