"""Check a config's ``params`` against the torch class that will receive them.

torch checks ranges but not types: ``nesterov="no"`` is true to it, ``lr=True``
is 1, and ``lr="1e-3"`` fails without naming the key.
"""

import inspect
import math
import re
from collections.abc import Callable, Collection
from numbers import Real
from typing import Any, TypeVar

import torch

from stagewise.config.section import Section, as_float, wrong_value
from stagewise.errors import ConfigError

Built = TypeVar("Built")


def checked_arguments(kind: Callable[..., Any], params: Section, own_keys: Collection[str] = ()) -> dict[str, Any]:
    """Return the keywords for ``kind(first, ...)``. ``own_keys`` are allowed, and left for the caller to read."""
    _, *rest = inspect.signature(kind).parameters.values()
    accepted = {parameter.name: parameter for parameter in rest}
    params.allow_only((*accepted, *own_keys))
    params.require(*(parameter.name for parameter in rest if parameter.default is parameter.empty))
    return {
        name: _checked(params.values[name], params.path(name), parameter)
        for name, parameter in accepted.items()
        if params.has(name)
    }


def construct(kind: Callable[..., Built], first: object, arguments: dict[str, Any], params: Section) -> Built:
    """Call ``kind``, and re-raise its validation errors as ``ConfigError``."""
    try:
        return kind(first, **arguments)
    except (ValueError, TypeError, KeyError, IndexError, RuntimeError, ZeroDivisionError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise ConfigError(f"'{params.name}' {arguments} is refused: {error}") from error


def _checked(value: Any, path: str, parameter: inspect.Parameter) -> Any:
    # Annotations come as text or as objects, depending on the torch module.
    kinds = set(re.findall(r"\w+", f"{parameter.annotation} {type(parameter.default).__name__}"))
    if isinstance(value, torch.Tensor):
        return value.clone()  # Schedulers write into a tensor learning rate, and this one belongs to the user.
    if "Callable" in kinds:
        if not all(map(callable, value if isinstance(value, list | tuple) else [value])):
            raise wrong_value(path, value, "a function, which only a Python dict can hold")
    elif "bool" in kinds:
        if not isinstance(value, bool):
            raise wrong_value(path, value, "true or false")
    elif kinds & {"tuple", "Tuple"}:
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise wrong_value(path, value, "a pair of numbers")
        # torch rejects betas of [0, 0.99] for the mix of int and float.
        return tuple(_number(item, f"{path}[{i}]", kinds, parameter.default[i]) for i, item in enumerate(value))
    elif kinds & {"float", "int"}:
        if isinstance(value, list | tuple) and kinds & {"list", "List", "Iterable", "Sequence"}:
            return [_number(item, f"{path}[{i}]", kinds, None) for i, item in enumerate(value)]
        return _number(value, path, kinds, parameter.default)
    return value


def _number(value: Any, path: str, kinds: set[str], default: object) -> Any:
    if isinstance(value, torch.Tensor) or (value is None and kinds & {"None", "Optional"}):
        return value
    number = as_float(value)
    signed = isinstance(default, Real) and default < 0
    if not math.isfinite(number) or (number < 0 and not signed):
        raise wrong_value(path, value, "a finite number" if signed else "a finite number, 0 or more")
    return int(number) if "float" not in kinds and number.is_integer() else number
