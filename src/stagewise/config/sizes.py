"""Parse memory sizes such as "20GiB"."""

import re
from fractions import Fraction

from stagewise.config.section import Section, as_float
from stagewise.config.settings import Budget

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?)b|b|bytes)?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int | None:
    """Return the size in bytes, or None. GiB is binary and GB is decimal. A bare "G" is ambiguous and rejected."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return None
    number, prefix, binary = match.groups()
    return int(Fraction(number) * ((1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1))


def read_budget(section: Section, key: str) -> Budget | None:
    if not section.has(key):
        return None
    value = section.values[key]
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    size = parse_size(value) if isinstance(value, str) else as_float(value)
    if size is None or not 1 <= size < 2**63:
        raise section.wrong(key, 'a number of bytes, a size such as "20GiB" or "500MB", or "auto"')
    return int(size)


def read_budgets(section: Section, key: str) -> Budget | tuple[Budget, ...] | None:
    """Read one budget, or a list with one for each stage."""
    if not isinstance(values := section.values.get(key), list | tuple):
        return read_budget(section, key)
    each = Section({f"{key}[{stage}]": value for stage, value in enumerate(values)}, section.name)
    each.require(*each.values)
    return tuple(filter(None, (read_budget(each, name) for name in each.values)))
