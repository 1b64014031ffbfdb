"""The `stagewise` logger, whose messages are visible unless a script configures it otherwise."""

import logging
import sys


class _Console(logging.Handler):
    """Looks the stream up for each message, so that `redirect_stdout` and notebooks work."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stdout if record.levelno <= logging.INFO else sys.stderr, flush=True)


def show_by_default() -> None:
    logger = logging.getLogger("stagewise")
    if not logger.handlers:
        logger.addHandler(_Console())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False
