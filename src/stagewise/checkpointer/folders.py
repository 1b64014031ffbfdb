"""Write a split model as a folder of safetensors files with an index, the format that Hugging Face libraries read."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from stagewise.checkpointer.directory import Visibility
from stagewise.checkpointer.gather import full_tensor
from stagewise.checkpointer.tensor_files import Lazy, write_tensors
from stagewise.checkpointer.train_state import attempt
from stagewise.checkpointer.weight_files import STEMS, index_name
from stagewise.errors import CheckpointError
from stagewise.model.parameter_index import Key
from stagewise.model.stage import PipelineStage

State = dict[str, Tensor]


class Export:
    """One save, into a staging directory. All ranks call the same methods."""

    def __init__(self, stage: PipelineStage, folder: str | os.PathLike[str]) -> None:
        self._stage, self._comm, self._visibility = stage, stage.grid.comm, Visibility(stage.grid.comm)
        self._sizes: dict[str, int] = {}  # of the layers' files
        self._stem: str | None = None

        def start() -> str:
            Path(folder).mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=".stagewise-", dir=folder)).name

        self.staging = Path(folder, self._comm.broadcast_json(self.on_first(start)))

    def on_first(self, function: Callable[[], Any]) -> Any:
        """Call a function on rank 0. If it fails, every rank raises."""
        return attempt(self._comm, lambda: None if self._comm.rank else function())

    def write_weights(
        self, stem: str = STEMS[0], omitted: Collection[str] | None = None, convert: Callable[[State], State] = dict
    ) -> None:
        """Write one file per layer, so that no rank holds more than its own layers, and their index.

        `omitted` names the tensors to leave out. By default, a tied parameter is written under its first name only.
        """
        attempt(self._comm, lambda: self._visibility.require_shared(self.staging))
        files = self._write_layers(stem, self._later_names() if omitted is None else omitted, convert)
        self.on_first(lambda: self._visibility.require_files(self.staging, self._sizes))
        size = sum(size for sizes in files.values() for size in sizes.values())
        weight_map = {key: name for name in sorted(files) for key in files[name]}
        index = json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2)
        self.on_first(lambda: (self.staging / index_name(stem)).write_text(index))
        self._stem = stem

    def _later_names(self) -> set[str]:
        stage, parameters = self._stage, self._stage.parameter_index.parameters
        later = {stage.fqn(Key(use.layer, use.name)) for entry in parameters for use in entry.uses[1:]}
        return later - {stage.fqn(entry.key) for entry in parameters}

    def _write_layers(self, stem: str, omitted: Collection[str], convert: Callable[[State], State]) -> dict[str, Any]:
        """Return the size of each tensor, by file."""
        stage, grid, count = self._stage, self._stage.grid, len(self._stage.definition.layer_names)
        first_layer: dict[str, int] = {}  # several layers may hold a tensor under one name
        for entry in (*stage.parameter_index.parameters, *stage.parameter_index.buffers):
            for use in entry.uses:
                name = stage.fqn(Key(use.layer, use.name))
                first_layer[name] = min(use.layer, first_layer.get(name, use.layer))
        files: dict[str, dict[str, int]] = {}
        problems: list[Exception] = []
        for index, layer in stage.layers.items() if grid.data_parallel_id == 0 else ():
            grid.comm.begin(f"save_pretrained, at layer {index}")
            state: State = {}
            for name, value in stage.state_of(layer).items():
                if not isinstance(value, Tensor):
                    problems.append(TypeError(f"safetensors cannot hold {name!r}. Use save_checkpoint."))
                elif name not in omitted and first_layer.get(name, index) == index:
                    state[name] = full_tensor(value, grid)
            if state and index < count and not problems and grid.get_slice_parallel_rank() == 0:
                name = f"{stem}-{index + 1:05}-of-{count:05}.safetensors"
                try:
                    stored = {key: Lazy.of(tensor) for key, tensor in convert(state).items()}
                    self._sizes[name] = write_tensors(self.staging / name, stored).bytes
                    files[name] = {key: lazy.bytes for key, lazy in stored.items()}
                except Exception as error:  # the other tensor-parallel ranks still need this rank's collectives
                    problems.append(error)

        def report() -> None:
            if problems:
                raise problems[0]

        attempt(grid.comm, report)
        for their_files, their_sizes in grid.comm.all_gather_json([files, self._sizes]):
            files |= their_files
            self._sizes |= their_sizes
        return files

    def commit(self) -> None:
        """Move the staged files into the target directory.

        The old index is removed first and the new one is moved last, so a crash cannot leave a loadable mix of two
        models.
        """
        staging, index = self.staging, self._stem and index_name(self._stem)
        # Add the layer files by name, since a cached directory listing may omit files that other hosts wrote.
        paths = {path for path in staging.rglob("*") if path.is_file()} | {staging / name for name in self._sizes}
        if index:  # a full model; an adapter may share a directory with its base model
            old = re.compile(rf"{self._stem}(-\d+-of-\d+)?\.safetensors|adapter_(model\.safetensors|config\.json)")
            (staging.parent / index).unlink(missing_ok=True)
            for path in staging.parent.iterdir():
                if old.fullmatch(path.name):
                    path.unlink()
        for path in sorted(paths, key=lambda path: (path.name == index, path)):
            target = staging.parent / path.relative_to(staging)
            target.parent.mkdir(exist_ok=True)
            if not (path.name == "README.md" and target.exists()):  # PEFT's blank model card
                os.replace(path, target)


@contextlib.contextmanager
def exporting(stage: PipelineStage, folder: str | os.PathLike[str]) -> Iterator[Export]:
    """All ranks must enter this. New files replace the old ones only once all are complete."""
    export = Export(stage, folder)
    try:
        yield export
        export.on_first(export.commit)
    except CheckpointError as error:
        raise CheckpointError(f"Saving the model to {folder} failed. {error}") from error.__cause__
    finally:
        if stage.grid.comm.rank == 0:
            shutil.rmtree(export.staging, ignore_errors=True)
