"""Read typed values from one section of a config.

Python would take ``"false"`` for true and ``True`` for 1, and a job would then
run for days on a setting that nobody chose. So every value passes through here,
and every error gives the full key, the value and a suggested fix.
"""

import difflib
import math
import reprlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeVar

from stagewise.errors import ConfigError

Default = TypeVar("Default")
Name = TypeVar("Name", bound=str)


def nearest(name: object, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    """Return the known name that ``name`` most likely misspells."""
    spellings = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(str(name).lower(), spellings, n=1, cutoff=cutoff)
    return spellings[matches[0]] if matches else None


def suggest(name: object, known: Collection[str]) -> str:
    """Return a sentence that suggests the closest name, or lists all names if none is close."""
    if near := nearest(name, known):
        return f"Did you mean '{near}'?"
    return f"Choose from: {', '.join(known)}."


def wrong_value(path: str, value: object, wanted: str) -> ConfigError:
    """Return the error for a value that is not what ``wanted`` describes."""
    message = f"'{path}' is {reprlib.repr(value)}, but must be {wanted}."
    if isinstance(value, str):
        word = value.strip().lower()
        if word == "auto":
            message += ' Only the Hugging Face Trainer fills in "auto": write the value itself.'
        elif word in ("true", "false"):
            message += f" This is text: write {word} without quotes ({word.title()} in Python)."
        elif (number := _spelled_number(word)) is not None:
            message += f" This is text: write {number} without quotes."
    return ConfigError(message)


def _spelled_number(word: str) -> float | None:
    try:
        number = float(word)
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    return int(number) if number.is_integer() else number


def as_float(value: object) -> float:
    """Return a real number as a float, and NaN, which fails every comparison, for anything else."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.nan


@dataclass(frozen=True)
class Section:
    """A read-only view of a mapping. A key set to ``None`` counts as absent."""

    values: Mapping[str, Any]
    name: str = ""

    def path(self, key: object) -> str:
        return f"{self.name}.{key}" if self.name else str(key)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def require(self, *keys: str) -> None:
        for key in keys:
            if not self.has(key):
                raise ConfigError(f"'{self.path(key)}' is missing, and has no default. Add it.")

    def allow_only(self, known: Collection[str], elsewhere: Mapping[str, str] | None = None) -> None:
        """Raise an error for unknown keys. ``elsewhere`` maps other sections' keys to where they belong."""
        for key in self.values:
            if key in known:
                continue
            if elsewhere and key in elsewhere:
                raise ConfigError(f"'{self.path(key)}' is in the wrong place. It belongs {elsewhere[key]}.")
            raise ConfigError(f"'{self.path(key)}' is not a known key. {suggest(key, known)}")

    def wrong(self, key: str, wanted: str) -> ConfigError:
        return wrong_value(self.path(key), self.values.get(key), wanted)

    def section(self, key: str) -> "Section":
        """Return the section under ``key``, empty if it is absent."""
        values = self.values[key] if self.has(key) else {}
        if not isinstance(values, Mapping):
            raise self.wrong(key, "a section: keys and values in braces")
        return Section(values, self.path(key))

    def flag(self, key: str, default: Default) -> bool | Default:
        if not self.has(key):
            return default
        if not isinstance(self.values[key], bool):
            raise self.wrong(key, "true or false")
        return self.values[key]

    def integer(self, key: str, default: Default, *, minimum: int = 0) -> int | Default:
        if not self.has(key):
            return default
        value = self.values[key]
        if not (as_float(value).is_integer() and value >= minimum):
            raise self.wrong(key, f"a whole number, {minimum} or more")
        # torch takes seeds and sizes as 64-bit integers.
        if value >= 2**64:
            raise self.wrong(key, "below 2**64")
        return int(value) if isinstance(value, Integral) else int(float(value))

    def number(self, key: str, default: Default, *, positive: bool = False) -> float | Default:
        if not self.has(key):
            return default
        number = as_float(self.values[key])
        if not 0 <= number < math.inf or (positive and number == 0):
            raise self.wrong(key, "a finite number above 0" if positive else "a finite number, 0 or more")
        return number

    def text(self, key: str, default: Default) -> str | Default:
        if not self.has(key):
            return default
        value = self.values[key]
        if not isinstance(value, str) or not value.strip():
            raise self.wrong(key, "a name")
        return value.strip()

    def one_of(self, key: str, default: Name, names: Collection[Name]) -> Name:
        if not self.has(key):
            return default
        value = self.values[key]
        for name in names:
            if isinstance(value, str) and value.strip().lower() == name.lower():
                return name
        error = self.wrong(key, f"one of {', '.join(map(repr, names))}")
        if near := nearest(value, names):
            raise ConfigError(f"{error} Did you mean '{near}'?")
        raise error
