"""The Python state that a forward pass changes: attributes of modules, and lists and dicts that its code reaches.

A stage that stops midway never runs the code that would undo a temporary change, such as `model.eval()` around a
reference pass, and a recomputation repeats a block's side effects. Both are undone from snapshots.
"""

import operator
import types
from collections import OrderedDict, deque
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
    """It reads and writes a dict through its base class, since a subclass may compute or import its items."""

    def __init__(self, containers: Iterable[Container]) -> None:
        self._copies = [(each, _content(each)) for each in containers]

    def changed(self) -> list[tuple[Container, Any]]:
        """Return each container that differs, with its earlier content."""
        return [(now, then) for now, then in self._copies if not _is_same(now, then)]

    def restore(self, only: dict[int, Collection[Any]] | None = None) -> None:
        """`only` maps the id of a container to the keys that are restored in it. The default is all."""
        for now, then in self.changed():
            if isinstance(now, dict):
                base: Any = OrderedDict if isinstance(now, OrderedDict) else dict
                for key in only[id(now)] if only and id(now) in only else (*then, *dict.keys(now) - then.keys()):
                    if key in then:
                        base.__setitem__(now, key, then[key])
                    elif dict.__contains__(now, key):
                        base.__delitem__(now, key)
            elif not (only and id(now) in only):
                now.clear()
                now.extend(then)


def _content(container: Container) -> Any:
    if type(container) is dict:
        return container.copy()
    return dict(dict.items(container)) if isinstance(container, dict) else list(container)


def _is_same(now: Container, then: Any) -> bool:
    if not isinstance(now, dict):
        return len(now) == len(then) and all(map(operator.is_, now, then))
    if dict.__len__(now) != len(then):
        return False
    return not then or (all(map(operator.is_, dict.values(now), then.values())) and dict.keys(now) == then.keys())


def changed_keys(now: Container, then: Any) -> set[Any]:
    if not isinstance(now, dict):
        return set()
    now = _content(now)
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
