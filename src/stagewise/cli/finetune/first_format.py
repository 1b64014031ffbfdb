"""Resume a run whose finetune.json has format 1, or no format number.

The run must continue with its original tokens. Different tokens could give different rows, so validation rows would be
trained on and a change of the data could not be detected. This file therefore reads and tokenizes exactly as that run
did, flaws included, and must not be improved.
"""

import functools
import json
import re
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.checkpointer.directory import CheckpointDirectory
from stagewise.cli.finetune.files import CHECKPOINTS, JSON_SUFFIXES, RECORD
from stagewise.cli.finetune.replies import common_length
from stagewise.cli.finetune.rows import LEARNED, STARTS, Tokenized
from stagewise.cli.finetune.templates import Template

_PIECE, _MOST_LINE = 2**16, 2**24
_OTHER_REPLY = "\ue000"
_MOST_DAYS = 3650


def holds_run(out: Path) -> bool:
    """Return whether the folder has such a run to resume. Its data need not pass the current checks."""
    can_resume = (out / RECORD).is_file() and CheckpointDirectory(out / CHECKPOINTS).tags()
    return bool(can_resume and json.loads((out / RECORD).read_text()).get("format", 1) == 1)


def likely_dates(tokenizer: Any, validation_file: Path, times: list[datetime]) -> list[datetime]:
    """Guess the date that the chat template printed, from the validation rows or from these times."""
    sources = tokenizer.chat_template or ""
    source = "".join(sources.values()) if isinstance(sources, dict) else sources
    if "strftime_now" not in source:
        return times[:1]
    formats = re.findall(r"""strftime_now\(\s*["'](.*?)["']""", source) or ["%x"]
    rows = validation_file.read_text().splitlines()[:32] if validation_file.exists() else []
    text = "".join(tokenizer.decode(json.loads(row)["input_ids"]) for row in rows).replace(" ", "")
    days = (times[0] + timedelta(days) for days in sorted(range(-_MOST_DAYS, _MOST_DAYS), key=abs))
    shown = [day for day in days if any(day.strftime(each).replace(" ", "") in text for each in formats)]
    near = [time + timedelta(days) for days in (0, -1, 1, -2, 2) for time in times]
    return list({tuple(map(day.strftime, formats)): day for day in shown[:5] + near}.values())


def has_records(path: Path) -> bool:
    if path.suffix.lower() in JSON_SUFFIXES:
        return True
    return re.match(r'\s*\{\s*"', next(filter(_holds_data, _lines(path)), "")) is not None


def tokenized(path: Path, template: Template) -> Iterator[Tokenized]:
    if not has_records(path):
        for number, piece in enumerate(_pieces(path)):
            tokens = _encode(template, piece, [(0, len(piece))], add_special=not number)
            tokens[: int(not number)] |= STARTS
            yield Tokenized(1, tokens, False)
        return
    for number, line in enumerate(_lines(path), 1):
        if _holds_data(line := line.lstrip("\ufeff").strip()):
            tokens, is_example = _of_record(_fields(json.loads(line)), template)
            tokens[:1] |= STARTS
            yield Tokenized(number, tokens, is_example)


def _holds_data(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith(("#", "//"))


def _lines(path: Path) -> Iterator[str]:
    with open(path, "rb") as start:
        encoding = json.detect_encoding(start.read(4))
    with open(path, encoding=encoding) as file:
        yield from iter(lambda: file.readline(_MOST_LINE), "")


def _pieces(path: Path) -> Iterator[str]:
    piece, size = list[str](), 0
    for line in _lines(path):
        if size >= _PIECE and (not line[0].isspace() or size >= _MOST_LINE):
            yield "".join(piece)
            piece, size = [], 0
        piece.append(line)
        size += len(line)
    if (rest := "".join(piece)).strip():
        yield rest


def _fields(value: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


def _of_record(fields: dict[str, Any], template: Template) -> tuple[np.ndarray, bool]:
    is_pair = "messages" not in fields and "prompt" in fields and "completion" in fields
    if "messages" in fields or (is_pair and isinstance(fields["prompt"], list)):
        context, rest = (fields["prompt"], fields["completion"]) if is_pair else ([], fields["messages"])
        messages = [
            each | {"role": each["role"].strip().lower(), "content": each.get("content", "")}
            for each in map(_fields, context + rest)
        ]
        tools = json.loads(tools) if isinstance(tools := fields.get("tools") or None, str) else tools
        render = functools.partial(template.render, tools=tools)
        text = render(messages)
        numbers = [at for at in range(max(len(context), 1), len(messages)) if messages[at]["role"] == "assistant"]
        marks = template.tokenizer.all_special_tokens
        return _encode(template, text, [_reply(messages, at, text, render, marks) for at in numbers], False), True
    prompt = fields["prompt"] if is_pair else ""
    text = prompt + fields["completion" if is_pair else "text"]
    return _encode(template, text, [(len(prompt), len(text))], True, add_end=bool(text)), is_pair


def _encode(
    template: Template, text: str, learned: list[tuple[int, int]], add_special: bool, add_end: bool = False
) -> np.ndarray:
    found = template.tokenizer(text, add_special_tokens=add_special, return_offsets_mapping=True, verbose=False)
    tokens, spans = np.array(found["input_ids"], np.uint32), np.array(found["offset_mapping"], int).reshape(-1, 2)
    for start, stop in learned:
        tokens[(spans[:, 1] > start) & (spans[:, 0] < stop)] |= LEARNED
    if add_end and (end := template.tokenizer.eos_token_id) is not None:
        tokens = np.append(tokens[:-1] if found["input_ids"][-1:] == [end] else tokens, np.uint32(end) | LEARNED)
    return tokens


def _reply(
    messages: list[Any], number: int, text: str, render: Callable[..., str], marks: list[str]
) -> tuple[int, int]:
    before, through = render(messages[:number], add_generation_prompt=True), render(messages[: number + 1])
    if text.startswith(through) and through.startswith(before):
        return len(before), len(through)
    other = [*messages[:number], {"role": "assistant", "content": _OTHER_REPLY}, *messages[number + 1 :]]
    prefix, _, suffix = render(other).partition(_OTHER_REPLY)
    start = common_length(text, prefix)
    rest = text[len(text) - common_length(text[start:][::-1], suffix[::-1]) :]
    ending = next((mark for mark in marks if rest.lstrip().startswith(mark)), None)
    return start, len(text) - len(rest.lstrip()[len(ending) :] if ending else rest)
