"""Build a pretrained model with hollow weights, and read each layer's from the files when a rank needs it."""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.utils.hub import cached_file

from stagewise.errors import ConfigError
from stagewise.huggingface import library
from stagewise.huggingface.views import hollow
from stagewise.storage.tensor_files import TensorFile
from stagewise.text import listed

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_WHERE = "revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download"
_PEFTS_COPY = re.compile(r"\.modules_to_save\.[^.]+")


class StoredWeights:
    """A weight that has not been read is NaN, so it cannot be trained on unnoticed."""

    def __init__(self) -> None:
        self._getters: dict[Tensor, tuple[str, Callable[[], Tensor]]] = {}
        self._filled: set[Tensor] = set()

    def add(self, tensor: Tensor, name: str, get: Callable[[], Tensor]) -> None:
        self._getters[tensor] = name, get
        _empty(tensor)

    def add_copy(self, tensor: Tensor, original: Tensor) -> None:
        self.add(tensor, *self._getters[original])

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._getters

    def fill(self, module: nn.Module) -> None:
        # The largest first, so that what a cast takes beside it comes when little else is there.
        for tensor in sorted(self._own(module), key=Tensor.numel, reverse=True):
            name, get = self._getters[tensor]
            if tensor not in self._filled:
                if (found := get()).shape != tensor.shape:
                    raise ConfigError(
                        f"{name!r} is {list(found.shape)} in the files, but {list(tensor.shape)} by the config."
                    )
                tensor.data = found.to(tensor.dtype).contiguous()
                self._filled.add(tensor)
                del found

    def empty(self, module: nn.Module) -> None:
        for tensor in self._own(module):
            _empty(tensor)
            self._filled.discard(tensor)

    def _own(self, module: nn.Module) -> list[Tensor]:
        return [parameter for parameter in module.parameters() if parameter in self._getters]


def _empty(tensor: Tensor) -> None:
    tensor.data = hollow(tensor.shape, tensor.dtype, value=math.nan if tensor.is_floating_point() else 0)


def open_pretrained(
    name: str | os.PathLike[str], peft_config: Any, dtype: Any, arguments: dict[str, Any]
) -> tuple[nn.Module, StoredWeights]:
    where = {key: value for key, value in arguments.items() if key in _WHERE}
    model = build_hollow(name, dtype, arguments)
    with explained(name):
        files = [TensorFile(path) for path in _weight_files(os.fspath(name), where)]
    with contextlib.suppress(OSError):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, **where)
    getters = library.conversions(model, {key: file.lazy(key).get for file in files for key in file.names()})

    names: dict[Tensor, list[str]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, []).append(key)
    weights, missing = StoredWeights(), []
    for tensor, own in names.items():
        found = [key for key in own if key in getters]
        if len(found) > 1 and not torch.equal(getters[found[0]](), getters[found[1]]()):
            raise ConfigError(
                f"The config ties {listed(found)}, but they differ in the files. Pass "
                'model_arguments={"tie_word_embeddings": False}.'
            )
        if found and isinstance(tensor, nn.Parameter):
            weights.add(tensor, found[0], getters[found[0]])
        elif found:
            tensor.copy_(getters[found[0]]())
        elif isinstance(tensor, nn.Parameter):
            missing.append(own[0])
    if missing:
        raise ConfigError(
            f"The files of {os.fspath(name)!r} lack {listed(missing)}. Are they a causal language model's?"
        )
    return model if peft_config is None else with_adapters(model, peft_config, weights), weights


@contextlib.contextmanager
def explained(name: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise ConfigError(f"The model {os.fspath(name)!r} cannot be opened: {error}") from error


def build_hollow(name: str | os.PathLike[str], dtype: Any, arguments: dict[str, Any]) -> Any:
    """Parameters start on the meta device. Buffers are made as usual, since the files lack some."""
    with explained(name):
        config, rest = transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **arguments)
    if getattr(config, "quantization_config", None):
        raise ConfigError(
            f"{os.fspath(name)!r} is quantized, which from_pretrained cannot read. Use an unquantized copy."
        )
    dtype = (config.dtype or "float32") if dtype == "auto" else dtype
    dtype = vars(torch).get(dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise ConfigError(f'dtype is {dtype!r}, but must be "float32", "bfloat16", "float16" or "auto".')
    options = {key: value for key, value in (arguments | rest).items() if key.endswith(("_implementation", "_code"))}
    if unknown := rest.keys() - options.keys() - {*_WHERE, "name_or_path", "_from_auto"}:
        raise ConfigError(f"model_arguments has {listed(unknown)}, which {type(config).__name__} does not know.")

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with explained(name), register_module_parameter_registration_hook(to_meta), torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
    wider = library.wider_dtypes(model, dtype)
    for key, parameter in model.named_parameters():
        stand_in = nn.Parameter(hollow(parameter.shape, wider(key) or parameter.dtype), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, stand_in)
    return model.eval()


def _weight_files(name: str, where: dict[str, Any]) -> list[Path]:
    def find(file: str) -> Path | None:
        path = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **where)
        return Path(path) if path else None

    if single := find(SINGLE):
        return [single]
    if not (index := find(INDEX)):
        raise ConfigError(f"{name!r} has no {SINGLE}. Load it with Transformers, and pass it to stagewise.split.")
    parts = {part: find(part) for part in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))}
    if missing := [part for part, path in parts.items() if path is None]:
        raise ConfigError(f"{name!r} lacks {listed(missing)}, which its {INDEX} names.")
    return list(filter(None, parts.values()))


def with_adapters(model: Any, config: Any, weights: StoredWeights) -> nn.Module:
    import peft

    refusal = ConfigError(
        "These adapters start from the model's weights, which no rank has in full. Load the model, add them with "
        "get_peft_model, and pass the result to stagewise.split."
    )
    if getattr(config, "init_lora_weights", True) not in (True, False, "gaussian"):
        raise refusal
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if _PEFTS_COPY.search(name):
            weights.add_copy(parameter, adapted.get_parameter(_PEFTS_COPY.sub(".original_module", name)))
        elif parameter not in weights and parameter.isnan().any():
            raise refusal
    return adapted


def usual_lora(rank: int) -> Any:
    """What the commands' --lora means."""
    import peft

    return peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
