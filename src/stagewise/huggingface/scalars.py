"""Read each value that a model's forward pass branches on from the device once.

Transformers looks at the attention mask and the positions to choose a mask, and the host then waits
for the device. That code runs again on every stage, so the first stage sends its answers along.
"""

import inspect
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stagewise.utils.strides import to_device

Scalars = dict[str, bool | int | float]  # by the place in the code, and the count of visits to it

_READS = Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.item, Tensor.equal, torch.equal


class ScalarCache(TorchFunctionMode):
    """For one forward pass, up to its first block. What is not in `known` is read and added to it."""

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
        # Not stored in a local variable, which would put the current frame in a reference cycle.
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        place = f"{caller.f_code.co_qualname}:{caller.f_lineno}"
        self._visits[place] += 1
        if (key := f"{place}:{self._visits[place]}") not in self._known:
            self._known[key] = func(*args, **kwargs)
        return self._known[key]
