"""Profile layers from shapes and operation counts alone.

Large operations are not executed. Their results are allocated and never written, which takes
address space but no memory, so the profiler's meter still sees what a real run would hold.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from stagewise.profiling.meters import Calibration, Stopwatch
from stagewise.utils.strides import is_ordinary
from stagewise.utils.torch_private import TorchDispatchMode, is_view_or_write

_NESTED = Tensor, tuple, list, dict
_SMALL = 4096  # elements; operations up to this size are executed, since code may branch on its result


class Counting(TorchDispatchMode):
    """A roofline model: each operation takes the longer of its arithmetic time and its memory transfer time."""

    def __init__(self, flops: float, bandwidth: float) -> None:
        super().__init__()
        self.seconds = self.operations = 0.0
        self._shapes: dict[Any, Any] = {}
        self._flops, self._bandwidth = flops, bandwidth

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (is_view, writes) = kwargs or {}, is_view_or_write(func)
        if is_view:
            return func(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        result = _skipped(func, args, kwargs, inputs, writes, self._shapes)
        result = func(*args, **kwargs) if result is None else result
        operations, moved = operations_of(func, args, kwargs, result), moved_bytes(func, args, kwargs, result)
        self.operations += operations
        self.seconds += max(operations / self._flops, moved / self._bandwidth)
        return result


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [tensor for part in parts if isinstance(part, _NESTED) for tensor in _tensors(part)]


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(function, part) for key, part in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, part) for part in value)
    return function(value) if isinstance(value, Tensor) else value


def _skipped(
    func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], writes: bool, known: dict[Any, Any]
) -> Any:
    """Return a placeholder result, or None if the operation must run. Indices and masks need real values."""
    if not all(tensor.is_cpu and is_ordinary(tensor) for tensor in inputs) or "out" in kwargs:
        return None
    if str(kwargs.get("device")) == "meta":  # it takes no memory in a real run
        return None
    if writes:
        is_large = isinstance(args[0], Tensor) and args[0].is_floating_point() and args[0].numel() > _SMALL
        return args[0] if is_large and torch.Tag.inplace_view not in func.tags else None
    if inputs and sum(tensor.numel() for tensor in inputs) < math.isqrt(_SMALL):
        return None
    key = func, repr(_mapped(lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype), (args, kwargs)))
    if key not in known:  # torch's rules for shapes are slow Python code
        try:
            args, kwargs = _mapped(lambda tensor: _like(tensor, "meta"), (args, kwargs))
            known[key] = func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs or not inputs else {}))
        except Exception:  # the shapes depend on the values
            known[key] = None
    outputs = _tensors(shapes := known[key])
    is_large = any(tensor.numel() > _SMALL for tensor in (*inputs, *outputs))
    if not (outputs and is_large and all(tensor.is_floating_point() for tensor in outputs)):
        return None
    return _mapped(lambda out: _like(out, "cpu") if out.numel() > _SMALL else _like(out, "cpu").zero_(), shapes)


def _like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def moved_bytes(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if "empty" in func.name():
        return 0
    if func.overloadpacket in (torch.ops.aten.embedding, torch.ops.aten.index_select):
        return 2 * result.nbytes
    return sum(tensor.nbytes for tensor in _tensors((args, kwargs, result)) if is_ordinary(tensor))


def operations_of(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
    name = func.name()
    if "attention_for_cpu" in name:  # the CPU's kernel, which torch's table lacks
        query, key = args[1:3] if "backward" in name else args[:2]
        return (10 if "backward" in name else 4) * query.numel() * key.shape[-2]
    if "grouped_mm" in name:
        return 2 * args[0].numel() * args[1].shape[-1]
    count = flop_registry.get(func.overloadpacket)
    return count(*args, **kwargs, out_val=result) if count else 0


class CountedCalibration(Calibration):
    rounds = 1, 1

    def __init__(self, counting: Counting) -> None:
        super().__init__(torch.device("cpu"))
        self._counting = counting

    def sample(self) -> None:
        self.samples.append(1.0)

    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self._device, lambda: self._counting.seconds)
