"""Stream a file of plain text or JSON Lines, and name the line of any mistake in it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stagewise.errors import ConfigError
from stagewise.text import encoding_of, listed

MOST_LINE = 2**24  # characters in a line of JSON
_PIECE = 2**16  # characters of plain text that are tokenized at once, and then to the end of the line
_UNDECODED = re.compile("[\0\ud800-\udfff]")
_KINDS = "'text', or 'prompt' and 'completion', or 'messages'"


class Record(NamedTuple):
    line: int
    text: str = ""  # to learn
    prompt: str = ""  # comes before the text, and is not learned
    messages: list[dict[str, Any]] | None = None
    tools: Any = None  # for the chat template
    first_learned: int = 0  # of the messages
    is_example: bool = False  # and so is cut off, where a document is continued in the next row


class BadLine(ConfigError):
    def __init__(self, path: Path, line: int, problem: str) -> None:
        super().__init__(f"{path}, line {line}: {problem}.")


def is_json_lines(path: Path) -> bool:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return True
    first = next((line for _, line in _lines(path) if _holds_data(line)), "")
    return re.match(r'\s*\{\s*"', first) is not None


def _holds_data(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith(("#", "//"))


def read_records(path: Path) -> Iterator[Record]:
    """A plain text comes as the pieces of one document."""
    return _from_json(path) if is_json_lines(path) else _from_text(path)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with open(path, "rb") as start:
            encoding = encoding_of(start.read(4))
        with open(path, encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MOST_LINE), ""), 1):
                if _UNDECODED.search(line):
                    raise UnicodeError
                yield number, line
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise BadLine(
            path, max(number, 1), "this is not UTF-8 or UTF-16 text. Unpack it, or save it as UTF-8"
        ) from None


def _from_text(path: Path) -> Iterator[Record]:
    piece, size, first = list[str](), 0, 1
    for number, line in _lines(path):
        # Not before white space, which a tokenizer joins to the line's end.
        if size >= _PIECE and (not line[0].isspace() or size >= MOST_LINE):
            yield Record(first, "".join(piece))
            piece, size, first = [], 0, number
        piece.append(line)
        size += len(line)
    if (rest := "".join(piece)).strip():
        yield Record(first, rest)


def _from_json(path: Path) -> Iterator[Record]:
    for number, line in _lines(path):
        if len(line) == MOST_LINE:
            raise BadLine(path, number, f"it is over the limit of {MOST_LINE:,} characters")
        if _holds_data(line := line.lstrip("\ufeff").strip()):
            try:
                record = _record(number, _parsed(line))
                json.dumps(record, ensure_ascii=False).encode()
            except UnicodeError:
                raise BadLine(path, number, "it holds half of a surrogate pair, which is no character") from None
            except (ValueError, RecursionError) as error:
                raise BadLine(path, number, str(error)) from None
            yield record


def _parsed(line: str) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("a key is given twice")
        return found

    try:
        return json.loads(line, object_pairs_hook=once_each)
    except json.JSONDecodeError as error:
        raise ValueError(f"this is not JSON ({error.msg}, column {error.colno}). Put one object on each line") from None


def _fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be an object in braces, but is a {type(value).__name__}")
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


def _record(line: int, value: Any) -> Record:
    fields = _fields(value, "each line")
    tools = _parsed(tools) if isinstance(tools := fields.get("tools") or None, str) else tools
    if "messages" in fields:
        return Record(line, messages=_messages(fields["messages"], "messages"), tools=tools, is_example=True)
    if "prompt" in fields and "completion" in fields:
        prompt, completion = fields["prompt"], fields["completion"]
        if isinstance(prompt, list) and isinstance(completion, list):
            messages = _messages(prompt + completion, "completion", len(prompt))
            return Record(line, messages=messages, tools=tools, first_learned=len(prompt), is_example=True)
        return Record(line, _text(completion, "completion"), _text(prompt, "prompt"), is_example=True)
    if "text" in fields:
        return Record(line, _text(fields["text"], "text"))
    raise ValueError(f"it needs {_KINDS}, but has {listed(fields) or 'nothing'}")


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key!r} must be text in quotes, but is a {type(value).__name__}")
    return value


def _messages(value: Any, key: str, first_learned: int = 0) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        raise ValueError(f"{key!r} must be a list, but is a {type(value).__name__}")
    messages = [_fields(each, "each message") for each in value]
    for message in messages:
        if "role" not in message or not message.keys() & {"content", "tool_calls"}:
            raise ValueError(f"each message needs 'role' and 'content', but one has {listed(message) or 'nothing'}")
        message["role"] = _text(message["role"], "role").strip().lower()
        message["content"] = _text(message.get("content", ""), "content")
    if all(message["role"] != "assistant" for message in messages[first_learned:]):
        raise ValueError(f"{key!r} has no message with the role 'assistant', so there is nothing to learn")
    return messages
