"""Find the mutable Python state that a model's code can reach by name."""

import argparse
import dis
import functools
import sys
import types
from collections import deque
from collections.abc import Iterator, MutableSequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from stagewise.utils import generators
from stagewise.utils.references import reachable
from stagewise.utils.strides import is_ordinary

_DEPTH = 6
_CONTAINERS = dict, list, deque
_NOT_DATA = Tensor, type, types.ModuleType, types.FunctionType, types.MethodType
_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "numpy", "bitsandbytes", "stagewise"}) - {"__main__"}
_UNSET = object()

Container = Any  # a dict, list, deque or `Variable`


class Variable:
    """A global or nonlocal variable that some function assigns, as a list of one item."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name  # a cell, or the dict of globals

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self._owner, dict):
            yield self._owner.get(self._name, _UNSET)
        else:
            yield _UNSET if self._owner == types.CellType() else self._owner.cell_contents

    def clear(self) -> None:
        """`extend` replaces the value."""

    def extend(self, values: MutableSequence[Any]) -> None:
        if values[0] is not _UNSET and isinstance(self._owner, dict):
            self._owner[self._name] = values[0]
        elif values[0] is not _UNSET:
            self._owner.cell_contents = values[0]


class Reach(NamedTuple):
    containers: list[Container]
    generators: list[Any]
    tensors: list[Tensor]  # other than the model's parameters and buffers


def reach_of(module: nn.Module, *functions: Any) -> Reach:
    """Search from a module's code and from these functions."""
    values = list(reachable([*functions, *module.modules()], _DEPTH, only_named=True, follows=_is_users))
    own = set(module.modules())
    outside = [value for value in values if isinstance(value, nn.Module) and value not in own]
    tables = [vars(value) for value in values if _holds_state(value)]
    held = [item for table in tables for item in table.values()]
    found = [*values, *tables, *(table for part in outside for table in tables_of(part))]
    found += [item for value in values if _holds_state(value, modules=False) for item in vars(value).values()]
    containers: list[Container] = list({id(each): each for each in found if isinstance(each, _CONTAINERS)}.values())
    containers += {key: Variable(*place) for value in values for key, place in _assigned_by(value)}.values()
    weights = set(map(id, (*module.parameters(), *module.buffers())))
    candidates = (*values, *held, *(buffer for part in outside for buffer in part.buffers()))
    tensors = {id(each): each for each in candidates if type(each) is Tensor and id(each) not in weights}
    plain = [tensor for tensor in tensors.values() if is_ordinary(tensor) and not tensor.is_inference()]
    return Reach(containers, [value for value in values if type(value) in generators.GENERATORS], plain)


def tables_of(module: nn.Module) -> list[Container]:
    """Return the attribute dicts of all submodules, and the containers in them, such as those of hooks."""
    attributes = [vars(part) for part in module.modules()]
    return [*attributes, *(value for table in attributes for value in table.values() if isinstance(value, _CONTAINERS))]


def _is_users(value: Any) -> bool:
    """Leave out the libraries' own state, such as that of loggers."""
    if isinstance(value, nn.Module | types.SimpleNamespace | argparse.Namespace) or not hasattr(value, "__dict__"):
        return True
    if isinstance(value, (*_CONTAINERS, functools.partial, types.MethodType)):
        return True
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0] not in _LIBRARIES


def _holds_state(value: Any, modules: bool = True) -> bool:
    is_object = hasattr(value, "__dict__") and not isinstance(value, _NOT_DATA) and _is_users(value)
    return is_object and (modules or not isinstance(value, nn.Module))


def _assigned_by(value: Any) -> Iterator[tuple[Any, tuple[Any, str]]]:
    function = type(value).forward if isinstance(value, nn.Module) else value
    if type(function) is types.FunctionType and _is_users(function):
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for operation, name in _stores(function.__code__):
            if (owner := function.__globals__ if operation == "STORE_GLOBAL" else cells.get(name)) is not None:
                yield (id(owner), name), (owner, name)


@functools.lru_cache(4096)
def _stores(code: types.CodeType) -> list[tuple[str, str]]:
    found = [(each.opname, each.argval) for each in dis.get_instructions(code)]
    nested = (store for each in code.co_consts if isinstance(each, types.CodeType) for store in _stores(each))
    return [*(store for store in found if store[0] in ("STORE_GLOBAL", "STORE_DEREF")), *nested]
