"""Open data files, compressed or not, and report errors with their line. Also names the output files."""

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import BinaryIO, cast

from stagewise.errors import ConfigError

RECORD, CHECKPOINTS, TOKENS, HELD_BACK = "finetune.json", "checkpoints", ".tokens", "validation.jsonl"
SETTINGS, HISTORY, PLOT, SAMPLES, ADAPTER = "settings.yaml", "history.csv", "loss.png", "samples.jsonl", "adapter"
EVAL_TOKENS = f"{TOKENS}/validation"
MOST_RECORD = 2**24  # characters
JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
ARROW_SUFFIXES = ".parquet", ".arrow"
_UNDECODED = re.compile("[\0\ud800-\udfff]")
_NOT_TEXT = "this is not UTF-8 or UTF-16 text. Unpack it, or save it as UTF-8"


class BadLine(ConfigError):
    def __init__(self, path: Path, line: int, problem: str) -> None:
        super().__init__(f"{path}, {'row' if suffix_of(path) in ARROW_SUFFIXES else 'line'} {line}: {problem}.")


def suffix_of(path: Path) -> str:
    """Return the suffix in lower case, ignoring a gzip suffix."""
    return Path(re.sub(r"\.(gz|gzip)$", "", path.name.lower())).suffix


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as file:
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ConfigError(f"{path} is a damaged gzip file ({error}). Copy or download it again.") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror or error}.") from None


def read_text(path: Path, size: int, by_line: bool = False) -> Generator[str, None, None]:
    """Yield the text in parts of at most `size` characters, with normalized line ends."""
    line = 1
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            try:
                while part := text.readline(size) if by_line else text.read(size):
                    if found := _UNDECODED.search(part):
                        problem = f"it holds a NUL character, so {_NOT_TEXT}" if found[0] == "\0" else _NOT_TEXT
                        raise BadLine(path, line + part.count("\n", 0, found.start()), problem)
                    line += part.count("\n")
                    yield part
            except UnicodeError:
                raise BadLine(path, line, _NOT_TEXT) from None


def start_of(path: Path) -> str:
    """Return enough of the text to detect its format."""
    with contextlib.closing(read_text(path, 2**18)) as parts:
        return next(parts, "")
