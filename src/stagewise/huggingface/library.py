"""All uses of Transformers internals, so that only this file needs review for a new Transformers release."""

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

_NOT_FOR_LOSS = re.compile(r"_.*|hidden_states|.*attentions")


def use_torch_kernels(model: Any) -> None:
    """Disable hub kernels.

    Transformers picks them for the model's device and mode, and a stage changes both without telling it. A model is
    loaded in eval mode, whose kernels may have no backward pass.
    """
    if getattr(model, "use_kernels", False):
        if getattr(model, "kernel_config", None) is not None:
            warnings.warn("The model's kernel_config is not used: a split model runs torch's kernels.", stacklevel=4)
        model.reset_kernels()


def known_inputs(model: Any) -> set[str]:
    """Return the keywords that the model uses. It accepts others too, but silently drops them."""
    kinds = {type(part) for part in model.modules()}
    signatures = [inspect.signature(kind.forward).parameters for kind in kinds]
    with_kwargs = [each for each in signatures if any(p.kind is p.VAR_KEYWORD for p in each.values())]
    own = inspect.signature(type(model).forward).parameters
    return {*TransformersKwargs.__annotations__, *own, *(name for each in with_kwargs for name in each)}


def router_loss_weight(model: Any) -> float | None:
    """Return the coefficient of `aux_loss` in the model's own loss."""
    names = "router_aux_loss_coef", "aux_loss_coef"
    owners = model, model.config.get_text_config()
    return next((getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), None)


def is_saved_as_state_dict(model: Any) -> bool:
    """Return false for quantizers that cannot be saved, or that must first convert the whole model's weights."""
    quantizer: Any = getattr(model, "hf_quantizer", None)
    return quantizer is None or (
        bool(quantizer.is_serializable())
        and type(quantizer).get_state_dict_and_metadata is HfQuantizer.get_state_dict_and_metadata
    )


def recordable(model: Any) -> set[str]:
    return {name for part in model.modules() for name in getattr(part, "_can_record_outputs", None) or ()}


def prepare_to_record(model: Any) -> None:
    """Install the output-capturing hooks now. The model would do so in its first forward pass, on the stubs."""
    recorders = [part for part in model.modules() if getattr(part, "_can_record_outputs", None)]
    if recorders:
        output_capturing.maybe_install_capturing_hooks(recorders[0])


def records() -> dict[str, list[Tensor]]:
    """Return the lists in which the running forward pass collects the block outputs that its loss needs."""
    lists = output_capturing._active_collector.get() or {}
    return {name: found for name, found in lists.items() if not _NOT_FOR_LOSS.fullmatch(name)}


@contextlib.contextmanager
def recording(lists: dict[str, list[Tensor]]) -> Iterator[dict[str, list[Tensor]]]:
    token = output_capturing._active_collector.set(lists)
    try:
        yield lists
    finally:
        output_capturing._active_collector.reset(token)


def wider_dtypes(model: Any, dtype: torch.dtype) -> Callable[[str], torch.dtype | None]:
    """Return a function that gives fp32 for the tensors that a half-precision model keeps in fp32."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    return lambda name: torch.float32 if any(re.search(pattern, name) for pattern in patterns) else None


def conversions(model: Any, stored: Mapping[str, Callable[[], Tensor]]) -> dict[str, Callable[[], Tensor]]:
    """Return a loader for each model tensor. The stored tensors may be renamed, fused or split."""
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
    """Convert the tensors of complete modules to their stored form. This is the inverse of `conversions`."""
    return loading.revert_weight_conversion(model, state)
