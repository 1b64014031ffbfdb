"""Recipes for layers, so that each rank builds only its own."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from stagewise.errors import ConfigError


class LayerSpec:
    """Stands for `typename(*module_args, **module_kwargs)`."""

    def __init__(self, typename: Callable[..., Any], *module_args: Any, **module_kwargs: Any) -> None:
        if not callable(typename) or (hasattr(typename, "parameters") and not isinstance(typename, type)):
            raise ConfigError(
                f"LayerSpec takes a class and its arguments, as in LayerSpec(nn.Linear, 8, 8), but got a "
                f"{type(typename).__name__}. A built module goes into the list of layers as it is."
            )
        self.typename, self.module_args, self.module_kwargs = typename, module_args, module_kwargs

    def build(self, log: bool = False) -> Any:
        return self.typename(*self.module_args, **self.module_kwargs)

    def __repr__(self) -> str:
        arguments = [*map(repr, self.module_args), *(f"{key}={value!r}" for key, value in self.module_kwargs.items())]
        return f"{getattr(self.typename, '__name__', self.typename)}({', '.join(arguments)})"


class TiedLayerSpec(LayerSpec):
    """One of several uses of the same weights. `forward_fn(module, value)` replaces the module's own call.

    Specs with the same key, class and arguments are one module. Those that differ in class or
    arguments share the weights named in `tied_weight_attr`.
    """

    def __init__(
        self,
        key: Hashable,
        typename: Callable[..., Any],
        *module_args: Any,
        forward_fn: Callable[[Any, Any], Any] | None = None,
        tied_weight_attr: str | Sequence[str] = ("weight",),
        **module_kwargs: Any,
    ) -> None:
        super().__init__(typename, *module_args, **module_kwargs)
        self.key, self.forward_fn = key, forward_fn
        self.tied_weight_attr = [tied_weight_attr] if isinstance(tied_weight_attr, str) else list(tied_weight_attr)
