"""Run a model's own forward pass with only some of its weights.

A view is a copy of the modules around the blocks. It shares the modules and weights that it keeps,
and has stubs for blocks. While it runs, each other weight is hollow: one number, stretched to its
shape. So masks, rotary tables, scales and caps all come from the model's own code.

A copy shares its original's hooks, unless all its weights are hollow: what it computes then means nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise.utils.torch_private import (
    own_buffers,
    own_children,
    own_parameters,
    shallow_copy,
    share_call_hooks,
    transient_buffers,
)

OnBlock = Callable[[int, tuple[Any, ...], dict[str, Any]], Any]  # (number, args, kwargs) -> the block's result
_SWITCH = "_stagewise_switch"


class Stop(Exception):
    """Raised from a stub, to skip the rest of the forward pass."""


class _Absent(NamedTuple):
    owner: nn.Module
    name: str
    path: str
    shape: torch.Size
    dtype: torch.dtype


class _Switch:
    def __init__(self) -> None:
        self.absent: list[_Absent] = []
        self.on_block: Any = None

    def call(self, number: int, *args: Any, **kwargs: Any) -> Any:
        return self.on_block(number, args, kwargs)


def placeholder(shape: torch.Size, dtype: torch.dtype, device: Any = "cpu", value: float = 0) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device).expand(shape)


def make_view(model: nn.Module, blocks: str, kept: Collection[str]) -> nn.Module:
    """`blocks` is the path of the list of blocks, and `kept` names parameters and buffers."""
    switch = _Switch()

    def visit(module: nn.Module, path: str) -> nn.Module:
        is_around_blocks = f"{blocks}.".startswith(path)
        weights = [path + name in kept for name, _ in module.named_parameters(remove_duplicate=False)]
        if weights and all(weights) and not is_around_blocks:
            stored = module.state_dict(prefix=path, keep_vars=True)
            if all(name in kept for name in stored.keys() & dict(module.named_buffers(path[:-1]))):
                return module
        view = shallow_copy(module)
        share_call_hooks(module if is_around_blocks or any(weights) or not weights else nn.Module(), view)
        for name, parameter in own_parameters(module).items():
            if parameter is not None and path + name not in kept:
                own_parameters(view)[name] = None
                switch.absent.append(_Absent(view, name, path + name, parameter.shape, parameter.dtype))
        for name, buffer in own_buffers(module).items():
            if buffer is not None and path + name not in kept:
                own_buffers(view)[name] = buffer.clone()
                transient_buffers(view).add(name)
        for number, (name, child) in enumerate(own_children(module).items()):
            if child is not None:
                is_block = path == f"{blocks}."
                own_children(view)[name] = _stub(child, switch, number) if is_block else visit(child, f"{path}{name}.")
        return view

    view = visit(model, "")
    vars(view)[_SWITCH] = switch
    return view


def _stub(block: nn.Module, switch: _Switch, number: int) -> nn.Module:
    """Of the block's class and with its plain attributes, which some models read in their loop."""
    stub = shallow_copy(block)
    vars(stub).update(vars(nn.Module()), forward=functools.partial(_Switch.call, switch, number))
    return stub


def absent_weights(view: nn.Module, make: Callable[[torch.Size, torch.dtype], Tensor]) -> dict[str, Tensor]:
    return {each.path: make(each.shape, each.dtype) for each in vars(view)[_SWITCH].absent}


def run_view(view: nn.Module, batch: dict[str, Any], weights: dict[str, Tensor], on_block: OnBlock) -> Any:
    """The model's output, or None if a stub stopped it."""
    with _completed(vars(view)[_SWITCH], weights, on_block), contextlib.suppress(Stop):
        return view.forward(**batch, use_cache=False, return_dict=True)
    return None


@contextlib.contextmanager
def _completed(switch: _Switch, weights: dict[str, Any], on_block: OnBlock) -> Iterator[None]:
    switch.on_block = on_block
    for each in switch.absent:
        own_parameters(each.owner)[each.name] = weights[each.path]
    try:
        yield
    finally:
        switch.on_block = None
        for each in switch.absent:
            own_parameters(each.owner)[each.name] = None


def without_weights(module: nn.Module) -> Any:
    """A copy with all its names and shapes, for the libraries' saving code to look at."""
    copy = shallow_copy(module)
    for name, parameter in own_parameters(module).items():
        if parameter is not None:
            stand_in = nn.Parameter(placeholder(parameter.shape, parameter.dtype), parameter.requires_grad)
            if type(parameter) is not nn.Parameter:  # a quantized layer's state_dict asks its weight for the scales
                vars(stand_in).update(dict.fromkeys(vars(parameter)))
            own_parameters(copy)[name] = stand_in
    own_children(copy).update({name: without_weights(child) for name, child in module.named_children()})
    return copy
