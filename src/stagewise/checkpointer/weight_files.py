"""Match a model's tensors with those in safetensors files, from the files' headers alone."""

import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.checkpointer.tensor_files import Lazy, TensorFile
from stagewise.errors import ConfigError
from stagewise.model.names import uncompiled
from stagewise.splitting.stored import StoredWeights, leave_meta
from stagewise.utils.text import listed

STEMS = "model", "diffusion_pytorch_model"
Getters = dict[str, Callable[[], Tensor]]  # a function that reads each tensor


def index_name(stem: str) -> str:
    return f"{stem}.safetensors.index.json"


def tensors_in(paths: Iterable[str | Path]) -> dict[str, Lazy]:
    files = [TensorFile(Path(path)) for path in paths]
    return {key: file.lazy(key) for file in files for key in file.names()}


def open_weights(weights: Any) -> dict[str, Lazy]:
    """Open a safetensors file, an index, or a folder with one of them."""
    if not isinstance(weights, str | os.PathLike):
        raise ConfigError(f"weights is a {type(weights).__name__}, but must be the path of a file or a folder.")
    try:
        if (path := _main_file(Path(weights))).suffix != ".json":
            return tensors_in([path])
        shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        if missing := [shard for shard in shards if not (path.parent / shard).is_file()]:
            raise ConfigError(f"{str(path.parent)!r} is missing {listed(missing)}, which its {path.name} lists.")
        return tensors_in(path.parent / shard for shard in shards)
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise ConfigError(f"The weights in {os.fspath(weights)!r} cannot be opened: {error}") from error


def _main_file(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise ConfigError(f"weights is {str(path)!r}, which does not exist. Give a local file or folder.")
    for name in (name for stem in STEMS for name in (f"{stem}.safetensors", index_name(stem))):
        if (path / name).is_file():
            return path / name
    found = sorted(path.glob("*.safetensors.index*.json")) or sorted(path.glob("*.safetensors"))
    if not found:
        raise ConfigError(f"{str(path)!r} has no safetensors file. Convert the weights, or load them before split.")
    if found[1:]:
        raise ConfigError(f"{str(path)!r} has {listed([each.name for each in found])}. Give one of them as weights=.")
    return found[0]


def names_of(model: nn.Module) -> dict[Tensor, list[str]]:
    """Return each tensor's names in the state dict."""
    names: dict[Tensor, list[str]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            names.setdefault(tensor, []).append(uncompiled(key))
    return names


def read_tied(getters: Getters, fix: str) -> Tensor:
    """Read one tensor, which may be stored under several names."""
    first, *others = getters.values()
    tensor = first()
    if not all(torch.equal(tensor, other()) for other in others):
        raise ConfigError(f"The model ties {listed(list(getters))}, but they differ in the files. {fix}.")
    return tensor


def attach(model: nn.Module, stored: StoredWeights, found: Mapping[str, Lazy], source: str) -> None:
    """Make `stored` read the model's tensors from `found`. If they do not match, the model is left as it was."""
    names = names_of(model)
    known = {name for own in names.values() for name in own}
    registered = {*model.parameters(), *model.buffers()}
    if extra := [own[0] for tensor, own in names.items() if tensor not in registered]:
        raise ConfigError(f"weights= fills only parameters and buffers, but the model's state has {listed(extra)}.")
    problems = {
        "Missing keys": [own[0] for own in names.values() if found.keys().isdisjoint(own)],
        "Unexpected keys": sorted(found.keys() - known),
    }
    lines = [f"{title}: {listed(keys)}." for title, keys in problems.items() if keys]
    shapes = {name: list(tensor.shape) for tensor, own in names.items() for name in own if name in found}
    wrong = [name for name, shape in shapes.items() if list(found[name].shape) != shape]
    lines += [f"{key!r} has shape {[*found[key].shape]}, but the model needs {shapes[key]}." for key in wrong[:3]]
    lines += [f"The shapes of {listed(wrong[3:])} differ too."] if wrong[3:] else []
    if lines:
        raise ConfigError(f"The weights in {source!r} do not match the {type(model).__name__}. {' '.join(lines)}")
    leave_meta(model, names)
    for tensor, own in names_of(model).items():
        getters = {name: found[name].get for name in own if name in found}
        read = functools.partial(read_tied, getters, "Untie them in the model")
        # Trial runs make up the values of unread tensors, which would not do for indices and flags.
        if tensor.is_floating_point() or isinstance(tensor, nn.Parameter):
            stored.add(tensor, own[0], read)
        else:
            tensor.data = read().to(tensor.dtype)
