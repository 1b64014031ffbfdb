"""Run the head and the loss on labelled tokens only, a slice at a time.

Each slice's gradients are computed right after its loss, so its logits are freed at once and never recomputed.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.model.casting import gradient_dtype
from stagewise.model.rows import IGNORED_LABEL
from stagewise.utils.torch_private import own_parameters

SliceLoss = Callable[[Tensor, Tensor], Tensor]  # from tokens × width and their labels to the sum of their losses
# Tokens in a slice. A slice also reads the whole head and adds to its gradient, so smaller ones are slower.
_SLICE_TOKENS, _GPU_SLICE_TOKENS = {"cpu": 256}, 1024


def slice_size(tokens: int, slices: int, device: torch.device) -> int:
    return min(_SLICE_TOKENS.get(device.type, _GPU_SLICE_TOKENS), -(-tokens // slices))


def labelled_total(
    loss_of: SliceLoss, head: nn.Module, hidden: Tensor, targets: Tensor, count: int, size: int, scale: float
) -> Tensor:
    """Return the sum of the tokens' losses.

    Args:
        loss_of: Runs `head` and the loss.
        head: The module whose trainable weights `loss_of` uses.
        hidden: The last block's output, as tokens × width.
        targets: The label of each token.
        count: How many labels are not ignored. It is known on the host, so that no value is read from the device.
        size: Tokens in a slice.
        scale: A power of two near the result's gradient, which keeps fp16 gradients in range.
    """
    positions = (targets == IGNORED_LABEL).to(torch.uint8).argsort(stable=True)[: max(count, 1)]
    slices = positions.split(size)
    weights = [weight for weight in head.parameters() if weight.requires_grad]
    if not (torch.is_grad_enabled() and (weights or hidden.requires_grad)):
        return torch.stack([loss_of(hidden[each], targets[each]) for each in slices]).sum()
    return _LossWithGradients.apply((loss_of, head, targets, slices, scale), hidden, *weights)


class _LossWithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Any, hidden: Tensor, *weights: Tensor) -> Tensor:
        loss_of, head, targets, slices, ctx.scale = options
        for_hidden = torch.zeros_like(hidden) if ctx.needs_input_grad[1] else None
        sums: list[Tensor | None] = [None] * len(weights)
        totals = []
        with _detached(head, weights) as copies, torch.enable_grad(), _without_outer_hooks():
            for positions in slices:
                rows = hidden.detach()[positions].requires_grad_(for_hidden is not None)
                totals.append((total := loss_of(rows, targets[positions])).detach())
                inputs = [*copies, *[rows] * rows.requires_grad]
                found = list(torch.autograd.grad(total, inputs, torch.full_like(total, ctx.scale), allow_unused=True))
                if for_hidden is not None:
                    for_hidden.index_copy_(0, positions, found.pop())
                for at, (before, gradient) in enumerate(zip(sums, found, strict=True)):
                    if gradient is not None:
                        wide = gradient_dtype(weights[at]) if len(slices) > 1 else gradient.dtype
                        sums[at] = gradient.to(wide) if before is None else before.add_(gradient)
                found = gradient = None  # type: ignore[assignment]
        ctx.gradients = [for_hidden, *sums]
        return torch.stack(totals).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found, ctx.gradients = ctx.gradients, None
        factor = gradient / ctx.scale
        return None, *(None if each is None else each.mul_(factor) for each in found)


@contextlib.contextmanager
def _detached(module: nn.Module, weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Replace the weights by aliases, so that their gradient hooks run only once, on the sum of the slices."""
    copies = {weight: weight.detach().requires_grad_() for weight in weights}
    tables: list[Any] = [own_parameters(part) for part in module.modules()]
    places = [(table, name, weight) for table in tables for name, weight in table.items() if weight in copies]
    for table, name, weight in places:
        table[name] = copies[weight]
    try:
        yield list(copies.values())
    finally:
        for table, name, weight in places:
            table[name] = weight


def _without_outer_hooks() -> torch.autograd.graph.saved_tensors_hooks:
    """A slice's graph ends here, so a checkpoint around the head must not count its saved tensors."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
