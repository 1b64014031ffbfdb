"""What the commands share in reading their arguments."""

import argparse
from typing import Any, NoReturn


class UsageError(Exception):
    """A mistake on the command line, or in a file that it names. Shown as one line, with no traceback."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # With abbreviations, a script's own option could be refused as an ambiguous form of ours.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See '{self.prog} --help'.")


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)
