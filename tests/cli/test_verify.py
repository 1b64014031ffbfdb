"""`stagewise verify` passes a sound model, and names the culprit in an unsound one."""

import pytest
from support.commands import stagewise
from support.ranks import on_fresh_ranks, on_ranks

from stagewise.cli.verify.rank import main, verify

MODELS = """
import itertools, torch, stagewise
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
def replayed_language_model():
    from support.families import tiny_model
    return tiny_model("gemma3n_text", attention_dropout=0.1)

class Net(nn.Module):
    def __init__(self, second):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()) for _ in range(3)]
        self.blocks, self.head = nn.ModuleList([blocks[0], second or blocks[1], blocks[2]]), nn.Linear(8, 8)
    def forward(self, x):
        skip = x = nn.functional.dropout(x)
        for block in self.blocks:
            x = nn.functional.dropout(block(x), 0.1) + skip
        return nn.functional.dropout(self.head(x))

def own_loss(model, batch): return loss(model(batch[0]), batch[1])
def module(second=None, compute_loss=own_loss):
    return Net(second), compute_loss, (torch.randn(4, 8), torch.randn(4, 8))
def twice():
    model, _, example = module()
    for block in model.blocks:
        del block[1]  # a split cannot keep the order of two updates of the batch norm's statistics
    return model, lambda model, batch: (model(batch[0]) * model(batch[1])).mean(), example
def named_blocks():
    model, compute_loss, example = module()
    return dict(model=model, compute_loss=compute_loss, example=example, blocks=["blocks.*.*"])

ticks = itertools.count(1)  # state that the engine cannot restore
def noise(): return 1 + next(ticks) / 10
class Noisy(nn.Linear):
    def forward(self, x): return super().forward(x) * noise()
def noisy_block(): return module(Noisy(8, 8))
class Hooked(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        x.register_hook(lambda gradient: gradient * noise())
        return x * 1
def noisy_gradient(): return module(Hooked(8, 8))
def noisy_loss(): return module(None, lambda model, batch: model(batch[0]).sum() * noise())

class Overwrites(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.mul_(2))
class Careless(nn.Module):
    "It overwrites a gradient that the linear layer has used, unless that use is deferred."
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
    def forward(self, x): return (Overwrites.apply(self.first(x)) + self.second(x)) * 2
def careless_layer(): return model(Careless())
def careless_block(): return module(Careless())

def raises(): raise KeyError("no such model")
def cannot_split(): return module(None, lambda model, batch: model(batch[0]))
def fails_in_pass(): return model(last=lambda x: x if torch.distributed.get_rank() == 0 else x.view(7))
def on_meta():
    with torch.device("meta"):
        return module()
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
        ("replayed_language_model", "Sound"),
        ("module", "Sound: 5 layers"),
        ("twice", "Sound: 10 layers"),
        ("named_blocks", "Sound: 11 layers"),
        ("noisy_block", "Unsound: layer 2 (blocks.1) is the first to differ from a plain loop. Its output in"),
        ("noisy_loss", "Unsound: compute_loss is the first to differ from a plain loop. Its loss in micro-batch 0"),
        ("noisy_gradient", "Unsound: layer 2 (blocks.1) is the first to differ from a plain loop. Its gradient for"),
    ],
)
def test_verdicts(file, function, verdict):
    for is_sound, text in on_ranks(2, verify, f"{file}:{function}"):
        assert text.startswith(verdict)
        assert is_sound == verdict.startswith("Sound")


def test_the_command(file):
    code, out, _ = stagewise(file.parent, "verify", "models.py:counter", "--stages", 2)
    assert code == 1
    assert "layer 5 (Counter)" in out


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("raises", "KeyError: 'no such model'"),
        ("cannot_split", "stagewise: compute_loss must return one number"),
        ("on_meta", "stagewise: The model is on the meta device"),
        # Both are on the first stage, where a zero-bubble schedule alone would defer nothing.
        ("careless_layer", "modified its gradient input in place"),
        ("careless_block", "modified its gradient input in place"),
    ],
)
def test_the_ranks_leave_one_error_and_print_none(file, function, message):
    error, report = file.with_name("error"), file.with_name("report")
    for ending in on_fresh_ranks(2, main, f"{file}:{function}", error, report):
        assert ending.result == 1
        assert message not in ending.output
    assert error.read_text().count(message) == 1
    assert not report.exists()


def test_the_command_prints_an_error_once(file):
    code, out, err = stagewise(file.parent, "verify", "models.py:fails_in_pass", "--stages", 2)
    assert (code, out) == (1, "")
    assert err.count("stagewise: ") == err.count("is invalid for input of size") == 1
