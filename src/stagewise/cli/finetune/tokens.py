"""Turn records into tokens, and flag those that are learned."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.cli.finetune.files import BadLine
from stagewise.cli.finetune.formats import Record
from stagewise.cli.finetune.records import has_records, read_records
from stagewise.cli.finetune.replies import Chat, DroppedCalls
from stagewise.cli.finetune.rows import ID, LEARNED, STARTS, Tokenized
from stagewise.cli.finetune.templates import Template
from stagewise.errors import ConfigError
from stagewise.utils.text import counted, listed

# A tokenizer takes hundreds of bytes for each token, so a long text goes through it in overlapping windows.
_WINDOW, _OVERLAP = 2**16, 2**10


def tokenized(data: Path, template: Template, length: int) -> Iterator[Tokenized]:
    """Yield each record's tokens. At the end, print warnings about what the chat template dropped."""
    is_stream, dropped_roles = not has_records(data), set[str]()
    first_with_calls = with_calls = 0
    for record in read_records(data):
        if record.messages is None:
            yield Tokenized(record.line, _of_text(record, template, is_stream, length), record.is_example, record.file)
            continue
        path = record.file or data
        if not template.tokenizer.chat_template:
            raise BadLine(path, record.line, "the tokenizer has no chat template. Use 'prompt' and 'completion'")
        chat = Chat(record, template)
        try:
            text, learned = chat.marked()
        except DroppedCalls:
            first_with_calls, with_calls = first_with_calls or record.line, with_calls + 1
            continue
        except Exception as error:
            raise BadLine(path, record.line, f"the chat template fails: {error}") from None
        dropped_roles |= chat.dropped_roles
        tokens = _encode(template.tokenizer, text, learned, False, length)  # a template writes its own special tokens
        tokens[:1] |= STARTS
        yield Tokenized(record.line, tokens, True, record.file)
    if with_calls:
        print(
            f"Warning: the chat template drops tool calls. Left out for that: {counted(with_calls, 'chat')}, the first "
            f"on line {first_with_calls}. To learn them, use a model whose template writes tool calls."
        )
    if dropped_roles:
        print(f"Warning: the chat template drops messages with the role {listed(dropped_roles)}. The model sees none.")
    if not (template.stop_ids or is_stream):
        print("Warning: the model has no stop token, so it cannot learn to stop. Set the tokenizer's eos_token.")


def _of_text(record: Record, template: Template, is_stream: bool, length: int) -> np.ndarray:
    text, is_first = record.prompt + record.text, record.line == 1 or not is_stream
    if not is_stream and text.rstrip().endswith(tuple(template.stops)):
        text = text.rstrip()
    most = length if record.is_example else None
    tokens = _encode(template.tokenizer, text, [(len(record.prompt), len(text))], is_first, most)
    if text and not is_stream and template.stop_ids:
        if len(tokens) and (tokens[-1] & ID) in template.stop_ids:
            tokens[-1] |= LEARNED
        else:
            tokens = np.append(tokens, np.uint32(template.stop_ids[0]) | LEARNED)
    tokens[: int(is_first)] |= STARTS
    return tokens


def _encode(
    tokenizer: Any, text: str, learned: list[tuple[int, int]], add_special: bool, most: int | None
) -> np.ndarray:
    """Tokenize the text, possibly stopping after `most` tokens. `learned` holds sorted character ranges."""
    starts, ends = np.array([*learned, (len(text) + 1, len(text) + 1)]).T
    parts, count, context, done = [], 0, 0, 0
    while True:
        edge = done + _WINDOW
        window = text[context : edge + _OVERLAP]
        found = tokenizer(window, add_special_tokens=add_special, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in found:
            raise ConfigError("This tokenizer does not return token offsets. Use one with a tokenizer.json.")
        ids, spans = np.array(found["input_ids"], np.uint32), np.array(found["offset_mapping"], int).reshape(-1, 2)
        own = np.flatnonzero([each is not None for each in found.sequence_ids()])
        first, last = (own[0], own[-1] + 1) if len(own) else (len(ids), len(ids))
        before, tokens, after, spans = ids[:first], ids[first:last], ids[last:], spans[first:last] + context
        # A text that was formatted by hand already has what the tokenizer adds.
        if not done:
            parts.append(before[: len(before) - int(len(before) and before[-1] in tokens[:1])])
        after = after[int(len(after) and after[0] in tokens[-1:]) :]
        tokens[starts[np.searchsorted(ends, spans[:, 0], "right")] < spans[:, 1]] |= LEARNED
        is_last = edge + _OVERLAP >= len(text)
        parts.append(tokens[(spans[:, 0] >= done) & (is_last | (spans[:, 0] < edge))])
        count += len(parts[-1])
        if is_last or (most is not None and count > most):
            return np.concatenate([*parts, after])
        # The next window starts where a token does, so both split a long word in the same way.
        context, done = int(spans[spans[:, 0] >= edge - _OVERLAP, 0].min(initial=edge)), edge
