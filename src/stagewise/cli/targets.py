"""Load a user's model from a `file.py:function` argument."""

import contextlib
import inspect
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from stagewise.api import split
from stagewise.errors import ConfigError
from stagewise.huggingface.preparing import base_of, is_model_of
from stagewise.model.layer_list import seed_everything
from stagewise.model.module import PipelineModule

_CONTRACT = (
    "It takes no arguments and returns (model, compute_loss, example), (layers, loss_fn, example), or a dict with the "
    "keys model, example and optionally compute_loss and blocks. The example is one micro-batch."
)
_LIST_KEYS, _MODEL_KEYS = {"layers", "loss_fn", "example"}, {"model", "example", "compute_loss", "blocks"}


class Target(NamedTuple):
    model: Any  # layers, or anything that `split` takes
    loss_fn: Any = None
    example: Any = None
    compute_loss: Any = None
    blocks: Any = None

    @property
    def is_list(self) -> bool:
        is_container = isinstance(self.model, nn.Sequential | nn.ModuleList)
        return not isinstance(self.model, nn.Module) or (is_container and self.compute_loss is self.blocks is None)

    def pipeline(self, stages: int, **arguments: Any) -> PipelineModule:
        if self.is_list:
            return PipelineModule(self.model, stages, loss_fn=self.loss_fn, **arguments)
        given = {name: value for name, value in self._asdict().items() if value is not None}
        return split(num_stages=stages, **given, **arguments)


def names_function(text: str) -> bool:
    return text.lower().endswith(".py") or ".py:" in text.lower()


def locate(text: str) -> tuple[Path, str]:
    file, _, name = text.rpartition(":")
    if not (file and name.isidentifier()):
        raise ConfigError(f"Name a function in a file, as in 'model.py:build', not {text!r}. {_CONTRACT}")
    if not Path(file).is_file():
        raise ConfigError(f"The file '{file}' does not exist (the working directory is {Path.cwd()}).")
    return Path(file), name


def call_target(text: str) -> Target:
    """Run the file from a fixed seed, so that each call returns an identical but independent model."""
    path, name = locate(text)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    seed_everything(0)
    function = runpy.run_path(str(path), run_name=f"_{path.stem}").get(name)
    if not callable(function):
        raise ConfigError(f"'{path}' has no function {name!r}.")
    found = function()
    target = _read(found, text)
    needs_example = target.is_list or not generates_text(target.model)
    if isinstance(target.model, PipelineModule) or (needs_example and target.example is None):
        raise ConfigError(f"{text} returned a {type(found).__name__}. {_CONTRACT}")
    return target


def _read(found: Any, text: str) -> Target:
    if isinstance(found, Mapping):
        if "layers" in found and found.keys() <= _LIST_KEYS:
            return Target(found["layers"], found.get("loss_fn"), found.get("example"))
        if not {"model", "example"} <= found.keys() <= _MODEL_KEYS:
            raise ConfigError(f"{text} returned a dict with the keys {list(found)}. {_CONTRACT}")
        if not isinstance(found["model"], nn.Module):
            raise ConfigError(f"{text} returned a {type(found['model']).__name__} as its model, not an nn.Module.")
        return Target(**found)
    if not (isinstance(found, tuple) and len(found) == 3 and not callable(found[2])):
        return Target(found)
    model, function, example = found
    if not (Target(model).is_list or generates_text(model)):
        return Target(model, compute_loss=function, example=example)
    if isinstance(model, nn.Module) and _first_parameter(function) == "model":
        raise ConfigError(
            f"In the tuple that {text} returns, the function for a {type(model).__name__} is loss_fn(outputs, labels). "
            "To give compute_loss(model, batch), return a dict with the keys model, compute_loss and example."
        )
    return Target(model, function, example)


def generates_text(model: Any) -> bool:
    """Return whether this is a decoder-only Transformers model, or a PEFT model over one. Those take a `loss_fn`."""
    inner = base_of(model)
    return is_model_of("transformers", inner) and inner.can_generate() and not inner.config.is_encoder_decoder


def _first_parameter(function: Any) -> str | None:
    with contextlib.suppress(TypeError, ValueError):
        return next(iter(inspect.signature(function).parameters), None)
    return None


def token_example(rows: int, length: int) -> dict[str, Any]:
    # Not the special tokens: a padding token's embedding is zero, and some models' gradient there is not finite.
    ids = torch.arange(rows * length).view(rows, length) % 5 + 3
    return {"input_ids": ids, "labels": ids.clone()}
