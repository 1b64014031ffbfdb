"""A directory of checkpoint tags, updated so that a crash at any moment leaves one complete step to load.

Each save writes files with new names, which are ignored until the manifest that lists them is renamed into place.
Only then is `latest` updated, and only then are old files removed. A journal file names each tag that is being
changed, so that the next save can find leftover files.
"""

import contextlib
import errno
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stagewise.checkpointer import manifest
from stagewise.checkpointer.manifest import Checkpoint
from stagewise.distributed.context import DistributedContext
from stagewise.distributed.init import network_identity
from stagewise.errors import CheckpointError
from stagewise.utils.text import decode_text

LATEST = "latest"
_JOURNAL = ".saving-"
OWN_FILE = re.compile(r"(part|draft)-([0-9a-f]{12})(-\d+-\d+\.safetensors)?")
_MAX_TAG_BYTES = 255
_VISIBLE_SECONDS = 90.0  # by default, an NFS client caches a file's size, or its absence, for up to 60 s


def checked_tag(tag: object) -> str:
    name = str(tag)
    is_name = name == name.strip() and name.isprintable() and not set(name) & {"/", "\\"}
    is_reserved = name.startswith((".", "# ")) or name.lower() == LATEST
    if is_reserved or not (is_name and 0 < len(name.encode()) <= _MAX_TAG_BYTES):
        raise CheckpointError(
            f"The tag {name[:80]!r} is not a valid folder name. Use a plain name such as 'step100', with no "
            f"slash and no leading dot, other than {LATEST!r}."
        )
    return name


def part_name(save: str, writer: int, number: int) -> str:
    return f"part-{save}-{writer}-{number}.safetensors"


class Visibility:
    """Waits until this host sees files that another host has written. All ranks must construct it together."""

    def __init__(self, comm: DistributedContext) -> None:
        hosts = comm.all_gather_json(f"{socket.gethostname()} {network_identity()}")
        self.spans_hosts = len(set(hosts)) > 1
        self.is_first_on_host = hosts.index(hosts[comm.rank]) == comm.rank

    def wait(self, folder: Path, is_visible: Callable[[], bool]) -> bool:
        """Return whether ``is_visible`` became true in time. Ranks on one host share caches, so they do not wait."""
        deadline = time.monotonic() + (_VISIBLE_SECONDS if self.spans_hosts else 0.0)
        while not is_visible():
            refresh(folder)
            if is_visible():
                break
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.25)
        return True

    def require_shared(self, path: Path) -> None:
        """Raise unless this rank sees ``path``, which rank 0 has just created."""
        if not self.wait(path.parent, path.exists):
            raise CheckpointError(
                f"{path.parent} is not the folder that rank 0 writes to. Give all ranks the same folder, on a "
                "file system that their hosts share."
            )

    def require_files(self, folder: Path, sizes: Mapping[str, int]) -> None:
        """Raise unless the files that other ranks have written and closed are visible with these sizes."""
        pending = dict(sizes)

        def are_complete() -> bool:
            for name in [name for name, size in pending.items() if size_of(folder / name) == size]:
                del pending[name]
            return not pending

        if not self.wait(folder, are_complete):
            raise CheckpointError(f"{folder / next(iter(pending))} is missing, or has the wrong size.")


def refresh(folder: Path) -> None:
    """Open each directory on the path, since any may be new. This makes an NFS client revalidate its cached names."""
    for each in (*reversed(folder.parents), folder):
        with contextlib.suppress(OSError), os.scandir(each) as entries:
            next(entries, None)


def size_of(path: Path) -> int | None:
    """Return the file's size, or None if it is missing. On NFS, `stat` may be cached, but `open` is not."""
    try:
        with open(path, "rb") as file:
            return os.fstat(file.fileno()).st_size
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return None


class CheckpointDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()  # the script may change its directory during a save

    def latest(self) -> str | None:
        path = self.path / LATEST
        try:
            with open(path, "rb") as file:
                lines = [line.strip() for line in decode_text(file.read(4096)).splitlines()]
            (tag,) = (line for line in lines if line and not line.startswith("# "))
            return tag if tag == "." else checked_tag(tag)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from None
        except (ValueError, CheckpointError):
            raise CheckpointError(f"{path} is damaged: it must contain the name of one tag.") from None

    def tags(self) -> list[str]:
        """Return the tags that have a valid manifest, newest first."""
        times = {}
        for path in self.path.glob(f"*/{manifest.NAME}"):
            with contextlib.suppress(CheckpointError):
                times[path.parent.name] = Checkpoint(path.parent).content["saved_at"]
        return sorted(times, key=times.__getitem__, reverse=True)

    def journal(self, save: str) -> Path:
        return self.path / f"{_JOURNAL}{save}"

    def collect(self, run: Any, without_frozen: bool, copies: bool) -> None:
        """On each rank, note what a subclass saves beside the checkpoint. With `copies`, training will continue."""

    def write_collected(self, folder: Path, begin: Callable[[str], None]) -> dict[str, int]:
        """Write that, and return the size of each file by its path within `folder`."""
        return {}

    def begin(self, tag: str) -> tuple[str, str]:
        """Return a unique id for the new save, and the subfolder that is ready for its files."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.clean_up()
        save = self._write_journal(tag)
        target = self._prepare(tag)
        sync_folder(self.path)
        return save, target

    def _prepare(self, tag: str) -> str:
        if (self.path / tag / manifest.NAME).exists() and any((self.path / tag).glob("layer_*-model_states.pt")):
            raise CheckpointError(
                "The tag has layer files from 'stagewise deepspeed', which would stay at the old step. Delete them, or "
                "use another tag."
            )
        (self.path / tag).mkdir(exist_ok=True)
        return tag

    def commit(self, tag: str, save: str, content: dict[str, Any], is_latest: bool) -> None:
        self._publish(tag, save, manifest.manifest_text(content))
        if is_latest:
            _replace(self.path / LATEST, tag.encode(), save)

    def _publish(self, tag: str, save: str, text: bytes) -> None:
        sync_folder(self.path / tag)
        _replace(self.path / tag / manifest.NAME, text, save)

    def _withdraw(self, tag: str) -> None:
        (self.path / tag / manifest.NAME).unlink()

    def keep_newest(self, count: int, newest: str) -> None:
        """Remove all but the newest ``count`` tags. Symbolic links, their targets and the `latest` tag are kept."""
        links = [path for path in self.path.iterdir() if path.is_symlink()]
        named = {os.path.realpath(path) for path in (*links, self.path / (self.latest() or newest))}
        for tag in [tag for tag in self.tags() if tag != newest and self.path / tag not in links][count - 1 :]:
            if os.path.realpath(self.path / tag) not in named:
                self._write_journal(tag, is_removal=True)
                self._withdraw(tag)

    def _write_journal(self, tag: str, is_removal: bool = False) -> str:
        save = secrets.token_hex(6)
        write_synced(self.journal(save), f"{'remove' if is_removal else 'save'} {tag}".encode())
        return save

    def clean_up(self) -> None:
        """Remove the files that journaled changes have made obsolete or left incomplete."""
        for journal in self.path.glob(f"{_JOURNAL}*"):
            save = journal.name.removeprefix(_JOURNAL)
            action, _, tag = journal.read_text(encoding="utf-8", errors="replace").partition(" ")
            with contextlib.suppress(CheckpointError):  # a truncated journal means that nothing was changed yet
                self._clean_up_tag(self.path / checked_tag(tag), save, action == "remove")
            (self.path / f"draft-{save}").unlink(missing_ok=True)
            journal.unlink()

    def _clean_up_tag(self, folder: Path, save: str, is_removal: bool) -> None:
        own = {path: found[2] for path in folder.glob("*") if (found := OWN_FILE.fullmatch(path.name))}
        try:
            listed = Checkpoint(folder).files()
            unused = [path for path in own if path.name not in listed]
        except CheckpointError:
            if (folder / manifest.NAME).exists():  # the manifest may be only temporarily unreadable
                return
            unused = [path for path, owner in own.items() if is_removal or owner == save]
        for path in unused:
            path.unlink()
        if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
            folder.rmdir()


def _replace(path: Path, data: bytes, save: str) -> None:
    draft = path.with_name(f"draft-{save}")
    write_synced(draft, data)
    os.replace(draft, path)
    sync_folder(path.parent)


def write_synced(path: Path, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Flush the folder's entries to disk. Some network file systems always do so, and reject the call."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
