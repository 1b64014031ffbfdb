"""Reentrant checkpointing: replace a block's graph with one node whose backward pass reruns the block.

`torch.utils.checkpoint` runs the block without a graph, so it cannot tell which outputs require grad. It marks all
of them if any input does and none otherwise, in which case the block gets no gradients. Here the forward pass
builds a graph without saved tensors, reads which outputs require grad, and discards the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.errors import PipelineError
from stagewise.runtime.activations.replay import BlockFn, ForwardState, Replay
from stagewise.runtime.boundary import GraphInputs, aliases, mark, merge, propagate, select
from stagewise.utils import torch_private
from stagewise.utils.strides import strided_copy
from stagewise.utils.tree import Flat, flatten


def reenter(inputs: Flat, outputs: Flat, replay: Replay, check: Callable[[], None]) -> Any:
    """Return the outputs, detached from the block's graph. `check` is called before the recomputation."""
    needed = [tensor.requires_grad for tensor in outputs.tensors]
    if not any(needed):
        return outputs.build()
    if replay.check is not None:
        replay.check.record(select(outputs.tensors, needed))

    def backward(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        check()
        graph_inputs = GraphInputs()
        recomputed = flatten(replay(graph_inputs)).tensors
        if [tensor.requires_grad for tensor in recomputed] != needed:
            raise PipelineError("the block returned different tensors when recomputed. Keep its state in buffers")
        if replay.check is not None:
            replay.check.compare(select(recomputed, needed))
        roots = [torch.autograd.graph.get_gradient_edge(tensor) for tensor in select(recomputed, needed)]
        del recomputed
        propagate(roots, gradients)
        return graph_inputs.gradients

    sources = [tensor for tensor in inputs.tensors if tensor.requires_grad]
    detached = torch_private.apply_directly(_Reenter, backward, select(outputs.tensors, needed), mark(), *sources)
    return outputs.build(merge(outputs.tensors, needed, detached))


class _Reenter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Any, outputs: list[Tensor], _mark: Tensor, *_inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.run_backward = backward
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        backward, ctx.run_backward = ctx.run_backward, None  # frees the block's inputs before the graph is freed
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        return None, None, None, *backward(gradients)


def through_user_function(
    function: Callable[..., Any], call: BlockFn, fallback: BlockFn, inputs: Flat, forward_state: ForwardState
) -> Any:
    """Checkpoint with `function(block, *tensors)`, and make sure that the block gets gradients.

    If `function` runs the block with gradients disabled, the block runs through `fallback`, which is non-reentrant.
    That graph is used if the outputs of `function` do not require grad, and is discarded otherwise.
    """
    structure = Flat(inputs.structure, [], inputs.others)
    first: list[Flat] = []
    has_run = False

    def run(mode: BlockFn, tensors: Sequence[Tensor]) -> Flat:
        # Pass copies, because the function saves these same tensors for the recomputation.
        copies = aliases(tensors, strided_copy)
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
        raise PipelineError("activation_checkpoint_func must call its first argument, and return the result")
    outputs = first.pop()
    theirs = [returned] if isinstance(returned, Tensor) else returned
    pairs = zip(outputs.tensors, theirs, strict=True)
    return outputs.build([their if own.requires_grad and their.requires_grad else own for own, their in pairs])
