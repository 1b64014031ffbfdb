"""`split` and `from_pretrained`, which import Transformers only when they need it."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from stagewise.distributed.init import init_distributed
from stagewise.errors import ConfigError
from stagewise.huggingface.general import GeneralModel
from stagewise.huggingface.preparing import base_of, is_model_of, prepare
from stagewise.model.module import PipelineModule
from stagewise.splitting.sequential import SplitSequential
from stagewise.utils.extras import require_extra
from stagewise.utils.torch_private import is_compiled_wrapper

if TYPE_CHECKING:
    from stagewise.huggingface.weights import PretrainedWeights


def split(
    model: nn.Module,
    num_stages: int | None = None,
    *,
    example: Any = None,
    compute_loss: Callable[[Any, Any], Any] | None = None,
    blocks: Sequence[str | nn.Module] | None = None,
    weights: str | os.PathLike[str] | None = None,
    **arguments: Any,
) -> PipelineModule:
    """Split a model into pipeline stages that use its own weights and its own forward pass.

    Every rank calls this, with the same arguments.

    Args:
        model: Any module. Put several models that share one loss in an `nn.ModuleDict`.
        num_stages: Number of pipeline stages.
        example: One micro-batch, as the data yields it. It shows how the forward pass uses the blocks, and the planner
            profiles it. A causal language model and a plain `nn.Sequential` need none.
        compute_loss: Called as `compute_loss(model, batch)`; returns a scalar or a `Mean`. The default is
            `model(**batch).loss`, which for a causal language model on text is weighted by its labelled tokens. Such
            a model, and a plain `nn.Sequential`, take `loss_fn` instead if the loss needs only outputs and labels.
        blocks: Modules to split between, or their names, in which `*` stands for one part. By default, the children of
            the outermost `nn.ModuleList` and `nn.Sequential` modules, or else the model's own children.
        weights: A safetensors file, or a folder with one or with an index. Each rank reads only its own tensors, so
            the model may be on the meta device.
        **arguments: Other arguments of `PipelineModule`.

    Returns:
        A `PipelineModule` to pass to `initialize`.

    Raises:
        ConfigError: If the model cannot be split, or does not match `weights`. The message gives the reason.

    Example:
        >>> model = split(transformers.AutoModelForCausalLM.from_pretrained("gpt2"), num_stages=2)
        >>> model = split(unet, 2, example=batch, compute_loss=lambda unet, batch: unet(*batch).square().mean())
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"split takes an nn.Module, but got a {type(model).__name__}. For layers, use PipelineModule."
        )
    if is_compiled_wrapper(model):
        raise ConfigError("A model that is compiled as a whole cannot be split. Call compile() on split's result.")
    general = {"compute_loss": compute_loss, "blocks": blocks, "weights": weights}
    return _split(model, None, num_stages, general, arguments | {"example": example})


def from_pretrained(
    name: str | os.PathLike[str],
    num_stages: int | None = None,
    peft_config: Any = None,
    *,
    auto_class: Any = None,
    example: Any = None,
    compute_loss: Callable[[Any, Any], Any] | None = None,
    blocks: Sequence[str] | None = None,
    dtype: Any = "float32",
    quantization_config: Any = None,
    model_arguments: dict[str, Any] | None = None,
    **arguments: Any,
) -> PipelineModule:
    """Load a Transformers model as a pipeline. Each rank reads only its own layers.

    Args:
        name: Hub name or folder of a model or a PEFT adapter, with safetensors files.
        num_stages: Number of pipeline stages.
        peft_config: Adapters to add, such as a `peft.LoraConfig`.
        auto_class: An Auto class or a concrete model class. By default, `AutoModelForCausalLM`. If it is given, weights
            that the files lack, such as a new head, are initialized and listed in a warning.
        example: As in `split`.
        compute_loss: As in `split`.
        blocks: As in `split`, by name.
        dtype: Dtype of the weights. `"auto"` keeps the stored one.
        quantization_config: A `transformers.BitsAndBytesConfig`. Each rank quantizes its tensors as it reads them.
            Files that bitsandbytes has quantized need none.
        model_arguments: Arguments that Transformers takes to find a model or change its config, such as `revision`,
            `num_labels` and `ignore_mismatched_sizes`.
        **arguments: Other arguments of `PipelineModule`.

    Returns:
        A `PipelineModule` to pass to `initialize`.

    Raises:
        ConfigError: If the model cannot be found, read or split.
        ImportError: If the `huggingface` extra, or for a quantized model the `quantization` extra, is not installed.

    Example:
        >>> model = from_pretrained("gpt2", num_stages=2, peft_config=peft.LoraConfig(task_type="CAUSAL_LM"))
        >>> model = from_pretrained("t5-small", 2, auto_class=transformers.AutoModelForSeq2SeqLM, example=batch)
    """
    if "weights" in arguments:
        raise ConfigError("from_pretrained reads the weights of the model that it names. Pass weights= to split.")
    require_extra("transformers", *["peft"] * (peft_config is not None))
    from stagewise.huggingface.loading import QUANTIZATION, open_pretrained

    init_distributed()  # before any download, which could outlast the other ranks' wait for this one
    quantization = {} if quantization_config is None else {QUANTIZATION: quantization_config}
    model, pretrained = open_pretrained(name, peft_config, dtype, (model_arguments or {}) | quantization, auto_class)
    general = {"compute_loss": compute_loss, "blocks": blocks}
    return _split(model, pretrained, num_stages, general, arguments | {"example": example})


def _split(
    model: nn.Module,
    pretrained: "PretrainedWeights | None",
    num_stages: int | None,
    general: dict[str, Any],
    arguments: dict[str, Any],
) -> PipelineModule:
    """`general` has the arguments that only the general splitter takes."""
    general = {name: value for name, value in general.items() if value is not None}
    example, loss_fn = arguments["example"], arguments.get("loss_fn")
    if isinstance(model, nn.Sequential) and not general:
        has_own_forward = type(model).forward is not nn.Sequential.forward
        if not has_own_forward or example is None or loss_fn is not None:
            return SplitSequential(model, num_stages, **arguments)
    prepare(model, arguments)
    if "compute_loss" not in general and is_model_of("transformers", base_of(model)):
        from stagewise.huggingface.causal import is_language_model, split_language_model

        if is_language_model(model, example, loss_fn):
            return split_language_model(model, pretrained, num_stages, **general, **arguments)
    return GeneralModel(model, pretrained, num_stages, **general, **arguments)
