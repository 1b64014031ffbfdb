"""What can be known of a layer without running it. Each fact spares work that would otherwise be done to be safe."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from stagewise.model.chunk import Layer
from stagewise.runtime.buffers import Stateful
from stagewise.utils import torch_private


class LayerProperties(NamedTuple):
    is_builtin: bool  # only torch's own code runs in it, which draws from no generator but torch's
    may_write_input: bool
    state: Stateful
    parameters: list[Tensor]


def properties_of(layers: Iterable[Layer]) -> LayerProperties:
    layers = list(layers)
    modules = [part for layer in layers if layer.module is not None for part in layer.module.modules()]
    is_builtin = all(_is_builtin(layer.function) for layer in layers) and all(map(_is_untouched, modules))
    # A bare function of torch's may be one that works in place.
    writes = any(layer.module is None for layer in layers) or any(vars(part).get("inplace") for part in modules)
    parameters: list[Tensor] = [p for layer in layers if layer.module is not None for p in layer.module.parameters()]
    return LayerProperties(is_builtin, writes or not is_builtin, Stateful.of(layers), parameters)


def _is_builtin(function: Any) -> bool:
    home = getattr(function, "__module__", None)
    return home is not None and (home in ("torch", "torch.nn.functional") or home.startswith("torch.nn.modules."))


def _is_untouched(module: nn.Module) -> bool:
    return (
        _is_builtin(module)
        and not torch_private.has_call_hooks(module)
        and all(_is_builtin(value) for value in vars(module).values() if callable(value))
    )
