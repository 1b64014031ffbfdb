"""Build a pretrained model with placeholder weights, and load each layer's weights when a rank needs them."""

import contextlib
import copy
import functools
import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from huggingface_hub.utils.tqdm import tqdm
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.utils.hub import cached_file, extract_commit_hash

from stagewise.checkpointer.tensor_files import Lazy
from stagewise.checkpointer.weight_files import Getters, names_of, read_tied, tensors_in
from stagewise.errors import ConfigError
from stagewise.huggingface import library
from stagewise.huggingface.companions import Source
from stagewise.huggingface.structure import is_causal
from stagewise.huggingface.weights import PretrainedWeights
from stagewise.splitting.stored import leave_meta
from stagewise.utils.extras import require_extra
from stagewise.utils.text import listed

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_WHERE = "revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download"
_MISMATCHED, QUANTIZATION = "ignore_mismatched_sizes", "quantization_config"
_UNTIE = 'Pass model_arguments={"tie_word_embeddings": False}'
_Headers = dict[str, Callable[[], Lazy]]  # a function that opens each tensor's file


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
    name: str | os.PathLike[str], peft_config: Any, dtype: Any, arguments: dict[str, Any], auto_class: Any = None
) -> tuple[nn.Module, PretrainedWeights]:
    """Return the model, and the weights that it lacks. All ranks must call this."""
    model, weights = _open(name, peft_config, dtype, arguments, auto_class)
    if weights.new and dist.get_rank() == 0:
        warnings.warn(
            f"{os.fspath(name)!r} has no values for these weights, so they are newly initialized and need training: "
            f"{listed(weights.new)}.",
            stacklevel=3,
        )
    return model, weights


def _open(
    name: str | os.PathLike[str], peft_config: Any, dtype: Any, arguments: dict[str, Any], auto_class: Any
) -> tuple[nn.Module, PretrainedWeights]:
    base, adapter = find_adapter(name, arguments)
    if adapter is None and peft_config is None:
        return _open_base(base, dtype, arguments, auto_class)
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
            saved = {key: lazy.get() for key, lazy in tensors_in([file]).items()}
        if base != adapter:  # the revision and subfolder referred to the adapter
            sources.append(Source(adapter, _where(arguments)))
            arguments = arguments | {"revision": peft_config.revision, "subfolder": ""}
    try:
        model, weights = _open_base(base, dtype, arguments, auto_class)
    except ConfigError as error:
        if adapter in (None, base):
            raise
        raise ConfigError(f"{adapter!r} is an adapter, whose {ADAPTER_CONFIG} names its base. {error}") from error
    weights.sources[:0] = sources
    return with_adapters(model, peft_config, weights, saved), weights


def _open_base(name: str, dtype: Any, arguments: dict[str, Any], auto_class: Any) -> tuple[Any, PretrainedWeights]:
    where, replaces_mismatched = _where(arguments), arguments.get(_MISMATCHED, False)
    own = _MISMATCHED, QUANTIZATION
    model = build_empty(name, dtype, {key: value for key, value in arguments.items() if key not in own}, auto_class)
    weights, quantized = PretrainedWeights(), _quantize_layers(name, model, arguments.get(QUANTIZATION))
    weights.quantized.update(quantized)
    weights.sources.append(Source(name, where))
    with wrap_load_errors(name):
        headers, is_local = _stored_tensors(name, where, lambda activity: weights.on_progress(activity))
    with contextlib.suppress(OSError):
        if model.can_generate():
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **where)
    # A shape costs the download of its shard. Otherwise it is checked when the tensor is read.
    shapes = _converted(model, headers, _shape_only) if is_local or replaces_mismatched else {}
    getters = _converted(model, headers, lambda lazy: lazy.get())

    blocks, causal = _block_prefixes(model), is_causal(model)
    missing: dict[Tensor, str] = {}
    mismatched: dict[Tensor, str] = {}
    for tensor, keys in (names := names_of(model)).items():
        found = {key: getters[key] for key in keys if key in getters}
        key, is_parameter = next(iter(found), keys[0]), isinstance(tensor, nn.Parameter)
        # Every rank may need a language model's other buffers for masks and rotary tables, and a trial run cannot
        # make up indices.
        can_wait = all(each.startswith(blocks) for each in keys) if causal else tensor.is_floating_point()
        if tensor in quantized:
            if not found:
                raise ConfigError(f"{name!r} lacks {key!r}. To train a new layer, name it in llm_int8_skip_modules.")
            weights.add(tensor, key, functools.partial(quantized[tensor].read, key, getters))
            if not quantized[tensor].is_stored:
                weights.unquantized[tensor] = functools.partial(quantized[tensor].unquantized, key, getters)
        elif not found:
            missing |= {tensor: key} if is_parameter else {}
        elif key in shapes and (shape := shapes[key]().shape) != tensor.shape:
            if not replaces_mismatched:
                raise ConfigError(
                    f"{key!r} has shape {[*shape]}, but the config needs {[*tensor.shape]}. To initialize it anew, "
                    f'pass model_arguments={{"{_MISMATCHED}": True}}.'
                )
            mismatched |= {tensor: key} if is_parameter else {}
        elif is_parameter or can_wait:
            weights.add(tensor, key, functools.partial(read_tied, found, _UNTIE))
        else:
            tensor.copy_(read_tied(found, _UNTIE))
    if missing and auto_class is None:
        fix = "Check that it is a causal language model, or pass its class as auto_class"
        raise ConfigError(f"Missing keys in {name!r}: {listed(list(missing.values()))}. {fix}.")
    if len(missing) == sum(isinstance(tensor, nn.Parameter) for tensor in names):
        raise ConfigError(f"{name!r} has none of the weights of a {type(model).__name__}. Check auto_class.")
    if new := missing | mismatched:
        _initialize(model, new)
        weights.new = [key for tensor, key in new.items() if tensor.requires_grad]  # not fixed sinusoidal tables
    return model, weights


def stored_quantization(model: Any) -> dict[str, Any] | None:
    """Return the settings with which the files of a model from `build_empty` were quantized."""
    found = getattr(model.config, QUANTIZATION, None) or getattr(model.config.get_text_config(), QUANTIZATION, None)
    return dict(found) if found else None


def _quantize_layers(name: str, model: Any, config: Any) -> dict[Tensor, Any]:
    if config is None and stored_quantization(model) is None:
        return {}
    if not isinstance(config, transformers.BitsAndBytesConfig | None):
        raise ConfigError(
            f"{QUANTIZATION} is a {type(config).__name__}, but must be a transformers.BitsAndBytesConfig."
        )
    if config is not None and not (config.load_in_4bit or config.load_in_8bit):
        raise ConfigError(f"{QUANTIZATION} quantizes nothing. Set its load_in_4bit or load_in_8bit.")
    require_extra("bitsandbytes", "accelerate")
    from stagewise.huggingface.quantization import quantize_layers

    with wrap_load_errors(name):
        return quantize_layers(model, copy.deepcopy(config), model.dtype)


def _converted(model: Any, headers: _Headers, take: Callable[[Lazy], Tensor]) -> Getters:
    def get(key: str) -> Tensor:
        return take(headers[key]())

    return library.conversions(model, {key: functools.partial(get, key) for key in headers})


def _shape_only(lazy: Lazy) -> Tensor:
    return torch.empty(lazy.shape, dtype=lazy.dtype, device="meta")


def as_in_model(model: Any, stored: dict[str, Lazy]) -> dict[str, Lazy]:
    """Rename, fuse and split stored tensors as Transformers does, without reading them."""
    shapes = library.conversions(model, {key: functools.partial(_shape_only, lazy) for key, lazy in stored.items()})
    getters, state = library.conversions(model, {key: lazy.get for key, lazy in stored.items()}), model.state_dict()
    kept = {key: get() for key, get in shapes.items() if key in state or not library.is_obsolete(model, key)}
    return {key: Lazy(tensor.dtype, tensor.shape, getters[key]) for key, tensor in kept.items()}


def _initialize(model: Any, names: dict[Tensor, str]) -> None:
    """Give every rank the values that Transformers would draw on rank 0."""
    own = torch.get_rng_state()
    dist.broadcast(shared := own.to("cuda" if dist.get_backend() == "nccl" else "cpu", copy=True), 0)
    with torch.random.fork_rng(devices=[], enabled=not torch.equal(own, shared.cpu())):
        torch.set_rng_state(shared.cpu())
        values = library.initial_values(model, names)
    if unset := [name for tensor, name in names.items() if tensor not in values]:
        raise ConfigError(f"The files lack {listed(unset)}, and {type(model).__name__} has no initial value for that.")
    for tensor, value in values.items():
        tensor.data = value


def _block_prefixes(model: Any) -> tuple[str, ...]:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None) if is_causal(model) else None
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


def build_empty(name: str | os.PathLike[str], dtype: Any, arguments: dict[str, Any], auto_class: Any = None) -> Any:
    """Build the model with placeholder parameters. Buffers are initialized as usual, since the files omit some."""
    kind = transformers.AutoModelForCausalLM if auto_class is None else auto_class
    is_concrete = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if not is_concrete and not (isinstance(kind, type) and hasattr(kind, "from_config")):
        raise ConfigError(f"auto_class is {kind!r:.60}, but must be a model class, such as transformers.AutoModel.")
    with wrap_load_errors(name):
        config_class = (kind.config_class if is_concrete else None) or transformers.AutoConfig
        config, rest = config_class.from_pretrained(name, return_unused_kwargs=True, **arguments)
    config.name_or_path = os.fspath(name)
    if auto_class is None and not hasattr(config, "auto_map") and not library.has_causal_model(config):
        raise ConfigError(
            f"{os.fspath(name)!r} is a {config.model_type} model, which is not a causal language model. Pass its class "
            "as auto_class, such as transformers.AutoModelForSeq2SeqLM, and an example."
        )
    if (
        method := dict(getattr(config, QUANTIZATION, None) or {}).get("quant_method", "bitsandbytes")
    ) != "bitsandbytes":
        raise ConfigError(
            f"{os.fspath(name)!r} is quantized with {method}, but from_pretrained reads only bitsandbytes' files. "
            "Use an unquantized copy, with quantization_config."
        )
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
        model = library.build(kind, config, dtype=dtype, **options)
    leave_meta(model, list(model.parameters()), library.wider_dtypes(model, dtype))
    return model.eval()


def _stored_tensors(name: str, where: dict[str, Any], on_progress: Callable[[str], None]) -> tuple[_Headers, bool]:
    """Return the tensors, and whether all their files are open. A hub shard is downloaded on first use."""
    find = functools.partial(_find, name, where=where)

    def opened(*paths: str) -> tuple[_Headers, bool]:
        tensors = tensors_in(paths)
        return {key: functools.partial(tensors.__getitem__, key) for key in tensors}, True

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
    def downloaded(shard: str) -> dict[str, Lazy]:
        class Progress(tqdm):  # type: ignore[misc]
            def update(self, n: float | None = 1) -> Any:
                on_progress(f"the download of {shard}")
                return super().update(n)

        with wrap_load_errors(name):
            return tensors_in([str(cached_file(name, shard, tqdm_class=Progress, **pinned))])

    def header(key: str) -> Lazy:
        if key not in (tensors := downloaded(shard_of[key])):
            raise ConfigError(f"{shard_of[key]} of {name!r} lacks {key!r}, which its {INDEX} lists.")
        return tensors[key]

    return {key: functools.partial(header, key) for key in shard_of}, False


def default_lora(
    rank: int, alpha: float | None = None, dropout: float | None = None, targets: list[str] | None = None
) -> Any:
    """Return the LoRA config that the `--lora` flag selects."""
    import peft

    return peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank if alpha is None else int(alpha) if alpha.is_integer() else alpha,
        lora_dropout=dropout or 0.0,
        target_modules="all-linear" if targets in (None, ["all-linear"]) else targets,
        task_type="CAUSAL_LM",
    )


def default_quantization(bits: str, dtype: str) -> Any:
    """Return the config that the `--quantize` flag selects. The 4-bit one is that of the QLoRA paper."""
    if bits == "8bit":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    return transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
