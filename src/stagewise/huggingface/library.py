"""Every use of Transformers' inner workings, so that a new release of it needs one file read."""

import contextlib
import copy
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import HfQuantizer
from transformers.utils import TransformersKwargs, output_capturing

_FOR_SHOW = re.compile(r"_.*|hidden_states|.*attentions")


def use_torch_kernels(model: Any) -> None:
    """Transformers picks hub kernels for the model's device and mode, and a stage changes both behind its back.

    A model is loaded in evaluation mode, whose kernels may have no backward pass.
    """
    if getattr(model, "use_kernels", False):
        if getattr(model, "kernel_config", None) is not None:
            warnings.warn("The model's kernel_config is not used: a split model runs torch's kernels.", stacklevel=4)
        model.reset_kernels()


def known_inputs(model: Any) -> set[str]:
    """A model takes any other keyword too, and hands it down until it is dropped."""
    kinds = {type(part) for part in model.modules()}
    signatures = [inspect.signature(kind.forward).parameters for kind in kinds]
    takers = [each for each in signatures if any(p.kind is p.VAR_KEYWORD for p in each.values())]
    own = inspect.signature(type(model).forward).parameters
    return {*TransformersKwargs.__annotations__, *own, *(name for each in takers for name in each)}


def router_loss_weight(model: Any) -> float | None:
    """What the model's own loss multiplies its output's `aux_loss` by."""
    names = "router_aux_loss_coef", "aux_loss_coef"
    owners = model, model.config.get_text_config()
    return next((getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), None)


def is_saved_as_state_dict(model: Any) -> bool:
    """Some quantizers cannot be saved, and others first convert the whole model's weights."""
    quantizer: Any = getattr(model, "hf_quantizer", None)
    return quantizer is None or (
        bool(quantizer.is_serializable())
        and type(quantizer).get_state_dict_and_metadata is HfQuantizer.get_state_dict_and_metadata
    )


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
