"""Test on placeholder weights which shortcuts give a language model's own result."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stagewise.huggingface.batches import read_batch
from stagewise.huggingface.layers import Head, SplitContext, StageInput
from stagewise.huggingface.packing import PackedMask
from stagewise.huggingface.structure import Structure, one_thread
from stagewise.model.rows import IGNORED_LABEL
from stagewise.splitting.stubs import Stop, make_stubbed
from stagewise.utils.tree import flatten

_POSITIONS = 0, 1, 2, 0, 1  # of two packed rows


def keeps_rows_apart(model: Any, structure: Structure) -> bool:
    """Return whether every block gets a causal mask for each packed row, and mixes tokens only through attention."""
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    blocks = model.get_submodule(structure.blocks)
    if not takes_positions or any(isinstance(part, nn.Conv1d) for part in blocks.modules()):
        return False
    length = len(_POSITIONS)

    def is_separating(tensor: Tensor) -> bool:
        if tensor.dim() != 4 or tensor.shape[2:] != (length, length):
            return False
        mask = tensor[0, 0]
        return bool(mask[3, 2] == mask[1, 2] != mask[3, 3] == mask[2, 1])

    return _every_block_gets(model, structure, None, is_separating)


def counts_positions_from_zero(model: Any, structure: Structure) -> bool:
    """Return whether a pack's `position_ids` are those that the model would give each row. RoBERTa's start later."""
    ids, context = torch.tensor([_POSITIONS], device="cpu") + 2, SplitContext(model, structure)
    stubbed = make_stubbed(model, structure.blocks, ()).cpu().eval()

    def first_arguments(inputs: dict[str, Tensor]) -> list[Tensor]:
        found: list[Any] = []

        def on_block(_number: int, *call: Any) -> None:
            found.extend(tensor for tensor in flatten(call).tensors if tensor.is_floating_point())
            raise Stop

        with torch.no_grad(), one_thread(), _VariedWeights():
            context.run(stubbed, inputs, on_block, {})
        return found

    try:
        given = {"input_ids": ids, "position_ids": torch.arange(len(_POSITIONS), device="cpu")[None]}
        pairs = zip(first_arguments({"input_ids": ids}), first_arguments(given), strict=True)
        return all(torch.allclose(own, other, equal_nan=True) for own, other in pairs)
    except Exception:
        return False


def takes_packed_mask(model: Any, structure: Structure) -> bool:
    """Return whether a `PackedMask` reaches every block unchanged, and means there what a dense mask does."""
    uses_sdpa = getattr(model.config.get_text_config(), "_attn_implementation", None) == "sdpa"
    return uses_sdpa and _every_block_gets(model, structure, [3, 2], lambda tensor: isinstance(tensor, PackedMask))


def _every_block_gets(model: Any, structure: Structure, lengths: list[int] | None, is_wanted: Any) -> bool:
    positions = torch.tensor([_POSITIONS], device="cpu")
    batch = read_batch({"input_ids": positions + 1, "position_ids": positions}, len(_POSITIONS))
    batch, context = batch._replace(lengths=lengths), SplitContext(model, structure)
    try:
        with one_thread():
            arguments = [context.arguments(batch, number, True, {}) for number in range(structure.depth)]
            return all(any(map(is_wanted, flatten(each).tensors)) for each in arguments)
    except Exception:
        return False


def loss_is_per_token(model: Any, structure: Structure) -> bool:
    """Return whether the loss of the labelled tokens alone is the model's own, unlike with a z-loss or dropout."""
    context = SplitContext(model, structure)
    head = Head(make_stubbed(model, structure.blocks, ()).cpu().train(), context)
    ids = torch.arange(10, device="cpu").view(2, 5) % 3 + 1
    item: dict[str, Any] = {"input_ids": ids, "labels": ids.masked_fill(ids == 2, IGNORED_LABEL)}
    item |= {"output_router_logits": False} if context.has_router_loss else {}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), one_thread(), _VariedWeights():
            batch = context.with_count(read_batch(item, 5))
            dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
            hidden = torch.arange(structure.hidden.numel(), device="cpu").sin().view(structure.hidden).to(dtype)
            value = StageInput(batch, hidden, {}, {})
            whole, sliced = head.whole(value).loss, head.labelled(value, size=2)
            return whole is not None and torch.allclose(whole.total, sliced.total, rtol=1e-6)  # type: ignore[arg-type]
    except Exception:
        return False


class _VariedWeights(TorchFunctionMode):
    """Stands in for the placeholder weights, which would give every token the same logits."""

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            return (args[0][..., None] * torch.arange(args[1].shape[1], device="cpu")).sin().to(args[1].dtype)
        if func is F.layer_norm:  # its weight of zero would hide its input
            return args[0]
        if func is F.linear:
            rows, features = args[0], len(args[1])
            phases = rows.float()[..., :1] + rows.float()[..., -1:] + torch.arange(features, device="cpu")
            return (5 * phases.sin()).to(rows.dtype)
        return func(*args, **kwargs or {})
