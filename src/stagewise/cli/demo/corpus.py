"""Load the demo's text as normalized UTF-8, so that the model sees the same bytes however the file was saved."""

import json
import re
import unicodedata
from pydoc_data.topics import topics

import charset_normalizer

from stagewise.cli.demo.gpt import CONTEXT
from stagewise.config.files import read_bytes
from stagewise.errors import ConfigError
from stagewise.utils.text import counted

MIN_BYTES = CONTEXT + 1  # one row of inputs, and the byte that follows it
MAX_BYTES = 64 * 2**20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]


def python_documentation() -> bytes:
    """Return the text that `help()` shows for the language topics."""
    return "\n".join(topics.values()).encode()


def read_text(name: str) -> bytes:
    subject = f"The text file '{name}'"
    data = read_bytes(name, subject, MAX_BYTES)
    # Unlike `decode_text`, this also detects UTF-16 that has no byte-order mark and starts with a non-Latin letter.
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS).best()
    if match is None or "\0" in str(match):
        raise _not_text(data, subject)
    text = re.sub(r"\r+\n|\r", "\n", str(match).replace("\ufeff", ""))
    if not text.strip():
        raise ConfigError(f"{subject} is empty.")
    data = unicodedata.normalize("NFC", text).encode()
    if len(data) < MIN_BYTES:
        raise ConfigError(f"{subject} is too short: it has {counted(len(data), 'byte')} of text and needs {MIN_BYTES}.")
    return data


def _not_text(data: bytes, subject: str) -> ConfigError:
    """Return the error for undecodable data, with the line of the first invalid character."""
    text = data.decode(encoding := json.detect_encoding(data), errors="replace")
    if re.search(r"[\x00-\x08]", text):
        return ConfigError(f"{subject} holds binary data. Unpack it, or save it as plain text in UTF-8.")
    line = text.partition("\ufffd")[0].count("\n") + 1
    return ConfigError(f"{subject} is not valid {encoding.upper()} at line {line}. Save it as UTF-8.")
