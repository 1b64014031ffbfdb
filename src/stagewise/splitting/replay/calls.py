"""Classify the torch functions that a forward pass calls, and find their arguments."""

import functools
import re
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from stagewise.utils.once import RUNS_ONCE


class Kind(Enum):
    METADATA = auto()  # a placeholder gives the right answer
    AUTOGRAD = auto()  # a placeholder gives the right answer if it is a weight
    READ = auto()  # copies a value to the host
    ONCE = auto()  # must run on one stage only, whatever its arguments are
    BACKWARD = auto()
    OTHER = auto()


_NAMES = {
    Kind.METADATA: "shape size dim ndim ndimension numel nelement __len__ dtype device layout element_size itemsize "
    "nbytes get_device is_floating_point is_complex is_cuda is_cpu is_meta is_mps is_xpu is_sparse is_nested "
    "is_quantized is_mkldnn result_type _version _set_grad_enabled grad_dtype",
    Kind.AUTOGRAD: "requires_grad requires_grad_ grad grad_fn is_leaf retains_grad register_hook "
    "register_post_accumulate_grad_hook __repr__",
    Kind.READ: "item tolist equal allclose __bool__ __int__ __float__ __index__ __contains__",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_RANDOM = re.compile(
    "rand|(?<!un)normal(?!i)|uniform|bernoulli|dropout|nomial|poisson|exponential|gumbel|cauchy|geometric|rrelu"
    "|standard_gamma|dirichlet"
)
_NUMBERS = frozenset({bool, int, float, type(None)})


@functools.lru_cache(4096)
def classify(func: Any) -> tuple[str, Kind]:
    """Return a function's name and kind. A property is named after its attribute."""
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", name)
    elif name in ("backward", "grad"):
        return name, Kind.BACKWARD
    is_collective = str(getattr(func, "__module__", "")).endswith("distributed_c10d")
    if is_collective or hasattr(func, RUNS_ONCE) or is_random(name):
        return name, Kind.ONCE
    return name, _KINDS.get(name, Kind.OTHER)


@functools.lru_cache(4096)
def is_random(name: str) -> bool:
    return bool(_RANDOM.search(name))


def arguments_of(args: Any, kwargs: dict[str, Any]) -> tuple[list[Tensor], list[Any]]:
    """Return the tensors and the numbers among a call's arguments, including those in tuples, lists and slices."""
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    _collect(args, tensors, numbers)
    if kwargs:
        _collect(kwargs.values(), tensors, numbers)
    return tensors, numbers


def _collect(values: Any, tensors: list[Tensor], numbers: list[Any]) -> None:
    for value in values:
        if type(value) in _NUMBERS:
            numbers.append(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, tuple | list):
            _collect(value, tensors, numbers)
        elif type(value) is slice:
            _collect((value.start, value.stop, value.step), tensors, numbers)


def is_constant_input(tensor: Tensor) -> bool:
    """Return whether a tensor of a micro-batch is sent to every stage, as token ids, masks and sparse matrices are.

    Each stage then computes attention masks and position embeddings for itself, and they are not sent.
    """
    is_index = tensor.dim() <= 2 and not (tensor.is_floating_point() or tensor.is_complex())
    return is_index or tensor.layout is not torch.strided
