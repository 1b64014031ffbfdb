"""`stagewise verify` passes a sound model, and names the culprit in an unsound one."""

import pytest
from support.commands import stagewise
from support.ranks import on_ranks

from stagewise.cli.verify.rank import verify

MODELS = """
import torch, stagewise
from torch import nn

class Counter(nn.Linear):
    calls = 0
    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + self.calls / 10)

class Stash(nn.Module):
    def forward(self, x):
        self.last = x.detach()
        x = x * 1
        x.register_hook(lambda gradient: gradient * self.last)
        return x

shared = []
def put(x):
    shared[:] = [x.detach()]
    return x * 1
def take(x):
    return x + sum(shared)

def loss(output, labels):
    return stagewise.Mean((output - labels).square().sum(), 3)

def model(first=nn.Identity(), last=nn.Identity()):
    tied = stagewise.TiedLayerSpec("tie", nn.Linear, 8, 8)
    layers = [tied, first, nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), last, tied]
    return layers, loss, (torch.randn(4, 8), torch.randn(4, 8))

def counter(): return model(last=Counter(8, 8))
def stash(): return model(Stash())
def side_channel(): return model(put, take)
def language_model():
    from support.families import tiny_model
    return tiny_model("gpt2", resid_pdrop=0.1)
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    return tmp_path / "models.py"


@pytest.mark.parametrize(
    ("function", "verdict"),
    [
        ("model", "Sound"),
        ("language_model", "Sound"),
        ("counter", "Unsound: layer 5 (Counter)"),
        ("stash", "Unsound: layer 1 (Stash)"),
        ("side_channel", "Unsound: layer 5 (take)"),
    ],
)
def test_verdicts(file, function, verdict):
    for is_sound, text in on_ranks(2, verify, f"{file}:{function}"):
        assert text.startswith(verdict)
        assert is_sound == (verdict == "Sound")


def test_the_command(file):
    code, out, _ = stagewise(file.parent, "verify", "models.py:counter", "--stages", 2)
    assert code == 1
    assert "layer 5 (Counter)" in out
