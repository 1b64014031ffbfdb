"""Stream the records of a file, a folder or a data set on the hub."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stagewise.cli.finetune.arrow_files import is_arrow, read_arrow
from stagewise.cli.finetune.csv_files import looks_like_table, read_csv
from stagewise.cli.finetune.files import JSON_SUFFIXES, TABLE_SUFFIXES, BadLine, read_text, start_of, suffix_of
from stagewise.cli.finetune.formats import Record, record_of
from stagewise.cli.finetune.json_files import looks_like_json, read_json
from stagewise.cli.finetune.plain_text import pieces
from stagewise.cli.finetune.sources import files_of
from stagewise.errors import ConfigError

_Reader = Callable[[Path], Iterator[tuple[int, Any]]]


def has_records(source: Path) -> bool:
    """Return whether the data consists of records, in any file format, rather than plain text."""
    return _reader_of(files_of(source)[0]) is not None


def read_records(source: Path) -> Iterator[Record]:
    """Yield the records. Plain text is yielded as pieces of one document, and only the first has line 1."""
    paths = files_of(source)
    readers = {path: reader for path in paths if (reader := _reader_of(path))}
    if not readers:
        yield from _from_text(paths)
    elif texts := [path for path in paths if path not in readers]:
        raise ConfigError(f"{next(iter(readers))} holds records, but {texts[0]} is plain text. Name only one kind.")
    for path, reader in readers.items():
        for line, value in reader(path):
            try:
                record = record_of(line, value)
                json.dumps(record, ensure_ascii=False, default=str).encode()
            except UnicodeError:
                raise BadLine(path, line, "it holds half of a surrogate pair, which is not a valid character") from None
            except (ValueError, RecursionError) as error:
                raise BadLine(path, line, str(error)) from None
            yield record if path == source else record._replace(file=path)


def _reader_of(path: Path) -> _Reader | None:
    """Return the reader for a file of records, or None for plain text."""
    if is_arrow(path):
        return read_arrow
    if (suffix := suffix_of(path)) in (".xlsx", ".xls", ".ods"):
        raise ConfigError(f"{path} is a spreadsheet. Save it as CSV in UTF-8.")
    if suffix in JSON_SUFFIXES or looks_like_json(start := start_of(path)):
        return read_json
    return read_csv if suffix in TABLE_SUFFIXES or looks_like_table(start) else None


def _from_text(paths: list[Path]) -> Iterator[Record]:
    def parts() -> Iterator[str]:
        part = "\n"
        for path in paths:
            if not part.endswith("\n"):  # or two files' words would run together
                yield (part := "\n")
            for part in read_text(path, 2**16):
                yield part

    line = 1
    for number, piece in enumerate(pieces(parts())):
        yield Record(max(line, 2) if number else 1, piece)
        line += piece.count("\n")
