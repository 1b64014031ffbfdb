"""Read a config file: JSON or Hjson, in the encodings that editors and shells save.

Hjson accepts nearly anything, since text without quotes runs to the end of its
line: ``"enabled": False, "stage": 2`` is one string. The decoder here stops at
such text, and at repeated keys, while it still knows the line.
"""

import base64
import contextlib
import os
import re
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hjson

from stagewise.errors import ConfigError
from stagewise.utils.text import decode_text

# Far above any config, and small enough that a checkpoint passed by mistake is not parsed.
MAX_BYTES = 2**20

_SWALLOWED_SYNTAX = re.compile(r"""[,;{}\[\]"'“”‘’]|:\s|\s(#|//)|/\*""")  # noqa: RUF001
_STRAY_IN_KEY = re.compile(r"""["'“”‘’]""")  # noqa: RUF001


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    name = os.fspath(path)
    given = _from_base64(name)
    name = name if given is None else "given as base64"
    text = _decode(_read_bytes(name) if given is None else given, name)
    if text.lstrip().startswith("```"):
        raise ConfigError(f"Config file '{name}' starts with a Markdown fence. Remove the lines with ```.")
    try:
        config = _decoder().decode(text)
    except hjson.HjsonDecodeError as error:
        if error.pos >= len(text):
            raise _ends_early(name, text) from None
        problem = error.msg.removesuffix(" starting at").removesuffix(" %r at").removesuffix(" %r")
        raise ConfigError(f"Config file '{name}', line {error.lineno}: {problem}.") from None
    except IndexError:  # hjson runs off the end of an unclosed comment.
        raise _ends_early(name, text) from None
    except RecursionError:
        raise ConfigError(f"Config file '{name}' is nested too deeply to be a config.") from None
    if not isinstance(config, dict):
        raise ConfigError(f"Config file '{name}' must hold keys and values in braces, not {reprlib.repr(config)}.")
    if not config:
        raise ConfigError(f"Config file '{name}' is empty. It needs at least a batch size.")
    return config


def _from_base64(name: str) -> bytes | None:
    """Some launchers put the whole config on the command line."""
    if os.path.exists(name) or not re.fullmatch(r"[\w+/-]{8,}=*", name, re.ASCII):
        return None
    with contextlib.suppress(ValueError):
        data = base64.urlsafe_b64decode(name + "==")
        if re.match(rb"(\xef\xbb\xbf)?\s*(\{|//|# )", data):
            return data
    return None


def _ends_early(name: str, text: str) -> ConfigError:
    line = text.rstrip().count("\n") + 1
    return ConfigError(f"Config file '{name}', line {line}: the file ends early. Close every brace, quote and comment.")


def _read_bytes(name: str) -> bytes:
    if name.lstrip().startswith("{") and not os.path.exists(name):
        raise ConfigError("The config is JSON text, but must be a dict or a file's path. Pass json.loads(text).")
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(f"Config file '{name}' does not exist (the working directory is {Path.cwd()}).") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"Config file '{name}' cannot be read: {getattr(error, 'strerror', error)}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"Config file '{name}' is over the limit of {MAX_BYTES // 2**20} MiB. Is it the right file?")
    return data


def _decode(data: bytes, name: str) -> str:
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"Config file '{name}', line {line}: not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"Config file '{name}' holds binary data, not text. Is it the right file?")
    return text


def _decoder() -> Any:
    decoder = hjson.HjsonDecoder(object_pairs_hook=list)
    decoder.parse_tfnns = _parse_unquoted
    decoder.parse_object = _parse_object
    # The scanner binds its parsers when it is made.
    scan, decoder.scan_object_once = hjson.decoder.make_scanner(decoder)

    def scan_root(text: str, start: int) -> tuple[Any, int]:
        value, end = scan(text, start)
        # After an error in a file without braces, hjson retries its first line as a lone value.
        # Failing here makes it report the first error, which is the real one.
        if hjson.decoder.getNext(text, end)[0]:
            raise hjson.HjsonDecodeError("text follows the closing brace", text, end)
        return value, end

    decoder.scan_once = scan_root
    return decoder


def _parse_unquoted(decoder: Any, text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = hjson.decoder.scantfnns(decoder, text, start)
    except hjson.HjsonDecodeError:
        raise hjson.HjsonDecodeError("a value is missing here", text, start) from None
    except (OverflowError, ValueError):
        raise hjson.HjsonDecodeError("this number is too large", text, start) from None
    if isinstance(value, str) and _SWALLOWED_SYNTAX.search(value):
        problem = (
            f"{reprlib.repr(value)} has no quotes, so the whole rest of the line would be read as text. "
            "Put text in straight double quotes, write true, false and null in lower case, and numbers as 0.5 or 5e-1"
        )
        raise hjson.HjsonDecodeError(problem, text, start)
    if type(value) is int and re.search("[.eE]", text[start:end]):
        value = float(text[start:end])  # hjson turns 1.0 into 1, and torch tells the two apart.
    return value, end


def _parse_object(
    state: tuple[str, int], encoding: str, strict: bool, scan: Callable[[str, int], Any], *rest: Any
) -> tuple[dict[str, Any], int]:
    starts: list[int] = []

    def scan_value(text: str, start: int) -> Any:
        starts.append(start)
        return scan(text, start)

    pairs, end = hjson.decoder.JSONObject(state, encoding, strict, scan_value, *rest)
    values: dict[str, Any] = {}
    for (key, value), start in zip(pairs, starts, strict=True):
        if key in values:
            raise hjson.HjsonDecodeError(f"'{key}' is given twice. Keep one", state[0], start)
        # Pasted text would otherwise turn a real key into an unknown one, which only warns.
        if _STRAY_IN_KEY.search(key) or not key.isprintable():
            problem = f"the key {key!r} holds a stray quote or an invisible character. Retype it in straight quotes"
            raise hjson.HjsonDecodeError(problem, state[0], start)
        values[key] = value
    return values, end
