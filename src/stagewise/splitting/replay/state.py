"""The Python state that a forward pass changes: attributes of modules, and lists and dicts that its code reaches.

A stage that stops midway never runs the code that would undo a temporary change, such as `model.eval()` around a
reference pass, and a recomputation repeats a block's side effects. Both are undone from snapshots.
"""

import operator
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor, nn

from stagewise.utils import generators
from stagewise.utils.references import reachable

_SEARCH_DEPTH = 3
_MISSING = object()
_CONTAINERS = dict, list, deque
_NOT_DATA = Tensor, type, types.ModuleType, types.FunctionType, types.MethodType

Container = Any  # a dict, list or deque


def containers_of(module: nn.Module, *functions: Any) -> list[Container]:
    """Return the mutable containers that a module's code, and these functions, can reach by name."""
    found: list[Any] = []
    for value in reachable([*functions, *module.modules()], _SEARCH_DEPTH, only_named=True):
        if isinstance(value, _CONTAINERS):
            found.append(value)
        elif hasattr(value, "__dict__") and not isinstance(value, _NOT_DATA):
            found.append(vars(value))
    return list({id(each): each for each in found if isinstance(each, _CONTAINERS)}.values())


def generators_of(module: nn.Module, *functions: Any) -> list[Any]:
    found = reachable([*functions, *module.modules()], _SEARCH_DEPTH, only_named=True)
    return [value for value in found if type(value) in generators.GENERATORS]


def save_generators(found: Iterable[Any]) -> Callable[[], None]:
    """Return a function that restores the generators' present states."""
    states = [(generator, generators.get_state(generator)) for generator in found]

    def restore() -> None:
        for generator, state in states:
            generators.set_state(generator, state)

    return restore


def tables_of(module: nn.Module) -> list[Container]:
    """Return the attribute dicts of all submodules, and the containers in them, such as those of hooks."""
    attributes = [vars(part) for part in module.modules()]
    return [*attributes, *(value for table in attributes for value in table.values() if isinstance(value, _CONTAINERS))]


class Snapshot:
    def __init__(self, containers: Iterable[Container]) -> None:
        self._copies = [(each, dict(each) if isinstance(each, dict) else list(each)) for each in containers]

    def changed(self) -> list[tuple[Container, Any]]:
        """Return each container that differs, with its earlier content."""
        return [(now, then) for now, then in self._copies if (now or then) and not _is_same(now, then)]

    def restore(self, kept: dict[int, Collection[Any]] | None = None) -> None:
        """`kept` maps the id of a container to the only keys that are restored in it."""
        for now, then in self.changed():
            if kept is not None and id(now) in kept:
                for key in kept[id(now)]:
                    now.update({key: then[key]}) if key in then else now.pop(key, None)
            elif isinstance(now, dict):
                for key in now.keys() - then.keys():
                    del now[key]
                now.update(then)
            else:
                now.clear()
                now.extend(then)


def _is_same(now: Container, then: Any) -> bool:
    if isinstance(now, dict):
        return now.keys() == then.keys() and all(map(operator.is_, map(now.__getitem__, then), then.values()))
    return len(now) == len(then) and all(map(operator.is_, now, then))


def changed_keys(now: Container, then: Any) -> set[Any]:
    if not isinstance(now, dict):
        return set()
    return {key for key in now.keys() | then.keys() if not _is_equal(now.get(key, _MISSING), then.get(key, _MISSING))}


def _is_equal(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in (int, float, str) and one == other)


class PythonState:
    """The containers that the example changed, and which of the changes outlasted its forward pass."""

    def __init__(self) -> None:
        self.containers: dict[int, Container] = {}
        self._keys: dict[int, set[Any]] = {}
        self._temporary_keys: dict[int, Collection[Any]] = {}  # of the containers with lasting changes

    def note(self, changes: Iterable[tuple[Container, Any]], is_final: bool = False) -> None:
        """Record how containers differ from the start of the example, during the forward pass or after it."""
        for now, then in changes:
            self.containers[id(now)] = now
            keys = self._keys[id(now)] = self._keys.get(id(now), set()) | changed_keys(now, then)
            if is_final:
                self._temporary_keys[id(now)] = keys - changed_keys(now, then)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.containers.values())

    def undo_temporary(self, snapshot: Snapshot) -> None:
        snapshot.restore(self._temporary_keys)
