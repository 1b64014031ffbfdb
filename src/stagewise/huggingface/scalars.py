"""Read each value that a model's forward pass branches on from the device only once.

Transformers inspects the attention mask and positions to choose a mask, which synchronizes with the device. That
code runs again on every stage, so the first stage sends the values along with its output.
"""

import inspect
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stagewise.utils.strides import to_device

Scalars = dict[str, bool | int | float]  # keyed by source location and visit count

_READS = Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.item, Tensor.equal, torch.equal


class ScalarCache(TorchFunctionMode):
    """Caches reads in one forward pass, up to its first block. Values missing from `known` are read and added."""

    def __init__(self, known: Scalars) -> None:
        super().__init__()
        self.is_active = True
        self._known, self._visits = known, Counter[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and kwargs.keys() - {"dtype"} == {"device"} and type(args[0]) in (bool, int, float):
            return to_device(func(*args, **kwargs | {"device": "cpu"}), torch.device(kwargs["device"] or "cpu"))
        if not (self.is_active and func in _READS):
            return func(*args, **kwargs)
        # Storing the current frame in a local variable would create a reference cycle.
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        location = f"{caller.f_code.co_qualname}:{caller.f_lineno}"
        self._visits[location] += 1
        if (key := f"{location}:{self._visits[location]}") not in self._known:
            self._known[key] = func(*args, **kwargs)
        return self._known[key]
