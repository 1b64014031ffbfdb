"""Deferred layer construction, so that each rank builds only its own layers."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from stagewise.errors import ConfigError


class LayerSpec:
    """A layer that is built only on the ranks that need it, as `typename(*module_args, **module_kwargs)`.

    Args:
        typename: The layer's class, or a function that returns the layer.
        *module_args: Positional arguments for `typename`.
        **module_kwargs: Keyword arguments for `typename`.

    Raises:
        ConfigError: If `typename` is not callable, or is a module instance.

    Example:
        >>> layers = [LayerSpec(nn.Linear, 8, 8), LayerSpec(nn.ReLU)]
    """

    def __init__(self, typename: Callable[..., Any], *module_args: Any, **module_kwargs: Any) -> None:
        if not callable(typename) or (hasattr(typename, "parameters") and not isinstance(typename, type)):
            raise ConfigError(
                f"LayerSpec takes a class and its arguments, as in LayerSpec(nn.Linear, 8, 8), but got a "
                f"{type(typename).__name__}. Put a module instance directly in the list of layers."
            )
        self.typename, self.module_args, self.module_kwargs = typename, module_args, module_kwargs

    def build(self, log: bool = False) -> Any:
        """Build the layer.

        Args:
            log: Accepted for DeepSpeed scripts, and ignored.

        Returns:
            A new instance of the layer.
        """
        return self.typename(*self.module_args, **self.module_kwargs)

    def __repr__(self) -> str:
        arguments = [*map(repr, self.module_args), *(f"{key}={value!r}" for key, value in self.module_kwargs.items())]
        return f"{getattr(self.typename, '__name__', self.typename)}({', '.join(arguments)})"


class TiedLayerSpec(LayerSpec):
    """A `LayerSpec` that shares weights with the other specs of the same key, on any stage.

    Specs with the same key, class and arguments are one module. Specs that differ in class or arguments share only the
    weights named in `tied_weight_attr`.

    Args:
        key: Identifies the specs that are tied together.
        typename: The layer's class, or a function that returns the layer.
        *module_args: Positional arguments for `typename`.
        forward_fn: If given, `forward_fn(module, value)` is called instead of `module(value)`.
        tied_weight_attr: Name or names of the shared parameters.
        **module_kwargs: Keyword arguments for `typename`.

    Raises:
        ConfigError: If `typename` is not callable, or is a module instance.

    Example:
        >>> embedding = TiedLayerSpec("embed", nn.Embedding, 1000, 64)
        >>> head = TiedLayerSpec("embed", nn.Linear, 64, 1000, bias=False)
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
