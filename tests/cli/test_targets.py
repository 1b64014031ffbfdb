"""What the function in a `FILE.py:FUNCTION` argument may return."""

import pytest

from stagewise import ConfigError
from stagewise.cli.targets import call_target

FILE = """
import torch
from torch import nn
from support.families import tiny_model

module, sequential, batch = nn.TransformerEncoderLayer(4, 1), nn.Sequential(nn.Linear(4, 4)), torch.ones(2, 4)
def loss_fn(outputs, labels): ...
def compute_loss(model, batch): ...
def build(): return {}
"""


def target_of(folder, returned):
    (folder / "model.py").write_text(FILE.format(returned))
    return call_target(f"{folder / 'model.py'}:build")


@pytest.mark.parametrize(
    ("returned", "is_list", "function"),
    [
        ("[module], loss_fn, (batch, batch)", True, "loss_fn"),
        ("dict(layers=[module], loss_fn=loss_fn, example=(batch, batch))", True, "loss_fn"),
        ("sequential, loss_fn, (batch, batch)", True, "loss_fn"),
        ("tiny_model('gpt2'), loss_fn, (batch, batch)", False, "loss_fn"),
        ("tiny_model('llama', lora=True), loss_fn, (batch, batch)", False, "loss_fn"),
        ("tiny_model('gpt2')", False, None),
        ("module, compute_loss, batch", False, "compute_loss"),
        ("dict(model=sequential, compute_loss=compute_loss, example=batch)", False, "compute_loss"),
        ("dict(model=tiny_model('gpt2'), compute_loss=compute_loss, example=batch)", False, "compute_loss"),
        ("dict(model=module, example=batch, blocks=['linear1'])", False, None),
    ],
)
def test_the_meaning_of_each_form(tmp_path, returned, is_list, function):
    target = target_of(tmp_path, returned)
    given = {name: getattr(target, name).__name__ for name in ("loss_fn", "compute_loss") if getattr(target, name)}
    assert (target.is_list, given) == (is_list, {function: function} if function else {})


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("module", "returned a TransformerEncoderLayer. It takes no arguments"),
        ("None", "returned a NoneType"),
        ("dict(model=module)", r"the keys \['model'\]"),
        ("dict(model=module, example=batch, loss=compute_loss)", r"the keys \['model', 'example', 'loss'\]"),
        ("dict(model=[module], example=batch)", "a list as its model"),
        ("sequential, compute_loss, batch", "return a dict"),
        ("tiny_model('gpt2'), compute_loss, batch", "return a dict"),
    ],
)
def test_other_forms_are_refused(tmp_path, returned, message):
    with pytest.raises(ConfigError, match=message):
        target_of(tmp_path, returned)
