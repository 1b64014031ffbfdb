"""Checkpoint a function inside a layer, under DeepSpeed's names."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint
from torch import Tensor, nn

from stagewise.model.chunk import Layer
from stagewise.runtime.activations.replay import ForwardState
from stagewise.runtime.boundary import aliases
from stagewise.runtime.buffers import Stateful
from stagewise.utils.averages import reporting_to
from stagewise.utils.strides import faithful_copy
from stagewise.utils.tree import Flat, flatten

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which is run again in the backward pass. It learns whether or not an input needs a gradient.

    If it is a module, or a method of one, that module's buffers advance once.
    """
    owner = getattr(function, "__self__", function)
    layer = Layer(0, "", function, owner if isinstance(owner, nn.Module) else None)
    inputs, forward_state, has_run = flatten(args), ForwardState(Stateful.of([layer])), False
    structure = Flat(inputs.structure, [], inputs.others)

    def call(*tensors: Tensor) -> Any:
        return function(*structure.build(aliases(tensors, faithful_copy)))  # copies, which it may write into

    def once_or_again(*tensors: Tensor) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return call(*tensors)
        with reporting_to(None):
            return forward_state.run(call, *tensors)

    return torch.utils.checkpoint.checkpoint(once_or_again, *inputs.tensors, use_reentrant=False)


non_reentrant_checkpoint = checkpoint


def configure(*_arguments: Any, **_options: Any) -> None:
    """DeepSpeed's options say where the inputs are kept, which changes no result. Here they stay where they are."""


def is_configured() -> bool:
    return True


def reset() -> None:
    """DeepSpeed frees its buffers here. There are none."""
