"""Find the checkpoint that is asked for, and check every byte of it before anything is changed."""

import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stagewise.cluster.cluster import Cluster
from stagewise.errors import CheckpointError
from stagewise.storage import manifest
from stagewise.storage.deepspeed.files import is_deepspeeds
from stagewise.storage.folder import LATEST, Folder, Visibility, checked_tag, refresh, size_of
from stagewise.storage.manifest import Checkpoint
from stagewise.storage.run import attempt
from stagewise.update.owners import deal


def find_tag(folder: Folder, tag: object) -> str | None:
    """The tag's folder, relative to `folder`, which may be a tag's own. None if nothing was ever saved there."""
    refresh(folder.path)  # or a cached absence of `latest` would start the run anew
    if tag is not None and tag != LATEST:
        return checked_tag(tag)
    return folder.latest() or ("." if (folder.path / manifest.NAME).exists() or is_deepspeeds(folder.path) else None)


def open_alone(folder: Folder, tag: object) -> Checkpoint:
    def verified(path: Path) -> Checkpoint:
        if _is_foreign(path):
            raise CheckpointError(f"{path} is DeepSpeed's. Load it into an engine and save it again.")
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
        raise _with_advice(
            error, [each for each in folder.tags() if each != found], lambda each: verified(folder.path / each)
        ) from None


def open_together(cluster: Cluster, folder: Folder, tag: object) -> Checkpoint | Path | None:
    """Called by all ranks, which share out the checking. A checkpoint of DeepSpeed's is only found."""
    found = None
    try:
        found = cluster.share(attempt(cluster, lambda: None if cluster.rank else find_tag(folder, tag)))
        if found is None and cluster.rank == 0:
            _say_nothing_is_loaded(folder)
        if found is not None:
            _await_checkpoint(cluster, folder.path / found)
        if found is not None and all(cluster.exchange(_is_foreign(folder.path / found))):
            return folder.path / found
        return None if found is None else _verified(cluster, folder, found)
    except CheckpointError as error:
        others = cluster.share(None if cluster.rank else [each for each in folder.tags() if each != found])
        raise _with_advice(error, others, lambda each: _verified(cluster, folder, each)) from None


def _await_checkpoint(cluster: Cluster, path: Path) -> None:
    """Give the other hosts time to see what rank 0 sees. What still differs then is reported by the checks."""
    visibility = Visibility(cluster)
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
    wanted = cluster.share(None if cluster.rank else view())
    if wanted is not None and cluster.rank and visibility.is_first_on_host:
        visibility.wait(path, lambda: view() == wanted)
    cluster.exchange(None)  # a host's other ranks must not look before that


def _say_nothing_is_loaded(folder: Folder) -> None:
    if tags := folder.tags() or [path.name for path in sorted(folder.path.glob("*/")) if is_deepspeeds(path)]:
        warnings.warn(f"Nothing is loaded: {folder.path} has no file {LATEST!r}. Pass tag={tags[0]!r}.", stacklevel=5)
    else:
        print(f"stagewise: {folder.path} holds no checkpoint, so nothing is loaded.", flush=True)


def _is_foreign(path: Path) -> bool:
    return is_deepspeeds(path) and not (path / manifest.NAME).exists()


def _verified(cluster: Cluster, folder: Folder, tag: str) -> Checkpoint:
    path = folder.path / tag
    seen = cluster.exchange(path.is_dir())
    if not any(seen):
        raise CheckpointError(f"{path} is missing: the tag that was asked for, or that {LATEST!r} names, is not there.")
    checkpoint = attempt(cluster, lambda: Checkpoint(path) if seen[cluster.rank] else None)
    times = cluster.exchange(checkpoint and checkpoint.content["saved_at"])
    if checkpoint is None or len(set(times)) > 1:
        odd = next(rank for rank, time in enumerate(times) if time != times[0])
        raise CheckpointError(
            f"{cluster.names[odd]} does not see the checkpoint that rank 0 sees. Give all ranks the same folder, on a "
            "file system that their hosts share."
        )
    files = checkpoint.files()

    def verify() -> None:
        for name, rank in zip(files, deal([digest.bytes for digest in files.values()], cluster.size), strict=True):
            if rank == cluster.rank:
                cluster.begin(f"load_checkpoint, checking {name}")
                checkpoint.verify(name)

    attempt(cluster, verify)
    return checkpoint


def _with_advice(error: CheckpointError, tags: list[str], verify: Callable[[str], Any]) -> CheckpointError:
    for tag in tags:
        with contextlib.suppress(CheckpointError):
            verify(tag)
            return CheckpointError(f"{error} The newest intact tag is {tag!r}.")
    return CheckpointError(f"{error} The folder has no other intact tag.")
