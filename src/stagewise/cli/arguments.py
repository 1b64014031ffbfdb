"""Argument types and the parser that the commands share."""

import argparse
import contextlib
import math
from pathlib import Path
from typing import Any, NoReturn

from stagewise.config.sizes import parse_size
from stagewise.utils import extras

QUANTIZATIONS = "4bit", "8bit"


class UsageError(Exception):
    """A mistake on the command line, or in a file that it names. Shown as one line, with no traceback."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # With abbreviations, a script's own option could be rejected as an ambiguous form of ours.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See '{self.prog} --help'.")


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}")
    return int(text)


def number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number, 0 or more, not {text!r}")


def positive_number(text: str) -> float:
    if not number(text):
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def size(text: str) -> int:
    if not (count := parse_size(text)):
        raise argparse.ArgumentTypeError(f"must be a size such as 20GiB or 500MB, not {text!r}")
    return count


def sizes(text: str) -> tuple[int, ...]:
    return tuple(map(size, text.split(",")))


def dtype_name(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    name = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(name, name)
    if name not in ("float32", "bfloat16", "float16"):
        raise argparse.ArgumentTypeError(f"must be float32, bfloat16 or float16, not {text!r}")
    return name


def writable_file(text: str) -> Path:
    if (path := Path(text)).is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must be a file's name, in a folder that exists")
    return path


def require_extra(*packages: str) -> None:
    try:
        extras.require_extra(*packages)
    except ImportError as error:
        raise UsageError(str(error)) from None
