"""Parse a language model's micro-batch, which is the dict that the model itself accepts."""

import hashlib
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.checkpointer.tensor_files import memory_of
from stagewise.model.rows import IGNORED_LABEL
from stagewise.utils.averages import Mean
from stagewise.utils.text import listed
from stagewise.utils.tree import flatten

_LABELS = "labels", "shift_labels"
_SET_BY_ENGINE = "use_cache", "return_dict", "num_items_in_batch"
_NOT_TEXT = "pixel_values", "pixel_values_videos", "input_features", "encoder_hidden_states", "inputs_embeds"
_LOSS_MASKS = "completion_mask", "assistant_masks"  # how TRL and chat templates mark the tokens to train on


class Batch(NamedTuple):
    inputs: dict[str, Any]
    labels: dict[str, Any]
    digest: str  # a hash of the inputs, which detects a repeated dry run without a GPU read
    labelled: int = 0  # of the labels that the model's own loss averages over
    lengths: list[int] | None = None  # of the rows in a pack, if attention can run row by row


def read_batch(item: Any, longest: float, has_own_loss: bool = True) -> Batch:
    """Validate a micro-batch and separate its labels from its inputs.

    `item` is a dict, or a pair of inputs (a dict or token ids) and labels. Labels must be token ids only if the
    model's own loss is used.
    """
    if isinstance(item, tuple | list) and len(item) == 2:
        item = {**(item[0] if isinstance(item[0], Mapping) else {"input_ids": item[0]}), "labels": item[1]}
    if not isinstance(item, Mapping):
        raise TypeError(f"a micro-batch must be a dict with 'input_ids' and 'labels', but is a {type(item).__name__}")
    given = {name: value for name, value in item.items() if value is not None and name not in _SET_BY_ENGINE}
    for name in given.keys() & {*_NOT_TEXT, "past_key_values", "cache", "logits_to_keep"}:
        raise TypeError(f"a split model takes whole rows of token ids, and no {name!r}")
    ids = given.get("input_ids")
    if not isinstance(ids, Tensor) or ids.dim() != 2:
        raise TypeError("a micro-batch's 'input_ids' must be a tensor of rows × tokens. Collate the samples into one")
    if ids.shape[1] > longest:
        raise TypeError(f"past {longest} tokens, dynamic rotary scaling depends on earlier batches. Use shorter rows")
    labels = {name: given.pop(name) for name in _LABELS if name in given}
    if labels:
        labels.setdefault("labels", labels.get("shift_labels"))
    if has_own_loss:
        masks = {name: given.pop(name) for name in _LOSS_MASKS if name in given and labels.keys() == {"labels"}}
        for name, tensor in (labels | masks).items():
            if not isinstance(tensor, Tensor) or tensor.shape != ids.shape:
                shape = list(ids.shape)
                raise TypeError(f"a micro-batch's {name!r} must be a tensor of the shape of its 'input_ids', {shape}")
        for name, mask in masks.items():
            if mask.is_floating_point() and ((mask != 0) & (mask != 1)).any():
                raise TypeError(f"a micro-batch's {name!r} must hold 0 and 1. To weight tokens, use a custom loss_fn")
            labels["labels"] = labels["labels"].masked_fill(mask == 0, IGNORED_LABEL)
    return Batch({"input_ids": ids} | given, labels, _digest(given))


def is_text(item: Any, known_inputs: Collection[str]) -> bool:
    """Return false if a micro-batch has inputs such as images or audio."""
    inputs = item[0] if isinstance(item, tuple | list) and len(item) == 2 else item
    for name, value in inputs.items() if isinstance(inputs, Mapping) else ():
        has_features = any(tensor.is_floating_point() for tensor in flatten(value).tensors)
        is_input = name in known_inputs and name not in (*_LABELS, *_SET_BY_ENGINE) and "mask" not in name
        if (name in _NOT_TEXT and value is not None) or (has_features and is_input):
            return False
    return True


def warn_of_unread_keys(batch: Batch, known: set[str], has_own_loss: bool) -> None:
    """Warn once of each key, by adding it to `known`."""
    unread = set(batch.inputs)
    if not has_own_loss and batch.labels.get("shift_labels") is not batch.labels.get("labels"):
        unread |= batch.labels.keys() - {"labels"}
    if unread := unread - known:
        known |= unread
        warnings.warn(
            f"The micro-batch has {listed(sorted(unread))}, which neither the model nor the loss takes. To "
            "exclude tokens from the loss, set their labels to -100. A custom loss_fn receives the value of "
            "'labels', which may be a dict.",
            stacklevel=1,
        )


def _digest(inputs: dict[str, Any]) -> str:
    flat = flatten(inputs)
    digest = hashlib.blake2b(repr((flat.others, [(t.shape, t.dtype) for t in flat.tensors])).encode(), digest_size=16)
    for tensor in flat.tensors:
        digest.update(memory_of(tensor.detach().cpu().contiguous()))
    return digest.hexdigest()


def counted_labels(labels: dict[str, Tensor], shifts: bool) -> Tensor:
    """Return the number of labels that the model's own loss averages over."""
    targets = labels.get("shift_labels", labels["labels"][:, 1:]) if shifts else labels["labels"]
    return torch.count_nonzero(targets != IGNORED_LABEL)


def token_mean(loss: Tensor, labels: dict[str, Tensor], shifts: bool) -> Mean:
    """Weight the model's own loss by its number of labels."""
    count = counted_labels(labels, shifts)
    return Mean(torch.where(count > 0, loss, 0.0).float() * count, count)  # the mean of no tokens is NaN
