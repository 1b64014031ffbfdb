"""Find what code has changed in nested Python objects, so that another rank can make the same changes."""

import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stagewise.errors import PipelineError
from stagewise.utils.torch_private import version

_DEPTH = 6
_MAX_ITEMS, _MAX_KEYS = 256, 2**16  # the items of a longer list or dict are not searched: it may be a dataset
_MAX_ARRAY_BYTES = 2**24
_CONTAINERS = dict, list, deque, set
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_NOT_DATA = nn.Parameter, type, types.ModuleType, types.FunctionType, types.MethodType
_MISSING = object()


class Change(NamedTuple):
    path: str  # of a container, or of a tensor or array that was modified in place
    removed: list[Any]  # keys or indices
    values: Any  # the new items by key or index, or the tensor


class Changes:
    """A snapshot of the containers, attributes and tensors that `root` holds, other than those that it `skips`."""

    def __init__(self, root: Any, skips: Callable[[Any], bool] = lambda _: False) -> None:
        self._containers: dict[str, tuple[Any, dict[Any, Any]]] = {}
        self._tensors: dict[str, tuple[Tensor, int]] = {}
        self._arrays: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._visit(root, "", 0, set(), skips)

    def _visit(self, value: Any, path: str, depth: int, seen: set[int], skips: Callable[[Any], bool]) -> None:
        if id(value) in seen or isinstance(value, _NOT_DATA) or skips(value):
            return
        items: Iterable[tuple[Any, Any]] = ()
        if isinstance(value, nn.Module) and next(value.parameters(), None) is not None:
            return  # a module without weights may be a metric, with its state
        if type(value) is np.ndarray:
            if value.nbytes <= _MAX_ARRAY_BYTES and value.dtype.kind in "biuf":
                self._arrays[path] = value, value.copy()
        elif isinstance(value, Tensor):
            if type(value) is Tensor and not value.is_inference():
                self._tensors[path] = value, version(value)
        elif isinstance(value, tuple):
            items = enumerate(value[:_MAX_ITEMS])
        elif isinstance(
            table := value if isinstance(value, _CONTAINERS) else getattr(value, "__dict__", 0), _CONTAINERS
        ):
            seen.add(id(value))
            self._containers[path] = table, (content := _content(table))
            items = content.items() if len(content) <= (_MAX_KEYS if isinstance(table, dict) else _MAX_ITEMS) else ()
        for key, item in items if depth < _DEPTH else ():
            if type(item) not in _ATOMS and type(key) in _ATOMS:
                self._visit(item, f"{path}[{key!r}]", depth + 1, seen, skips)

    def found(self) -> list[Change]:
        """Return the changes since the snapshot."""
        changes = [Change(path, [], each) for path, (each, old) in self._tensors.items() if version(each) != old]
        for path, (array, copy) in self._arrays.items():
            if array.tobytes() != copy.tobytes():
                changes.append(Change(path, [], torch.from_numpy(array.copy())))
        for path, (container, old) in self._containers.items():
            new = _content(container)
            values = {key: item for key, item in new.items() if old.get(key, _MISSING) is not item}
            if (removed := list(old.keys() - new.keys())) or values:
                changes.append(Change(path, removed, values))
        return changes

    def apply(self, changes: Iterable[Change]) -> None:
        """Make the changes that another snapshot of equal objects has `found`."""
        for path, removed, values in changes:
            if isinstance(values, Tensor) and path in self._arrays:
                self._arrays[path][0][...] = values.numpy()
                continue
            if path not in (self._tensors if isinstance(values, Tensor) else self._containers):
                raise PipelineError(f"Another stage has changed {path}, which this rank lacks. Set it on all ranks.")
            if isinstance(values, Tensor):
                self._tensors[path][0].detach().copy_(values)
            else:
                container = self._containers[path][0]
                _refill(
                    container, {key: item for key, item in _content(container).items() if key not in removed} | values
                )

    def undo(self) -> None:
        """Restore the containers and arrays. Tensors keep their present values."""
        for change in self.found():
            if change.path in self._containers:
                _refill(*self._containers[change.path])
            elif change.path in self._arrays:
                np.copyto(*self._arrays[change.path])


def _content(container: Any) -> dict[Any, Any]:
    if isinstance(container, dict):
        return dict(dict.items(container))  # a subclass may compute its items
    return dict.fromkeys(container) if isinstance(container, set) else dict(enumerate(container))


def _refill(container: Any, content: dict[Any, Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in content.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content.values())
