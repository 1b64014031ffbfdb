"""Find the objects that a layer or a loss can reach outside its arguments."""

import functools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, types.ModuleType, types.BuiltinFunctionType})
_MODULE_TABLES = frozenset(vars(nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}
_COLLECTIONS = list, tuple, set, deque, dict
_MAX_ITEMS = 256  # larger collections are skipped, so that no dataset is traversed


def reachable(
    roots: Iterable[Any], depth: int, only_named: bool = False, follows: Callable[[Any], bool] | None = None
) -> Iterator[Any]:
    """Yield each object once that is reachable through attributes, items, closures and referenced globals.

    With `only_named`, an attribute is followed only if some code on the path refers to its name. `follows` selects the
    objects to look into, and can select Python modules too.
    """
    atoms = _ATOMS if follows is None else _ATOMS - {types.ModuleType}
    seen: dict[int, Any] = {}
    names: set[str] = set()
    level = list(roots)
    for _ in range(depth + 1):
        fresh = {id(value): value for value in level if type(value) not in atoms and id(value) not in seen}
        seen |= fresh
        yield from fresh.values()
        level, fresh = [], {key: value for key, value in fresh.items() if follows is None or follows(value)}
        for value in fresh.values():
            if (function := _function_of(value)) is not None:
                own = names_in(function.__code__)
                names |= own
                level += [function.__globals__.get(name) for name in own]
                level += [*cells_of(function), function.__defaults__, function.__kwdefaults__]
        for value in fresh.values():
            level += _parts(value, names if only_named else None)


def _function_of(value: Any) -> types.FunctionType | None:
    """Return the user's function that runs when the value is called."""
    if isinstance(value, nn.Module):
        value = type(value).forward
    elif callable(value) and not isinstance(value, types.FunctionType):
        value = type(value).__call__
    is_user_code = type(value) is types.FunctionType and not str(value.__module__).startswith("torch.")
    return value if is_user_code else None


def _parts(value: Any, names: set[str] | None) -> list[Any]:
    if isinstance(value, _COLLECTIONS):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _MAX_ITEMS else []
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, Tensor) or not hasattr(value, "__dict__") or (isinstance(value, type) and names is None):
        return []
    if names is not None:
        children = list(value.modules()) if isinstance(value, nn.Module) else []
        tables = vars(value), vars(type(value))
        return [*children, *(table[name] for table in tables for name in names & table.keys())]
    return [item for name, item in vars(value).items() if name not in _MODULE_TABLES]


@functools.lru_cache(1024)
def names_in(code: types.CodeType) -> frozenset[str]:
    """Return the global and attribute names that code uses. String constants count, since `getattr` takes them."""
    nested = (names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*nested, (each for each in code.co_consts if type(each) is str))


def cells_of(function: types.FunctionType) -> list[Any]:
    """Return the closure's values, with None for a variable that is not set yet."""
    contents = []
    for cell in function.__closure__ or ():
        try:
            contents.append(cell.cell_contents)
        except ValueError:
            contents.append(None)
    return contents
