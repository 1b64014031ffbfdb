"""Build a pretrained model with hollow weights, and read each layer's from the files when a rank needs it."""

import contextlib
import functools
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.utils.tqdm import tqdm
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.utils.hub import cached_file, extract_commit_hash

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
        self.on_progress: Callable[[str], None] = lambda _activity: None  # called while a download advances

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
        return [tensor for tensor in itertools.chain(module.parameters(), module.buffers()) if tensor in self._getters]


def _empty(tensor: Tensor) -> None:
    tensor.data = hollow(tensor.shape, tensor.dtype, value=math.nan if tensor.is_floating_point() else 0)


def open_pretrained(
    name: str | os.PathLike[str], peft_config: Any, dtype: Any, arguments: dict[str, Any]
) -> tuple[nn.Module, StoredWeights]:
    where = {key: value for key, value in arguments.items() if key in _WHERE}
    model = build_hollow(name, dtype, arguments)
    weights = StoredWeights()
    with explained(name):
        stored = _stored_tensors(os.fspath(name), where, lambda activity: weights.on_progress(activity))
    with contextlib.suppress(OSError):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, **where)
    getters = library.conversions(model, stored)

    names: dict[Tensor, list[str]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, []).append(key)
    blocks, missing = _block_prefixes(model), []
    for tensor, own in names.items():
        found = [key for key in own if key in getters]
        # A buffer outside the blocks is read now, since every rank may need it to make masks and rotary tables.
        if found and (isinstance(tensor, nn.Parameter) or all(key.startswith(blocks) for key in own)):
            weights.add(tensor, found[0], functools.partial(_read, {key: getters[key] for key in found}))
        elif found:
            tensor.copy_(_read({key: getters[key] for key in found}))
        elif isinstance(tensor, nn.Parameter):
            missing.append(own[0])
    if missing:
        raise ConfigError(
            f"The files of {os.fspath(name)!r} lack {listed(missing)}. Are they a causal language model's?"
        )
    return model if peft_config is None else with_adapters(model, peft_config, weights), weights


def _read(getters: dict[str, Callable[[], Tensor]]) -> Tensor:
    """One tensor, which the files may hold under several names."""
    first, *others = getters.values()
    tensor = first()
    if others and not torch.equal(tensor, others[0]()):
        raise ConfigError(
            f"The config ties {listed(list(getters))}, but they differ in the files. Pass "
            'model_arguments={"tie_word_embeddings": False}.'
        )
    return tensor


def _block_prefixes(model: Any) -> tuple[str, ...]:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    parts = model.named_modules()
    return tuple(f"{path}." for path, part in parts if isinstance(part, nn.ModuleList) and len(part) == depth)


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


def _stored_tensors(
    name: str, where: dict[str, Any], on_progress: Callable[[str], None]
) -> dict[str, Callable[[], Tensor]]:
    """How to read each tensor. A folder's files are checked now; a hub's shard is downloaded when first read."""

    def find(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **where)

    def opened(*paths: str) -> dict[str, Callable[[], Tensor]]:
        files = [TensorFile(Path(path)) for path in paths]
        return {key: file.lazy(key).get for file in files for key in file.names()}

    if single := find(SINGLE):
        return opened(single)
    if not (index := find(INDEX)):
        raise ConfigError(f"{name!r} has no {SINGLE}. Load it with Transformers, and pass it to stagewise.split.")
    shard_of: dict[str, str] = json.loads(Path(index).read_bytes())["weight_map"]
    if os.path.isdir(name):
        paths = {shard: find(shard) for shard in sorted(set(shard_of.values()))}
        if missing := [shard for shard, path in paths.items() if path is None]:
            raise ConfigError(f"{name!r} lacks {listed(missing)}, which its {INDEX} names.")
        return opened(*filter(None, paths.values()))

    # From the index's commit, or a push to the repository in the meantime would mix two models.
    pinned = where | {"revision": extract_commit_hash(index, None) or where.get("revision")}

    @functools.cache
    def downloaded(shard: str) -> dict[str, Callable[[], Tensor]]:
        class Progress(tqdm):
            def update(self, n: float | None = 1) -> Any:
                on_progress(f"the download of {shard}")
                return super().update(n)

        with explained(name):
            return opened(str(cached_file(name, shard, tqdm_class=Progress, **pinned)))

    def read(key: str) -> Tensor:
        if key not in (getters := downloaded(shard_of[key])):
            raise ConfigError(f"{shard_of[key]} of {name!r} lacks {key!r}, which its {INDEX} places there.")
        return getters[key]()

    return {key: functools.partial(read, key) for key in shard_of}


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
    for name, buffer in adapted.named_buffers():
        if _PEFTS_COPY.search(name):
            original = adapted.get_buffer(_PEFTS_COPY.sub(".original_module", name))
            if original in weights:
                weights.add_copy(buffer, original)
    return adapted


def usual_lora(rank: int) -> Any:
    """What the commands' --lora means."""
    import peft

    return peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
