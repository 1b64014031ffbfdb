"""Turn every way in which a job could hang into an error that names the rank at fault.

Each rank's watchdog thread reports to rank 0's, which passes news on. A rank that raises says so.
One that dies closes its line, one that freezes falls silent, and one that is stuck keeps reporting
the same count of finished actions.
"""

import contextlib
import os
import selectors
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from stagewise.distributed.heartbeat import HeartbeatSocket

_BEAT_SECONDS = 0.5
_ORPHAN_SECONDS = 3.0  # a wait that lasts this long after a rank's death will never end
_UNSEEN_WAIT_SECONDS = 15.0
_GRACE_SECONDS = 5.0  # after a failure, for a running action to end and the error to be raised


class Watchdog:
    def __init__(
        self, rank: int, names: Sequence[str], lines: list[HeartbeatSocket], sever: Callable[[], None]
    ) -> None:
        self._timeout, self._stall_timeout = 300.0, 1800.0
        # Written by the thread that trains.
        self.caller: int | None = None  # that thread, while it is inside a call that the ranks make together
        self.activity: object = ""
        self.progress = 0
        self.waiting = False

        self.failure: str | None = None
        self._rank, self._names, self._lines, self._sever = rank, names, lines, sever
        self._departure: str | None = None  # of the first rank to leave, which matters only if it is then missed
        self._died_at: float | None = None
        self._failed_at = 0.0
        self._news = threading.Event()
        self._lock = threading.RLock()
        self._reports: dict[int, dict[str, Any]] = {}
        self._heard = {line.rank: time.monotonic() for line in lines}
        self._moved = self._busy_at = time.monotonic()
        self._stall_shown = False
        self._bell, self._clapper = socket.socketpair()
        self._thread = threading.Thread(target=self._watch, name="stagewise watchdog", daemon=True)
        if lines:
            self._thread.start()

    def set_timeouts(self, silence: float, stall: float) -> None:
        self._timeout, self._stall_timeout = silence, stall

    def fail(self, text: str, source: HeartbeatSocket | None = None) -> None:
        """End the job on every rank. The first cause stands."""
        with self._lock:
            if self.failure is not None:
                return
            self.failure, self._failed_at = text, time.monotonic()
            self._tell({"failure": text}, source)
        self._news.set()
        self._sever()

    def cause(self, patience: float) -> str | None:
        """Why a link broke. The news may be a moment behind the break."""
        self._news.wait(patience)
        return self.failure or self._departure

    def stop(self) -> None:
        self._tell({"left": self._rank, "clean": not hasattr(sys, "last_value")})
        with contextlib.suppress(OSError):
            self._clapper.send(b".")
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(_GRACE_SECONDS)
        self._clapper.close()
        if not self._thread.is_alive():
            self._bell.close()

    def _tell(self, note: dict[str, Any], source: HeartbeatSocket | None = None) -> None:
        with self._lock:
            for line in self._lines:
                if line is not source and line.rank in self._heard:
                    line.say(note)

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as cleanup:
            selector.register(self._bell, selectors.EVENT_READ)
            for line in self._lines:
                selector.register(cleanup.enter_context(line.connection), selectors.EVENT_READ, line)
            beaten = time.monotonic()
            while True:
                interval = min(_BEAT_SECONDS, self._timeout / 8)
                for key, _ in selector.select(interval / 2):
                    if key.data is None:
                        return
                    if not self._listen(key.data):
                        selector.unregister(key.fileobj)
                now = time.monotonic()
                if now - beaten > self._timeout / 2:  # this process was the one that stood still
                    self._heard = dict.fromkeys(self._heard, now)
                if now - beaten >= interval:
                    beaten = now
                    self._beat(now)

    def _listen(self, line: HeartbeatSocket) -> bool:
        notes = line.hear()
        if line.rank in self._heard:
            self._heard[line.rank] = time.monotonic()
        for note in [{"left": line.rank, "clean": False}] if notes is None else notes:
            if "failure" in note:
                self.fail(str(note["failure"]), line)
            elif "left" in note and line.rank in self._heard:
                self._note_departure(note, line)
            elif "stalled" in note:
                self._show_stack(note["stalled"])
            elif "progress" in note:
                self._note_report(line.rank, note)
        return notes is not None

    def _note_departure(self, note: dict[str, Any], line: HeartbeatSocket) -> None:
        rank, clean = note["left"], note["clean"]
        self._heard.pop(rank, None)
        self._reports.pop(rank, None)
        self._tell(note, line)
        if not clean and self._died_at is None:
            self._died_at = time.monotonic()
            self._departure = f"{self._names[rank]} died: it crashed or was killed. Its own log may say why."
        elif self._departure is None:
            self._departure = (
                f"{self._names[rank]} has exited while other ranks still need it. Every rank must make the same "
                "calls, equally often."
            )
        self._news.set()

    def _note_report(self, rank: int, report: dict[str, Any]) -> None:
        if self._reports.get(rank, {}).get("progress") != report["progress"]:
            self._moved, self._stall_shown = time.monotonic(), False
        self._reports[rank] = report

    def _beat(self, now: float) -> None:
        in_call = self.caller is not None
        if self.failure is not None:
            if in_call and now - self._failed_at > _GRACE_SECONDS:
                # No exception can reach a thread that is stuck in a kernel or a loader.
                print(f"stagewise: {self._names[self._rank]} stops: {self.failure}", file=sys.stderr, flush=True)
                os._exit(1)
            return
        doing = str(self.activity) if in_call else None
        report = {"progress": self.progress, "doing": doing, "waiting": self.waiting}
        self._note_report(self._rank, report)
        self._tell(report)
        if not self.waiting:
            self._busy_at = now
        if self._died_at is not None and self._is_orphaned(now - max(self._died_at, self._moved), now):
            self.fail(str(self._departure))
        elif not any(other["doing"] for other in self._reports.values()):
            self._moved = now
        elif silent := [rank for rank, heard in self._heard.items() if now - heard > self._timeout]:
            self.fail(
                f"{self._names[silent[0]]} has shown no sign of life for {self._timeout:g} s (pipeline.timeout): "
                "it is frozen, or its host cannot be reached."
            )
        elif self._rank == 0 and all(now - heard < self._timeout / 2 for heard in self._heard.values()):
            self._check_for_stall(now - self._moved)

    def _is_orphaned(self, still_seconds: float, now: float) -> bool:
        """A rank that waits for NCCL blocks in some later call, and so does not know that it waits."""
        is_waiting = min(still_seconds, now - self._busy_at) > _ORPHAN_SECONDS
        return is_waiting or (self.caller is not None and still_seconds > min(self._timeout, _UNSEEN_WAIT_SECONDS))

    def _check_for_stall(self, seconds: float) -> None:
        if seconds > min(self._timeout, self._stall_timeout) and not self._stall_shown:
            self._stall_shown = True
            self._tell({"stalled": seconds})
            self._show_stack(seconds)
        if seconds > self._stall_timeout:
            reports = sorted(self._reports.items())
            culprits = [(rank, report) for rank, report in reports if not report["waiting"]] or reports
            stuck = "; ".join(f"{self._names[rank]} is {_describe(report['doing'])}" for rank, report in culprits[:8])
            self.fail(
                f"No rank has finished an action for {self._stall_timeout:g} s (pipeline.stall_timeout): {stuck}."
            )

    def _show_stack(self, seconds: float) -> None:
        caller = self.caller
        frame = sys._current_frames().get(caller or threading.main_thread().ident or 0)
        doing = _describe(None if caller is None else str(self.activity))
        print(
            f"stagewise: no rank has finished an action for {seconds:.0f} s. {self._names[self._rank]} is {doing}:\n"
            + "".join(traceback.format_stack(frame) if frame else []),
            file=sys.stderr,
            flush=True,
        )


def _describe(doing: str | None) -> str:
    return f"in {doing}" if doing else "in the script's own code"
