"""All uses of Transformers internals, so that only this file needs review for a new Transformers release."""

import contextlib
import copy
import inspect
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import get_hf_quantizer
from transformers.utils import TransformersKwargs, output_capturing

from stagewise.utils.torch_private import own_buffers, own_children, own_parameters, shallow_copy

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


def collector() -> dict[str, list[Tensor]]:
    """Return the lists in which the running forward pass collects block outputs, such as hidden states."""
    return output_capturing._active_collector.get() or {}


def records() -> dict[str, list[Tensor]]:
    """Return the lists in which the running forward pass collects the block outputs that its loss needs."""
    return {name: found for name, found in collector().items() if not _NOT_FOR_LOSS.fullmatch(name)}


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
    stored = loading.revert_weight_conversion(model, dict(state))
    if stored.keys() == state.keys() or getattr(model, "hf_quantizer", None) is not None:
        return stored
    # Transformers' reverse renaming can give names that it does not load. It always loads the model's own.
    loaded = conversions(shallow_copy(model), {key: tensor.clone for key, tensor in stored.items()})
    return stored if loaded.keys() == state.keys() else state


def build(kind: Any, config: Any, **options: Any) -> Any:
    """Build a model of an Auto class or a concrete class."""
    if hasattr(kind, "from_config"):
        return kind.from_config(config, **options)
    return kind._from_config(config, **{key: value for key, value in options.items() if key != "trust_remote_code"})


def has_causal_model(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def tied_names(model: Any) -> set[str]:
    """Return the names that files may omit, because Transformers ties them to another when it loads the model."""
    state, ties = model.state_dict(keep_vars=True), getattr(model, "all_tied_weights_keys", {})
    return {name for name, source in ties.items() if name != source and state.get(name, 0) is state.get(source)}


def is_obsolete(model: Any, key: str) -> bool:
    """Return whether Transformers silently skips a stored tensor that the model has no place for."""
    patterns = *(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq", r"(^|\.)position_ids$"
    return any(re.search(pattern, key) for pattern in patterns)


def initial_values(model: Any, tensors: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """Return the values that Transformers gives these tensors if files lack them. It may have none for some."""
    # A tensor that the model's code leaves alone keeps its fill value, so it differs between two runs.
    with torch.random.fork_rng(devices=[]):
        other = _initialized(model, tensors, 1)
    values = _initialized(model, tensors, 0)
    return {tensor: value for tensor, value in values.items() if torch.equal(value, other[tensor])}


def _initialized(model: Any, tensors: Collection[Tensor], fill: int) -> dict[Tensor, Tensor]:
    """Initialize a copy of the model in which all other parameters are on the meta device."""
    wanted, places = set(tensors), dict[Tensor, tuple[Any, str]]()
    made: dict[Tensor, Tensor] = {}

    def stand_in(tensor: Tensor) -> Tensor:
        is_parameter = isinstance(tensor, nn.Parameter)
        if tensor in wanted:
            value = torch.full(tensor.shape, fill, dtype=tensor.dtype, device="cpu")
        else:
            value = torch.empty_like(tensor, device="meta") if is_parameter else tensor.clone()
        value = nn.Parameter(value, tensor.requires_grad) if is_parameter else value
        vars(value)["_is_hf_initialized"] = tensor not in wanted
        return value

    def visit(module: nn.Module) -> Any:
        clone = shallow_copy(module)
        vars(clone)["_is_hf_initialized"] = wanted.isdisjoint((*module.parameters(), *module.buffers()))
        tables: list[Any] = [own_parameters(clone), own_buffers(clone)]
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None:
                    table[name] = made[tensor] if tensor in made else made.setdefault(tensor, stand_in(tensor))
                    places.setdefault(tensor, (table, name))
        own_children(clone).update({key: visit(each) for key, each in own_children(module).items() if each is not None})
        return clone

    visit(model).initialize_weights()
    return {tensor: table[name].detach() for tensor, (table, name) in places.items() if tensor in wanted}


def use_quantized_layers(model: Any, config: Any) -> tuple[Any, bool]:
    """Replace layers as `from_pretrained` does. Return the config in effect, and whether it is that of the files."""
    quantizer, *_ = get_hf_quantizer(model.config, config, {"": "cpu"}, True, {})
    quantizer.preprocess_model(model, device_map=None)
    quantizer.postprocess_model(model)
    model.hf_quantizer = quantizer
    return quantizer.quantization_config, quantizer.pre_quantized
