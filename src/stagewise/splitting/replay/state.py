"""The Python state that a forward pass changes: attributes of modules, and lists and dicts that its code reaches.

A stage that stops midway never runs the code that would undo a temporary change, such as `model.eval()` around a
reference pass, and a recomputation repeats a block's side effects. Both are undone from snapshots.
"""

import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor

from stagewise.splitting.replay.reach import Container
from stagewise.utils import generators
from stagewise.utils.tree import flatten

_MISSING = object()


def save_values(holders: Iterable[Any]) -> Callable[[], None]:
    """Return a function that restores the present values of tensors and states of generators."""
    saved = [(each, each.data.clone() if isinstance(each, Tensor) else generators.get_state(each)) for each in holders]

    def restore() -> None:
        for holder, value in saved:
            holder.data.copy_(value) if isinstance(holder, Tensor) else generators.set_state(holder, value)

    return restore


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


def _holds_graph(container: Container) -> bool:
    """A list of activations serves one forward pass, even if that pass replaced it and did not empty it."""
    is_list = isinstance(container, list | deque)
    return is_list and any(tensor.grad_fn is not None for tensor in flatten(list(container)).tensors)


class PythonState:
    """The containers that the example changed, and which of the changes outlasted its forward pass."""

    def __init__(self) -> None:
        self.containers: dict[int, Container] = {}
        self.holders: list[Any] = []  # generators, and the plain tensors that it modified in place
        self._keys: dict[int, set[Any]] = {}
        self._temporary_keys: dict[int, Collection[Any]] = {}  # of the containers with lasting changes

    def note(self, changes: Iterable[tuple[Container, Any]], is_final: bool = False) -> None:
        """Record how containers differ from the start of the example, during the forward pass or after it."""
        for now, then in changes:
            self.containers[id(now)] = now
            keys = self._keys[id(now)] = self._keys.get(id(now), set()) | changed_keys(now, then)
            if is_final and not _holds_graph(now):
                self._temporary_keys[id(now)] = keys - changed_keys(now, then)

    def watch_lists(self, containers: Iterable[Container]) -> None:
        """Add the lists that a block may fill with activations, though it did not in the example."""
        self.containers |= {id(each): each for each in containers if isinstance(each, list | deque)}

    def snapshot(self) -> Snapshot:
        return Snapshot(self.current())

    def current(self) -> list[Container]:
        """Return the containers, and those that they hold now in place of the example's."""
        held = (dict.get(self.containers[identity], key) for identity, keys in self._keys.items() for key in keys)
        return [*self.containers.values(), *(each for each in held if isinstance(each, dict | list | deque))]

    def undo_temporary(self, snapshot: Snapshot) -> None:
        snapshot.restore(self._temporary_keys)
