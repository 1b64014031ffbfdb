"""Mark a function with side effects, which a split model must run once although all its stages run the calling code."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch.overrides import handle_torch_function

from stagewise.utils.torch_private import is_function_mode_enabled

RUNS_ONCE = "_stagewise_runs_once"
_P = ParamSpec("_P")
_R = TypeVar("_R")


def runs_once(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Turn a function into a torch function, so that the splitter sees its calls."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if is_function_mode_enabled():
            return handle_torch_function(wrapper, (), *args, **kwargs)
        return function(*args, **kwargs)

    setattr(wrapper, RUNS_ONCE, True)
    return wrapper
