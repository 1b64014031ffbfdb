"""Numbers and tables as people read them, and text as they save it."""

import codecs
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


def encoding_of(start: bytes) -> str:
    """From a file's first four bytes."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in start[:2]:  # UTF-16 with no mark, if the first character is ASCII
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8-sig"


def decode_text(data: bytes) -> str:
    """With plain line ends. Raises UnicodeDecodeError."""
    return data.decode(encoding_of(data[:4])).replace("\r\n", "\n").replace("\r", "\n")
