"""Attention over packed rows, at the cost of the rows alone.

The model gets a `PackedMask` as its attention mask. When that reaches `scaled_dot_product_attention`, attention runs
row by row. Any other use sees an ordinary dense mask, so the result is right whatever the model does.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagewise.splitting.replay.calls import Kind, classify
from stagewise.splitting.stubs import placeholder
from stagewise.utils import torch_private


def row_lengths(inputs: dict[str, Any]) -> list[int] | None:
    """Return the lengths of the rows in a pack. As in Transformers, a row starts where the positions jump."""
    positions = inputs.get("position_ids")
    if "attention_mask" in inputs or not isinstance(positions, Tensor) or positions.shape != inputs["input_ids"].shape:
        return None
    if len(positions) > 1:
        return None
    starts = (positions[0].cpu().diff() != 1).nonzero().flatten().add(1).tolist()
    return [stop - start for start, stop in itertools.pairwise([0, *starts, positions.shape[1]])] if starts else None


class PackedMask(Tensor):
    lengths: Sequence[int]
    pattern: Tensor | None  # the mask of one long row, such as a sliding window. None means causal.
    _dense: Tensor | None

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device, pattern: Tensor | None = None) -> "PackedMask":
        mask = placeholder(torch.Size([1, 1, sum(lengths), sum(lengths)]), torch.bool, device).as_subclass(cls)
        mask.lengths, mask.pattern, mask._dense = lengths, pattern, None  # noqa: SLF001
        return mask

    def dense(self) -> Tensor:
        if self._dense is None:
            causal = (
                torch.ones(length, length, dtype=torch.bool, device=self.device).tril() for length in self.lengths
            )
            parts = causal if self.pattern is None else (self.pattern[0, 0, :n, :n] for n in self.lengths)
            self._dense = torch.block_diag(*parts)[None, None]
        return self._dense

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_private.without_subclasses():
            if func is F.scaled_dot_product_attention and (result := _attend(*args, **kwargs)) is not None:
                return result
            if classify(func)[1] not in (Kind.METADATA, Kind.AUTOGRAD):
                args, kwargs = torch_private.with_leaves(dense_if_packed, (args, kwargs))
            return func(*args, **kwargs)


def dense_if_packed(value: Any) -> Any:
    return value.dense() if isinstance(value, PackedMask) else value


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    if args or not isinstance(attn_mask, PackedMask) or query.dim() != 4:
        return None
    if not query.shape[2] == key.shape[2] == attn_mask.shape[2]:
        return None
    lengths, pattern, outputs = list(attn_mask.lengths), attn_mask.pattern, []
    for length, *parts in zip(lengths, *(each.split(lengths, 2) for each in (query, key, value)), strict=True):
        mask = {"is_causal": True} if pattern is None else {"attn_mask": pattern[:, :, :length, :length]}
        outputs.append(F.scaled_dot_product_attention(*parts, **kwargs | mask).transpose(1, 2))
    return torch.cat(outputs, 1).transpose(1, 2)  # in the layout that the output projection needs
