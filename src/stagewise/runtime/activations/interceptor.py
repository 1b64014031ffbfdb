"""Intercept the matmuls and convolutions of a layer, to send their weight gradients to a `WeightGradQueue`.

Gradients are computed by the same kernels that autograd would call, so results are bitwise identical. A call for
which that is not certain runs unmodified.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stagewise.runtime.activations.recompute import FrameRef
from stagewise.runtime.weight_grad import DeferredParameter, WeightGradQueue
from stagewise.utils import torch_private


class _Linear:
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
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1

    def forward(self, batch: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.function(batch, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def gradients(self, gradient: Tensor, batch: Any, weight: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        per_axis = [_per_axis(setting, weight.dim() - 2) for setting in (self.stride, self.padding, self.dilation)]
        shape = *per_axis, False, [0] * len(per_axis[0]), self.groups
        found = torch.ops.aten.convolution_backward(gradient, batch, weight, [len(weight)], *shape, list(wanted))
        return [tensor if flag else None for tensor, flag in zip(found, wanted, strict=True)]


class _InterceptedOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> Tensor:
        ctx.kernel, ctx.deferred, output = options
        ctx.parameters = weight, bias
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        return ctx.kernel.forward(x, weight, bias) if output is None else output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        x, weight = ctx.saved_tensors
        kernel, wanted = ctx.kernel, ctx.needs_input_grad[:3]
        if not ctx.deferred.accepts():
            return *kernel.gradients(gradient, x, weight, wanted), None
        x, weight, later = x.detach(), weight.detach(), (False, *wanted[1:])
        ctx.deferred.add(ctx.parameters, gradient, lambda: kernel.gradients(gradient, x, weight, later)[1:])
        return kernel.gradients(gradient, x, weight, (True, False, False))[0] if wanted[0] else None, None, None, None


class OpInterceptor(TorchFunctionMode):
    """Intercepts one call of one layer. `frame` is given if the call is a recomputation."""

    def __init__(self, deferred: WeightGradQueue, frame: FrameRef) -> None:
        super().__init__()
        self._deferred, self._frame = deferred, frame() if frame else None
        self._hooks = torch_private.saved_tensor_hooks()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            if func is F.linear:
                return self._linear(*args, **kwargs or {})
            if func is F.conv2d or func is F.conv1d or func is F.conv3d:
                return self._conv(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        applies = self._applies(input, weight, bias)
        if not (applies and weight.dim() == 2 and min(weight.shape) > 1 and weight.is_contiguous()):
            return F.linear(input, weight, bias)
        if input.dim() < 2 or not input.numel() or not input.is_contiguous() or input.stride(-2) != weight.shape[1]:
            return F.linear(input, *self._deferred_parameters(weight, bias))
        if input.dim() == 2:
            return self._run(_Linear(), input, weight, bias)
        return self._run(_Linear(), input.view(-1, input.shape[-1]), weight, bias).view(*input.shape[:-1], len(weight))

    def _conv(self, func: Any, input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        kernel = _Convolution(func, *args, **kwargs)
        if not self._applies(input, weight, bias) or isinstance(kernel.padding, str):
            return kernel.forward(input, weight, bias)
        if input.dim() != weight.dim():
            return kernel.forward(input, *self._deferred_parameters(weight, bias))
        return self._run(kernel, input, weight, bias)

    def _applies(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        return (
            type(weight) is nn.Parameter  # a computed weight has an autograd graph of its own
            and (bias is None or (type(bias) is nn.Parameter and bias.dim() == 1))
            and self._defers(weight, bias)
            and type(x) is Tensor
            and x.layout is weight.layout is torch.strided
            and not x.is_nested
            and weight.is_floating_point()
            and torch.is_grad_enabled()
            and not torch.is_autocast_enabled(x.device.type)
            and not torch_private.is_transforming()
            # A layer's own checkpoint would recompute without this mode, and would then save different tensors.
            and torch_private.saved_tensor_hooks() == self._hooks
        )

    def _defers(self, weight: Tensor, bias: Tensor | None) -> bool:
        """Return whether to defer. A gradient hook rules it out: it would run once with no gradient, then again."""
        hooked = any(torch_private.has_gradient_hooks(tensor) for tensor in (weight, bias) if tensor is not None)
        return weight.requires_grad and not hooked

    def _deferred_parameters(self, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
        def defer(tensor: Tensor | None) -> Any:
            needs_grad = tensor is not None and tensor.requires_grad
            return DeferredParameter.apply(tensor, self._deferred) if needs_grad else tensor

        return defer(weight), defer(bias)

    def _run(self, kernel: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # If saving the inputs ends the recomputation, the output is never read.
        output = x.new_empty(0) if self._frame is not None and self._frame.ends_with(2) else None
        return _InterceptedOp.apply(x, weight, bias, (kernel, self._deferred, output))


def _per_axis(setting: int | Sequence[int], axes: int) -> list[int]:
    values = list(setting) if isinstance(setting, Sequence) else [setting]
    return values * axes if len(values) == 1 else values
