"""Choose the split points of a list of layers. No method leaves a chunk empty."""

import itertools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from stagewise.config.section import suggest
from stagewise.errors import ConfigError
from stagewise.plan.balance import Bounds, balanced, uniform


def choose_bounds(method: Any, names: Sequence[str], chunks: int, count_parameters: Callable[[], list[int]]) -> Bounds:
    if not isinstance(method, str):
        return _explicit(method, len(names), chunks)
    kind, _, pattern = method.strip().partition(":")
    match kind.lower():
        case "uniform":
            return uniform(len(names), chunks)
        case "parameters":
            return balanced(count_parameters(), chunks) if chunks > 1 else (0, len(names))
        case "type":
            return balanced(_matches(pattern, names), chunks)
    known = ("uniform", "parameters", "type:REGEX", "auto")
    raise ConfigError(f"partition_method is {method!r}, not a method or a list of split points. {suggest(kind, known)}")


def _matches(pattern: str, names: Sequence[str]) -> list[int]:
    try:
        found = [int(bool(re.search(pattern.strip(), name, re.IGNORECASE))) for name in names]
    except re.error as error:
        raise ConfigError(f"partition_method 'type:{pattern}' has an invalid regular expression: {error}.") from None
    if not any(found):
        types = ", ".join(dict.fromkeys(names))
        raise ConfigError(f"partition_method 'type:{pattern}' matches no layer. The layer types are {types}.")
    return found


def _explicit(points: Any, layers: int, chunks: int) -> Bounds:
    try:
        bounds = (0, *map(operator.index, points), layers)
    except TypeError:
        bounds = ()
    if len(bounds) != chunks + 1 or any(start >= stop for start, stop in itertools.pairwise(bounds)):
        raise ConfigError(
            f"partition_method is {points!r}, but splitting {layers} layers into {chunks} parts needs {chunks - 1} "
            f"increasing layer indices from 1 to {layers - 1}, such as {list(uniform(layers, chunks)[1:-1])}."
        )
    return bounds
