"""Identify layers with equal costs, so that each kind is measured once. When in doubt, layers count as different."""

import functools
import hashlib
import re
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from stagewise.distributed import plain
from stagewise.utils.tree import Flat, flatten

_LAYER_NUMBER = re.compile(r"(layer|block)_?(idx|index|id|number)")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"} | {"quant_state"}
_PATH_NUMBER = re.compile(r"(?<=\w\.)\d+(?=\.[A-Za-z_])")  # as in "layers.3.mlp", which PEFT keeps in each adapter
_MAX_DEPTH = 24


def signature(layer: Any, arguments: Flat) -> str:
    """Return a hash of everything that determines the cost of a call. `layer` is a module, a function or a spec."""
    words = (*_describe(layer, 0), *_describe_flat(arguments, 0))
    return hashlib.blake2b(" ".join(words).encode(), digest_size=12).hexdigest()


def _describe(value: Any, depth: int) -> Iterator[str]:
    if depth > _MAX_DEPTH:
        yield f"object {id(value)}"
    elif isinstance(value, Tensor):
        yield f"{tuple(value.shape)} {value.dtype} {value.layout} {value.requires_grad}"
    elif isinstance(value, nn.Module):
        yield f"{type(value).__module__}.{type(value).__qualname__}"
        for name, attribute in vars(value).items():
            if name not in _BOOKKEEPING and not _LAYER_NUMBER.fullmatch(name):
                yield name
                yield from _describe_flat(flatten(attribute), depth + 1)
    elif isinstance(value, types.FunctionType):
        code = value.__code__
        yield f"{code.co_filename} {code.co_firstlineno} {code.co_code.hex()} {code.co_names} {code.co_consts}"
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        yield from _describe_flat(flatten((value.__defaults__, [c for c in cells if c is not value])), depth + 8)
    elif isinstance(value, functools.partial):
        yield from _describe_flat(flatten((value.func, value.args, value.keywords)), depth + 1)
    elif isinstance(value, str):
        yield repr(_PATH_NUMBER.sub("", value))
    elif plain.is_plain(value) or isinstance(value, types.BuiltinFunctionType):
        yield repr(value) if not hasattr(value, "shape") else str(value.shape)
    elif (flat := flatten(value)).structure is not None:
        yield from _describe_flat(flat, depth + 1)
    else:
        yield f"object {id(value)}"


def _describe_flat(flat: Flat, depth: int) -> Iterator[str]:
    yield repr(flat.structure)
    for leaf in (*flat.tensors, *flat.others):
        yield from _describe(leaf, depth + 1)
