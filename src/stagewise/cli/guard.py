"""Start a rank so that it ends when its launcher is killed: `python guard.py LOCK PROGRAM [ARGUMENT ...]`.

The launcher holds a lock on a file, and removes the file before it exits. So a process that gets the
lock while the file exists knows that the launcher has died. This imports nothing slow.
"""

import fcntl
import os
import signal
import sys
import time

_GRACE_SECONDS = 5


def _watch(path: str) -> None:
    """The rank leads its own process group, to which this process and the rank's children belong."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    os.closerange(0, 3)  # or a reader of the rank's output would wait for this process too
    with open(path) as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
    if os.path.exists(path):
        os.killpg(0, signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os.killpg(0, signal.SIGKILL)


def main(path: str, *command: str) -> None:
    if (child := os.fork()) == 0:
        try:
            if os.fork() == 0:  # twice, so that the rank has no child that it does not know of
                _watch(path)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"stagewise: {command[0]} cannot be started: {error.strerror}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
