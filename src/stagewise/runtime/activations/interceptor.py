"""Take over a layer's matrix products and convolutions, to do one of two things with them.

Defer: the backward pass returns the input's gradient at once, and queues the weight's for a moment
when the stage would be idle. One pass over the graph serves both, so a block is recomputed once.

Keep: a recomputed block gets the products' results from its first pass, and repeats only the cheap
operations between them.

The gradients come from the very kernels that autograd would call, so the bits are the same.
Wherever that is in doubt, the call is left to torch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stagewise.runtime.activations.recompute import FrameRef, SavedOutputs
from stagewise.runtime.weight_grad import DeferredParameter, WeightGradQueue
from stagewise.utils import torch_private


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


class _InterceptedOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> Tensor:
        ctx.kernel, ctx.deferred, saved_output = options
        ctx.parameters = weight, bias
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if weight.requires_grad or ctx.kernel.needs_input_for_shape else None, weight)
        return ctx.kernel.forward(x, weight, bias) if saved_output is None else saved_output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        x, weight = ctx.saved_tensors
        kernel, wanted = ctx.kernel, ctx.needs_input_grad[:3]
        if ctx.deferred is None or not ctx.deferred.accepts():
            return *kernel.gradients(gradient, x, weight, wanted), None
        x, weight, later = x.detach(), weight.detach(), (False, *wanted[1:])
        ctx.deferred.add(ctx.parameters, gradient, lambda: kernel.gradients(gradient, x, weight, later)[1:])
        return kernel.gradients(gradient, x, weight, (True, False, False))[0] if wanted[0] else None, None, None, None


class OpInterceptor(TorchFunctionMode):
    def __init__(self, deferred: WeightGradQueue | None, saved: SavedOutputs | None, frame: FrameRef, is_replay: bool):
        super().__init__()
        self._deferred, self._saved, self._is_replay = deferred, saved, is_replay
        self._frame = frame() if frame else None
        self._hooks = torch_private.saved_tensor_hooks()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            if func is F.linear:
                return self._linear(*args, **kwargs or {})
            if func is F.conv2d or func is F.conv1d or func is F.conv3d:
                return self._convolution(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        applies = self._applies(input, weight, bias)
        if not (applies and weight.dim() == 2 and min(weight.shape) > 1 and weight.is_contiguous()):
            return F.linear(input, weight, bias)
        if input.dim() < 2 or not input.numel() or not input.is_contiguous() or input.stride(-2) != weight.shape[1]:
            return F.linear(input, *self._deferred_parameters(weight, bias))
        if input.dim() == 2:
            return self._run(_Linear(), input, weight, bias)
        rows = input.view(-1, input.shape[-1])
        return self._run(_Linear(), rows, weight, bias).view(*input.shape[:-1], len(weight))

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
            return function(input, *self._deferred_parameters(weight, bias), stride, padding, dilation, groups)
        each = [_per_axis(setting, weight.dim() - 2) for setting in (stride, padding, dilation)]
        return self._run(_Convolution(function, each[0], each[1], each[2], groups), input, weight, bias)

    def _applies(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        return (
            type(weight) is nn.Parameter  # a computed weight has a graph of its own behind it
            and (bias is None or (type(bias) is nn.Parameter and bias.dim() == 1))
            and (self._saved is not None or self._defers(weight, bias))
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

    def _deferred_parameters(self, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
        if not self._defers(weight, bias):
            return weight, bias
        return tuple(
            DeferredParameter.apply(tensor, self._deferred) if tensor is not None and tensor.requires_grad else tensor
            for tensor in (weight, bias)
        )

    def _run(self, kernel: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        saved_output = None
        if self._is_replay:
            saved_output = self._saved.take() if self._saved is not None else None
            saves = 1 + (weight.requires_grad or kernel.needs_input_for_shape)
            if self._frame is not None and self._frame.ends_with(saves) and (x.requires_grad or weight.requires_grad):
                saved_output = x.new_empty(0)  # saving its inputs ends the second pass, and nothing reads the result
        deferred = self._deferred if self._defers(weight, bias) else None
        result = _InterceptedOp.apply(x, weight, bias, (kernel, deferred, saved_output))
        if not self._is_replay and self._saved is not None and self._frame is not None:
            self._saved.add(result, self._frame.saved())
        return result


def _per_axis(setting: int | Sequence[int], axes: int) -> list[int]:
    values = list(setting) if isinstance(setting, Sequence) else [setting]
    return values * axes if len(values) == 1 else values
