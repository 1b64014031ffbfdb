"""Take over a layer's matrix products and convolutions, to do one of two things with them.

Defer: the backward pass returns the input's gradient at once, and queues the weight's for a moment
when the stage would be idle. One pass over the graph serves both, so a block is recomputed once.

Keep: a recomputed block gets the products' results from its first pass, and repeats only the cheap
operations between them.

The gradients come from the very kernels that autograd would call, so the bits are the same.
Wherever that is in doubt, the call is left to torch.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stagewise.errors import PipelineError
from stagewise.model.casting import gradient_dtype
from stagewise.runtime.boundary import propagate
from stagewise.utils import torch_private

_Later = Callable[[], Sequence[Tensor | None]]


class WeightGradQueue:
    """One pass's weight gradients, waiting to be computed."""

    def __init__(self) -> None:
        self.is_open = False  # during the engine's own backward pass
        self._queue: dict[tuple[int, ...], tuple[tuple[Any, ...], list[_Later]]] = {}
        self._gradients: list[tuple[Tensor, int]] = []

    def __bool__(self) -> bool:
        return bool(self._queue)

    def accepts(self) -> bool:
        """Not from a layer's own `autograd.grad`, which wants its answer now."""
        return self.is_open and not torch.is_grad_enabled() and torch_private.is_whole_backward()

    def add(self, parameters: tuple[Tensor | None, ...], gradient: Tensor, later: _Later) -> None:
        self._queue.setdefault(tuple(map(id, parameters)), (parameters, []))[1].append(later)
        self._gradients.append((gradient, torch_private.version(gradient)))

    def close(self, parameters: Iterable[Tensor]) -> None:
        """Autograd may adopt a view of a queued gradient as some `.grad`, and the next micro-batch would add to it."""
        self.is_open = False
        queued = {torch_private.storage_address(gradient) for gradient, _ in self._gradients}
        for parameter in parameters if queued else ():
            grad = parameter.grad
            if type(grad) is Tensor and not grad.is_sparse and torch_private.storage_address(grad) in queued:
                parameter.grad = grad.clone()

    def deliver(self) -> None:
        if any(torch_private.version(gradient) != version for gradient, version in self._gradients):
            raise PipelineError('a backward function wrote into its incoming gradient. Use the "1f1b" schedule')
        self._gradients = []
        while self._queue:
            parameters, uses = self._queue.pop(next(iter(self._queue)))
            with torch.no_grad():
                sums = functools.reduce(_add, (_widened(later(), parameters) for later in uses))
            del uses
            propagate(parameters, sums)  # through autograd, so that hooks fire
            del sums


def _widened(gradients: Sequence[Tensor | None], parameters: Sequence[Any]) -> list[Tensor | None]:
    """Autograd, too, casts each use's gradient before it adds them."""
    pairs = zip(gradients, parameters, strict=True)
    return [None if gradient is None else gradient.to(gradient_dtype(parameter)) for gradient, parameter in pairs]


def _add(first: Sequence[Tensor | None], second: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if one is None or other is None else one + other for one, other in zip(first, second, strict=True)]


class Saves(Protocol):
    def saved(self) -> int: ...

    def ends_with(self, saves: int) -> bool: ...


class SavedOutputs:
    """The results of one block's products, from its first pass to its second."""

    def __init__(self) -> None:
        self._results: deque[tuple[Tensor, int, int] | None] = deque()

    def add(self, result: Tensor, saved_so_far: int) -> None:
        self._results.append((result.detach(), torch_private.version(result), saved_so_far))

    def prune(self, saved_in_all: int) -> None:
        """Let go of what the block has written into, and of what comes after the second pass's end."""
        self._results = deque(
            entry if entry and torch_private.version(entry[0]) == entry[1] and entry[2] < saved_in_all else None
            for entry in self._results
        )

    def take(self) -> Tensor | None:
        entry = self._results.popleft() if self._results else None
        return entry[0] if entry and torch_private.version(entry[0]) == entry[1] else None


class _Linear:
    needs_input_for_shape = False

    def forward(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(rows, weight, bias)

    def gradients(self, gradient: Tensor, rows: Any, weight: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        return [
            gradient.mm(weight) if wanted[0] else None,
            gradient.t().mm(rows) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        ]


class _Convolution(NamedTuple):
    function: Callable[..., Tensor]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    needs_input_for_shape: bool = True

    def forward(self, batch: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.function(batch, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def gradients(self, gradient: Tensor, batch: Any, weight: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        shape = self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups
        found = torch.ops.aten.convolution_backward(gradient, batch, weight, [len(weight)], *shape, list(wanted))
        return [tensor if flag else None for tensor, flag in zip(found, wanted, strict=True)]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, how: Any) -> Tensor:
        ctx.kernel, ctx.deferred, known = how
        ctx.parameters = weight, bias
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if weight.requires_grad or ctx.kernel.needs_input_for_shape else None, weight)
        return ctx.kernel.forward(x, weight, bias) if known is None else known

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        x, weight = ctx.saved_tensors
        kernel, wanted = ctx.kernel, ctx.needs_input_grad[:3]
        if ctx.deferred is None or not ctx.deferred.accepts():
            return *kernel.gradients(gradient, x, weight, wanted), None
        x, weight = x.detach(), weight.detach()
        ctx.deferred.add(
            ctx.parameters, gradient, lambda: kernel.gradients(gradient, x, weight, (False, *wanted[1:]))[1:]
        )
        return kernel.gradients(gradient, x, weight, (True, False, False))[0] if wanted[0] else None, None, None, None


class _Postponed(torch.autograd.Function):
    """For a call that is left to torch. Its weight's gradient must still wait behind earlier micro-batches'."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, deferred: WeightGradQueue) -> Tensor:
        ctx.parameter, ctx.deferred = parameter, deferred
        ctx.set_materialize_grads(False)
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None or not ctx.deferred.accepts():
            return gradient, None
        ctx.deferred.add((ctx.parameter,), gradient, lambda: [gradient])
        return None, None


class Products(TorchFunctionMode):
    def __init__(
        self, deferred: WeightGradQueue | None, kept: SavedOutputs | None, frame: Saves | None, is_replay: bool
    ) -> None:
        super().__init__()
        self._deferred, self._kept, self._frame, self._is_replay = deferred, kept, frame, is_replay
        self._hooks = torch_private.saved_tensor_hooks()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            if func is F.linear:
                return self._linear(*args, **kwargs or {})
            if func is F.conv2d or func is F.conv1d or func is F.conv3d:
                return self._convolution(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (
            self._applies(input, weight, bias)
            and weight.dim() == 2
            and min(weight.shape) > 1
            and weight.is_contiguous()
        ):
            return F.linear(input, weight, bias)
        if input.dim() < 2 or not input.numel() or not input.is_contiguous() or input.stride(-2) != weight.shape[1]:
            return F.linear(input, *self._postponed(weight, bias))
        if input.dim() == 2:
            return self._product(_Linear(), input, weight, bias)
        rows = input.view(-1, input.shape[-1])
        return self._product(_Linear(), rows, weight, bias).view(*input.shape[:-1], len(weight))

    def _convolution(
        self,
        function: Callable[..., Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        if not self._applies(input, weight, bias) or isinstance(padding, str):
            return function(input, weight, bias, stride, padding, dilation, groups)
        if input.dim() != weight.dim():
            return function(input, *self._postponed(weight, bias), stride, padding, dilation, groups)
        each = [_per_axis(setting, weight.dim() - 2) for setting in (stride, padding, dilation)]
        return self._product(_Convolution(function, each[0], each[1], each[2], groups), input, weight, bias)

    def _applies(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        return (
            type(weight) is nn.Parameter  # a computed weight has a graph of its own behind it
            and (bias is None or (type(bias) is nn.Parameter and bias.dim() == 1))
            and (self._kept is not None or self._defers(weight, bias))
            and type(x) is Tensor
            and x.layout is weight.layout is torch.strided
            and not x.is_nested
            and weight.is_floating_point()
            and torch.is_grad_enabled()
            and not torch.is_autocast_enabled(x.device.type)
            and not torch_private.is_transforming()
            # A layer's own checkpoint would run its second pass without this mode, and save other tensors.
            and torch_private.saved_tensor_hooks() == self._hooks
        )

    def _defers(self, weight: Tensor, bias: Tensor | None) -> bool:
        """A hook on the tensor would be called with no gradient, and later again."""
        hooked = any(torch_private.has_gradient_hooks(tensor) for tensor in (weight, bias) if tensor is not None)
        return self._deferred is not None and weight.requires_grad and not hooked

    def _postponed(self, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
        if not self._defers(weight, bias):
            return weight, bias
        return tuple(
            _Postponed.apply(tensor, self._deferred) if tensor is not None and tensor.requires_grad else tensor
            for tensor in (weight, bias)
        )

    def _product(self, kernel: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        known = None
        if self._is_replay:
            known = self._kept.take() if self._kept is not None else None
            saves = 1 + (weight.requires_grad or kernel.needs_input_for_shape)
            if self._frame is not None and self._frame.ends_with(saves) and (x.requires_grad or weight.requires_grad):
                known = x.new_empty(0)  # saving its inputs ends the second pass, and nothing reads the result
        result = _Product.apply(
            x, weight, bias, (kernel, self._deferred if self._defers(weight, bias) else None, known)
        )
        if not self._is_replay and self._kept is not None and self._frame is not None:
            self._kept.add(result, self._frame.saved())
        return result


def _per_axis(setting: int | Sequence[int], axes: int) -> list[int]:
    values = list(setting) if isinstance(setting, Sequence) else [setting]
    return values * axes if len(values) == 1 else values
