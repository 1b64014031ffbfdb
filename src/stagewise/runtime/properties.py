"""Properties of a layer that are known without running it. Each one lets the runtime skip a precaution."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from stagewise.model.chunk import Layer
from stagewise.runtime.buffers import Stateful
from stagewise.utils import torch_private


class LayerProperties:
    """Each is computed when it is first needed, since this is repeated in every step."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._layers = list(layers)

    @cached_property
    def _modules(self) -> list[nn.Module]:
        return [part for layer in self._layers if layer.module is not None for part in layer.module.modules()]

    @cached_property
    def is_builtin(self) -> bool:
        """Whether only torch's code runs, which uses only torch's random number generators."""
        return all(_is_builtin(layer.function) for layer in self._layers) and all(map(_is_unmodified, self._modules))

    @cached_property
    def may_write_input(self) -> bool:
        has_function = any(layer.module is None for layer in self._layers)  # which may operate in place
        return has_function or not self.is_builtin or any(vars(part).get("inplace") for part in self._modules)

    @cached_property
    def state(self) -> Stateful:
        return Stateful.of(self._layers)

    @cached_property
    def parameters(self) -> list[Tensor]:
        return [parameter for layer in self._layers for parameter in layer.parameters()]

    @cached_property
    def is_compiled(self) -> bool:
        kinds = torch_private.is_compiled_wrapper, torch_private.is_compiled_in_place
        return any(is_kind(part) for part in self._modules for is_kind in kinds)


def _is_builtin(function: Any) -> bool:
    module_name = getattr(function, "__module__", None) or ""
    return module_name in ("torch", "torch.nn.functional") or module_name.startswith("torch.nn.modules.")


def _is_unmodified(module: nn.Module) -> bool:
    callables = filter(callable, vars(module).values())
    return _is_builtin(module) and not torch_private.has_call_hooks(module) and all(map(_is_builtin, callables))
