"""Find the requested checkpoint, and verify all its files before any state is changed."""

import contextlib
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stagewise.checkpointer import manifest
from stagewise.checkpointer.deepspeed.files import is_deepspeed
from stagewise.checkpointer.directory import LATEST, CheckpointDirectory, Visibility, checked_tag, refresh, size_of
from stagewise.checkpointer.manifest import Checkpoint
from stagewise.checkpointer.train_state import attempt
from stagewise.distributed.context import DistributedContext
from stagewise.errors import CheckpointError
from stagewise.optim.owners import balance


def find_tag(folder: CheckpointDirectory, tag: object) -> str | None:
    """Return the tag's folder relative to ``folder`` ("." if that is itself a tag), or None if nothing is saved."""
    refresh(folder.path)  # otherwise a cached absence of `latest` would restart the run
    if tag is not None and tag != LATEST:
        return checked_tag(tag)
    return folder.latest() or ("." if (folder.path / manifest.NAME).exists() or is_deepspeed(folder.path) else None)


def open_locally(folder: CheckpointDirectory, tag: object) -> Checkpoint:
    def verified(path: Path) -> Checkpoint:
        if _is_deepspeed_only(path):
            raise CheckpointError(f"{path} is a DeepSpeed checkpoint. Load it into an engine and save it again.")
        checkpoint = Checkpoint(path)
        for name in checkpoint.files():
            checkpoint.verify(name)
        return checkpoint

    found = None
    try:
        if (found := find_tag(folder, tag)) is None:
            raise CheckpointError(f"{folder.path} holds no checkpoint: it has no file {LATEST!r} or {manifest.NAME!r}.")
        return verified(folder.path / found)
    except CheckpointError as error:
        others = [each for each in folder.tags() if each != found]
        raise _suggest_intact_tag(error, others, lambda each: verified(folder.path / each)) from None


def open_on_all_ranks(comm: DistributedContext, folder: CheckpointDirectory, tag: object) -> Checkpoint | Path | None:
    """Open a checkpoint on all ranks, which divide the verification. For a DeepSpeed checkpoint, return its path."""
    found = None
    try:
        found = comm.broadcast_json(attempt(comm, lambda: None if comm.rank else find_tag(folder, tag)))
        if found is None:
            if comm.rank == 0:
                _report_nothing_loaded(folder)
            return None
        _await_checkpoint(comm, path := folder.path / found)
        return path if all(comm.all_gather_json(_is_deepspeed_only(path))) else _verified(comm, folder, found)
    except CheckpointError as error:
        others = comm.broadcast_json(None if comm.rank else [each for each in folder.tags() if each != found])
        raise _suggest_intact_tag(error, others, lambda each: _verified(comm, folder, each)) from None


def _await_checkpoint(comm: DistributedContext, path: Path) -> None:
    """Wait until the other hosts see what rank 0 sees. Verification reports any difference that remains."""
    visibility = Visibility(comm)
    if not visibility.spans_hosts:
        return

    def view() -> list[int | None] | None:
        try:
            checkpoint = Checkpoint(path)
            return [checkpoint.content["saved_at"], *(size_of(path / name) for name in checkpoint.files())]
        except (CheckpointError, OSError):
            return None

    if visibility.is_first_on_host:
        refresh(path)
    wanted = comm.broadcast_json(None if comm.rank else view())
    if wanted is not None and comm.rank and visibility.is_first_on_host:
        visibility.wait(path, lambda: view() == wanted)
    comm.all_gather_json(None)  # barrier: a host's other ranks must not read earlier


def _report_nothing_loaded(folder: CheckpointDirectory) -> None:
    if tags := folder.tags() or [path.name for path in sorted(folder.path.glob("*/")) if is_deepspeed(path)]:
        warnings.warn(f"Nothing is loaded: {folder.path} has no file {LATEST!r}. Pass tag={tags[0]!r}.", stacklevel=5)
    else:
        logging.getLogger(__name__).info("stagewise: %s holds no checkpoint, so nothing is loaded.", folder.path)


def _is_deepspeed_only(path: Path) -> bool:
    return is_deepspeed(path) and not (path / manifest.NAME).exists()


def _verified(comm: DistributedContext, folder: CheckpointDirectory, tag: str) -> Checkpoint:
    path = folder.path / tag
    seen = comm.all_gather_json(path.is_dir())
    if not any(seen):
        raise CheckpointError(f"{path} is missing: the requested tag, or the one named in {LATEST!r}, does not exist.")
    checkpoint = attempt(comm, lambda: Checkpoint(path) if seen[comm.rank] else None)
    times = comm.all_gather_json(checkpoint and checkpoint.content["saved_at"])
    if checkpoint is None or len(set(times)) > 1:
        other = next(rank for rank, time in enumerate(times) if time != times[0])
        raise CheckpointError(
            f"{comm.names[other]} does not see the checkpoint that rank 0 sees. Give all ranks the same folder, on a "
            "file system that their hosts share."
        )
    files = checkpoint.files()

    def verify() -> None:
        for name, rank in zip(files, balance([digest.bytes for digest in files.values()], comm.size), strict=True):
            if rank == comm.rank:
                comm.begin(f"load_checkpoint, checking {name}")
                checkpoint.verify(name)

    attempt(comm, verify)
    return checkpoint


def _suggest_intact_tag(error: CheckpointError, tags: list[str], verify: Callable[[str], Any]) -> CheckpointError:
    for tag in tags:
        with contextlib.suppress(CheckpointError):
            verify(tag)
            return CheckpointError(f"{error} The newest intact tag is {tag!r}.")
    return CheckpointError(f"{error} The folder has no other intact tag.")
