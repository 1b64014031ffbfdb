"""Split an `nn.Sequential` into a pipeline that keeps its parameter and buffer names."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from stagewise.errors import ConfigError
from stagewise.model.definition import ModelDefinition
from stagewise.splitting.original import OuterHooks, SplitModule
from stagewise.utils.torch_private import own_children


@dataclass(eq=False, kw_only=True)
class _NamedDefinition(ModelDefinition):
    children: list[str]

    def prefix(self, index: int) -> str:
        return self.children[index] if index < len(self.children) else super().prefix(index)


class SplitSequential(SplitModule):
    def __init__(self, model: nn.Sequential, num_stages: int | None, **arguments: Any) -> None:
        self._names, self._outer_hooks = list(own_children(model)), OuterHooks(model)
        self._check_no_custom_code(type(model).forward is not nn.Sequential.forward)
        super().__init__(model, model, num_stages, **arguments)

    def forward(self, value: Any) -> Any:
        self._check_no_custom_code()
        return super().forward(value)

    def _check_no_custom_code(self, has_forward: bool = False) -> None:
        if has_forward or self._outer_hooks:
            raise ConfigError(
                f"This {self._outer_hooks.name} has a forward or hooks of its own, which a split model cannot run. "
                "Move that code into a layer, or pass split an example and compute_loss."
            )

    def _define(self, **fields: Any) -> ModelDefinition:
        return _NamedDefinition(children=self._names, **fields)
