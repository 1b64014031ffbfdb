"""Move layers to their device, and cast layers and model inputs to half precision."""

from typing import Any

import torch
from torch import Tensor, nn

from stagewise.config import Precision
from stagewise.distributed.shards import is_distributed
from stagewise.model.chunk import Layer
from stagewise.utils.strides import is_ordinary
from stagewise.utils.torch_private import is_batch_norm, own_parameters
from stagewise.utils.tree import flatten, map_tensors

_CASTABLE = torch.float16, torch.bfloat16, torch.float32, torch.float64  # not the formats of quantized weights


def cast_layer(layer: Layer, precision: Precision) -> None:
    """Cast in place. By default buffers keep their dtype, as rotary frequencies must, unless a kernel needs a cast."""
    if precision.weights is None or layer.module is None:
        return
    for parameter in layer.module.parameters():
        if is_castable(parameter):
            _cast(parameter, precision.weights)
            parameter.grad_dtype = torch.float32  # autograd then sums the micro-batches' gradients in fp32
    for submodule in layer.module.modules():
        dtype = precision.weights if is_batch_norm(submodule) else precision.buffers
        for buffer in submodule.buffers(recurse=False):
            if dtype is not None and buffer.dtype in _CASTABLE:
                _cast(buffer, dtype)


def move_layer(layer: Layer, device: torch.device) -> None:
    """Move in place. `Module.to` alone would replace buffers, losing ties, and reset a DTensor's gradient dtype."""
    if layer.module is None:
        return
    for buffer in layer.module.buffers():
        if is_ordinary(buffer):
            buffer.data = buffer.data.to(device)
    dtypes = [parameter.grad_dtype for parameter in layer.module.parameters()]
    move_module(layer.module, device)
    for parameter, dtype in zip(layer.module.parameters(), dtypes, strict=True):
        parameter.grad_dtype = dtype


def move_module(module: nn.Module, device: torch.device) -> None:
    """Also move what an 8-bit layer of bitsandbytes computes with, which `to` on a parent module leaves behind."""
    module.to(device)
    parts: list[Any] = [part for part in module.modules() if hasattr(own_parameters(part).get("weight"), "SCB")]
    for part in parts:
        weight, state = part.weight, getattr(part, "state", None)
        if state is not None and (scales := state.SCB if weight.SCB is None else weight.SCB) is not None:
            weight.CB, weight.SCB, state.CB, state.SCB = weight.data, scales.to(device), None, None


def is_castable(tensor: Tensor) -> bool:
    return tensor.dtype in _CASTABLE and not is_quantized(tensor)


def is_quantized(parameter: Any) -> bool:
    """Return whether it is a bitsandbytes weight, whose packed bits may be stored in any dtype."""
    return hasattr(parameter, "quant_state") or (hasattr(parameter, "SCB") and parameter.dtype is torch.int8)


def can_offload(parameter: Tensor) -> bool:
    """Return whether its values can be moved through `.data`. An 8-bit layer keeps a reference to them."""
    return is_ordinary(parameter) or hasattr(parameter, "quant_state")


def scale_bytes(parameter: Any) -> int:
    """Return the size of a quantized weight's scales, which stay on the device."""
    if not is_quantized(parameter):
        return 0
    if (state := getattr(parameter, "quant_state", None)) is None:
        return 4 * len(parameter)
    return sum(tensor.nbytes for tensor in flatten(state).tensors)


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def _cast(tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype is dtype:
        return
    tensor.grad = None
    if is_distributed(tensor) and isinstance(tensor, nn.Parameter):  # `.data` would not reach the shard inside
        torch.utils.swap_tensors(tensor, nn.Parameter(tensor.detach().to(dtype), tensor.requires_grad))
    else:
        tensor.data = tensor.data.to(dtype)


def cast_inputs(inputs: Any, precision: Precision) -> Any:
    """Cast a single tensor by default. Of several inputs, some may need fp32, such as a diffusion timestep."""
    dtype = precision.weights
    if dtype is None or not (isinstance(inputs, Tensor) if precision.auto_cast is None else precision.auto_cast):
        return inputs
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.dtype in _CASTABLE else tensor, inputs)
