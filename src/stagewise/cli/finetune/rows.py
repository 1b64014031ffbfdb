"""Write tokens into files on the disk, and read them back as rows, so that no corpus has to fit in memory."""

import array
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagewise.cli.finetune.files import BadLine
from stagewise.model.rows import IGNORED_LABEL

# A token is stored with two flags.
LEARNED, STARTS = np.uint32(1 << 31), np.uint32(1 << 30)
ID = np.uint32((1 << 30) - 1)
_SHOWN_PARTS, _SHOWN_CHARACTERS = 8, 240


class Tokenized(NamedTuple):
    line: int
    tokens: np.ndarray
    is_example: bool  # an example is truncated, whereas a document continues in the next row
    file: Path | None = None  # set if the data is a folder


class DatasetStats(NamedTuple):
    rows: int
    tokens: int
    truncated: int  # examples that were longer than a row
    dropped: int  # records that left nothing to learn
    digest: str


def write_rows(
    data: Path, records: Iterable[Tokenized], is_stream: bool, vocabulary: int, length: int, pack: bool, folder: Path
) -> DatasetStats:
    """Write the tokens and row offsets. With `pack`, a row holds as many whole examples as fit.

    Documents continue from row to row.
    """
    ends, digest = array.array("q", [0]), hashlib.sha256()
    total = truncated = dropped = 0
    with open(folder / "tokens", "wb") as file:
        for line, tokens, is_example, source in records:
            if (largest := (tokens & ID).max(initial=0)) >= vocabulary:
                raise BadLine(source or data, line, f"token {largest} is beyond the model's {vocabulary} embeddings")
            if is_example:
                truncated, tokens = truncated + (len(tokens) > length), tokens[:length]
            if not (tokens[int(not is_stream) :] & LEARNED).any():
                dropped += 1
                continue
            starts_row = not (pack or is_stream) or (is_example and total + len(tokens) > ends[-1] + length)
            ends.extend([total] if starts_row and total > ends[-1] else [])
            total += len(tokens)
            ends.extend(range(ends[-1] + length, total + 1, length))
            file.write(tokens.tobytes())
            digest.update(tokens.tobytes())
    ends.extend([total] if total > ends[-1] + 1 else [])
    (folder / "ends").write_bytes(ends.tobytes())
    digest.update(ends.tobytes())
    return DatasetStats(len(ends) - 1, total, truncated, dropped, digest.hexdigest())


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
    """Build a batch. Padding is on the right, so only an MoE router needs a mask. Positions separate documents."""
    rows = list(rows)
    tokens = np.zeros((len(rows), max(2, *map(len, rows))), np.uint32)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
    ids, starts = (tokens & ID).astype(np.int64), (tokens & STARTS) > 0
    batch = {"input_ids": ids, "labels": np.where(((tokens & LEARNED) > 0) & ~starts, ids, IGNORED_LABEL)}
    columns = np.arange(tokens.shape[1])
    if mask:
        batch["attention_mask"] = (columns < np.array([[max(len(row), 1)] for row in rows])).astype(np.int64)
    if pack:
        batch["position_ids"] = columns - np.maximum.accumulate(np.where(starts, columns, 0), axis=1)
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def describe(row: np.ndarray, tokenizer: Any) -> str:
    """Show the row's parts, one per line. They are quoted, so that control characters are escaped."""
    batch, lines = collate([row], pack=False), list[str]()
    pairs = zip(batch["input_ids"][0, : len(row)].tolist(), batch["labels"][0].tolist(), strict=False)
    for is_learned, part in itertools.groupby(pairs, lambda pair: pair[1] != IGNORED_LABEL):
        if len(lines) == _SHOWN_PARTS:
            lines.append("  ...")
            break
        text, half = tokenizer.decode([token for token, _ in part]), _SHOWN_CHARACTERS // 2
        shown = repr(text) if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]!r} ... {text[-half:]!r}"
        lines.append(f"  {'learned' if is_learned else 'context'}  {shown}")
    return "\n".join(lines)


def hardest_row(length: int) -> np.ndarray:
    """Return a worst-case row for planning: full length, with two documents, which requires a mask."""
    row = np.full(length, LEARNED | 1, np.uint32)
    row[length // 2] |= STARTS
    return row
