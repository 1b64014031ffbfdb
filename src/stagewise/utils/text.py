"""Format numbers, lists and tables for messages, and decode text files."""

import json
from collections.abc import Iterable, Sequence


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(f"  {line}".rstrip() for line in lines)


def format_range(start: int, stop: int) -> str:
    return str(start) if stop == start + 1 else f"{start}-{stop - 1}"


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def listed(names: Iterable[str], most: int = 4) -> str:
    ordered = sorted(names)
    return ", ".join(map(repr, ordered[:most])) + (f" and {len(ordered) - most} more" if ordered[most:] else "")


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and normalize the line ends.

    Raises:
        UnicodeDecodeError: If the data is not valid in the detected encoding.
    """
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
