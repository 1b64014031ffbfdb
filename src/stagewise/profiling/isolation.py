"""Undo the side effects of profiling, so that training starts from the state that the script set up."""

import contextlib
import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.model.chunk import Layer
from stagewise.runtime.buffers import LayerState, Stateful, record
from stagewise.utils.averages import reporting_to
from stagewise.utils.strides import is_ordinary

_CONTAINERS = dict, OrderedDict, defaultdict, Counter, set, list, deque


@contextlib.contextmanager
def preserve_layer(layer: Layer) -> Iterator[None]:
    """Restore a layer's weights, gradients, buffers and attributes on exit."""
    module = nn.Module() if layer.module is None else layer.module
    parameters = list(module.parameters())
    # Some forward passes change weights, such as that of an Embedding with max_norm.
    values = [p.detach().to("cpu", copy=True) if is_ordinary(p) else None for p in parameters]
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        state = LayerState(Stateful.of([layer]))
        with preserve_attributes(module.modules()), state.restored(), reporting_to(None), torch.enable_grad():
            yield
    finally:
        for parameter, value, gradient in zip(parameters, values, gradients, strict=True):
            parameter.grad = gradient
            if value is not None:
                parameter.data.copy_(value)


@contextlib.contextmanager
def preserve_attributes(modules: Iterable[nn.Module]) -> Iterator[None]:
    """A module that flags its first call, or counts its calls, must not see the profiler's calls."""
    tables = [vars(module) for module in modules]
    values = [value for table in tables for value in table.values()]
    containers = [(each, copy.copy(each)) for each in (*tables, *values) if type(each) in _CONTAINERS]
    tensors = [record(value) for value in values if type(value) is Tensor]
    try:
        yield
    finally:
        for container, content in containers:
            if _identities(container) != _identities(content):  # another thread may be reading an unchanged one
                container.clear()
                container.extend(content) if isinstance(container, list | deque) else container.update(content)
        for tensor in tensors:
            tensor.restore()


def _identities(container: Any) -> list[int]:
    return list(map(id, (*container, *container.values()) if isinstance(container, dict) else container))
