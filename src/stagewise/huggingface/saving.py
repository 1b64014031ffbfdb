"""Write what Transformers or PEFT loads."""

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
from stagewise.checkpointer.gather import whole_tensor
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
    """Called by all ranks. The files are made beside the old ones, and take their place once all are complete."""
    comm, is_adapter = stage.grid.comm, hasattr(skeleton, "peft_config")
    if not is_adapter and not library.is_saved_as_state_dict(skeleton):
        text = (
            "This model's quantized weights cannot be saved layer by layer. Train an adapter, or use save_checkpoint."
        )
        raise comm.mark_collective(ConfigError(text))

    def on_first(function: Callable[[], Any]) -> Any:
        return attempt(comm, lambda: None if comm.rank else function())

    def start() -> str:
        Path(folder).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".stagewise-", dir=folder)).name

    visibility = Visibility(comm)
    draft = Path(folder, comm.broadcast_json(on_first(start)))
    sizes: dict[str, int] = {}
    try:
        if is_adapter:
            options = {"save_embedding_layers": True} if REPLACES_EMBEDDINGS in vars(skeleton) else {}
            state = gather(_adapters_names(skeleton, options))
            on_first(lambda: _write_adapter(skeleton, draft, state or {}, options))
        else:
            attempt(comm, lambda: visibility.require_shared(draft))
            files, sizes = _write_layers(stage, skeleton, draft)
            on_first(lambda: visibility.require_files(draft, sizes))
            on_first(lambda: _write_description(stage, skeleton, draft, files))
        on_first(lambda: copy_companions(sources, draft, skeleton.is_remote_code()))
        on_first(lambda: _move_in(draft, sizes))
    except CheckpointError as error:
        raise CheckpointError(f"Saving the model to {folder} failed. {error}") from error.__cause__
    finally:
        if comm.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)


def _write_adapter(skeleton: Any, draft: Path, state: dict[str, Any], options: dict[str, Any]) -> None:
    vars(skeleton).pop("hf_quantizer", None)  # with one, Transformers ignores `state_dict` and saves hollow weights
    skeleton.save_pretrained(draft, state_dict=skeleton.state_dict() | state, **options)


def _adapters_names(skeleton: Any, options: dict[str, Any]) -> set[str]:
    from peft import get_peft_model_state_dict

    state = skeleton.state_dict()
    chosen = [get_peft_model_state_dict(skeleton, dict(state), name, **options) for name in skeleton.peft_config]
    # By address, since PEFT renames them. Each hollow weight has its own.
    addresses = {tensor.data_ptr() for each in chosen for tensor in each.values()}
    return {name for name, tensor in state.items() if tensor.data_ptr() in addresses}


def _write_layers(stage: PipelineStage, skeleton: Any, draft: Path) -> tuple[dict[str, dict[str, int]], dict[str, int]]:
    """One file for each layer, so no rank holds more than its own. Return each file's tensors' sizes, and its own."""
    grid, parameter_index, count = stage.grid, stage.parameter_index, len(stage.definition.layer_names)
    later_uses = {Key(use.layer, use.name) for entry in parameter_index.parameters for use in entry.uses[1:]}
    repeated = set(map(stage.fqn, later_uses)) - {stage.fqn(entry.key) for entry in parameter_index.parameters}
    files: dict[str, dict[str, int]] = {}
    sizes: dict[str, int] = {}
    problems: list[Exception] = []
    for index, layer in stage.layers.items() if grid.data_parallel_id == 0 else ():
        grid.comm.begin(f"save_pretrained, at layer {index}")
        state: dict[str, Tensor] = {
            name: whole_tensor(value, grid) for name, value in stage.state_of(layer).items() if name not in repeated
        }
        if state and index < count and not problems and grid.get_slice_parallel_rank() == 0:
            name = f"model-{index + 1:05}-of-{count:05}.safetensors"
            try:
                stored = library.as_stored(skeleton, state)
                sizes[name] = write_tensors(draft / name, {key: Lazy.of(each) for key, each in stored.items()}).bytes
                files[name] = {key: tensor.nbytes for key, tensor in stored.items()}
            except Exception as error:  # the other shards' ranks still need this one
                problems.append(error)

    def report() -> None:
        if problems:
            raise problems[0]

    attempt(grid.comm, report)
    for their_files, their_sizes in grid.comm.all_gather_json([files, sizes]):
        files |= their_files
        sizes |= their_sizes
    return files, sizes


def _write_description(stage: PipelineStage, skeleton: Any, draft: Path, files: dict[str, dict[str, int]]) -> None:
    size = sum(size for sizes in files.values() for size in sizes.values())
    places = {key: name for name in sorted(files) for key in files[name]}
    (draft / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2))
    unquantized = [entry for entry in stage.parameter_index.parameters if entry.dtype.is_floating_point]
    dtype: torch.dtype = max(unquantized, key=lambda entry: (entry.dtype.itemsize > 1, entry.bytes)).dtype
    skeleton.config.dtype, skeleton.config.architectures = dtype, [type(skeleton).__name__]
    write_configs(skeleton, draft)


def _move_in(draft: Path, layer_files: Collection[str]) -> None:
    """The index goes first and comes last, so a crash leaves nothing that loads as a mixture of two models."""
    # By name too, since a cached listing may lack the files that other hosts wrote.
    paths = {path for path in draft.rglob("*") if path.is_file()} | {draft / name for name in layer_files}
    new = sorted(paths, key=lambda path: (path.name == INDEX, path))
    if (draft / INDEX).exists():  # whereas an adapter may lie beside its model
        (draft.parent / INDEX).unlink(missing_ok=True)
        for path in draft.parent.iterdir():
            if _OLD_WEIGHTS.fullmatch(path.name):
                path.unlink()
    for path in new:
        target = draft.parent / path.relative_to(draft)
        target.parent.mkdir(exist_ok=True)
        if not (path.name == "README.md" and target.exists()):  # PEFT's blank model card
            os.replace(path, target)
