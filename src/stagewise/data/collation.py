"""Measure rows, and join rows of unequal length into a micro-batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from stagewise.model.rows import IGNORED_LABEL, RowFormat
from stagewise.utils.tree import flatten

_LABELS = "labels", "shift_labels"
Collate = Callable[[list[Any]], Any]


def is_token_row(item: Any) -> bool:
    ids = item.get("input_ids") if isinstance(item, Mapping) else None
    if isinstance(ids, Tensor | np.ndarray):
        return ids.ndim == 1
    return isinstance(ids, Sequence) and (not ids or isinstance(ids[0], int | np.integer))


class Collator:
    """Without the user's `collate`, rows with `input_ids` are packed or padded, and other rows are stacked."""

    def __init__(self, row_format: RowFormat, collate: Collate | None) -> None:
        self.format, self._collate, self.is_builtin = row_format, collate, collate is None

    def packs(self, rows: Sequence[Any]) -> bool:
        return self.format.packs and self._collate is None and all(map(is_token_row, rows))

    def without_packing(self) -> "Collator":
        return Collator(self.format._replace(packs=False), self._collate)

    def length(self, row: Any) -> int:
        """Return the number of tokens or, for any other row, the largest first dimension of its arrays."""
        if is_token_row(row):
            if len(row["input_ids"]) > self.format.longest:
                raise TypeError(
                    f"past {self.format.longest} tokens, this model's rotary scaling depends on the longest row of a "
                    "micro-batch. Use shorter rows, or a fixed micro-batch size"
                )
            return max(len(row["input_ids"]), 1)
        if isinstance(row, Mapping) and "input_ids" in row and self._collate is None:
            raise TypeError("with \"auto\" micro-batches, the data must yield single rows, whose 'input_ids' are 1-D")
        if isinstance(row, list) and row and isinstance(row[0], int):
            return len(row)
        flat = flatten(row)
        arrays: tuple[Any, ...] = (*flat.tensors, *(other for other in flat.others if isinstance(other, np.ndarray)))
        return max((len(array) for array in arrays if array.ndim), default=1) or 1

    def __call__(self, rows: list[Any]) -> Any:
        if self._collate is not None:
            return self._collate(rows)
        if not all(map(is_token_row, rows)):
            try:
                return default_collate(rows)
            except RuntimeError as error:
                raise TypeError(f"rows without 'input_ids' cannot be padded. Pass a collate_fn. {error}") from None
        tensors = [_as_tensors(row) for row in rows]
        if other := next((row for row in tensors if row.keys() != tensors[0].keys()), None):
            raise TypeError(f"one row has the keys {sorted(tensors[0])}, and another has {sorted(other)}")
        fits = sum(len(row["input_ids"]) for row in tensors) <= self.format.longest_pack
        if self.format.packs and fits and all(map(_can_pack, tensors)):
            return _packed(tensors, self.format.shifts)
        batch = _padded(tensors, self.format.pad_id)
        return (batch["input_ids"], batch.get("labels")) if self.format.is_pair else batch


def _as_tensors(row: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a row's lists of numbers, and remove its padding on the right."""
    found = {key: value for key, value in row.items() if value is not None}
    for key, value in found.items():
        is_numbers = isinstance(value, list | tuple) and (not value or isinstance(value[0], int | float | np.number))
        if is_numbers or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
            found[key] = torch.as_tensor(np.asarray(value))  # several times faster than from a list
            found[key] = found[key].float() if is_numbers and found[key].is_floating_point() else found[key]
        if key in ("input_ids", *_LABELS) and isinstance(found[key], Tensor) and not found[key].is_floating_point():
            found[key] = found[key].long()
    length = len(found["input_ids"])
    if not length:
        raise TypeError("a row has no tokens. Remove it from the data")
    mask, labels = found.get("attention_mask"), found.get("labels")
    if isinstance(mask, Tensor) and _is_per_token(labels, length) and not mask[-1]:
        end = max(((mask != 0) | (labels != IGNORED_LABEL)).nonzero().flatten().tolist(), default=0) + 1
        found = {key: value[:end] if _is_per_token(value, length) else value for key, value in found.items()}
    return found


def _is_per_token(value: Any, length: int) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0 and len(value) == length


def _can_pack(row: dict[str, Any]) -> bool:
    """A row with padding on the left cannot be packed, nor can one whose positions do not mark its start."""
    mask, positions = row.get("attention_mask"), row.get("position_ids")
    has_labels = all(_is_per_token(row[key], len(row["input_ids"])) for key in _LABELS if key in row)
    if positions is not None and (positions[0] or (mask is not None and (positions.diff() != 1).any())):
        return False
    return has_labels and (mask is None or bool(mask.all()))


def _packed(rows: list[dict[str, Any]], shifts: bool) -> dict[str, Any]:
    """Join the rows into one. Positions that restart at 0 keep them apart."""
    lengths = [len(row["input_ids"]) for row in rows]
    batch = {"position_ids": torch.cat([torch.arange(length, device="cpu") for length in lengths])[None]}
    for key in rows[0].keys() - {"attention_mask"}:
        values = [row[key] for row in rows]
        is_joined = all(map(_is_per_token, values, lengths))
        batch[key] = torch.cat(values)[None] if is_joined else _stacked(values)
    if shifts and "labels" in batch:  # no token of its own row predicts a row's first token
        batch["labels"][0, np.cumsum([0, *lengths[:-1]]).tolist()] = IGNORED_LABEL
    return dict(sorted(batch.items()))


def _padded(rows: list[dict[str, Any]], pad_id: int) -> dict[str, Any]:
    if "position_ids" not in rows[0]:  # with a mask, Transformers would not keep a row's documents apart
        rows = [{"attention_mask": torch.ones_like(row["input_ids"])} | row for row in rows]
    batch = {}
    for key in rows[0]:
        values = [row[key] for row in rows]
        padding = pad_id if key.endswith("input_ids") else IGNORED_LABEL if key.endswith("labels") else 0
        is_sequence = all(isinstance(value, Tensor) and value.dim() for value in values)
        batch[key] = pad_sequence(values, True, padding) if is_sequence else _stacked(values)
    return batch


def _stacked(values: list[Any]) -> Any:
    is_numeric = isinstance(values[0], Tensor | int | float | np.number)
    return default_collate(values) if is_numeric and len({np.shape(each) for each in values}) == 1 else values
