"""Encode the non-tensor parts of a value as JSON, and decode them. Nothing is unpickled."""

import base64
import dataclasses
import importlib
import sys
from collections import namedtuple
from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath
from typing import Any

import numpy as np
import torch

from stagewise.utils.tree import Container, Node


class NotPlain(TypeError):
    def __init__(self, value: Any) -> None:
        super().__init__(type(value).__qualname__)
        self.value = value


_BY_TEXT: dict[str, Callable[[str], Any]] = {
    kind.__name__: kind for kind in (complex, Decimal, Fraction, PosixPath, PurePosixPath, torch.device)
}


def encode(value: Any) -> Any:
    kind: Any = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _BY_TEXT.values():
        return [kind.__name__, str(value)]
    if kind in (bytes, bytearray):
        return [kind.__name__, base64.b64encode(value).decode()]
    if kind in (range, slice):
        return [kind.__name__, [encode(part) for part in (value.start, value.stop, value.step)]]
    if kind in (torch.dtype, torch.layout, torch.memory_format):
        return ["torch", str(value).removeprefix("torch.")]
    if value is Ellipsis:
        return ["...", None]
    if isinstance(value, Enum):
        return ["enum", [_name_class(kind), value.name if value.name in kind.__members__ else value.value]]
    if isinstance(value, type):
        return ["class", _name_class(value)]
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OV":
        return ["numpy", [value.dtype.str, value.shape, kind is np.ndarray, encode(value.tobytes())]]
    raise NotPlain(value)


def decode(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    tag, body = data
    match tag:
        case "bytes" | "bytearray":
            return (bytes if tag == "bytes" else bytearray)(base64.b64decode(body))
        case "range" | "slice":
            return (range if tag == "range" else slice)(*map(decode, body))
        case "torch":
            return getattr(torch, body)
        case "...":
            return Ellipsis
        case "enum":
            kind = _find_class(*body[0])
            return kind[body[1]] if isinstance(body[1], str) else kind(body[1])
        case "class":
            return _find_class(*body)
        case "numpy":
            array = np.frombuffer(decode(body[3]), dtype=body[0]).reshape(body[1]).copy()
            return array if body[2] else array[()]
    return _BY_TEXT[tag](body)


def encode_structure(node: Node) -> Any:
    if not isinstance(node, Container):
        return node
    attributes = [[name, encode_structure(item)] for name, item in node.attributes]
    return [_name_class(node.kind), [encode_structure(item) for item in node.items], attributes]


def decode_structure(data: Any) -> Node:
    if not isinstance(data, list):
        return data
    attributes = tuple((name, decode_structure(item)) for name, item in data[2])
    return Container(_find_class(*data[0]), tuple(map(decode_structure, data[1])), attributes)


def _name_class(kind: type) -> list[Any]:
    return [kind.__module__, kind.__qualname__, issubclass(kind, tuple), _fields(kind)]


def _fields(kind: type) -> list[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ())) or None if issubclass(kind, tuple) else None


def _find_class(module: str, name: str, is_tuple: bool, fields: list[str] | None) -> Any:
    try:
        found: Any = sys.modules.get(module) or importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
        if isinstance(found, type) and _fields(found) == fields:
            return found
    except (ImportError, AttributeError):
        pass
    # A class defined inside a function cannot be imported, but this rank has usually run that function too.
    pending: list[type] = [object]
    while pending:
        kind = pending.pop()  # the newest first
        if kind.__qualname__ == name and kind.__module__ == module and _fields(kind) == fields:
            return kind
        pending += type.__subclasses__(kind)
    if fields is None:
        raise LookupError(f"The class {module}.{name} is unknown on this rank. Define it at module level.")
    short = name.rpartition(".")[2]
    return namedtuple(short, fields) if is_tuple else dataclasses.make_dataclass(short, fields)


def is_plain(value: Any) -> bool:
    try:
        encode(value)
    except NotPlain:
        return False
    return True
