"""Add PEFT's adapters, new or saved, to a model whose weights have not been read."""

import re
from pathlib import Path
from typing import Any

import peft
from torch import Tensor, nn

from stagewise.errors import ConfigError
from stagewise.huggingface.weights import REPLACES_EMBEDDINGS, StoredWeights
from stagewise.utils.text import listed

_PEFTS_COPY = re.compile(r"\.modules_to_save\.[^.]+")
_PLAIN_STARTS = True, False, "gaussian"
_KEEP_THE_BASE = "eva", "orthogonal"  # unlike PiSSA and its kin, whose saved adapters need a changed base


def saved_config(file: str) -> Any:
    config = peft.PeftConfig.from_pretrained(str(Path(file).parent))
    config.inference_mode, config.base_model_name_or_path = False, None  # PEFT enters the base that it is given
    return config


def with_adapters(model: Any, config: Any, weights: StoredWeights, saved: dict[str, Tensor] | None = None) -> nn.Module:
    """`saved` is the content of an adapter's file."""
    refusal = ConfigError(
        "These adapters start from the model's weights, which no rank has in full. Load the model, add them with "
        "PEFT, and pass the result to stagewise.split."
    )
    if getattr(config, "init_lora_weights", True) not in _PLAIN_STARTS + (_KEEP_THE_BASE if saved else ()):
        raise refusal
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if _PEFTS_COPY.search(name):
            weights.add_copy(parameter, adapted.get_parameter(_PEFTS_COPY.sub(".original_module", name)))
    for name, buffer in adapted.named_buffers():
        if _PEFTS_COPY.search(name):
            original = adapted.get_buffer(_PEFTS_COPY.sub(".original_module", name))
            if original in weights:
                weights.add_copy(buffer, original)
    if saved is not None:
        _load(adapted, saved, weights)
    if any(parameter not in weights and parameter.isnan().any() for parameter in adapted.parameters()):
        raise refusal
    return adapted


def _load(adapted: Any, saved: dict[str, Tensor], weights: StoredWeights) -> None:
    """PEFT translates the names. A tensor that replaces one of the base model's is read when that would have been."""
    own, loaded = adapted.state_dict(keep_vars=True), set[Tensor]()

    def divert(_module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
        for name in state.keys() & own.keys():
            loaded.add(own[name])
            if own[name] in weights:
                weights.add(own[name], name, state.pop(name).clone)
                if not own[name].requires_grad:  # PEFT would take it for the base's, and not save it again
                    vars(adapted)[REPLACES_EMBEDDINGS] = True

    try:
        with adapted.register_load_state_dict_pre_hook(divert):
            unknown = peft.set_peft_model_state_dict(adapted, saved).unexpected_keys
    except (KeyError, RuntimeError) as error:
        raise ConfigError(f"The adapter does not fit its base model: {error}") from error
    if unknown:
        raise ConfigError(f"The adapter has {listed(unknown)}, which its base model has no place for.")
    if missing := [name for name, each in adapted.named_parameters() if each.requires_grad and each not in loaded]:
        raise ConfigError(f"The adapter's file lacks {listed(missing)}, which its config asks for.")
