"""Save a run. Each rank writes its own files, and rank 0 then commits them all with one rename."""

import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from stagewise.checkpointer.directory import CheckpointDirectory, Visibility, checked_tag, part_name
from stagewise.checkpointer.rank_state import RankState, fingerprint
from stagewise.checkpointer.tensor_files import Lazy, write_tensors
from stagewise.checkpointer.train_state import TrainState, attempt
from stagewise.config.section import Section
from stagewise.distributed.context import DistributedContext
from stagewise.errors import CheckpointError
from stagewise.optim.buckets import bucketed
from stagewise.utils.logs import exit_with_error

_logger = logging.getLogger(__name__)
_FILE_BYTES = 2**30  # small enough for the ranks to divide verification evenly


class Options(NamedTuple):
    is_latest: bool
    without_frozen: bool
    keep: int | None
    background: bool


class Saver:
    def __init__(self, comm: DistributedContext) -> None:
        self._comm = comm
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    def save(
        self,
        run: TrainState,
        directory: Callable[[], CheckpointDirectory],
        tag: object,
        client_state: Mapping[str, Any],
        options: Options,
    ) -> None:
        comm, state = self._comm, RankState(run)
        is_latest, without_frozen, keep, background = options
        with comm.propagate_errors("save_checkpoint"):
            keep = Section({"keep": keep}).integer("keep", None, minimum=1)
        folder, name = attempt(comm, lambda: (directory(), checked_tag(tag)))
        comm.require_agreement({"the checkpoint's tag": name, "save_checkpoint's options": str(options)})
        checksums = comm.all_gather_json(attempt(comm, lambda: fingerprint(client_state, "client_state")))

        def collect() -> None:
            state.collect(without_frozen)
            folder.collect(run, without_frozen, background)
            if comm.rank == 0 or checksums[comm.rank] != checksums[0]:
                state.add("client", str(comm.rank), client_state)
            if background:
                state.tensors = {key: tensor.to("cpu", copy=True) for key, tensor in state.tensors.items()}

        attempt(comm, collect)
        job = _Save(folder, name, state, background)
        job.begin()
        if background:
            # Not a daemon, so that the process waits for the save before it exits.
            self._thread = threading.Thread(target=self._finish, args=(job, is_latest, keep), name="stagewise save")
            self._thread.start()
            callers = [each for each in (threading.main_thread(), threading.current_thread()) if not each.daemon]
            threading.Thread(target=self._wait_at_exit, args=(self._thread, callers), daemon=False).start()
        else:
            job.finish(is_latest, keep)

    def _finish(self, job: "_Save", is_latest: bool, keep: int | None) -> None:
        try:
            job.finish(is_latest, keep)
        except Exception as error:
            self._failure = error
            if self._comm.rank == 0:
                _logger.error("stagewise: %s", error)

    def wait(self) -> None:
        """Wait for the background save, if there is one, and raise its error if it failed."""
        if self._thread is None:
            return
        with self._comm.call("the wait for a save in the background"):
            self._comm.wait(SimpleNamespace(wait=self._thread.join))
            failure, self._thread, self._failure = self._failure, None, None
            if failure is not None:
                raise self._comm.mark_collective(failure) if isinstance(failure, CheckpointError) else failure

    def _wait_at_exit(self, save: threading.Thread, callers: list[threading.Thread]) -> None:
        """If the script ends without waiting for ``save``, wait in its place, and exit with code 1 on failure.

        ``atexit`` is too late: its handlers run after the save's thread is joined, which never happens if another
        rank has frozen, and they do not run in a forked `multiprocessing` child.
        """
        while self._thread is save and any(caller.is_alive() for caller in callers):
            time.sleep(0.1)
        try:
            if self._thread is save:
                self.wait()
        except Exception as error:
            exit_with_error(f"the last checkpoint was not saved: {error}")


class _Save:
    def __init__(self, folder: CheckpointDirectory, tag: str, state: RankState, background: bool) -> None:
        self._folder, self._tag, self._state = folder, tag, state
        self._name = self._target = ""  # the save's id, and the subfolder that its files are written to
        self._comm = comm = state.grid.comm
        # A background save has its own process group, since training continues at the same time.
        self._group = comm.group([range(comm.size)], "gloo", "saving") if background else None
        self._begin: Callable[[str], None] = (lambda _: None) if background else comm.begin
        self._visibility = Visibility(comm)

    def begin(self) -> None:
        own = self._step(lambda: self._folder.begin(self._tag), on_rank_0=True)
        self._name, self._target = self._comm.all_gather_json(own)[0]
        self._step(self._require_shared)

    def _require_shared(self) -> None:
        self._visibility.require_shared(self._folder.journal(self._name))
        self._visibility.require_shared(self._folder.path / self._target)

    def finish(self, is_latest: bool, keep: int | None) -> None:
        states = self._comm.all_gather_json(self._step(self._write), self._group)
        self._step(lambda: self._commit(states, is_latest), on_rank_0=True)
        attempt(self._comm, lambda: None if self._comm.rank else self._clear_old(keep), self._group)

    def _commit(self, states: list[dict[str, Any]], is_latest: bool) -> None:
        content, target = _merged(states), self._folder.path / self._target
        sizes = {name: digest["bytes"] for name, digest in content["files"].items()}
        self._visibility.require_files(
            target, sizes | {name: size for each in states for name, size in each["more"].items()}
        )
        self._folder.commit(self._tag, self._name, content, is_latest)

    def _step(self, function: Callable[[], Any], on_rank_0: bool = False) -> Any:
        try:
            return attempt(self._comm, lambda: None if on_rank_0 and self._comm.rank else function(), self._group)
        except CheckpointError as error:
            if self._comm.rank == 0:
                with contextlib.suppress(OSError):  # the next save will try again
                    self._folder.clean_up()
            self._comm.all_gather_json(None, self._group)  # barrier: an early exit could interrupt the cleanup
            text = f"Saving {self._folder.path / self._tag} failed, but the folder is still consistent. {error}"
            raise CheckpointError(text) from error.__cause__

    def _write(self) -> dict[str, Any]:
        state, files = self._state, dict[str, Any]()
        keys, sizes = list(state.tensors), [tensor.nbytes for tensor in state.tensors.values()]
        for number, indices in enumerate(bucketed([None] * len(keys), sizes, _FILE_BYTES)):
            name = part_name(self._name, self._comm.rank, number)
            self._begin(f"save_checkpoint, writing {name}")
            tensors = {keys[index]: Lazy.of(state.tensors.pop(keys[index])) for index in indices}
            files[name] = write_tensors(self._folder.path / self._target / name, tensors)._asdict()
            for key in tensors:
                state.records[key]["file"] = name
        more = self._folder.write_collected(self._folder.path / self._target, self._begin)
        return {"files": files, "tensors": state.records, "state": state.state, "more": more}

    def _clear_old(self, keep: int | None) -> None:
        try:
            if keep is not None:
                self._folder.keep_newest(keep, self._tag)
            self._folder.clean_up()
        except (OSError, CheckpointError) as error:
            _logger.warning("stagewise: the checkpoint is saved, but older files remain: %s", error)


def _merged(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    files, tensors = dict[str, Any](), dict[str, Any]()
    state: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for rank in ranks:
        files |= rank["files"]
        for key, record in rank["tensors"].items():
            piece = {"file": record.pop("file"), "spans": record.pop("spans")}
            tensors.setdefault(key, record | {"pieces": []})["pieces"].append(piece)
        for section, values in rank["state"].items():
            state[section] |= values
    return {"saved_at": time.time_ns(), "files": files, "tensors": tensors, "state": state}
