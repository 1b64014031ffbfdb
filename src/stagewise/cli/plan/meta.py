"""Give made-up values to a model that was built on the meta device, so that it can be profiled."""

import math

import torch
from torch import Tensor, nn

from stagewise.cli.targets import Target, generates_text
from stagewise.splitting.stubs import placeholder
from stagewise.utils.tree import map_tensors


def with_values(target: Target) -> Target:
    """Modify the target's modules in place, which keeps tied weights tied."""
    entries = target.model if isinstance(target.model, list | tuple) else [target.model]
    modules = nn.ModuleList(each for each in (*entries, target.loss_fn) if isinstance(each, nn.Module))
    # The general splitter copies one block's weights at a time, so until then one number can stand for each.
    is_copied = target.compute_loss is not None or target.blocks is not None or _is_other(target.model)
    for weight in modules.parameters():
        if weight.is_meta:
            value = 1 / max(math.prod(weight.shape[1:]), 1) if weight.is_floating_point() else 0
            data = placeholder(weight.shape, weight.dtype, value=value) if is_copied else _full(weight, value)
            torch.utils.swap_tensors(weight, nn.Parameter(data, weight.requires_grad))
    for module in modules.modules():
        for tensor in (*module.buffers(recurse=False), *vars(module).values()):
            if isinstance(tensor, Tensor) and tensor.is_meta:
                torch.utils.swap_tensors(tensor, _filled(tensor))
    return target._replace(example=map_tensors(_filled, target.example))


def _is_other(model: object) -> bool:
    return not (Target(model).is_list or generates_text(model))


def _filled(tensor: Tensor) -> Tensor:
    """Zero is a valid index, and one is a valid variance and a mask that hides nothing."""
    return _full(tensor, tensor.is_floating_point() or tensor.dtype is torch.bool) if tensor.is_meta else tensor


def _full(like: Tensor, value: float) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype).fill_(value)
