"""Encode state as JSON, with tensors stored separately. Only listed types are decoded, so loading runs no code."""

import argparse
import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagewise.errors import CheckpointError

_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_NAMESPACES: dict[str, Any] = {"arguments": argparse.Namespace, "namespace": SimpleNamespace}


def encode(value: Any, path: str, put: Callable[[str, Tensor], Any]) -> Any:
    """Return ``value`` as JSON data. ``put`` stores a tensor under its path, and returns a reference to it."""

    def part(item: Any, key: object) -> Any:
        return encode(item, f"{path}/{key}", put)

    if isinstance(value, np.generic):
        return encode(value.item(), path, put)
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Tensor) and value.layout is not torch.strided:
        coo = value.detach().to_sparse_coo().coalesce()
        parts = [part(coo.indices(), "indices"), part(coo.values(), "values")]
        return {"sparse": [*parts, list(value.shape), str(value.layout).removeprefix("torch.")]}
    if isinstance(value, Tensor):
        return put(path, value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"array": put(path, torch.from_numpy(value.copy()))}
    if isinstance(value, list):
        return [part(item, index) for index, item in enumerate(value)]
    if isinstance(value, deque):
        return {"deque": [encode(list(value), path, put), value.maxlen]}
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {tag: [part(item, index) for index, item in enumerate(value)]}
    if isinstance(value, Mapping):
        tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        return {tag: [[part(key, "key"), part(item, key)] for key, item in value.items()]}
    for tag, kind in _NAMESPACES.items():
        if isinstance(value, kind):
            return {tag: encode(vars(value), path, put)}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    for tag, kind in (("float", float), ("path", PurePath), ("dtype", torch.dtype), ("device", torch.device)):
        if isinstance(value, kind):
            return {tag: str(value)}
    raise CheckpointError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot store without pickling. Use tensors, arrays, "
        "numbers, strings, and lists and dicts of them."
    )


def decode(data: Any, get: Callable[[str], Tensor]) -> Any:
    if isinstance(data, list):
        return [decode(item, get) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, inner),) = data.items()
    if tag == "tensor":
        return get(inner)
    inner = decode(inner, get)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](inner)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(inner))
    return _NAMESPACES[tag](**inner) if tag in _NAMESPACES else _OTHERS[tag](inner)


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def _sparse(parts: list[Any]) -> Tensor:
    indices, values, shape, layout = parts
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).to_sparse(layout=vars(torch)[layout])


_OTHERS: dict[str, Callable[[Any], Any]] = {
    "sparse": _sparse,
    "deque": lambda parts: deque(*parts),
    "array": Tensor.numpy,
    "bytes": base64.b64decode,
    "float": float,
    "path": Path,
    "dtype": dtype_named,
    "device": torch.device,
}
