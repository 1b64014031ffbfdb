"""Stream the records of JSON Lines and of JSON arrays, however they are spread over lines.

The standard decoder takes one record at a time from a window on the file. Streaming parsers give no line numbers.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stagewise.cli.finetune.files import MOST_RECORD, BadLine, read_text

_PART = 2**16
_GAP = r"(?:[\s\ufeff]|(?:#|//).*)*+"  # white space and comments
_BETWEEN = re.compile(r"[\s\ufeff,]*")
_START = re.compile(rf'{_GAP}(?:\[{_GAP})?\{{\s*"')
_LONGEST_TOKEN = 16  # a mistake this near the window's end may be a literal or an escape that goes on


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def looks_like_json(start: str) -> bool:
    """Detect JSON, even under a title. The title then raises an error, instead of training on JSON as prose."""
    is_record = [bool(_START.match(line)) for line in start.split("\n", 20)[:20] if line.strip()]
    return bool(_START.match(start)) or (sum(is_record) > 1 and all(is_record[2:]))


def decoded(value: Any, key: str) -> Any:
    """Decode a value that may be JSON in a string, as in a table cell."""
    try:
        return _DECODER.decode(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{key!r} is not JSON ({_cause(error)}, character {error.pos + 1})") from None


def _cause(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if before.endswith(",") and rest.startswith(("}", "]")):
        return "a trailing comma before a closing bracket"
    if rest.startswith(("#", "//", "/*")):
        return "a comment"
    if rest.startswith("```"):
        return "a Markdown code fence"
    if rest.startswith(("'", "\u201c")):
        return "JSON takes straight double quotes"
    return error.msg.removesuffix(" at")


class _Window:
    def __init__(self, path: Path) -> None:
        self._parts, self.text, self.at, self.line = read_text(path, _PART), "", 0, 1

    def grow(self) -> bool:
        """Double the unread text, so that a long record is decoded only a few times. Return False at the end."""
        more = "".join(next(self._parts, "") for _ in range(1 + (len(self.text) - self.at) // _PART))
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def move_to(self, place: int) -> None:
        self.line += self.text.count("\n", self.at, place)
        self.at = place

    def next_character(self) -> str:
        """Return the next character after white space, commas and comments, or "" at the end of the file."""
        while True:
            if gap := _BETWEEN.match(self.text, self.at):
                self.move_to(gap.end())
            if len(self.text) - self.at < 2 and self.grow():
                continue
            if not self.text.startswith(("#", "//"), self.at):
                return self.text[self.at : self.at + 1]
            while (end := self.text.find("\n", self.at)) < 0:
                self.move_to(len(self.text))
                if not self.grow():
                    return ""
            self.move_to(end)

    def next_value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                may_continue = error.msg.startswith("Unterminated") or error.pos > len(self.text) - _LONGEST_TOKEN
                if may_continue and len(self.text) - self.at >= MOST_RECORD:
                    raise ValueError(f"this record is over the limit of {MOST_RECORD:,} characters") from None
                if may_continue and self.grow():
                    continue
                later = self.text.count("\n", self.at, error.pos)
                place = f"on line {self.line + later}" if later else f"character {error.pos - self.at + 1}"
                raise ValueError(
                    f"this is not JSON ({_cause(error)}, {place}). Give one object on each line, or an array of them"
                ) from None
            self.move_to(end)
            return value


def read_json(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each record with the line on which it starts."""
    window, opened_on = _Window(path), 0
    while character := window.next_character():
        line = window.line
        if character == ("]" if opened_on else "["):
            opened_on = 0 if opened_on else line
            window.move_to(window.at + 1)
            continue
        try:
            value = window.next_value()
        except (ValueError, RecursionError) as error:
            raise BadLine(path, line, str(error)) from None
        yield line, value
    if opened_on:
        raise BadLine(path, opened_on, "the JSON array that opens here is never closed. The file may be truncated")
