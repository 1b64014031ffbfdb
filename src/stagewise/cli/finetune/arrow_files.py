"""Stream the rows of Parquet files, and of the Arrow files that `Dataset.save_to_disk` writes."""

import contextlib
import gzip
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stagewise.cli.finetune.files import ARROW_SUFFIXES, open_bytes, suffix_of
from stagewise.cli.finetune.formats import COLUMNS, NEEDED, format_of
from stagewise.errors import ConfigError
from stagewise.utils.text import listed

_PARQUET_START = b"PAR1\x15"
_ROWS_AT_ONCE = 16


def is_arrow(path: Path) -> bool:
    with open_bytes(path) as file:
        return file.read(len(_PARQUET_START)) == _PARQUET_START or suffix_of(path) in ARROW_SUFFIXES


def read_arrow(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's number and its cells, keyed by column."""
    try:
        import pyarrow
    except ImportError:
        raise ConfigError(f'Reading {path} needs pyarrow. Run: pip install "stagewise[huggingface]"') from None
    number = 0
    with open_bytes(path) as file, contextlib.ExitStack() as cleanup:
        if isinstance(file, gzip.GzipFile):  # Parquet is read out of order, and gzip can only start again
            packed, file = file, cleanup.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, file)
            file.seek(0)
        try:
            for batch in _batches(path, file):
                kind = pyarrow.struct(batch.schema)
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                        number += 1
                        yield number, _plain(row, kind)
        except (pyarrow.ArrowException, UnicodeError, json.JSONDecodeError) as error:
            raise ConfigError(f"{path} cannot be read as Parquet or Arrow at row {number + 1}: {error}") from None


def _batches(path: Path, file: Any) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    def wanted(names: list[str]) -> list[str]:
        if not format_of([name.strip().lower() for name in names]):
            raise ConfigError(f"{path} needs the columns {NEEDED}, but has {listed(names, 8)}.")
        return [name for name in names if name.strip().lower() in COLUMNS]

    if suffix_of(path) == ".arrow":
        stream = pyarrow.ipc.open_stream(file)
        columns = wanted(stream.schema.names)
        return (batch.select(columns) for batch in stream)
    # By default a whole row group is read at once, and that may be the whole file.
    table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, arrow_extensions_enabled=True)
    return table.iter_batches(_ROWS_AT_ONCE, columns=wanted(table.schema_arrow.names), use_threads=False)


def _plain(value: Any, kind: Any) -> Any:
    """Restore the JSON form. Arrow fills an object's missing keys with nulls, which a template would print."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {key: _plain(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if hasattr(kind, "item_type"):
        return {key: _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(item, kind.value_type) for item in value]
    return value
