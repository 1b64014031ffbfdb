"""Properties of a layer that are known without running it. Each one lets the runtime skip a precaution."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from stagewise.model.chunk import Layer
from stagewise.runtime.buffers import Stateful
from stagewise.utils import torch_private


class LayerProperties(NamedTuple):
    is_builtin: bool  # runs only torch code, and so uses only torch's random number generators
    may_write_input: bool
    state: Stateful
    parameters: list[Tensor]
    is_compiled: bool


def properties_of(layers: Iterable[Layer]) -> LayerProperties:
    layers = list(layers)
    modules = [part for layer in layers if layer.module is not None for part in layer.module.modules()]
    is_builtin = all(_is_builtin(layer.function) for layer in layers) and all(map(_is_unmodified, modules))
    # A plain torch function may operate in place.
    writes = any(layer.module is None for layer in layers) or any(vars(part).get("inplace") for part in modules)
    parameters: list[Tensor] = [p for layer in layers if layer.module is not None for p in layer.module.parameters()]
    is_compiled = any(map(torch_private.is_compiled_wrapper, modules))
    is_compiled |= any(map(torch_private.is_compiled_in_place, modules))
    return LayerProperties(is_builtin, writes or not is_builtin, Stateful.of(layers), parameters, is_compiled)


def _is_builtin(function: Any) -> bool:
    module_name = getattr(function, "__module__", None) or ""
    return module_name in ("torch", "torch.nn.functional") or module_name.startswith("torch.nn.modules.")


def _is_unmodified(module: nn.Module) -> bool:
    callables = filter(callable, vars(module).values())
    return _is_builtin(module) and not torch_private.has_call_hooks(module) and all(map(_is_builtin, callables))
