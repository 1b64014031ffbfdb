"""Save a model in the format that Transformers or PEFT loads."""

import functools
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from stagewise.checkpointer.folders import exporting
from stagewise.errors import ConfigError
from stagewise.huggingface import library
from stagewise.huggingface.companions import Source, copy_companions, write_configs
from stagewise.huggingface.weights import REPLACES_EMBEDDINGS
from stagewise.model.stage import PipelineStage

Gather = Callable[[Collection[str]], dict[str, Any] | None]
_PROMPTS = "prompt_encoder."


def save_pretrained(
    stage: PipelineStage,
    skeleton: Any,
    sources: Sequence[Source],
    folder: str | os.PathLike[str],
    gather: Gather,
    omitted: Collection[str] | None = None,
) -> None:
    """Save the model; all ranks must call this. `omitted` is as in `Export.write_weights`."""
    is_adapter = hasattr(skeleton, "peft_config")
    if not is_adapter and not library.is_saved_as_state_dict(skeleton):
        text = "This model's quantized weights cannot be saved by layer. Train an adapter, or use save_checkpoint."
        raise stage.grid.comm.mark_collective(ConfigError(text))
    with exporting(stage, folder) as export:
        if is_adapter:
            options = {"save_embedding_layers": True} if REPLACES_EMBEDDINGS in vars(skeleton) else {}
            state = gather(_adapter_names(skeleton, options))
            export.on_first(lambda: _write_adapter(skeleton, export.staging, state or {}, options))
        else:
            export.write_weights(omitted=omitted, convert=functools.partial(library.as_stored, skeleton))
            export.on_first(lambda: _write_metadata(stage, skeleton, export.staging))
        if sources:
            export.on_first(lambda: copy_companions(sources, export.staging, skeleton.is_remote_code()))


def _write_adapter(skeleton: Any, staging: Path, state: dict[str, Any], options: dict[str, Any]) -> None:
    # With a quantizer, Transformers ignores `state_dict` and saves the placeholder weights.
    vars(skeleton).pop("hf_quantizer", None)
    for name, tensor in skeleton.state_dict(keep_vars=True).items():
        if name.startswith(_PROMPTS):  # PEFT saves the output of the prompt encoder, not its weights
            tensor.data = state[name]
    skeleton.save_pretrained(staging, state_dict=skeleton.state_dict() | state, **options)


def _adapter_names(skeleton: Any, options: dict[str, Any]) -> set[str]:
    from peft import get_peft_model_state_dict

    state = skeleton.state_dict()
    chosen = [get_peft_model_state_dict(skeleton, dict(state), name, **options) for name in skeleton.peft_config]
    # Match by address, because PEFT renames the tensors. Each placeholder weight has a distinct address.
    addresses = {tensor.data_ptr() for each in chosen for tensor in each.values()}
    return {name for name, tensor in state.items() if tensor.data_ptr() in addresses or name.startswith(_PROMPTS)}


def _write_metadata(stage: PipelineStage, skeleton: Any, staging: Path) -> None:
    unquantized = [entry for entry in stage.parameter_index.parameters if entry.dtype.is_floating_point]
    dtype: torch.dtype = max(unquantized, key=lambda entry: (entry.dtype.itemsize > 1, entry.bytes)).dtype
    skeleton.config.dtype, skeleton.config.architectures = dtype, [type(skeleton).__name__]
    write_configs(skeleton, staging)
