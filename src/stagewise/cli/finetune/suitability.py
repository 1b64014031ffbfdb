"""Reject a model that can be split but would train incorrectly on this command's rows."""

import inspect
from typing import Any

import torch
from torch import nn

from stagewise.errors import ConfigError
from stagewise.huggingface.batches import read_batch
from stagewise.huggingface.layers import SplitContext
from stagewise.huggingface.loading import default_lora
from stagewise.huggingface.structure import Structure, analyze
from stagewise.utils.tree import flatten

_POSITIONS = 0, 1, 2, 0, 1  # of two packed examples


def require_suitable(model: Any, stages: int, pack: bool, lora: int | None) -> None:
    """Raise ConfigError if the model is unsuitable. `model` has placeholder weights and may be modified."""
    structure, name = analyze(model), type(model).__name__
    if not structure.shifts:
        raise ConfigError(f"{name} expects shifted labels. Train it with your own script.")
    if {part.is_causal for part in model.modules() if hasattr(part, "is_causal")} == {False}:
        raise ConfigError(f"This {name} lets a token see later ones. Set is_decoder in its config, or use another.")
    if stages > structure.depth + 2:
        raise ConfigError(f"The model has {structure.depth + 2} layers, too few for {stages} stages.")
    if pack and not _keeps_examples_apart(model, structure):
        raise ConfigError(f"{name} cannot keep packed examples apart. Leave --pack out.")
    if lora:
        import peft

        try:
            peft.get_peft_model(model, default_lora(lora))
        except ValueError as error:
            fix = "Omit --lora, or choose the layers in your own script"
            raise ConfigError(f"PEFT cannot adapt all of {name}'s linear layers. {fix}. Cause: {error}") from None


def _keeps_examples_apart(model: Any, structure: Structure) -> bool:
    """Return whether every block gets a per-example mask and mixes tokens only through attention."""
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    blocks = model.get_submodule(structure.blocks)
    if not takes_positions or any(isinstance(part, nn.Conv1d) for part in blocks.modules()):
        return False
    positions, length = torch.tensor([_POSITIONS]), len(_POSITIONS)
    batch = read_batch({"input_ids": positions + 1, "position_ids": positions}, length)
    context = SplitContext(model, structure)

    def has_mask(number: int) -> bool:
        tensors = flatten(context.arguments(batch, number, training=True, scalars={})).tensors
        masks = (tensor[0, 0] for tensor in tensors if tensor.dim() == 4 and tensor.shape[2:] == (length, length))
        return any(mask[3, 2] != mask[3, 3] == mask[2, 1] for mask in masks)

    return all(map(has_mask, range(structure.depth)))
