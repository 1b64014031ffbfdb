"""Turn every kind of hang into an error that names the rank at fault.

Each rank's watchdog thread reports to rank 0's, which relays failures to the others. The watchdog detects exceptions
(reported by the rank itself), crashes (a closed connection), frozen ranks (missed heartbeats) and stalls (heartbeats
whose count of finished actions does not change).
"""

import contextlib
import logging
import selectors
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from stagewise.distributed.heartbeat import HeartbeatSocket
from stagewise.utils.logs import exit_with_error

logger = logging.getLogger(__name__)
_HEARTBEAT_SECONDS = 0.5
_ORPHAN_SECONDS = 3.0  # a wait that lasts this long after a rank has died will never end
_UNSEEN_WAIT_SECONDS = 15.0
_GRACE_SECONDS = 5.0  # after a failure, for a running action to end and the error to be raised


class Watchdog:
    def __init__(self, rank: int, names: list[str], peers: list[HeartbeatSocket], abort: Callable[[], None]) -> None:
        self._timeout, self._stall_timeout = 300.0, 1800.0
        # Written by the training thread.
        self.caller: int | None = None  # the id of that thread, while it is inside a collective call
        self.activity: object = ""
        self.progress = 0
        self.waiting = False

        self.failure: str | None = None
        self._rank, self._names, self._peers, self._abort = rank, names, peers, abort
        self._exit_reason: str | None = None  # of the first rank to exit; reported only if that rank is needed
        self._died_at: float | None = None
        self._failed_at = 0.0
        self._notified = threading.Event()
        self._lock = threading.RLock()
        self._reports: dict[int, dict[str, Any]] = {}
        self._last_seen = {peer.rank: time.monotonic() for peer in peers}
        self._progress_at = self._busy_at = time.monotonic()
        self._stall_shown = False
        self._stop_reader, self._stop_writer = socket.socketpair()
        self._thread = threading.Thread(target=self._watch, name="stagewise watchdog", daemon=True)
        if peers:
            self._thread.start()

    def set_timeouts(self, silence: float, stall: float) -> None:
        self._timeout, self._stall_timeout = silence, stall

    def fail(self, text: str, source: HeartbeatSocket | None = None) -> None:
        """End the job on every rank. Only the first cause is reported."""
        with self._lock:
            if self.failure is not None:
                return
            self.failure, self._failed_at = text, time.monotonic()
            self._broadcast({"failure": text}, source)
        self._notified.set()
        self._abort()

    def cause(self, timeout: float) -> str | None:
        """Return why a connection broke. Wait up to `timeout` seconds, since the report may arrive after the break."""
        self._notified.wait(timeout)
        return self.failure or self._exit_reason

    def stop(self) -> None:
        self._broadcast({"left": self._rank, "clean": not hasattr(sys, "last_value")})
        with contextlib.suppress(OSError):
            self._stop_writer.send(b".")
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(_GRACE_SECONDS)
        self._stop_writer.close()
        if not self._thread.is_alive():
            self._stop_reader.close()

    def _broadcast(self, message: dict[str, Any], source: HeartbeatSocket | None = None) -> None:
        with self._lock:
            for peer in self._peers:
                if peer is not source and peer.rank in self._last_seen:
                    peer.send(message)

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as cleanup:
            selector.register(self._stop_reader, selectors.EVENT_READ)
            for peer in self._peers:
                selector.register(cleanup.enter_context(peer.connection), selectors.EVENT_READ, peer)
            last_beat = time.monotonic()
            while True:
                interval = min(_HEARTBEAT_SECONDS, self._timeout / 8)
                for key, _ in selector.select(interval / 2):
                    if key.data is None:
                        return
                    if not self._receive(key.data):
                        selector.unregister(key.fileobj)
                now = time.monotonic()
                if now - last_beat > self._timeout / 2:  # this process was paused, so its peers are not at fault
                    self._last_seen = dict.fromkeys(self._last_seen, now)
                if now - last_beat >= interval:
                    last_beat = now
                    self._heartbeat(now)

    def _receive(self, peer: HeartbeatSocket) -> bool:
        messages = peer.receive()
        if peer.rank in self._last_seen:
            self._last_seen[peer.rank] = time.monotonic()
        for message in [{"left": peer.rank, "clean": False}] if messages is None else messages:
            if "failure" in message:
                self.fail(str(message["failure"]), peer)
            elif "left" in message and peer.rank in self._last_seen:
                self._on_exit(message, peer)
            elif "stalled" in message:
                self._show_stack(message["stalled"])
            elif "progress" in message:
                self._on_report(peer.rank, message)
        return messages is not None

    def _on_exit(self, message: dict[str, Any], peer: HeartbeatSocket) -> None:
        rank, clean = message["left"], message["clean"]
        self._last_seen.pop(rank, None)
        self._reports.pop(rank, None)
        self._broadcast(message, peer)
        if not clean and self._died_at is None:
            self._died_at = time.monotonic()
            self._exit_reason = f"{self._names[rank]} died: it crashed or was killed. Check its log."
        elif self._exit_reason is None:
            self._exit_reason = (
                f"{self._names[rank]} has exited while other ranks still need it. Every rank must make the same "
                "calls, the same number of times."
            )
        self._notified.set()

    def _on_report(self, rank: int, report: dict[str, Any]) -> None:
        if self._reports.get(rank, {}).get("progress") != report["progress"]:
            self._progress_at, self._stall_shown = time.monotonic(), False
        self._reports[rank] = report

    def _heartbeat(self, now: float) -> None:
        in_call = self.caller is not None
        if self.failure is not None:
            if in_call and now - self._failed_at > _GRACE_SECONDS:
                # No exception can reach a thread that is stuck in a kernel or a loader.
                exit_with_error(f"{self._names[self._rank]} stops: {self.failure}")
            return
        activity = str(self.activity) if in_call else None
        report = {"progress": self.progress, "doing": activity, "waiting": self.waiting}
        self._on_report(self._rank, report)
        self._broadcast(report)
        if not self.waiting:
            self._busy_at = now
        if self._died_at is not None and self._is_orphaned(now - max(self._died_at, self._progress_at), now):
            self.fail(str(self._exit_reason))
        elif not any(other["doing"] for other in self._reports.values()):
            self._progress_at = now
        elif silent := [rank for rank, seen_at in self._last_seen.items() if now - seen_at > self._timeout]:
            self.fail(
                f"{self._names[silent[0]]} has shown no sign of life for {self._timeout:g} s (pipeline.timeout): "
                "it is frozen, or its host cannot be reached."
            )
        elif self._rank == 0 and all(now - seen_at < self._timeout / 2 for seen_at in self._last_seen.values()):
            self._check_for_stall(now - self._progress_at)

    def _is_orphaned(self, idle_seconds: float, now: float) -> bool:
        """Return whether this rank waits for a dead one. NCCL blocks in a later call, where `waiting` is not set."""
        is_waiting = min(idle_seconds, now - self._busy_at) > _ORPHAN_SECONDS
        return is_waiting or (self.caller is not None and idle_seconds > min(self._timeout, _UNSEEN_WAIT_SECONDS))

    def _check_for_stall(self, seconds: float) -> None:
        if seconds > min(self._timeout, self._stall_timeout) and not self._stall_shown:
            self._stall_shown = True
            self._broadcast({"stalled": seconds})
            self._show_stack(seconds)
        if seconds > self._stall_timeout:
            reports = sorted(self._reports.items())
            blockers = [(rank, report) for rank, report in reports if not report["waiting"]] or reports
            stuck = "; ".join(f"{self._names[rank]} is {_describe(report['doing'])}" for rank, report in blockers[:8])
            self.fail(f"No rank finished an action in {self._stall_timeout:g} s (pipeline.stall_timeout): {stuck}.")

    def _show_stack(self, seconds: float) -> None:
        caller = self.caller
        frames = sys._current_frames()  # noqa: SLF001  (documented, despite its underscore)
        frame = frames.get(caller or threading.main_thread().ident or 0)
        activity = f"{self._names[self._rank]} is {_describe(None if caller is None else str(self.activity))}"
        stack = "".join(traceback.format_stack(frame) if frame else [])
        logger.warning("stagewise: no rank has finished an action for %.0f s. %s:\n%s", seconds, activity, stack)


def _describe(activity: str | None) -> str:
    return f"in {activity}" if activity else "in the script's own code"
