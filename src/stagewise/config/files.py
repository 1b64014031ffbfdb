"""Read a JSON or Hjson config file.

Hjson accepts nearly anything, because an unquoted string runs to the end of its line:
``"enabled": False, "stage": 2`` is one string. Such strings and repeated keys raise an error here.
Hjson does not pass positions to its hooks, so the line number is found by searching the text.
"""

import base64
import contextlib
import math
import os
import re
import reprlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hjson

from stagewise.errors import ConfigError
from stagewise.utils.text import decode_text

# Far above any config, and small enough that a checkpoint passed by mistake is not parsed.
MAX_BYTES = 2**20

_SWALLOWED_SYNTAX = re.compile(r"""[,;{}\[\]"'“”‘’]|:\s|\s(#|//)|/\*""")  # noqa: RUF001
_STRAY_IN_KEY = re.compile(r"""["'“”‘’]""")  # noqa: RUF001
_NO_ROOT_BRACES = re.compile(r"(?:\s|#.*|//.*|/\*(?s:.*?)\*/)*+[^{\[].*(:|\n\s*\S)")
_QUOTING = "Put text in straight double quotes, write true, false and null in lower case, and numbers as 0.5 or 5e-1"
_REWORDED = {"Extra data": "text follows the closing brace", "Found a punctuator character": "a value is missing here"}


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    name = os.fspath(path)
    if name.lstrip().startswith("{") and not os.path.exists(name):
        raise ConfigError("The config is JSON text, but must be a dict or a file's path. Pass json.loads(text).")
    given = _from_base64(name)
    subject = f"Config file '{'given as base64' if given else name}'"
    config = _Parser(decode(given or read_bytes(name, subject, MAX_BYTES), subject), subject).parse()
    if not isinstance(config, dict):
        raise ConfigError(f"{subject} must hold keys and values in braces, not {reprlib.repr(config)}.")
    if not config:
        raise ConfigError(f"{subject} is empty. It needs at least a batch size.")
    return config


def read_bytes(path: str | Path, subject: str, limit: int) -> bytes:
    """Read a file of at most ``limit`` bytes. ``subject`` names it in errors."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(limit + 1)
    except FileNotFoundError:
        raise ConfigError(f"{subject} does not exist (the working directory is {Path.cwd()}).") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"{subject} cannot be read: {getattr(error, 'strerror', error)}.") from None
    if len(data) > limit:
        raise ConfigError(f"{subject} is over the limit of {limit / 2**20:g} MiB. Check the path, or shorten the file.")
    return data


def decode(data: bytes, subject: str) -> str:
    """Decode a text file. ``subject`` names it in errors."""
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{subject}, line {line}: not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{subject} holds binary data, not text. Check the path.")
    return text


def _from_base64(name: str) -> bytes | None:
    """Decode a config that a launcher has passed on the command line in place of a path."""
    if os.path.exists(name) or not re.fullmatch(r"[\w+/-]{8,}=*", name, re.ASCII):
        return None
    with contextlib.suppress(ValueError):
        data = base64.urlsafe_b64decode(name + "==")
        if re.match(rb"(\xef\xbb\xbf)?\s*(\{|//|# )", data):
            return data
    return None


@dataclass(frozen=True)
class _Float:
    """Hjson turns a float that equals its ``int`` into one, but torch distinguishes 1.0 from 1."""

    text: str

    def __int__(self) -> int:
        return 0


class _Parser:
    def __init__(self, text: str, subject: str) -> None:
        self._text, self._subject, self._seen_keys = text, subject, Counter[str]()

    def parse(self) -> Any:
        # Without root braces, Hjson retries a faulty file as a single value and reports the wrong line.
        source = f"{{{self._text}\n}}" if _NO_ROOT_BRACES.match(self._text) else self._text
        try:
            return self._value(hjson.loads(source, object_pairs_hook=self._object, parse_float=_Float))
        except (hjson.HjsonDecodeError, IndexError) as error:  # IndexError comes from an unclosed comment
            lines = self._text.rstrip().split("\n")
            if isinstance(error, IndexError) or (error.pos >= len(self._text) and error.msg != "Extra data"):
                line, problem = len(lines), f"the file ends early. Close every brace, quote and comment. {_QUOTING}"
            else:
                line, cause = min(error.lineno, len(lines)), re.sub(r" (starting at|%r( at)?|when .*)$", "", error.msg)
                problem = f"{_REWORDED.get(cause, cause)}. The line reads {lines[line - 1].strip()[:60]!r}"
            raise ConfigError(f"{self._subject}, line {line}: {problem}.") from None
        except ConfigError:
            raise
        except ValueError:  # Python limits the digits of an int
            raise self._error(r"\d{640}", "this number is too large") from None
        except RecursionError:
            raise ConfigError(f"{self._subject} is nested too deeply to be a config.") from None

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                pattern = rf"""(?<![\w.-]){re.escape(key)}["']?\s*:"""
                raise self._error(pattern, f"'{key}' is given twice. Keep one", skip=self._seen_keys[key])
            # Pasted text would otherwise turn a real key into an unknown one, which only warns.
            if _STRAY_IN_KEY.search(key) or not key.isprintable():
                problem = f"the key {key!r} holds a stray quote or an invisible character. Retype it in straight quotes"
                raise self._error(re.escape(key), problem)
            values[key] = self._value(value)
            self._seen_keys[key] += 1
        return values

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._value(item) for item in value]
        if isinstance(value, _Float):
            if math.isinf(float(value.text)):
                raise self._error(re.escape(value.text), "this number is too large")
            return float(value.text)
        if isinstance(value, str) and _SWALLOWED_SYNTAX.search(value) and f'"{value}"' not in self._text:
            unquoted = rf"(?m)(?:^|[:,\[/])[ \t]*{re.escape(value)}[^\S\n]*$(?!\s*''')"
            if re.search(unquoted, self._text):
                problem = f"{reprlib.repr(value)} has no quotes, so the rest of the line would be read as text"
                raise self._error(unquoted, f"{problem}. {_QUOTING}")
        return value

    def _error(self, pattern: str, problem: str, skip: int = 0) -> ConfigError:
        """Return an error at the line of the match of ``pattern`` that follows ``skip`` others."""
        text = re.sub(r"(?m)(^|\s)(#|//).*", r"\1", self._text) if skip else self._text
        starts = [match.start() for match in re.finditer(pattern, text)][: skip + 1]
        line = text.count("\n", 0, max(starts, default=0)) + 1
        return ConfigError(f"{self._subject}, line {line}: {problem}.")
