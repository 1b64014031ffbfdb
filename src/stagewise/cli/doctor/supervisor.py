"""Watch this host's ranks from outside, and end them when a check hangs.

NCCL can hang while it creates a communicator, or in a kernel, where no exception or signal handler runs. The driver
and the rendezvous can hang too. So this process touches none of them: a child counts the GPUs and runs the launcher.
"""

import contextlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch

from stagewise.cli.doctor import advice
from stagewise.cli.doctor.events import Check, EventLog, Failure
from stagewise.cli.launch import launch
from stagewise.utils.text import counted

_START_SECONDS = 60.0  # beyond the timeout, for the rendezvous and for the ranks to import torch
_CRASH_SECONDS = 2.0  # the launcher reports a crash later than the peers that it makes raise
_STOP_SECONDS = 3.0
_POLL_SECONDS = 0.05


def supervise(ranks: int | None, fewest_ranks: int, rendezvous: Mapping[str, str], timeout: float) -> Failure | None:
    """Run the checks, and print their results as they come."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the ranks are stopped
    with tempfile.TemporaryDirectory(prefix="stagewise-", ignore_cleanup_errors=True) as folder:
        log = EventLog(Path(folder, "events"))
        log.path.touch()
        if not (launcher := os.fork()):
            # Ranks end themselves much later than this process would, in case it has been killed.
            _run_launcher(log, ranks, fewest_ranks, rendezvous, lifetime=2 * (timeout + _START_SECONDS))
        job = _Job(log, launcher)
        try:
            return job.watch(timeout)
        finally:
            job.stop()


def _run_launcher(
    log: EventLog, ranks: int | None, fewest_ranks: int, rendezvous: Mapping[str, str], lifetime: float
) -> NoReturn:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        tempfile.tempdir = str(log.path.parent)  # a launcher that is killed cannot remove its logs
        ranks = ranks or max(torch.cuda.device_count(), fewest_ranks)
        log.write("launch", ranks=ranks)
        # -P: a file in the working directory must not shadow a module.
        line = ["-P", "-m", "stagewise.cli.doctor.rank", str(log.path), str(lifetime)]
        launch(line, ranks, rendezvous, on_error=lambda text: log.write("crash", text=text))
    except Exception as error:
        log.write("crash", text=f"the ranks could not be started: {type(error).__name__}: {error}")
    finally:
        os._exit(0)  # the rest of the stack is the parent's


class _Job:
    def __init__(self, log: EventLog, launcher: int) -> None:
        self._log, self._launcher = log, launcher
        self._has_exited = False
        self._ranks: int | None = None
        self._checks: dict[int, Check] = {}  # each rank's latest
        self._pids: set[int] = set()
        self._error: Failure | None = None  # the first, since it makes other ranks raise too
        self._crash: str | None = None
        self._passed: str | None = None

    def watch(self, timeout: float) -> Failure | None:
        last_event = time.monotonic()
        while True:
            has_exited = self._wait(_POLL_SECONDS)
            for event in self._log.read():
                last_event = time.monotonic()
                self._note(event)
            silence = time.monotonic() - last_event
            limit = timeout if len(self._checks) == self._ranks else timeout + _START_SECONDS
            if self._crash is not None:
                return self._describe_crash(self._crash)
            if self._error is not None:
                if has_exited or silence > _CRASH_SECONDS:
                    return self._error
            elif has_exited and self._passed is not None:
                print(f"\nPASSED: {self._passed}")
                return None
            elif has_exited:
                return self._describe_crash("the launcher ended before the checks did.")
            elif silence > limit:
                return self._describe_hang(limit)

    def _note(self, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "launch":
                self._ranks = event["ranks"]
                print(f"Starting {counted(event['ranks'], 'rank')} on this host.", flush=True)
            case "check":
                self._checks[event["rank"]] = Check(*event["check"])
                self._pids.add(event["pid"])
            case "output":
                print(event["text"], flush=True)
            case "error":
                self._error = self._error or Failure(*event["failure"])
            case "crash":
                self._crash = event["text"]
            case "passed":
                self._passed = event["text"]

    def _open_checks(self) -> tuple[list[str], list[str]]:
        """Return the titles and the advice of the checks that block the job."""
        checks = [check for _, check in sorted(self._checks.items())]
        checks = [check for check in checks if not check.is_waiting] or checks
        lines = (line for check in checks for line in check.advice)
        return list(dict.fromkeys(check.title for check in checks)), list(dict.fromkeys(lines))

    def _describe_crash(self, text: str) -> Failure:
        titles, lines = self._open_checks()
        return Failure(f"{text} In progress: {'; '.join(titles)}." if titles else text, lines)

    def _describe_hang(self, seconds: float) -> Failure:
        if self._ranks is None:
            return Failure(f"counting the GPUs hung for {seconds:g} s.", advice.DEVICE)
        if len(self._checks) < self._ranks:
            text = f"starting the ranks hung for {seconds:g} s, with {len(self._checks)} of {self._ranks} running here."
            return Failure(text, advice.START)
        titles, lines = self._open_checks()
        return Failure(f"{'; '.join(titles)} hung for {seconds:g} s.", [*lines, advice.SLOW])

    def _wait(self, seconds: float) -> bool:
        """Return whether the launcher exits within this time."""
        deadline = time.monotonic() + seconds
        while not self._has_exited and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 2)
            self._has_exited = os.waitpid(self._launcher, os.WNOHANG)[0] != 0
        return self._has_exited

    def stop(self) -> None:
        """Stop the job. Every wait has a timeout, since a process stuck in the driver can survive SIGKILL."""
        if self._has_exited:
            return
        os.kill(self._launcher, signal.SIGTERM)  # which it passes on to the ranks
        if not self._wait(_STOP_SECONDS):
            for pid in [*self._pids, self._launcher]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._wait(_STOP_SECONDS)
