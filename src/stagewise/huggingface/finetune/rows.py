"""Tokenize the records into files on the disk, and read them back as rows, so that no corpus has to fit in memory."""

import array
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagewise.errors import ConfigError
from stagewise.huggingface.batches import IGNORED_LABEL
from stagewise.huggingface.finetune.records import BadLine, Record, is_json_lines, read_records

# A token is stored with two flags.
_LEARNED, _STARTS = np.uint32(1 << 31), np.uint32(1 << 30)
_ID = np.uint32((1 << 30) - 1)
_OTHER_REPLY = "\ue000"  # for private use, so no chat holds it


class Census(NamedTuple):
    rows: int
    tokens: int
    cut_off: int  # examples that were longer than a row
    dropped: int  # records that left nothing to learn
    digest: str


def write_rows(data: Path, tokenizer: Any, vocabulary: int, length: int, pack: bool, folder: Path) -> Census:
    """With `pack`, a row holds as many whole examples as fit, and documents run on from row to row."""
    ends, digest, is_stream = array.array("q", [0]), hashlib.sha256(), not is_json_lines(data)
    total = cut_off = dropped = 0
    with open(folder / "tokens", "wb") as file:
        for record in read_records(data):
            tokens = _tokens(data, record, tokenizer, is_stream)
            if (largest := (tokens & _ID).max(initial=0)) >= vocabulary:
                raise BadLine(data, record.line, f"token {largest} is beyond the model's {vocabulary} embeddings")
            if record.is_example:
                cut_off, tokens = cut_off + (len(tokens) > length), tokens[:length]
            if not (tokens[int(not is_stream) :] & _LEARNED).any():
                dropped += 1
                continue
            starts_row = not (pack or is_stream) or (record.is_example and total + len(tokens) > ends[-1] + length)
            ends.extend([total] if starts_row and total > ends[-1] else [])
            total += len(tokens)
            ends.extend(range(ends[-1] + length, total + 1, length))
            file.write(tokens.tobytes())
            digest.update(tokens.tobytes())
    ends.extend([total] if total > ends[-1] + 1 else [])
    (folder / "ends").write_bytes(ends.tobytes())
    digest.update(ends.tobytes())
    return Census(len(ends) - 1, total, cut_off, dropped, digest.hexdigest())


def _tokens(data: Path, record: Record, tokenizer: Any, is_stream: bool) -> np.ndarray:
    if record.messages is None:
        text, learned = record.prompt + record.text, [(len(record.prompt), len(record.prompt + record.text))]
    elif not tokenizer.chat_template:
        raise BadLine(data, record.line, "the tokenizer has no chat template. Use 'prompt' and 'completion'")
    else:
        try:
            render = functools.partial(tokenizer.apply_chat_template, tools=record.tools, tokenize=False)
            text = render(record.messages)
            learned = list(_replies(record, text, render, tokenizer.all_special_tokens))
        except Exception as error:
            raise BadLine(data, record.line, f"the chat template fails: {error}") from None
    is_first = record.line == 1 or not is_stream
    is_marked = is_first and record.messages is None  # a template writes its own special tokens
    found = tokenizer(text, add_special_tokens=is_marked, return_offsets_mapping=True, verbose=False)
    if "offset_mapping" not in found:
        raise ConfigError("This tokenizer cannot say where its tokens lie in the text. Use one with a tokenizer.json.")
    tokens, spans = np.array(found["input_ids"], np.uint32), np.array(found["offset_mapping"], int).reshape(-1, 2)
    for start, stop in learned:
        tokens[(spans[:, 1] > start) & (spans[:, 0] < stop)] |= _LEARNED
    if text and record.messages is None and not is_stream and (end := tokenizer.eos_token_id) is not None:
        tokens = np.append(tokens[:-1] if found["input_ids"][-1:] == [end] else tokens, np.uint32(end) | _LEARNED)
    tokens[: int(is_first)] |= _STARTS
    return tokens


def _replies(record: Record, text: str, render: Callable[..., str], marks: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Where each reply lies in the whole chat, with the token that ends it."""
    messages = record.messages or []
    for number, message in enumerate(messages):
        if message["role"] != "assistant" or number < max(record.first_learned, 1):
            continue
        before, through = render(messages[:number], add_generation_prompt=True), render(messages[: number + 1])
        if text.startswith(through) and through.startswith(before):
            yield len(before), len(through)
            continue
        # The template rewrites earlier turns, as to drop their reasoning. The reply is what changes with it.
        other = [*messages[:number], {"role": "assistant", "content": _OTHER_REPLY}, *messages[number + 1 :]]
        head, found, tail = render(other).partition(_OTHER_REPLY)
        if not found:
            raise ValueError(f"it leaves message {number + 1} out")
        start = _common_length(text, head)
        rest = text[len(text) - _common_length(text[start:][::-1], tail[::-1]) :]
        ending = next((mark for mark in marks if rest.lstrip().startswith(mark)), None)
        yield start, len(text) - len(rest.lstrip()[len(ending) :] if ending else rest)


def _common_length(one: str, other: str) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


class Rows:
    def __init__(self, folder: Path, chosen: Sequence[int] | np.ndarray) -> None:
        self._tokens = np.memmap(folder / "tokens", np.uint32, "r")
        self._ends, self._chosen = np.memmap(folder / "ends", np.int64, "r"), chosen

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> np.ndarray:
        row = self._chosen[index]
        return np.array(self._tokens[self._ends[row] : self._ends[row + 1]])

    def longest(self) -> int:
        return int(np.diff(self._ends).max())


def collate(rows: Iterable[np.ndarray], pack: bool, mask: bool = False) -> dict[str, Tensor]:
    """Padding comes last, so no token sees it, and only a router needs a mask. Positions keep documents apart."""
    rows = list(rows)
    tokens = np.zeros((len(rows), max(2, *map(len, rows))), np.uint32)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
    ids, starts = (tokens & _ID).astype(np.int64), (tokens & _STARTS) > 0
    batch = {"input_ids": ids, "labels": np.where(((tokens & _LEARNED) > 0) & ~starts, ids, IGNORED_LABEL)}
    columns = np.arange(tokens.shape[1])
    if mask:
        batch["attention_mask"] = (columns < np.array([[max(len(row), 1)] for row in rows])).astype(np.int64)
    if pack:
        batch["position_ids"] = columns - np.maximum.accumulate(np.where(starts, columns, 0), axis=1)
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def hardest_row(length: int) -> np.ndarray:
    """For the planner: as long as any, and of two documents, which takes a mask."""
    row = np.full(length, _LEARNED | 1, np.uint32)
    row[length // 2] |= _STARTS
    return row
