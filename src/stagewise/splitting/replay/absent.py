"""Tensors whose values are on another stage. They have a shape, a dtype and a device, and notice any other use."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from stagewise.splitting.replay.calls import Kind, arguments_of, classify
from stagewise.utils import torch_private

_ON_USE = "_stagewise_on_use"


def _handle(_cls: Any, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if classify(func)[1] not in (Kind.METADATA, Kind.AUTOGRAD):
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


def make_absent(tensor: Tensor, on_use: Callable[[Tensor], None]) -> None:
    """Call `on_use` before the tensor's first use. It must raise, or give the tensor values."""
    if type(tensor) in _ABSENT:
        vars(tensor)[_ON_USE], tensor.__class__ = on_use, _ABSENT[type(tensor)]


def note_use(tensor: Tensor) -> None:
    if type(tensor) in _PRESENT:
        vars(tensor)[_ON_USE](tensor)
        tensor.__class__ = _PRESENT[type(tensor)]
        del vars(tensor)[_ON_USE]
