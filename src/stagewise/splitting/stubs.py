"""Run a model's own forward pass with only some of its weights.

A stubbed model is a copy of the modules around the blocks, with a stub in place of each block. It shares the
modules and weights that it keeps. While it runs, every other weight is a placeholder: one value expanded to the
weight's shape. Masks, rotary tables, scales and soft caps therefore all come from the model's own code.

A copied module shares the hooks of its original, unless all its weights are placeholders, which makes its output
meaningless.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise.utils import torch_private
from stagewise.utils.torch_private import own_buffers, own_children, own_parameters, shallow_copy, share_call_hooks

OnBlock = Callable[[int, tuple[Any, ...], dict[str, Any]], Any]  # (number, args, kwargs) -> the block's result
_SWITCH = "_stagewise_switch"


class Stop(Exception):
    """Raised by a stub to skip the rest of the forward pass."""


class _Omitted(NamedTuple):
    owner: nn.Module
    name: str
    path: str
    shape: torch.Size
    dtype: torch.dtype


class _Switch:
    def __init__(self) -> None:
        self.omitted: list[_Omitted] = []
        self.on_block: Any = None

    def call(self, number: int, *args: Any, **kwargs: Any) -> Any:
        return self.on_block(number, args, kwargs)


def placeholder(shape: torch.Size, dtype: torch.dtype, device: Any = "cpu", value: float = 0) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device).expand(shape)


def make_stubbed(model: nn.Module, blocks: str, kept: Collection[str]) -> nn.Module:
    """Return a stubbed model. `blocks` is the path of the block list; `kept` names the tensors to keep."""
    switch = _Switch()

    def visit(module: nn.Module, path: str) -> nn.Module:
        is_around_blocks = f"{blocks}.".startswith(path)
        weights = [path + name in kept for name, _ in module.named_parameters(remove_duplicate=False)]
        if weights and all(weights) and not is_around_blocks:
            stored = module.state_dict(prefix=path, keep_vars=True)
            if all(name in kept for name in stored.keys() & dict(module.named_buffers(path[:-1]))):
                return module
        stubbed = shallow_copy(module)
        share_call_hooks(module if is_around_blocks or any(weights) or not weights else nn.Module(), stubbed)
        for name, parameter in own_parameters(module).items():
            if parameter is not None and path + name not in kept:
                own_parameters(stubbed)[name] = None
                switch.omitted.append(_Omitted(stubbed, name, path + name, parameter.shape, parameter.dtype))
        for name, buffer in own_buffers(module).items():
            if buffer is not None and path + name not in kept:
                own_buffers(stubbed)[name] = buffer.clone()
                torch_private.transient_buffers(stubbed).add(name)
        children, is_block = own_children(stubbed), path == f"{blocks}."
        for number, (name, child) in enumerate(own_children(module).items()):
            if child is not None:
                children[name] = _stub(child, switch, number) if is_block else visit(child, f"{path}{name}.")
        return stubbed

    stubbed = visit(model, "")
    vars(stubbed)[_SWITCH] = switch
    return stubbed


def _stub(block: nn.Module, switch: _Switch, number: int) -> nn.Module:
    """Return a stub with the block's class and plain attributes, which some models read in their loop."""
    stub = shallow_copy(block)
    vars(stub).update(vars(nn.Module()), forward=functools.partial(_Switch.call, switch, number))
    return stub


def placeholder_weights(stubbed: nn.Module, make: Callable[[torch.Size, torch.dtype], Tensor]) -> dict[str, Tensor]:
    return {each.path: make(each.shape, each.dtype) for each in vars(stubbed)[_SWITCH].omitted}


def run_stubbed(stubbed: nn.Module, batch: dict[str, Any], weights: dict[str, Any], on_block: OnBlock) -> Any:
    """Run a stubbed model. Return its output, or None if a stub raised `Stop`."""
    switch = vars(stubbed)[_SWITCH]
    switch.on_block = on_block
    for each in switch.omitted:
        own_parameters(each.owner)[each.name] = weights[each.path]
    try:
        return stubbed.forward(**batch, use_cache=False, return_dict=True)
    except Stop:
        return None
    finally:
        switch.on_block = None
        for each in switch.omitted:
            own_parameters(each.owner)[each.name] = None


def without_weights(module: nn.Module) -> Any:
    """Return a copy with placeholder weights, whose names and shapes Transformers and PEFT read when saving."""
    copy = shallow_copy(module)
    for name, parameter in own_parameters(module).items():
        if parameter is not None:
            empty = nn.Parameter(placeholder(parameter.shape, parameter.dtype), parameter.requires_grad)
            if type(parameter) is not nn.Parameter:  # a quantized layer's state_dict asks its weight for the scales
                vars(empty).update(dict.fromkeys(vars(parameter)))
            own_parameters(copy)[name] = empty
    own_children(copy).update({name: without_weights(child) for name, child in module.named_children()})
    return copy
