"""`split` and `from_pretrained`, which import Transformers only when they need it."""

import os
from importlib.util import find_spec
from typing import Any

from torch import nn

from stagewise.cluster.joining import init_distributed
from stagewise.errors import ConfigError
from stagewise.huggingface.original import OuterHooks, SplitModule
from stagewise.model.module import PipelineModule
from stagewise.torch_private import is_compiled_wrapper, own_children


def split(model: nn.Module, num_stages: int | None = None, **arguments: Any) -> PipelineModule:
    """A pipeline over the model's own weights. `arguments` are `PipelineModule`'s."""
    if isinstance(model, nn.Module) and is_compiled_wrapper(model):
        raise ConfigError("A model that is compiled as a whole cannot be split. Call compile() on split's result.")
    if isinstance(model, nn.Sequential):
        return _NamedSequence(model, num_stages, **arguments)
    if not any(kind.__module__.partition(".")[0] in ("transformers", "peft") for kind in type(model).__mro__):
        raise ConfigError(
            f"split takes a Transformers or PEFT model, or an nn.Sequential, but got a {type(model).__name__}. List "
            "its layers in a PipelineModule."
        )
    from stagewise.huggingface.module import LanguageModel

    return LanguageModel(model, None, num_stages, **arguments)


def from_pretrained(
    name: str | os.PathLike[str],
    num_stages: int | None = None,
    peft_config: Any = None,
    *,
    dtype: Any = "float32",
    model_arguments: dict[str, Any] | None = None,
    **arguments: Any,
) -> PipelineModule:
    """A pipeline from a hub name or a folder, of which each rank reads only its own layers.

    `model_arguments` are what Transformers' `from_pretrained` takes to find a model and change its config.
    """
    require_extra("transformers", *["peft"] * (peft_config is not None))
    from stagewise.huggingface.loading import open_pretrained
    from stagewise.huggingface.module import LanguageModel

    init_distributed()  # before any download, which could outlast the other ranks' wait for this one
    return LanguageModel(*open_pretrained(name, peft_config, dtype, model_arguments or {}), num_stages, **arguments)


def require_extra(*packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise ImportError(f"This needs {package}. Install stagewise's extra: pip install 'stagewise[huggingface]'")


class _NamedSequence(SplitModule):
    def __init__(self, model: nn.Sequential, num_stages: int | None, **arguments: Any) -> None:
        self._names, self._outer_hooks = list(own_children(model)), OuterHooks(model)
        self._refuse_own_code(type(model).forward is not nn.Sequential.forward)
        super().__init__(model, model, num_stages, **arguments)

    def forward(self, value: Any) -> Any:
        self._refuse_own_code()
        return super().forward(value)

    def _refuse_own_code(self, has_forward: bool = False) -> None:
        if has_forward or self._outer_hooks:
            raise ConfigError(
                f"This {self._outer_hooks.name} has a forward or hooks of its own, which its layers alone would lack. "
                "Move that code into a layer."
            )

    def _prefix(self, index: int) -> str:
        return self._names[index] if index < len(self._names) else super()._prefix(index)
