"""Prepare the Hugging Face models inside a module for a split. This imports no library that the module does not use."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from stagewise.errors import ConfigError
from stagewise.model.rows import RowFormat
from stagewise.splitting.replay.program import Around

_MODEL_CLASSES = {"transformers": "PreTrainedModel", "diffusers": "ModelMixin", "peft": "PeftModel"}


def is_model_of(library: str, module: object) -> bool:
    return _derives(type(module), library, _MODEL_CLASSES[library])


def _derives(kind: type, library: str, name: str) -> bool:
    return any(each.__name__ == name and each.__module__.partition(".")[0] == library for each in kind.__mro__)


def models_in(module: nn.Module, library: str) -> list[Any]:
    """Return the library's models among the submodules, the outermost first."""
    return [part for part in module.modules() if is_model_of(library, part)]


def base_of(model: Any) -> Any:
    """Return the model inside any PEFT wrapper."""
    return model.get_base_model() if is_model_of("peft", model) else model


def prepare(model: nn.Module, arguments: dict[str, Any]) -> None:
    """Turn off what suits only a whole model on one device, and add the pipeline's equivalent to `arguments`."""
    for path, part in model.named_modules():
        if "_hf_hook" in vars(part):
            raise ConfigError(
                f"{path or type(part).__name__!r} has a hook from device_map or CPU offloading, which moves tensors "
                "between devices. Load the model without that, or with stagewise.from_pretrained."
            )
    for part in models_in(model, "transformers"):
        from stagewise.huggingface.library import use_torch_kernels

        use_torch_kernels(part)
        if part.is_activation_checkpointing:  # the engine's version needs no input gradient
            part.activation_checkpointing_disable()
            arguments.setdefault("activation_checkpoint_interval", 1)
    for part in models_in(model, "diffusers"):
        if part.is_gradient_checkpointing:
            part.disable_gradient_checkpointing()
            arguments.setdefault("activation_checkpoint_interval", 1)


def without_caches(model: nn.Module) -> Around | None:
    """Return a context in which the Transformers models fill no key-value cache, unless the caller asks for one."""
    pending = [part.config for part in models_in(model, "transformers")]
    settings: dict[int, dict[str, Any]] = {}
    while pending:
        config = pending.pop()
        if hasattr(config, "use_cache"):
            vars(config).setdefault("use_cache", config.use_cache)
            settings[id(config)] = vars(config)  # a config's own setter validates, which is too slow for every pass
        pending += filter(None, (getattr(config, name, None) for name in config.sub_configs))
    return functools.partial(_caches_off, tuple(settings.values())) if settings else None


@contextlib.contextmanager
def _caches_off(settings: tuple[dict[str, Any], ...]) -> Iterator[None]:
    before = [each["use_cache"] for each in settings]
    for each in settings:
        each["use_cache"] = False
    try:
        yield
    finally:
        for each, value in zip(settings, before, strict=True):
            each["use_cache"] = value


def row_format_of(model: nn.Module) -> RowFormat:
    found = next(iter(models_in(model, "transformers")), None)
    if found is None:
        return RowFormat(is_pair=False)
    config: Any = found.config.get_text_config()
    rotary = getattr(config, "rope_parameters", None) or {}
    is_long = rotary.get("rope_type") == "longrope"  # it switches its frequencies for a whole micro-batch
    has_routers = getattr(config, "output_router_logits", False)
    return RowFormat(
        is_pair=False,
        pad_id=pad_id if isinstance(pad_id := getattr(config, "pad_token_id", None), int) and pad_id >= 0 else 0,
        width=getattr(config, "hidden_size", None) or RowFormat().width,
        longest=rotary.get("original_max_position_embeddings", math.inf) if is_long else math.inf,
        longest_pack=min(
            getattr(config, "max_position_embeddings", None) or math.inf, getattr(config, "floor_scale", math.inf) - 1
        ),
        dependence="the router loss is computed over all rows of a micro-batch" if has_routers else None,
    )
