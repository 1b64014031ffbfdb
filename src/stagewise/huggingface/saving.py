"""Save a model in the format that Transformers or PEFT loads."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stagewise.checkpointer.directory import Visibility
from stagewise.checkpointer.gather import full_tensor
from stagewise.checkpointer.tensor_files import Lazy, write_tensors
from stagewise.checkpointer.train_state import attempt
from stagewise.errors import CheckpointError, ConfigError
from stagewise.huggingface import library
from stagewise.huggingface.companions import Source, copy_companions, write_configs
from stagewise.huggingface.loading import INDEX
from stagewise.huggingface.weights import REPLACES_EMBEDDINGS
from stagewise.model.parameter_index import Key
from stagewise.model.stage import PipelineStage

Gather = Callable[[Collection[str]], dict[str, Any] | None]
_OLD_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors|adapter_(model\.safetensors|config\.json)")


def save_pretrained(
    stage: PipelineStage, skeleton: Any, sources: Sequence[Source], folder: str | os.PathLike[str], gather: Gather
) -> None:
    """Save the model; all ranks must call this. New files replace the old ones only once all are complete."""
    comm, is_adapter = stage.grid.comm, hasattr(skeleton, "peft_config")
    if not is_adapter and not library.is_saved_as_state_dict(skeleton):
        text = "This model's quantized weights cannot be saved by layer. Train an adapter, or use save_checkpoint."
        raise comm.mark_collective(ConfigError(text))

    def on_first(function: Callable[[], Any]) -> Any:
        return attempt(comm, lambda: None if comm.rank else function())

    def start() -> str:
        Path(folder).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".stagewise-", dir=folder)).name

    visibility = Visibility(comm)
    staging = Path(folder, comm.broadcast_json(on_first(start)))
    sizes: dict[str, int] = {}
    try:
        if is_adapter:
            options = {"save_embedding_layers": True} if REPLACES_EMBEDDINGS in vars(skeleton) else {}
            state = gather(_adapter_names(skeleton, options))
            on_first(lambda: _write_adapter(skeleton, staging, state or {}, options))
        else:
            attempt(comm, lambda: visibility.require_shared(staging))
            files, sizes = _write_layers(stage, skeleton, staging)
            on_first(lambda: visibility.require_files(staging, sizes))
            on_first(lambda: _write_metadata(stage, skeleton, staging, files))
        on_first(lambda: copy_companions(sources, staging, skeleton.is_remote_code()))
        on_first(lambda: _commit(staging, sizes))
    except CheckpointError as error:
        raise CheckpointError(f"Saving the model to {folder} failed. {error}") from error.__cause__
    finally:
        if comm.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def _write_adapter(skeleton: Any, staging: Path, state: dict[str, Any], options: dict[str, Any]) -> None:
    # With a quantizer, Transformers ignores `state_dict` and saves the placeholder weights.
    vars(skeleton).pop("hf_quantizer", None)
    skeleton.save_pretrained(staging, state_dict=skeleton.state_dict() | state, **options)


def _adapter_names(skeleton: Any, options: dict[str, Any]) -> set[str]:
    from peft import get_peft_model_state_dict

    state = skeleton.state_dict()
    chosen = [get_peft_model_state_dict(skeleton, dict(state), name, **options) for name in skeleton.peft_config]
    # Match by address, because PEFT renames the tensors. Each placeholder weight has a distinct address.
    addresses = {tensor.data_ptr() for each in chosen for tensor in each.values()}
    return {name for name, tensor in state.items() if tensor.data_ptr() in addresses}


def _write_layers(stage: PipelineStage, skeleton: Any, staging: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """Write one file per layer, so that no rank holds more than its own layers.

    Return the size of each tensor by file, and the size of each file.
    """
    grid, parameter_index, count = stage.grid, stage.parameter_index, len(stage.definition.layer_names)
    later_uses = {Key(use.layer, use.name) for entry in parameter_index.parameters for use in entry.uses[1:]}
    repeated = set(map(stage.fqn, later_uses)) - {stage.fqn(entry.key) for entry in parameter_index.parameters}
    files: dict[str, dict[str, int]] = {}
    sizes: dict[str, int] = {}
    problems: list[Exception] = []
    for index, layer in stage.layers.items() if grid.data_parallel_id == 0 else ():
        grid.comm.begin(f"save_pretrained, at layer {index}")
        state: dict[str, Tensor] = {
            name: full_tensor(value, grid) for name, value in stage.state_of(layer).items() if name not in repeated
        }
        if state and index < count and not problems and grid.get_slice_parallel_rank() == 0:
            name = f"model-{index + 1:05}-of-{count:05}.safetensors"
            try:
                stored = library.as_stored(skeleton, state)
                sizes[name] = write_tensors(staging / name, {key: Lazy.of(each) for key, each in stored.items()}).bytes
                files[name] = {key: tensor.nbytes for key, tensor in stored.items()}
            except Exception as error:  # the other tensor-parallel ranks still need this rank's collectives
                problems.append(error)

    def report() -> None:
        if problems:
            raise problems[0]

    attempt(grid.comm, report)
    for their_files, their_sizes in grid.comm.all_gather_json([files, sizes]):
        files |= their_files
        sizes |= their_sizes
    return files, sizes


def _write_metadata(stage: PipelineStage, skeleton: Any, staging: Path, files: dict[str, dict[str, int]]) -> None:
    size = sum(size for sizes in files.values() for size in sizes.values())
    weight_map = {key: name for name in sorted(files) for key in files[name]}
    (staging / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2))
    unquantized = [entry for entry in stage.parameter_index.parameters if entry.dtype.is_floating_point]
    dtype: torch.dtype = max(unquantized, key=lambda entry: (entry.dtype.itemsize > 1, entry.bytes)).dtype
    skeleton.config.dtype, skeleton.config.architectures = dtype, [type(skeleton).__name__]
    write_configs(skeleton, staging)


def _commit(staging: Path, layer_files: Collection[str]) -> None:
    """Move the staged files into the target directory.

    The old index is removed first and the new one is moved last, so a crash cannot leave a loadable mix of two
    models.
    """
    # Add the layer files by name, since a cached directory listing may omit files that other hosts wrote.
    paths = {path for path in staging.rglob("*") if path.is_file()} | {staging / name for name in layer_files}
    new = sorted(paths, key=lambda path: (path.name == INDEX, path))
    if (staging / INDEX).exists():  # a full model; an adapter may share a directory with its base model
        (staging.parent / INDEX).unlink(missing_ok=True)
        for path in staging.parent.iterdir():
            if _OLD_WEIGHTS.fullmatch(path.name):
                path.unlink()
    for path in new:
        target = staging.parent / path.relative_to(staging)
        target.parent.mkdir(exist_ok=True)
        if not (path.name == "README.md" and target.exists()):  # PEFT's blank model card
            os.replace(path, target)
