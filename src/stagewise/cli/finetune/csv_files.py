"""Stream the rows of CSV and TSV files, as spreadsheets save them.

The header decides the delimiter. Counting characters cannot, since the cells are prose and full of commas.
"""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stagewise.cli.finetune.files import MOST_RECORD, BadLine, read_text, start_of, suffix_of
from stagewise.cli.finetune.formats import COLUMNS, NEEDED, format_of
from stagewise.utils.text import counted, listed

_DELIMITERS = ",\t;|"
_MAY_BE_EMPTY = "prompt", "instruction"
_MOST_TITLES = 20  # lines above the header
_QUOTING = "Put a cell that holds the delimiter, a line break or a quote in double quotes, and double the quotes in it"


class _Header(NamedTuple):
    line: int
    delimiter: str
    is_spaced: bool  # a space follows each delimiter
    names: list[str]


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip().strip("\ufeff").lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _candidates(start: str, delimiters: str) -> Iterator[_Header]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_RECORD))
    for number, line in enumerate(start.split("\n", _MOST_TITLES + 1)[: _MOST_TITLES + 1], 1):
        if declared := re.fullmatch(r'"?sep=(.)"?\W*', line, re.IGNORECASE):
            delimiters = declared[1]
            continue
        for delimiter in delimiters:
            if names := _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))):
                yield _Header(number, delimiter, f"{delimiter} " in line, names)


def _header(start: str, delimiters: str) -> _Header | None:
    """Return the line that names the most known columns, or else the first that has several cells."""
    rows = list(_candidates(start, delimiters))

    def is_header(row: _Header) -> bool:
        # Under a row that is as wide, a lone "text" is more likely a cell than a name.
        above = (other for other in rows if other.line < row.line and other.delimiter == row.delimiter)
        needed = format_of(row.names)
        return bool(needed) and (len(needed) > 1 or all(len(other.names) < max(len(row.names), 2) for other in above))

    if known := list(filter(is_header, rows)):
        return max(known, key=lambda row: len(COLUMNS.intersection(row.names)))
    return next((row for row in rows if len(row.names) > 1), rows[0] if rows else None)


def looks_like_table(start: str) -> bool:
    """Detect a table without a known suffix. Prose has commas too, so the header must consist of names."""
    header = _header(start, _DELIMITERS.removesuffix("|"))
    if header is None or not all(re.fullmatch(r"(\w[\w.:-]*( \w+){0,2})?", name) for name in header.names):
        return False
    lines, needed = start.split("\n", header.line), format_of(header.names)
    titles, body = sum(map(bool, lines[: header.line - 1])), "".join(lines[header.line :])
    if len(header.names) == 1:
        return bool(needed) and body.startswith(('"[{', "[{"))
    if needed:
        return titles <= 5 and (len(needed) > 1 or not header.is_spaced)
    if header.is_spaced or titles > 1 or not all(name.isidentifier() for name in filter(None, header.names)):
        return False
    rows = csv.reader(io.StringIO(body), delimiter=header.delimiter)
    widths = [len(row) for row in itertools.islice(filter(None, rows), _MOST_TITLES)]
    widths = widths[:-1] if widths[2:] else widths  # the last may be truncated
    return len(set(widths)) == 1 and widths[0] >= len(header.names)


def _rows(path: Path, header: _Header) -> Iterator[tuple[int, list[str]]]:
    def lines() -> Iterator[str]:
        for text in itertools.islice(read_text(path, MOST_RECORD, by_line=True), header.line, None):
            if len(text) == MOST_RECORD:
                raise csv.Error(f"a line is over the limit of {MOST_RECORD:,} characters")
            yield text

    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise BadLine(path, line, f"this row is not valid CSV ({error}). {_QUOTING}") from None


def read_csv(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's first line number and its cells, keyed by column."""
    header = _header(start_of(path), "\t" + _DELIMITERS if suffix_of(path) == ".tsv" else _DELIMITERS)
    if header is None:
        if any(part.strip() for part in read_text(path, 2**16)):
            raise BadLine(path, 1, f"a CSV or TSV table needs a header in its first {_MOST_TITLES} lines")
        return
    names, left_out, first_left_out = header.names, 0, 0
    if not (needed := format_of(names)):
        found = listed((name[:40] for name in names), 8)
        raise BadLine(path, header.line, f"a CSV or TSV table needs a header with {NEEDED}, but this one has {found}")
    if twice := {name for name in COLUMNS if names.count(name) > 1}:
        raise BadLine(path, header.line, f"the column {listed(twice)} is given twice")
    for line, cells in _rows(path, header):
        if not (filled := _names(cells)) or filled == names:  # joined files repeat their header
            continue
        if cells[0].rstrip() == "```" and not cells[1:]:
            raise BadLine(path, line, "this is a Markdown code fence, not CSV. Remove it")
        # In a single column, a comma at the end is more likely part of the text than an empty cell.
        if len(cells) < len(names) or len(filled if names[1:] else cells) > len(names):
            sizes = f"{counted(len(cells), 'cell')}, but the header has {len(names)}"
            raise BadLine(path, line, f"this row of the CSV or TSV table has {sizes}. {_QUOTING}")
        row = {name: cell for name, cell in zip(names, cells, strict=False) if cell or name in _MAY_BE_EMPTY}
        if format_of(row):
            yield line, row
        else:
            left_out, first_left_out = left_out + 1, first_left_out or line
    if left_out:
        rows = f"{counted(left_out, 'row')} with an empty {needed[-1]!r}"
        warnings.warn(f"{path}: left out {rows}, the first on line {first_left_out}.", stacklevel=1)
