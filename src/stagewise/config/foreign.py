"""DeepSpeed's keys that stagewise does not act on.

Ignoring a key is honest only if the model learns the same without it. The rest
are refused by name when they are switched on, and pass when they are off.
"""

from collections.abc import Mapping
from typing import NoReturn

from stagewise.config.section import Section
from stagewise.errors import ConfigError

# Logging, tuning and communication details: no effect beyond rounding.
_IGNORED = (
    "activation_checkpointing",
    "aio",
    "checkpoint",
    "comms_logger",
    "communication_data_type",
    "compile",
    "datastates",
    "disable_allgather",
    "disable_python_gc",
    "dump_state",
    "flops_profiler",
    "gradient_predivide_factor",
    "graph_harvesting",
    "local_rank",
    "log_level",
    "memory_breakdown",
    "prescale_gradients",
    "seq_parallel_communication_data_type",
    "timers",
    "use_data_before_expert_parallelism",
    "vocabulary_size",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
)

# Each is a flag, or a section with an `enabled` flag.
_SWITCHES = (
    ("amp", "Apex mixed precision"),
    ("autotuning", "autotuning"),
    ("curriculum_learning", "curriculum learning"),
    ("data_efficiency", "data sampling and routing"),
    ("eigenvalue", "eigenvalue-guided quantization"),
    ("elasticity", "elastic batch sizes"),
    ("expert_parallel", "expert parallelism"),
    ("hybrid_engine", "the hybrid engine"),
    ("nebula", "Nebula checkpoints"),
    ("progressive_layer_drop", "progressive layer dropping"),
    ("quantize_training", "quantized training"),
    ("sparse_gradients", "sparse gradient reduction"),
)

_MONITORS = ("comet", "wandb")

FOREIGN_KEYS = (
    *_IGNORED,
    *_MONITORS,
    *(key for key, _ in _SWITCHES),
    "compression_training",
    "deterministic_mode",
    "gradient_allreduce_op",
    "managed_gradient_accumulation",
    "sequence_parallel_size",
    "sparse_attention",
    "tensor_parallel",
    "weight_quantization",
)


def refuse_missing_features(config: Section) -> None:
    for key, feature in _SWITCHES:
        if _is_on(config, key):
            _refuse(key, feature, "Switch it off or remove it.")
    _refuse_compression(config.section("compression_training"))
    # These have no flag: to fill the section in is to switch it on.
    for key in ("sparse_attention", "weight_quantization"):
        if config.values.get(key) is not False:
            section = config.section(key)
            if section.flag("enabled", bool(section.values)):
                _refuse(key, key.replace("_", " "), "Remove the section.")
    if config.one_of("gradient_allreduce_op", "mean", ("mean", "sum")) == "sum":
        _refuse("gradient_allreduce_op", "summing gradients over replicas", "Remove it, and scale the loss instead.")
    if config.flag("deterministic_mode", False):
        _refuse("deterministic_mode", "choosing kernels", "Call torch.use_deterministic_algorithms(True) instead.")
    if not config.flag("managed_gradient_accumulation", True):
        _refuse("managed_gradient_accumulation", "accumulation by the caller", "Remove it.")
    if config.integer("sequence_parallel_size", 1) > 1:
        _refuse("sequence_parallel_size", "sequence parallelism", "Remove it.")
    if config.section("tensor_parallel").integer("autotp_size", 0) > 1:
        _refuse("tensor_parallel.autotp_size", "automatic tensor parallelism", "Remove it.")


def unwritten_logs(config: Section) -> list[str]:
    """Return a warning for each monitor that is on: training is the same, but someone expects its files."""
    return [f"'{key}' is enabled, but stagewise writes no such logs." for key in _MONITORS if _is_on(config, key)]


def _is_on(config: Section, key: str) -> bool:
    if not isinstance(config.values.get(key), Mapping):
        return config.flag(key, False)
    section = config.section(key)
    # A misspelt flag would otherwise read as off.
    for name in ("enable", "Enabled"):
        if section.has(name):
            raise ConfigError(f"'{section.path(name)}' is not a known key. Did you mean 'enabled'?")
    return section.flag("enabled", False)


def _refuse_compression(section: Section) -> None:
    """Each technique has its own flag, at a depth that varies."""
    if section.flag("enabled", False):
        _refuse(section.path("enabled"), "compression", "Switch it off or remove it.")
    for key, value in section.values.items():
        if isinstance(value, Mapping):
            _refuse_compression(section.section(key))


def _refuse(path: str, feature: str, fix: str) -> NoReturn:
    raise ConfigError(f"'{path}' asks for {feature}, which stagewise does not support. {fix}")
