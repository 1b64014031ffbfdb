"""Check the arguments of `pipelined` and of the trainer, and turn them into a config."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from stagewise.config import load_settings
from stagewise.config.batch import BATCH_KEYS
from stagewise.config.files import read_file
from stagewise.config.precision import PRECISION_KEYS
from stagewise.config.section import wrong_value
from stagewise.errors import ConfigError

_FROM_TRAINER = *BATCH_KEYS, *PRECISION_KEYS, "optimizer", "scheduler", "gradient_clipping", "dataloader_drop_last"
_SET_BY_ADAPTER = "example", "compute_loss", "loss_fn", "weights"
_OTHER_PARALLELISM = "The pipeline places the model. For ZeRO-1, pass config={'zero_optimization': {'stage': 1}}"
_WHOLE_MODEL = "It needs the whole model on one device"
# Arguments of Transformers and TRL that must be off.
_REFUSED = {
    "deepspeed": _OTHER_PARALLELISM,
    "fsdp": _OTHER_PARALLELISM,
    "parallelism_config": "Pass pipelined a topology and tensor_parallel instead",
    "auto_find_batch_size": "Pass config={'pipeline': {'memory_budget': 'auto'}} instead",
    "activation_offloading": "Pass config={'pipeline': {'offload': ['activations']}} instead",
    "fp16_full_eval": _WHOLE_MODEL,
    "bf16_full_eval": _WHOLE_MODEL,
    "precompute_ref_log_probs": _WHOLE_MODEL,
    "use_vllm": _WHOLE_MODEL,
    "sync_ref_model": "The two models' layers are on different stages",
    "torch_compile": "A model that is compiled as a whole cannot be split",
    "use_liger_kernel": "Its kernels are not supported",
    "save_on_each_node": "All ranks write to one directory, which must be shared",
    "debug": "It reads every weight on every rank",
}


@dataclass(frozen=True)
class Options:
    num_stages: int
    config: dict[str, Any]
    split_arguments: dict[str, Any]

    @classmethod
    def of(cls, num_stages: int, config: Any, split_arguments: dict[str, Any]) -> "Options":
        config = read_file(config) if isinstance(config, str | os.PathLike) else {} if config is None else config
        if not isinstance(config, Mapping):
            raise wrong_value("config", config, "a dict or the path of a JSON file")
        for key in filter(config.__contains__, _FROM_TRAINER):
            raise ConfigError(f"The config has {key!r}, which the trainer's arguments set. Remove it.")
        for key in filter(split_arguments.__contains__, _SET_BY_ADAPTER):
            raise ConfigError(f"pipelined takes no {key}=. The trainer supplies the model, the data and the loss.")
        load_settings({**config, "train_batch_size": 1}, 1)  # reports a mistake before the model is loaded
        return cls(num_stages, dict(config), {"partition_method": "auto"} | split_arguments)

    def engine_config(self, args: Any, mixed_precision: str) -> dict[str, Any]:
        scaling = {"torch_autocast": {"enabled": True, "dtype": "float16"}} if mixed_precision == "fp16" else {}
        return self.config | scaling | {
            "train_micro_batch_size_per_gpu": args.per_device_train_batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "gradient_clipping": max(args.max_grad_norm or 0, 0),
        }  # fmt: skip


def check_arguments(args: Any) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise ConfigError(f"A pipelined trainer does not support {name}. {reason}.")
    if any(word in (name := str(getattr(args.optim, "value", args.optim))) for word in ("layerwise", "lomo")):
        raise ConfigError(f"optim={name!r} updates weights during the backward pass, which a pipeline cannot do.")
    if args.train_sampling_strategy == "batch_rebalance":
        raise ConfigError("A pipelined trainer does not support train_sampling_strategy='batch_rebalance'.")
    if args.accelerator_config.dispatch_batches:
        raise ConfigError("A pipelined trainer does not support dispatch_batches. Every rank reads the data.")


def check_accelerator(accelerator: Any, device_type: str) -> None:
    """These may come from the config file of `accelerate launch`."""
    kind = accelerator.distributed_type.value
    if kind not in ("NO", "MULTI_CPU", "MULTI_GPU"):
        raise ConfigError(f"A pipelined trainer does not support Accelerate's {kind}. {_OTHER_PARALLELISM}.")
    if accelerator.state.dynamo_plugin.backend.value != "NO":
        raise ConfigError(f"A pipelined trainer does not support a dynamo backend. {_REFUSED['torch_compile']}.")
    if accelerator.mixed_precision == "fp8":
        raise ConfigError("A pipelined trainer does not support fp8. Use bf16.")
    if accelerator.device.type != device_type:
        fix = "set CUDA_VISIBLE_DEVICES to an empty value" if device_type == "cuda" else "pass use_cpu=True"
        raise ConfigError(
            f"The trainer uses {accelerator.device}, but the pipeline {device_type}. To use the CPU, {fix}."
        )
    if accelerator.state.num_processes != dist.get_world_size():
        raise ConfigError(
            f"The job has {dist.get_world_size()} ranks, but Accelerate counts {accelerator.state.num_processes}. "
            "Start it with 'stagewise run', torchrun or 'accelerate launch', which set RANK, LOCAL_RANK and WORLD_SIZE."
        )
