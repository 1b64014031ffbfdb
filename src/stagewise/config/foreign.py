"""Check the DeepSpeed keys that stagewise does not implement.

A key is ignored only if training gives the same result without it. Any other raises an error when it is enabled.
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

_MONITORS = ("comet",)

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


def check_unsupported_features(config: Section) -> None:
    for key, feature in _SWITCHES:
        if is_enabled(config, key):
            _unsupported(key, feature, "Switch it off or remove it.")
    _check_compression(config.section("compression_training"))
    # These have no flag: a non-empty section enables the feature.
    for key in ("sparse_attention", "weight_quantization"):
        if config.values.get(key) is not False:
            section = config.section(key)
            if section.flag("enabled", bool(section.values)):
                _unsupported(key, key.replace("_", " "), "Remove the section.")
    if config.one_of("gradient_allreduce_op", "mean", ("mean", "sum")) == "sum":
        _unsupported("gradient_allreduce_op", "summing gradients over replicas", "Remove it and scale the loss.")
    if config.flag("deterministic_mode", False):
        _unsupported("deterministic_mode", "choosing kernels", "Call torch.use_deterministic_algorithms(True).")
    if not config.flag("managed_gradient_accumulation", True):
        _unsupported("managed_gradient_accumulation", "accumulation by the caller", "Remove it.")
    if config.integer("sequence_parallel_size", 1) > 1:
        _unsupported("sequence_parallel_size", "sequence parallelism", "Remove it.")
    if config.section("tensor_parallel").integer("autotp_size", 0) > 1:
        _unsupported("tensor_parallel.autotp_size", "automatic tensor parallelism", "Remove it.")


def unsupported_monitor_warnings(config: Section) -> list[str]:
    """Return a warning for each enabled monitor. Training is unaffected, but the user expects its logs."""
    return [f"'{key}' is enabled, but stagewise writes no such logs." for key in _MONITORS if is_enabled(config, key)]


def is_enabled(config: Section, key: str) -> bool:
    if not isinstance(config.values.get(key), Mapping):
        return config.flag(key, False)
    section = config.section(key)
    # A misspelt flag would otherwise read as off.
    for name in ("enable", "Enabled"):
        if section.has(name):
            raise ConfigError(f"'{section.path(name)}' is not a known key. Did you mean 'enabled'?")
    return section.flag("enabled", False)


def _check_compression(section: Section) -> None:
    """Each technique has its own flag, at a depth that varies."""
    if section.flag("enabled", False):
        _unsupported(section.path("enabled"), "compression", "Switch it off or remove it.")
    for key, value in section.values.items():
        if isinstance(value, Mapping):
            _check_compression(section.section(key))


def _unsupported(path: str, feature: str, fix: str) -> NoReturn:
    raise ConfigError(f"'{path}' asks for {feature}, which stagewise does not support. {fix}")
