"""Every use of Transformers' inner workings, so that a new release of it needs one file read."""

import contextlib
import copy
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils import output_capturing

_FOR_SHOW = re.compile(r"_.*|hidden_states|.*attentions")


def use_torch_kernels(model: Any) -> None:
    """Transformers picks hub kernels for the model's device and mode, and a stage changes both behind its back.

    A model is loaded in evaluation mode, whose kernels may have no backward pass.
    """
    if getattr(model, "use_kernels", False):
        if getattr(model, "kernel_config", None) is not None:
            warnings.warn("The model's kernel_config is not used: a split model runs torch's kernels.", stacklevel=4)
        model.reset_kernels()


def recordable(model: Any) -> set[str]:
    return {name for part in model.modules() for name in getattr(part, "_can_record_outputs", None) or ()}


def prepare_to_record(model: Any) -> None:
    """The model would add its hooks at its first forward pass, and then to stubs."""
    for part in model.modules():
        if getattr(part, "_can_record_outputs", None):
            return output_capturing.maybe_install_capturing_hooks(part)
    return None


def records() -> dict[str, list[Tensor]]:
    """Inside a forward pass: the lists in which it gathers what its loss needs of the blocks."""
    lists = output_capturing._active_collector.get() or {}
    return {name: found for name, found in lists.items() if not _FOR_SHOW.fullmatch(name)}


@contextlib.contextmanager
def recording(lists: dict[str, list[Tensor]]) -> Iterator[dict[str, list[Tensor]]]:
    token = output_capturing._active_collector.set(lists)
    try:
        yield lists
    finally:
        output_capturing._active_collector.reset(token)


def wider_dtypes(model: Any, dtype: torch.dtype) -> Callable[[str], torch.dtype | None]:
    """For the tensors that a model in half precision keeps in fp32."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    return lambda name: torch.float32 if any(re.search(pattern, name) for pattern in patterns) else None


def conversions(model: Any, stored: Mapping[str, Callable[[], Tensor]]) -> dict[str, Callable[[], Tensor]]:
    """How to get each of the model's tensors from the files', which may have other names, or be fused or apart."""
    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    getters: dict[str, Callable[[], Tensor]] = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if pattern is None:
            getters[name] = stored[key]
        else:
            groups.setdefault(name, []).append((key, pattern))

    def converted(first: str, converter: Any, name: str) -> Tensor:
        converter = copy.deepcopy(converter)
        for key, pattern in groups[first]:
            converter.add_tensor(first, key, pattern, stored[key])
        found = converter.convert(first, model=model, config=model.config)[name]
        return found[0] if isinstance(found, list) else found

    for first, members in groups.items():
        converter = next(each for each in reversed(converters) if members[0][1] in each.source_patterns)
        for target in converter.target_patterns:
            name = first.replace(converter.target_patterns[0], target)
            getters[name] = lambda first=first, converter=converter, name=name: converted(first, converter, name)  # type: ignore[misc]
    model._weight_conversions = [each for each in transforms if each.was_used()]
    return getters


def as_stored(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The reverse of `conversions`, for some whole modules' tensors."""
    return loading.revert_weight_conversion(model, state)
