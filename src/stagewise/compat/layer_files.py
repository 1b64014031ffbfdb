"""Write DeepSpeed's layer files beside a checkpoint, so that a project's converters can read it.

Their names are fixed, so unlike the checkpoint's own files they cannot wait under new names for the manifest. A new tag
is therefore written elsewhere and renamed. In an existing tag, each name briefly becomes a symbolic link through one
common link, first to the old files. Replacing that link switches the manifest and all layer files at once.
"""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.checkpointer import manifest
from stagewise.checkpointer.deepspeed import files
from stagewise.checkpointer.directory import OWN_FILE, CheckpointDirectory, sync_folder, write_synced
from stagewise.checkpointer.train_state import TrainState
from stagewise.distributed.shards import local
from stagewise.errors import CheckpointError
from stagewise.model.parameter_index import Key
from stagewise.utils.tree import map_tensors

SWITCHED_OFF = "STAGEWISE_NO_LAYER_FILES"  # the variable through which the launcher's option reaches the ranks
_DRAFTS, _NEW, _OLD, _CURRENT, _LINK = ".drafts", ".new", ".old", ".current", ".link"
# What a save replaces. DeepSpeed's optimizer files would belong to another step than the new layers.
_REPLACED = re.compile(rf"{files.LAYER.pattern}|{manifest.NAME}|(\w+_)?mp_rank_\d+_(model|optim)_states\.pt")


class LayerFileDirectory(CheckpointDirectory):
    def collect(self, run: TrainState, without_frozen: bool, copies: bool) -> None:
        stage, grid = run.stage, run.stage.grid
        self._states: dict[str, Any] = {}
        self._is_in_place = copies  # the script may write into the tag's folder during a background save
        if os.environ.get(SWITCHED_OFF) or grid.data_parallel_id:
            return
        for layer in stage.layers.values():
            if isinstance(layer.function, nn.Module) and layer is not stage.loss:
                prefix, name = (
                    stage.fqn(Key(layer.index, "")),
                    files.layer_file(layer.index, grid.topology().get_rank_repr(grid.global_rank)),
                )
                state = {
                    key.removeprefix(prefix): value
                    for key, value in stage.state_of(layer).items()
                    if not (without_frozen and _is_frozen(value))
                }
                self._states[name] = _on_host(state) if copies else state
        if grid.global_rank == 0:
            self._states[files.stage_file(0)] = files.stage_record(run.progress.steps, run.progress.samples)

    def write_collected(self, folder: Path, begin: Callable[[str], None]) -> dict[str, int]:
        sizes = {}
        while self._states:
            name, state = self._states.popitem()
            begin(f"save_checkpoint, writing {name}")
            with open(folder / _NEW / name, "wb") as file:
                torch.save(_on_host(state), file)
                file.flush()
                os.fsync(file.fileno())
                sizes[f"{_NEW}/{name}"] = file.tell()
        return sizes

    def _prepare(self, tag: str) -> str:
        self._target = tag if self._is_in_place or (self.path / tag).exists() else f"{_DRAFTS}/{tag}"
        _settle(self.path / self._target)
        (self.path / self._target / _NEW).mkdir(parents=True)
        return self._target

    def _publish(self, tag: str, save: str, text: bytes) -> None:
        folder = self.path / self._target
        write_synced(folder / _NEW / manifest.NAME, text)
        if self._target == tag and {*_replaced_in(folder), *os.listdir(folder / _NEW)} != {manifest.NAME}:
            _switch(folder)
            return
        sync_folder(folder)
        for path in (folder / _NEW).iterdir():
            path.replace(folder / path.name)
        (folder / _NEW).rmdir()
        sync_folder(folder)
        if self._target != tag:
            folder.rename(self.path / tag)
            sync_folder(self.path)

    def _withdraw(self, tag: str) -> None:
        folder = self.path / tag
        if all(_REPLACED.fullmatch(name) or OWN_FILE.fullmatch(name) for name in os.listdir(folder)):
            (self.path / _DRAFTS).mkdir(exist_ok=True)
            folder.rename(self.path / _DRAFTS / tag)
        elif _replaced_in(folder) == [manifest.NAME]:
            super()._withdraw(tag)
        else:  # the script's own files stay
            (folder / _NEW).mkdir()
            _switch(folder)

    def clean_up(self) -> None:
        shutil.rmtree(self.path / _DRAFTS, ignore_errors=True)
        super().clean_up()

    def _clean_up_tag(self, folder: Path, save: str, is_removal: bool) -> None:
        _settle(folder)
        super()._clean_up_tag(folder, save, is_removal)


def _is_frozen(value: Any) -> bool:
    return isinstance(value, nn.Parameter) and not value.requires_grad


def _on_host(state: dict[str, Any]) -> dict[str, Any]:
    """Copy, since `torch.save` would write all of the memory that a view is part of."""

    def copied(tensor: Tensor) -> Tensor:
        return local(tensor).to("cpu", copy=True)

    return map_tensors(copied, state)


def _replaced_in(folder: Path) -> list[str]:
    return sorted(filter(_REPLACED.fullmatch, os.listdir(folder)))


def _switch(folder: Path) -> None:
    """Replace the tag's files by those in its subfolder of new ones, at one moment."""
    old = _replaced_in(folder)
    try:
        (folder / _OLD).mkdir()
        for name in old:
            os.link((folder / name).resolve(), folder / _OLD / name)
        _point(folder / _CURRENT, _OLD)
    except OSError as error:
        raise CheckpointError(
            f"Replacing the layer files in {folder} needs links, and failed: {error.strerror}. Save under a new tag, "
            "or pass 'stagewise deepspeed --no_layer_files'."
        ) from None
    for each in (folder / _OLD, folder / _NEW, folder):
        sync_folder(each)
    for name in sorted({*old, *os.listdir(folder / _NEW)}):
        _point(folder / name, f"{_CURRENT}/{name}")
    sync_folder(folder)
    _point(folder / _CURRENT, _NEW)
    sync_folder(folder)
    _settle(folder)


def _point(path: Path, target: str) -> None:
    (draft := path.with_name(_LINK)).symlink_to(target)
    draft.replace(path)


def _settle(folder: Path) -> None:
    """Turn the links into the files that they lead to, after a switch that ended or was interrupted."""
    for path in (folder / name for name in (_replaced_in(folder) if folder.is_dir() else ())):
        if path.is_symlink() and os.readlink(path) == f"{_CURRENT}/{path.name}":
            path.resolve().replace(path) if path.exists() else path.unlink()
    if (folder / _CURRENT).is_symlink():
        sync_folder(folder)
    for name in (_CURRENT, _LINK):
        (folder / name).unlink(missing_ok=True)
    for name in (_OLD, _NEW):
        shutil.rmtree(folder / name, ignore_errors=True)
