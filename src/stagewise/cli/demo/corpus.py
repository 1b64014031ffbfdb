"""The demo's text, as UTF-8 with plain line ends however it was saved: the model sees every byte."""

import codecs
import re
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

from stagewise.cli.arguments import UsageError
from stagewise.cli.demo.gpt import CONTEXT
from stagewise.utils.text import counted, format_bytes

MIN_BYTES = CONTEXT + 1  # one row of inputs, and the byte that follows it
MAX_BYTES = 64 * 2**20

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def python_documentation() -> bytes:
    """What `help()` shows for the language's topics."""
    return "\n".join(topics.values()).encode()


def read_text(name: str) -> bytes:
    text = re.sub(r"\r+\n|\r", "\n", _decode(_read_bytes(name), name).replace("\ufeff", ""))
    if not text.strip():
        raise UsageError(f"The text file '{name}' is empty.")
    data = unicodedata.normalize("NFC", text).encode()
    if len(data) < MIN_BYTES:
        raise UsageError(
            f"The text file '{name}' is too short: it has {counted(len(data), 'byte')} of text, and the demo needs at "
            f"least {MIN_BYTES}."
        )
    return data


def _read_bytes(name: str) -> bytes:
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise UsageError(f"The text file '{name}' does not exist (the working directory is {Path.cwd()}).") from None
    except OSError as error:
        raise UsageError(f"The text file '{name}' cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"The text file '{name}' is over the limit of {format_bytes(MAX_BYTES)}. Use a part of it.")
    return data


def _decode(data: bytes, name: str) -> str:
    encoding = _encoding_of(data)
    text = data.decode(encoding, errors="replace")
    if "\0" in text:
        raise UsageError(f"'{name}' holds binary data. Unpack it, or save it as plain text in UTF-8.")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1
        raise UsageError(
            f"The text file '{name}' is not valid {encoding.upper()} at line {line}. Save it as UTF-8."
        ) from None


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 with no mark: spaces and Latin letters have a zero byte, always on the same side.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if abs(even - odd) > len(data) / 20 and min(even, odd) <= max(even, odd) / 10:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
