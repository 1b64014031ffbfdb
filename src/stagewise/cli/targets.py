"""Load a user's model from a `file.py:function` argument."""

import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from stagewise.api import split
from stagewise.errors import ConfigError
from stagewise.model.layer_list import seed_everything
from stagewise.model.module import PipelineModule

_CONTRACT = "It takes no arguments and returns (layers, loss_fn, example), where example is one (inputs, labels)."


class Target(NamedTuple):
    model: Any  # layers, or anything that `split` takes
    loss_fn: Any = None
    example: Any = None

    @property
    def is_list(self) -> bool:
        return not isinstance(self.model, nn.Module) or isinstance(self.model, nn.Sequential | nn.ModuleList)

    def pipeline(self, stages: int, **arguments: Any) -> PipelineModule:
        make = PipelineModule if self.is_list else split
        return make(self.model, stages, loss_fn=self.loss_fn, **arguments)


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
    if isinstance(found, Mapping) and found.keys() <= {"layers", "loss_fn", "example"} and "layers" in found:
        found = found["layers"], found.get("loss_fn"), found.get("example")
    is_triple = isinstance(found, tuple) and len(found) == 3 and not callable(found[2])
    target = Target(*found) if is_triple else Target(found)
    if isinstance(target.model, PipelineModule) or (target.is_list and target.example is None):
        raise ConfigError(f"{text} returned a {type(found).__name__}. {_CONTRACT}")
    return target


def token_example(rows: int, length: int) -> dict[str, Any]:
    ids = torch.arange(rows * length).view(rows, length) % 7 + 1
    return {"input_ids": ids, "labels": ids.clone()}
