"""Reentrant checkpointing: replace a block's graph with one node, whose backward pass runs the block again.

Torch's version runs the block with no graph, so it cannot tell which outputs need a gradient. It
marks them all if any input does, and none otherwise, and then the block never learns. Here the
first pass builds a graph, empty of tensors, reads the answer from it and lets it go.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.errors import PipelineError
from stagewise.runtime.activations.replay import BlockFn, ForwardState, Replay
from stagewise.runtime.boundary import GraphInputs, aliases, mark, merge, propagate, select
from stagewise.utils import torch_private
from stagewise.utils.strides import faithful_copy
from stagewise.utils.tree import Flat, flatten


def reenter(inputs: Flat, outputs: Flat, replay: Replay, check: Callable[[], None]) -> Any:
    """The first pass's outputs, cut from its graph. `check` runs before the second pass."""
    needed = [tensor.requires_grad for tensor in outputs.tensors]
    if not any(needed):
        return outputs.build()
    if replay.check is not None:
        replay.check.record(select(outputs.tensors, needed))

    def backward(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        check()
        graph_inputs = GraphInputs()
        again = flatten(replay(graph_inputs)).tensors
        if [tensor.requires_grad for tensor in again] != needed:
            raise PipelineError("the block returned other tensors when it was recomputed. Keep its state in buffers")
        if replay.check is not None:
            replay.check.compare(select(again, needed))
        roots = [torch.autograd.graph.get_gradient_edge(tensor) for tensor in select(again, needed)]
        del again
        propagate(roots, gradients)
        return graph_inputs.gradients

    sources = [tensor for tensor in inputs.tensors if tensor.requires_grad]
    cut = torch_private.apply_directly(_Reenter, backward, select(outputs.tensors, needed), mark(), *sources)
    return outputs.build(merge(outputs.tensors, needed, cut))


class _Reenter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Any, outputs: list[Tensor], _mark: Tensor, *_inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.run_backward = backward
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        backward, ctx.run_backward = ctx.run_backward, None  # frees the block's inputs now, not with the graph
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        return None, None, None, *backward(gradients)


def through_user_function(
    function: Callable[..., Any], call: BlockFn, fallback: BlockFn, inputs: Flat, forward_state: ForwardState
) -> Any:
    """Checkpoint with `function(block, *tensors)`, and see to it that the block learns even so.

    If the function runs the block with no graph, the block is run `fallback`, non-reentrantly. That
    graph is used if the function then returns outputs that need no gradient, and is let go otherwise.
    """
    structure = Flat(inputs.structure, [], inputs.others)
    first: list[Flat] = []
    has_run = False

    def run(mode: BlockFn, tensors: Sequence[Tensor]) -> Flat:
        # Copies, since the function keeps these very tensors for the second pass.
        copies = aliases(tensors, faithful_copy)
        versions = [torch_private.version(copy) for copy in copies]
        outputs = flatten(mode(structure.build(copies)))
        unchanged = {
            id(copy): tensor
            for copy, tensor, version in zip(copies, tensors, versions, strict=True)
            if not copy.requires_grad and torch_private.version(copy) == version
        }
        return outputs._replace(tensors=[unchanged.get(id(tensor), tensor) for tensor in outputs.tensors])

    def block(*tensors: Tensor) -> Any:
        nonlocal has_run
        if has_run:
            outputs = forward_state.run(run, call, tensors)
            results = outputs.tensors
        else:
            has_run, with_graph = True, torch.is_grad_enabled()
            with torch.enable_grad():
                outputs = run(call if with_graph else fallback, tensors)
            first.append(outputs)
            results = outputs.tensors if with_graph else [tensor.detach() for tensor in outputs.tensors]
        return results[0] if outputs.structure == 0 else tuple(results)

    returned = function(block, *inputs.tensors)
    if not first:
        raise PipelineError("activation_checkpoint_func must call its first argument, and return what that returns")
    outputs = first.pop()
    theirs = [returned] if isinstance(returned, Tensor) else returned
    pairs = zip(outputs.tensors, theirs, strict=True)
    return outputs.build([their if own.requires_grad and their.requires_grad else own for own, their in pairs])
