"""Tensors whose values are on another stage. They have a shape, a dtype and a device, and notice any other use."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from stagewise.splitting.replay.calls import Kind, arguments_of, classify
from stagewise.utils import torch_private

_ON_USE, _IGNORES_WRITES = "_stagewise_on_use", "_stagewise_ignores_writes"


def _handle(_cls: Any, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    name, kind = classify(func)
    if kind not in (Kind.METADATA, Kind.AUTOGRAD):
        is_write = name == "data" or (name.endswith("_") and not name.endswith("__"))
        if is_write and args and is_absent(args[0]) and vars(args[0])[_IGNORES_WRITES]():
            return args[0]
        for tensor in arguments_of(args, kwargs)[0]:
            note_use(tensor)
    with torch_private.without_subclasses():
        return func(*args, **kwargs)


class _AbsentTensor(Tensor):
    __torch_function__ = classmethod(_handle)


class _AbsentParameter(nn.Parameter):
    __torch_function__ = classmethod(_handle)


_ABSENT: dict[type, type] = {Tensor: _AbsentTensor, nn.Parameter: _AbsentParameter}
_PRESENT = {absent: present for present, absent in _ABSENT.items()}


def is_absent(tensor: Tensor) -> bool:
    return type(tensor) in _PRESENT


def make_absent(tensor: Tensor, on_use: Callable[[Tensor], None], ignores_writes: Callable[[], bool] = bool) -> None:
    """Call `on_use` before the tensor's first use. It must raise, or give the tensor values.

    While `ignores_writes()` is true, an in-place operation does nothing, since the stage with the values runs it too.
    """
    if type(tensor) in _ABSENT:
        vars(tensor).update({_ON_USE: on_use, _IGNORES_WRITES: ignores_writes})
        tensor.__class__ = _ABSENT[type(tensor)]


def note_use(tensor: Tensor) -> None:
    if type(tensor) in _PRESENT:
        vars(tensor)[_ON_USE](tensor)
        tensor.__class__ = _PRESENT[type(tensor)]
        del vars(tensor)[_ON_USE], vars(tensor)[_IGNORES_WRITES]
