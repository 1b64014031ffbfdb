"""A micro-batch of a language model: the dict that the model itself takes."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.checkpointer.tensor_files import memory_of
from stagewise.utils.tree import flatten

_LABELS = "labels", "shift_labels"
_ENGINES = "use_cache", "return_dict", "num_items_in_batch"  # the engine's to say
_NOT_TEXT = "pixel_values", "pixel_values_videos", "input_features", "encoder_hidden_states", "inputs_embeds"
_LEARNED = "completion_mask", "assistant_masks"  # as TRL and chat templates mark the tokens to learn
IGNORED_LABEL = -100


class Batch(NamedTuple):
    inputs: dict[str, Any]
    labels: dict[str, Any]
    digest: str  # of the inputs, so that a block can tell whether they have been rehearsed without reading a GPU


def read_batch(item: Any, longest: float, has_own_loss: bool = True) -> Batch:
    """`item` may also be a pair of that dict, or the token ids alone, and the labels.

    Only the model's own loss needs labels that are token ids.
    """
    if isinstance(item, tuple | list) and len(item) == 2:
        item = {**(item[0] if isinstance(item[0], Mapping) else {"input_ids": item[0]}), "labels": item[1]}
    if not isinstance(item, Mapping):
        raise TypeError(f"a micro-batch must be a dict with 'input_ids' and 'labels', but is a {type(item).__name__}")
    given = {name: value for name, value in item.items() if value is not None and name not in _ENGINES}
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
        masks = {name: given.pop(name) for name in _LEARNED if name in given and labels.keys() == {"labels"}}
        for name, tensor in (labels | masks).items():
            if not isinstance(tensor, Tensor) or tensor.shape != ids.shape:
                shape = list(ids.shape)
                raise TypeError(f"a micro-batch's {name!r} must be a tensor of the shape of its 'input_ids', {shape}")
        for name, mask in masks.items():
            if mask.is_floating_point() and ((mask != 0) & (mask != 1)).any():
                raise TypeError(f"a micro-batch's {name!r} must hold 0 and 1. To weight tokens, pass split a loss_fn")
            labels["labels"] = labels["labels"].masked_fill(mask == 0, IGNORED_LABEL)
    return Batch({"input_ids": ids} | given, labels, _digest(given))


def _digest(inputs: dict[str, Any]) -> str:
    flat = flatten(inputs)
    digest = hashlib.blake2b(repr((flat.others, [(t.shape, t.dtype) for t in flat.tensors])).encode(), digest_size=16)
    for tensor in flat.tensors:
        digest.update(memory_of(tensor.detach().cpu().contiguous()))
    return digest.hexdigest()


def counted_labels(labels: dict[str, Tensor], shifts: bool) -> Tensor:
    """What the model's own mean loss divides by."""
    targets = labels.get("shift_labels", labels["labels"][:, 1:]) if shifts else labels["labels"]
    return torch.count_nonzero(targets != IGNORED_LABEL)
