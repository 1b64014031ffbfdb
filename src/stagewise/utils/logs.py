"""The `stagewise` logger, whose messages are visible unless a script configures it otherwise."""

import contextlib
import logging
import os
import sys
from typing import NoReturn


class _Console(logging.Handler):
    """Looks up the stream for each message, so that `redirect_stdout` and notebooks work."""

    def handle(self, record: logging.LogRecord) -> bool:
        # Not `emit`, which runs under a lock: the watchdog must report even if a thread is blocked writing to stdout.
        print(self.format(record), file=sys.stdout if record.levelno <= logging.INFO else sys.stderr, flush=True)
        return True


def show_by_default() -> None:
    logger = logging.getLogger("stagewise")
    if not logger.handlers:
        logger.addHandler(_Console())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False


def exit_with_error(text: str) -> NoReturn:
    """End the process from any thread. The reason is printed, since a script may have disabled the logger."""
    print(f"stagewise: {text}", file=sys.stderr, flush=True)
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(1)
