"""Read the mixed-precision sections: `fp16`, `bf16`, `torch_autocast` and `data_types`."""

from dataclasses import dataclass

import torch

from stagewise.config.section import Section
from stagewise.errors import ConfigError

PRECISION_KEYS = ("fp16", "bf16", "bfloat16", "torch_autocast", "data_types")

_DTYPES = {
    **dict.fromkeys(("fp16", "float16", "half", "torch.float16", "torch.half"), torch.float16),
    **dict.fromkeys(("bf16", "bfloat16", "torch.bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp32", "float32", "float", "torch.float32", "torch.float"), torch.float32),
}
_WITHOUT_MASTERS = ("fp16_master_weights_and_grads", "bf16_master_weights_and_grads", "bf16_optimizer_states")
_SCALING_KEYS = (
    "loss_scale",
    "initial_scale_power",
    "loss_scale_window",
    "hysteresis",
    "consecutive_hysteresis",
    "min_loss_scale",
)


@dataclass(frozen=True, kw_only=True)
class LossScaling:
    initial: float = 2.0**16
    is_dynamic: bool = True
    window: int = 1000
    """Steps without an overflow, after which the scale doubles."""
    hysteresis: int = 2
    """Overflows before the scale halves."""
    consecutive_hysteresis: bool = False
    minimum: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Precision:
    weights: torch.dtype | None = None
    """Half precision, with master weights and gradients in fp32."""
    buffers: torch.dtype | None = None
    autocast: torch.dtype | None = None
    auto_cast: bool | None = None
    """Whether floating-point inputs are cast to `weights`. None: only an input that is one bare tensor."""
    scaling: LossScaling | None = None


def read_precision(top: Section) -> Precision:
    fp16 = _enabled_section(top, "fp16", ("auto_cast", *_SCALING_KEYS, *_WITHOUT_MASTERS))
    bf16_keys = "auto_cast", "immediate_grad_update", "check_grad_overflow", *_WITHOUT_MASTERS
    bf16 = _enabled_section(top, "bf16", bf16_keys) or _enabled_section(top, "bfloat16", bf16_keys)
    autocast = _enabled_section(top, "torch_autocast", ("dtype", "lower_precision_safe_modules"))
    if fp16 and bf16:
        raise ConfigError("'fp16' and 'bf16' are both enabled. Keep one.")
    half = fp16 or bf16
    for key in _WITHOUT_MASTERS:
        if half is not None and half.flag(key, False):
            raise ConfigError(f"'{half.path(key)}' is true, but stagewise always updates in fp32. Remove it.")
    default_dtype = torch.get_autocast_dtype("cuda" if torch.cuda.is_available() else "cpu")
    autocast_dtype = (_dtype(autocast, "dtype") or default_dtype) if autocast else None
    if autocast_dtype is torch.float32:
        raise top.section("torch_autocast").wrong("dtype", '"bfloat16" or "float16"')
    as_grad_scaler = LossScaling(window=2000, hysteresis=1) if autocast_dtype is torch.float16 else None
    return Precision(
        weights=torch.float16 if fp16 else torch.bfloat16 if bf16 else None,
        buffers=_dtype(top.section("data_types"), "buffer_dtype") if half else None,
        autocast=autocast_dtype,
        auto_cast=half.flag("auto_cast", None) if half else None,
        scaling=_read_scaling(fp16) if fp16 else as_grad_scaler,
    )


def _enabled_section(top: Section, key: str, known: tuple[str, ...]) -> Section | None:
    """Return the section if it is enabled, and None otherwise."""
    value = top.values.get(key)
    section = Section({"enabled": value}, key) if isinstance(value, bool) else top.section(key)
    if key == "fp16":  # DeepSpeed reads "auto" there as the default
        section = Section({name: each for name, each in section.values.items() if each != "auto"}, key)
    section.allow_only(("enabled", *known))
    return section if section.flag("enabled", False) else None


def _dtype(section: Section, key: str) -> torch.dtype | None:
    value = section.values.get(key)
    name = str(value) if isinstance(value, torch.dtype) else value
    return _DTYPES.get(Section({key: name}, section.name).one_of(key, "", _DTYPES))


def _read_scaling(fp16: Section) -> LossScaling:
    default, fixed = LossScaling(), fp16.number("loss_scale", 0.0)
    power = fp16.integer("initial_scale_power", 16)
    if power > 100:
        raise fp16.wrong("initial_scale_power", "an exponent of two, such as 16")
    return LossScaling(
        initial=fixed or 2.0**power,
        is_dynamic=not fixed,
        window=fp16.integer("loss_scale_window", default.window, minimum=1),
        hysteresis=fp16.integer("hysteresis", default.hysteresis),
        consecutive_hysteresis=fp16.flag("consecutive_hysteresis", default.consecutive_hysteresis),
        minimum=fp16.number("min_loss_scale", default.minimum),
    )
