"""Call a block in a form that activation checkpointing can repeat."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stagewise.splitting.replay.absent import is_absent
from stagewise.splitting.replay.program import BlockInfo, Program
from stagewise.splitting.replay.state import Snapshot
from stagewise.utils.tree import Flat, flatten


def invoke(value: tuple[Any, ...]) -> Any:
    """The function of the layer for a block call. Its input is a function followed by that function's arguments."""
    return value[0](*value[1:])


def present_tensors(value: Any) -> tuple[Tensor, ...]:
    return tuple(tensor for tensor in flatten(value).tensors if not is_absent(tensor))


def repeatable(
    program: Program, block: BlockInfo, first_call: Callable[[], Any], forward: Callable[..., Any], arguments: Flat
) -> Callable[..., Any]:
    """Return a function of the arguments' tensors.

    Its first call is `first_call`, whose side effects reach the model's own containers. A later call gets copies of
    the containers, sees the Python state of the first call, and leaves none behind.
    """
    pending, switch = [first_call], program.switch
    absent = [tensor if is_absent(tensor) else None for tensor in arguments.tensors]
    arguments = arguments._replace(tensors=[])
    containers = [*block.attributes, *program.state.current()]
    then, parameters = Snapshot(containers), list(block.module.parameters())
    flags = [parameter.requires_grad for parameter in parameters]

    def call(*tensors: Tensor) -> Any:
        if pending:
            return pending.pop()()
        given = iter(tensors)
        args, kwargs = arguments.build([next(given) if tensor is None else tensor for tensor in absent])
        now, present_flags = Snapshot(containers), [parameter.requires_grad for parameter in parameters]
        before = switch.handler, switch.is_recomputing
        try:
            switch.handler, switch.is_recomputing = None, True
            then.restore()
            _set_flags(parameters, flags)
            return present_tensors(forward(*args, **kwargs))
        finally:
            switch.handler, switch.is_recomputing = before
            now.restore()
            _set_flags(parameters, present_flags)

    return call


def _set_flags(parameters: Sequence[Tensor], flags: Sequence[bool]) -> None:
    for parameter, flag in zip(parameters, flags, strict=True):
        if parameter.requires_grad != flag:
            parameter.requires_grad = flag
