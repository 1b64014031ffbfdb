"""Serialize a function, such as a FlexAttention mask function, as the name of its code and its closure values.

No code is sent: every rank runs the same script, so the receiver already has it.
"""

import functools
import gc
import itertools
import sys
import types
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from stagewise.utils.references import cells_of, names_in


def disassemble(function: types.FunctionType) -> list[Any] | None:
    """Return the function's parts, or None if it reads a global whose contents may differ on the receiver."""
    code, scope = function.__code__, function.__globals__
    if any(isinstance(scope.get(name), Tensor | list | dict) for name in names_in(code)):
        return None
    return [scope.get("__name__"), _name(code), cells_of(function), function.__defaults__, function.__kwdefaults__]


def assemble(parts: Sequence[Any]) -> types.FunctionType:
    module, name, cells, defaults, keyword_defaults = parts
    code, scope = _find(module, name)
    function = types.FunctionType(code, scope, None, defaults, tuple(map(types.CellType, cells)))
    function.__kwdefaults__ = keyword_defaults
    return function


@functools.lru_cache(256)
def _name(code: types.CodeType) -> str:
    """Return a name for a code object. The checksum of its columns distinguishes two lambdas on one line."""
    return f"{code.co_qualname}, line {code.co_firstlineno} ({zlib.crc32(repr(list(code.co_positions())).encode()):x})"


@functools.lru_cache(256)
def _find(module: str, name: str) -> tuple[types.CodeType, dict[str, Any]]:
    members = list(vars(sys.modules[module]).values()) if module in sys.modules else []
    methods = (each for member in members if isinstance(member, type) for each in vars(member).values())
    for function in itertools.chain(members, methods, _all_objects()):
        if type(function) is types.FunctionType and function.__globals__.get("__name__") == module:
            for code in _with_nested(function.__code__):
                if _name(code) == name:
                    return code, function.__globals__
    raise LookupError(f"The function {module}.{name} is unknown on this rank. Define it at module level")


def _all_objects() -> Iterator[Any]:
    """A generator, so that the slow `gc.get_objects` runs only if the other searches fail."""
    yield from gc.get_objects()


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)
