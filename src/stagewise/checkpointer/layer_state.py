"""Load state that cannot be read directly into a tensor: extra state, unusual tensors and quantization scales.

bitsandbytes lists a weight's scales in the state dict, but does not load them: a 4-bit layer ignores them, and an
8-bit layer raises after its first forward pass.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from stagewise.model.casting import is_quantized
from stagewise.model.chunk import Layer
from stagewise.model.names import uncompiled


def quantized_weight_of(layer: Layer, name: str) -> str | None:
    """If ``name`` in the layer's state dict is a quantization scale, return the name of its weight."""
    path, found, _ = f".{name}".rpartition(".weight.")
    if not found:
        path, _, last = f".{name}".rpartition(".")
        if last not in ("SCB", "weight_format"):
            return None
    part: Any = layer.module
    for attribute in path.split(".")[1:]:
        part = getattr(part, attribute, None)
    return f"{path}.weight"[1:] if is_quantized(getattr(part, "weight", None)) else None


def load_layer_state(layer: Layer, state: Mapping[str, Any]) -> None:
    """Load ``state``, a subset of the layer's state dict whose names have no `torch.compile` prefixes."""
    if layer.module is None:
        return
    live = layer.module.state_dict(keep_vars=True)
    names = {uncompiled(name): name for name in live}
    scales = {name: value for name, value in state.items() if quantized_weight_of(layer, name)}
    if rest := {names.get(name, name): value for name, value in state.items() if name not in scales}:
        layer.module.load_state_dict(rest, strict=False)
    for prefix, part in _quantized_parts(layer.module) if scales else ():
        weight, start = part.weight, f"{prefix}weight."
        if f"{prefix}SCB" in scales:
            with torch.no_grad():
                live[names[f"{prefix}SCB"]].copy_(scales[f"{prefix}SCB"])
        elif own := {name.removeprefix(start): value for name, value in scales.items() if name.startswith(start)}:
            weight.quant_state = part.quant_state = type(weight.quant_state).from_dict(own, weight.device)


def _quantized_parts(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, part in module.named_modules():
        if is_quantized(dict(part.named_parameters(recurse=False)).get("weight")):
            yield uncompiled(f"{path}.").lstrip("."), part
