"""Add new or saved PEFT adapters to a model whose weights have not been loaded yet."""

import copy
import re
from pathlib import Path
from typing import Any

import peft
from torch import Tensor, nn

from stagewise.errors import ConfigError
from stagewise.huggingface.adapter_values import defer_initial_values, is_decomposition
from stagewise.huggingface.weights import REPLACES_EMBEDDINGS, PretrainedWeights
from stagewise.utils.text import listed

_PEFT_COPY = re.compile(r"\.modules_to_save\.[^.]+")
_PLAIN_INITS = True, False, "gaussian"
_BASE_PRESERVING_INITS = "eva", "orthogonal"  # other saved adapters need a modified base


def saved_config(file: str) -> Any:
    config = peft.PeftConfig.from_pretrained(str(Path(file).parent))
    # PEFT fills in the name of the base model that it receives.
    config.inference_mode, config.base_model_name_or_path = False, None
    return config


def with_adapters(
    model: Any, config: Any, weights: PretrainedWeights, saved: dict[str, Tensor] | None = None
) -> nn.Module:
    """Return the model with adapters. `saved` is the content of an adapter file, if there is one."""
    unsupported = ConfigError(
        "These adapters are initialized from the model's weights, which no rank has in full. Load the model, add "
        "them with PEFT, and pass the result to stagewise.split."
    )
    method = getattr(config, "init_lora_weights", True)
    if method not in _PLAIN_INITS + (_BASE_PRESERVING_INITS if saved else ()) and not is_decomposition(method):
        raise unsupported
    adapted = _on_placeholders(model, config, weights)
    if is_decomposition(method) or getattr(config, "use_dora", False):
        defer_initial_values(adapted, config, weights)
    for name, parameter in adapted.named_parameters():
        if _PEFT_COPY.search(name):
            source = adapted.get_parameter(_PEFT_COPY.sub(".original_module", name))
            if source in weights:  # a new head has its values already
                weights.add_copy(parameter, source)
    for name, buffer in adapted.named_buffers():
        if _PEFT_COPY.search(name):
            original = adapted.get_buffer(_PEFT_COPY.sub(".original_module", name))
            if original in weights:
                weights.add_copy(buffer, original)
    if saved is not None:
        _load(adapted, saved, weights)
        weights.new = [name for name in weights.new if f"base_model.model.{name}" not in saved]
    if any(parameter not in weights and parameter.isnan().any() for parameter in adapted.parameters()):
        raise unsupported
    return adapted


def _on_placeholders(model: Any, config: Any, weights: PretrainedWeights) -> Any:
    """Add the adapters without the steps that need real weights."""
    if is_decomposition(method := getattr(config, "init_lora_weights", True)):
        config = copy.copy(config)
        config.init_lora_weights = True
    read_by_peft = weights.quantized if getattr(config, "use_dora", False) else ()
    for weight in read_by_peft:
        weight.data = weights.made_up(weight, weight.device)
    adapted = peft.get_peft_model(model, config)
    for weight in read_by_peft:
        weights.unload(weight)
    if is_decomposition(method):
        adapted.peft_config[adapted.active_adapter].init_lora_weights = method  # PEFT repeats it on loading
    return adapted


def _load(adapted: Any, saved: dict[str, Tensor], weights: PretrainedWeights) -> None:
    """Load through PEFT, which maps the names. A tensor that replaces a base weight is loaded lazily instead."""
    own, loaded = adapted.state_dict(keep_vars=True), set[Tensor]()

    def divert(_module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
        for name in state.keys() & own.keys():
            loaded.add(own[name])
            if own[name] in weights:
                weights.add(own[name], name, state.pop(name).clone)
                if not own[name].requires_grad:  # otherwise PEFT treats it as a base weight and does not save it
                    vars(adapted)[REPLACES_EMBEDDINGS] = True

    try:
        with adapted.register_load_state_dict_pre_hook(divert):
            unknown = peft.set_peft_model_state_dict(adapted, saved).unexpected_keys
    except (KeyError, RuntimeError) as error:
        raise ConfigError(f"The adapter does not match its base model: {error}") from error
    if unknown:
        raise ConfigError(f"Unexpected keys in the adapter's file: {listed(unknown)}.")
    if missing := [name for name, each in adapted.named_parameters() if each.requires_grad and each not in loaded]:
        raise ConfigError(f"Missing keys in the adapter's file: {listed(missing)}. Its config requires them.")
