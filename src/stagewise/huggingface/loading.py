"""Build a pretrained model with placeholder weights, and load each layer's weights when a rank needs them."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.utils.tqdm import tqdm
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.utils.hub import cached_file, extract_commit_hash

from stagewise.checkpointer.tensor_files import TensorFile
from stagewise.errors import ConfigError
from stagewise.huggingface import library
from stagewise.huggingface.companions import Source
from stagewise.huggingface.weights import PretrainedWeights
from stagewise.splitting.stubs import placeholder
from stagewise.utils.extras import require_extra
from stagewise.utils.text import listed

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_WHERE = "revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download"
_Getters = dict[str, Callable[[], Tensor]]  # a function that reads each tensor


def find_adapter(name: str | os.PathLike[str], arguments: dict[str, Any]) -> tuple[str, str | None]:
    """Return the base model's name, and the adapter's name if `name` contains an adapter.

    As in Transformers, a model in the adapter's directory takes precedence over the one named in its config.
    """
    name, where = os.fspath(name), _where(arguments)
    with wrap_load_errors(name):
        if (file := _find(name, ADAPTER_CONFIG, where)) is None:
            return name, None
        if Path(name, where.get("subfolder") or "", "config.json").is_file():
            return name, name
        if not (base := json.loads(Path(file).read_bytes()).get("base_model_name_or_path")):
            raise ConfigError(f"{name!r} names no base model. Set base_model_name_or_path in its {ADAPTER_CONFIG}.")
    return base, name


def _where(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key in _WHERE}


def _find(name: str, file: str, where: dict[str, Any]) -> str | None:
    # Offline, the cache cannot distinguish a missing file from one that was never requested.
    quiet = {"_raise_exceptions_for_connection_errors": False} if file == ADAPTER_CONFIG else {}
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **quiet, **where)


def open_pretrained(
    name: str | os.PathLike[str], peft_config: Any, dtype: Any, arguments: dict[str, Any]
) -> tuple[nn.Module, PretrainedWeights]:
    base, adapter = find_adapter(name, arguments)
    if adapter is None and peft_config is None:
        return _open_base(base, dtype, arguments)
    if adapter is not None and peft_config is not None:
        raise ConfigError(
            f"{adapter!r} already has an adapter. Omit peft_config (--lora) to continue training it, or use a "
            "model without one."
        )
    require_extra("peft")
    from stagewise.huggingface.adapters import saved_config, with_adapters

    saved, sources = None, []
    if adapter is not None:
        with wrap_load_errors(adapter):
            if (file := _find(adapter, ADAPTER, _where(arguments))) is None:
                raise ConfigError(f"{adapter!r} has no {ADAPTER}. Load it with PEFT, and pass it to stagewise.split.")
            peft_config = saved_config(str(_find(adapter, ADAPTER_CONFIG, _where(arguments))))
            tensors = TensorFile(Path(file))
            saved = {key: tensors.lazy(key).get() for key in tensors.names()}
        if base != adapter:  # the revision and subfolder referred to the adapter
            sources.append(Source(adapter, _where(arguments)))
            arguments = arguments | {"revision": peft_config.revision, "subfolder": ""}
    try:
        model, weights = _open_base(base, dtype, arguments)
    except ConfigError as error:
        if adapter in (None, base):
            raise
        raise ConfigError(f"{adapter!r} is an adapter, whose {ADAPTER_CONFIG} names its base. {error}") from error
    weights.sources[:0] = sources
    return with_adapters(model, peft_config, weights, saved), weights


def _open_base(name: str, dtype: Any, arguments: dict[str, Any]) -> tuple[nn.Module, PretrainedWeights]:
    where = _where(arguments)
    model = build_empty(name, dtype, arguments)
    weights = PretrainedWeights()
    weights.sources.append(Source(name, where))
    with wrap_load_errors(name):
        stored = _stored_tensors(name, where, lambda activity: weights.on_progress(activity))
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
        raise ConfigError(f"Missing keys in {name!r}: {listed(missing)}. Check that it is a causal language model.")
    return model, weights


def _read(getters: _Getters) -> Tensor:
    """Read one tensor, which may be stored under several names."""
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
def wrap_load_errors(name: str | os.PathLike[str]) -> Iterator[None]:
    """Convert errors from opening the model `name` to `ConfigError`."""
    try:
        yield
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise ConfigError(f"The model {os.fspath(name)!r} cannot be opened: {error}") from error


def build_empty(name: str | os.PathLike[str], dtype: Any, arguments: dict[str, Any]) -> Any:
    """Build the model with placeholder parameters. Buffers are initialized as usual, since the files omit some."""
    with wrap_load_errors(name):
        config, rest = transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **arguments)
    if getattr(config, "quantization_config", None):
        raise ConfigError(f"from_pretrained cannot load the quantized {os.fspath(name)!r}. Use an unquantized copy.")
    dtype = (config.dtype or "float32") if dtype == "auto" else dtype
    dtype = vars(torch).get(dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise ConfigError(f'dtype is {dtype!r}, but must be "float32", "bfloat16", "float16" or "auto".')
    options = {key: value for key, value in (arguments | rest).items() if key.endswith(("_implementation", "_code"))}
    if unknown := rest.keys() - options.keys() - {*_WHERE, "name_or_path", "_from_auto"}:
        raise ConfigError(f"model_arguments has {listed(unknown)}, which {type(config).__name__} does not accept.")

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with (
        wrap_load_errors(name),
        register_module_parameter_registration_hook(to_meta),
        torch.random.fork_rng(devices=[]),
    ):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
    wider = library.wider_dtypes(model, dtype)
    for key, parameter in model.named_parameters():
        empty = nn.Parameter(placeholder(parameter.shape, wider(key) or parameter.dtype), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, empty)
    return model.eval()


def _stored_tensors(name: str, where: dict[str, Any], on_progress: Callable[[str], None]) -> _Getters:
    """Return a reader for each tensor. Local files are checked now; a hub shard is downloaded on first use."""

    find = functools.partial(_find, name, where=where)

    def opened(*paths: str) -> _Getters:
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
            raise ConfigError(f"{name!r} is missing {listed(missing)}, which its {INDEX} lists.")
        return opened(*filter(None, paths.values()))

    # Pin the index's commit. Otherwise a push to the repository during loading would mix two models.
    pinned = where | {"revision": extract_commit_hash(index, None) or where.get("revision")}

    @functools.cache
    def downloaded(shard: str) -> _Getters:
        class Progress(tqdm):  # type: ignore[misc]
            def update(self, n: float | None = 1) -> Any:
                on_progress(f"the download of {shard}")
                return super().update(n)

        with wrap_load_errors(name):
            return opened(str(cached_file(name, shard, tqdm_class=Progress, **pinned)))

    def read(key: str) -> Tensor:
        if key not in (getters := downloaded(shard_of[key])):
            raise ConfigError(f"{shard_of[key]} of {name!r} lacks {key!r}, which its {INDEX} lists.")
        return getters[key]()

    return {key: functools.partial(read, key) for key in shard_of}


def default_lora(rank: int) -> Any:
    """Return the LoRA config that the `--lora` flag selects."""
    import peft

    return peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
