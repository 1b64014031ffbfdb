"""Flatten a value into its tensors and its structure, and rebuild it.

Torch's pytree handles only registered classes, but layers may return any class.
"""

import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from stagewise.utils import functions


class Container(NamedTuple):
    kind: type
    items: tuple["Node", ...]  # for a dict, keys and values alternate
    attributes: tuple[tuple[str, "Node"], ...]


Node: TypeAlias = Container | int | None  # an index into the tensors, or None for the next of the others


class Flat(NamedTuple):
    """A flattened value. Later changes to the original containers do not affect it."""

    structure: Node
    tensors: list[Tensor]  # without duplicates
    others: list[Any]

    def build(self, tensors: Sequence[Tensor] | None = None) -> Any:
        """Rebuild the value in new containers, optionally with other tensors."""
        tensors = self.tensors if tensors is None else tensors
        return tensors[0] if self.structure == 0 else _build(self.structure, tensors, iter(self.others))

    def path(self, leaf: object) -> str:
        """Return the location of a leaf as a Python expression, such as `[0].mask`."""
        return next((path for path, found in _paths(self, self.structure, iter(self.others), "") if found is leaf), "")


_TUPLES = tuple(Container(tuple, tuple(range(count)), ()) for count in range(4))  # most messages are one of these


class _Cycle(Exception):
    pass


def flatten(value: Any, to_send: bool = False) -> Flat:
    """Flatten a value. With `to_send`, functions are flattened too, since the receiver must rebuild them."""
    if type(value) is Tensor:
        return Flat(0, [value], [])
    is_short_tuple = type(value) is tuple and len(value) < len(_TUPLES)
    if is_short_tuple and all(type(item) is Tensor for item in value) and len(set(map(id, value))) == len(value):
        return Flat(_TUPLES[len(value)], list(value), [])
    tensors: list[Tensor] = []
    others: list[Any] = []
    try:
        return Flat(_visit(value, tensors, others, {}, set(), to_send), tensors, others)
    except _Cycle:
        return Flat(None, [], [value])


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) is Tensor:
        return function(value)
    flat = flatten(value)
    return flat.build([function(tensor) for tensor in flat.tensors])


_SEQUENCES = (tuple, list, set, frozenset, deque)
_BASES = OrderedDict, dict, list, set, deque, SimpleNamespace, object
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def _visit(
    value: Any, tensors: list[Tensor], others: list[Any], seen: dict[int, int], path: set[int], to_send: bool
) -> Node:
    if isinstance(value, Tensor):
        index = seen.setdefault(id(value), len(tensors))
        if index == len(tensors):
            tensors.append(value)
        return index
    parts = None if type(value) in _SCALARS else _disassemble(value, to_send)
    if parts is None:
        others.append(value)
        return None
    if id(value) in path:
        raise _Cycle
    path.add(id(value))
    items = tuple([_visit(item, tensors, others, seen, path, to_send) for item in parts[0]])
    attributes = tuple([(name, _visit(item, tensors, others, seen, path, to_send)) for name, item in parts[1].items()])
    path.remove(id(value))
    return Container(type(value), items, attributes)


def _disassemble(value: Any, to_send: bool) -> tuple[Any, dict[str, Any]] | None:
    kind: Any = type(value)
    if kind is tuple or kind is list:
        return value, {}
    if to_send and kind is functools.partial:
        return (value.func, value.args, value.keywords), {}
    if to_send and kind is FunctionType:
        return None if (parts := functions.disassemble(value)) is None else (parts, {})
    if isinstance(value, Enum | nn.Module | type):
        return None
    if isinstance(value, dict):
        extra = {"default_factory": value.default_factory} if isinstance(value, defaultdict) else {}
        return [part for pair in value.items() for part in pair], _attributes(value) | extra
    if isinstance(value, _SEQUENCES):
        return value, _attributes(value) | ({"maxlen": value.maxlen} if isinstance(value, deque) else {})
    # An instance of a Python class is rebuilt from its attributes. One with none is a sentinel, and stays a leaf.
    is_record = kind.__new__ is object.__new__ or isinstance(value, SimpleNamespace)
    if is_record and (attributes := _attributes(value)):
        return (), attributes
    return ((), {}) if hasattr(kind, "__dataclass_fields__") or kind is SimpleNamespace else None


def _attributes(value: Any) -> dict[str, Any]:
    state = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})  # type: ignore[call-overload]


def _build(node: Node, tensors: Sequence[Tensor], others: Iterator[Any]) -> Any:
    if node is None:
        return next(others)
    if isinstance(node, int):
        return tensors[node]
    items = [_build(item, tensors, others) for item in node.items]
    if node.kind is tuple:
        return tuple(items)
    attributes = {name: _build(item, tensors, others) for name, item in node.attributes}
    value = _assemble(node.kind, items, attributes)
    for name, item in attributes.items():
        object.__setattr__(value, name, item)
    return value


def _assemble(kind: Any, items: list[Any], attributes: dict[str, Any]) -> Any:
    """Create a container without running its constructor, which may take other arguments or change the values."""
    if kind is functools.partial:
        return functools.partial(items[0], *items[1], **items[2])
    if kind is FunctionType:
        return functions.assemble(items)
    if issubclass(kind, tuple | frozenset):
        base: Any = tuple if issubclass(kind, tuple) else frozenset
        try:
            return base.__new__(kind, items)
        except TypeError:  # a tuple written in C, such as torch.Size
            return kind(items)
    base = next(base for base in _BASES if issubclass(kind, base))
    value = base.__new__(kind)
    if issubclass(kind, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(value, key, item)
    elif base is deque:
        base.__init__(value, items, attributes.pop("maxlen"))
    elif items:
        base.__init__(value, items)
    return value


def _paths(flat: Flat, node: Node, others: Iterator[Any], path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(node, Container):
        yield path, next(others) if node is None else flat.tensors[node]
        return
    key = None
    for index, item in enumerate(node.items):
        label = repr(key) if issubclass(node.kind, dict) else index
        for found in _paths(flat, item, others, f"{path}[{label}]"):
            key = found[1] if index % 2 == 0 else key
            yield found
    for name, item in node.attributes:
        yield from _paths(flat, item, others, f"{path}.{name}")
