"""`split` and `from_pretrained`, which import Transformers only when they need it."""

import os
from typing import Any

from torch import nn

from stagewise.distributed.init import init_distributed
from stagewise.errors import ConfigError
from stagewise.model.module import PipelineModule
from stagewise.splitting.sequential import SplitSequential
from stagewise.utils.extras import require_extra
from stagewise.utils.torch_private import is_compiled_wrapper


def split(model: nn.Module, num_stages: int | None = None, **arguments: Any) -> PipelineModule:
    """Split a model into pipeline stages that use its own weights.

    Args:
        model: A Transformers causal language model, a PEFT model over one, or an `nn.Sequential`.
        num_stages: Number of pipeline stages.
        **arguments: Other arguments of `PipelineModule`.

    Returns:
        A `PipelineModule` to pass to `initialize`.

    Raises:
        ConfigError: If the model cannot be split. The message gives the reason.

    Example:
        >>> model = split(transformers.AutoModelForCausalLM.from_pretrained("gpt2"), num_stages=2)
    """
    if isinstance(model, nn.Module) and is_compiled_wrapper(model):
        raise ConfigError("A model that is compiled as a whole cannot be split. Call compile() on split's result.")
    if "compute_loss" in arguments:
        from stagewise.splitting.replay.analysis import Request
        from stagewise.splitting.replay.module import ReplayModule

        loss, example, blocks = (arguments.pop(name, None) for name in ("compute_loss", "example", "blocks"))
        return ReplayModule(Request(model, loss, example, blocks, None, None), lambda *_: None, num_stages, **arguments)
    if isinstance(model, nn.Sequential):
        return SplitSequential(model, num_stages, **arguments)
    if not any(kind.__module__.partition(".")[0] in ("transformers", "peft") for kind in type(model).__mro__):
        raise ConfigError(
            f"split takes a Transformers or PEFT model, or an nn.Sequential, but got a {type(model).__name__}. List "
            "its layers in a PipelineModule."
        )
    from stagewise.huggingface.module import LanguageModel

    return LanguageModel(model, None, num_stages, **arguments)


def from_pretrained(
    name: str | os.PathLike[str],
    num_stages: int | None = None,
    peft_config: Any = None,
    *,
    dtype: Any = "float32",
    model_arguments: dict[str, Any] | None = None,
    **arguments: Any,
) -> PipelineModule:
    """Load a causal language model as a pipeline. Each rank reads only its own layers.

    Args:
        name: Hub name or folder of a model or a PEFT adapter, with safetensors files.
        num_stages: Number of pipeline stages.
        peft_config: Adapters to add, such as a `peft.LoraConfig`.
        dtype: Dtype of the weights. `"auto"` keeps the stored one.
        model_arguments: Arguments that Transformers takes to find a model or change its config.
        **arguments: Other arguments of `PipelineModule`.

    Returns:
        A `PipelineModule` to pass to `initialize`.

    Raises:
        ConfigError: If the model cannot be found, read or split.
        ImportError: If the `huggingface` extra is not installed.

    Example:
        >>> model = from_pretrained("gpt2", num_stages=2, peft_config=peft.LoraConfig(task_type="CAUSAL_LM"))
    """
    require_extra("transformers", *["peft"] * (peft_config is not None))
    from stagewise.huggingface.loading import open_pretrained
    from stagewise.huggingface.module import LanguageModel

    init_distributed()  # before any download, which could outlast the other ranks' wait for this one
    return LanguageModel(*open_pretrained(name, peft_config, dtype, model_arguments or {}), num_stages, **arguments)
