"""Activation checkpointing inside a layer, with the API of `deepspeed.checkpointing`."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint
from torch import Tensor, nn

from stagewise.model.chunk import Layer
from stagewise.runtime.activations.replay import ForwardState
from stagewise.runtime.boundary import aliases
from stagewise.runtime.buffers import Stateful
from stagewise.utils.averages import reporting_to
from stagewise.utils.strides import strided_copy
from stagewise.utils.tree import Flat, flatten

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function without saving its activations, and call it again in the backward pass.

    The function's parameters get gradients even if no input requires grad.

    Args:
        function: The function to checkpoint. If it is a module or a method of one, the module's buffers are
            updated only once.
        *args: Arguments for ``function``. Tensors may be nested in containers.
        **kwargs: Keyword arguments for ``function``.

    Returns:
        The result of ``function(*args, **kwargs)``.
    """
    owner = getattr(function, "__self__", function)
    layer = Layer(0, "", function, owner if isinstance(owner, nn.Module) else None)
    inputs, forward_state, has_run = flatten((args, kwargs)), ForwardState(Stateful.of([layer])), False
    structure = Flat(inputs.structure, [], inputs.others)

    def call(*tensors: Tensor) -> Any:
        given, named = structure.build(aliases(tensors, strided_copy))  # copies, which it may modify
        return function(*given, **named)

    def call_or_recompute(*tensors: Tensor) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return call(*tensors)
        with reporting_to(None):
            return forward_state.run(call, *tensors)

    return torch.utils.checkpoint.checkpoint(call_or_recompute, *inputs.tensors, use_reentrant=False)


non_reentrant_checkpoint = checkpoint


def configure(*_arguments: Any, **_options: Any) -> None:
    """Accept DeepSpeed's checkpointing options and ignore them.

    The options choose where the inputs are stored, which does not affect results. Inputs stay on their device.
    """


def is_configured() -> bool:
    """Return ``True``, because no configuration is needed."""
    return True


def reset() -> None:
    """Do nothing. DeepSpeed frees its checkpointing buffers here, and stagewise has none."""
