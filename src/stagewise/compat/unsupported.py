"""Stand-ins for DeepSpeed's names that stagewise lacks. They can be imported, and raise an error when they are used."""

import abc
from typing import Any, NoReturn

from stagewise.errors import ConfigError

_SCHEDULES = "Choose a schedule with the config's pipeline.schedule"
# What to use instead, by a part of the name. The first match counts.
_ALTERNATIVES = {
    "schedule": _SCHEDULES,
    "_INSTRUCTION_MAP": _SCHEDULES,
    "p2p": "The engine sends activations and gradients itself",
    "_exec_": "Override the module's forward, and log with stagewise.report",
    "clip_": "Set gradient_clipping, which clips the norm of the whole model",
    "_take_model_step": "Wrap train_batch, or register a step hook on the optimizer",
    "_broadcast_model": "The engine makes the replicas equal in initialize",
    "_is_checkpointable": "Pass PipelineModule checkpointable_layers",
    "ckpt": "Use save_checkpoint and load_checkpoint",
    "checkpoint": "Use save_checkpoint and load_checkpoint",
    "state_d": "Use save_checkpoint, load_checkpoint or full_state_dict",
    "progress": "Set steps_per_print, or log the result of train_batch",
    "timer": "Use engine.trace, or set wall_clock_breakdown",
    "zero": "Use ZeRO stage 1, with pipeline.memory_budget and pipeline.offload",
    "bf16": "Enable bf16 in the config",
    "fp16": "Enable fp16 in the config",
    "moe": "Use a mixture of experts that keeps its experts on one rank",
    "groups": "Use the groups of engine.grid",
    ".ops.": "Use torch's own operators and optimizers",
    "DeepSpeedConfig": "Pass the config to deepspeed.initialize",
}


def alternative(name: str) -> str:
    found = (text for part, text in _ALTERNATIVES.items() if part.lower() in name.lower())
    return f"{next(found, 'Leave it out')}. See 'Moving from DeepSpeed' in the manual."


def refuse(name: str) -> NoReturn:
    raise ConfigError(f"{name} is a DeepSpeed name that stagewise does not offer. {alternative(name)}")


class Unsupported(abc.ABCMeta):
    """Each is a class, so that it can be subclassed, compared, and passed to `isinstance`, which returns false."""

    _stagewise_path: str

    def __getattr__(cls, name: str) -> Any:
        if name.startswith(("__", "_stagewise_")) or "_stagewise_path" not in vars(cls):
            raise AttributeError(name)
        setattr(cls, name, member := stand_in(f"{cls._stagewise_path}.{name}"))
        return member

    def _use(cls, *_: Any, **__: Any) -> NoReturn:
        refuse(cls._stagewise_path)

    __call__ = __bool__ = __iter__ = __len__ = __getitem__ = __setitem__ = __contains__ = __enter__ = __exit__ = _use
    __str__ = __format__ = __fspath__ = __int__ = __index__ = __float__ = __add__ = __radd__ = __lt__ = __gt__ = _use


class _Constant(Unsupported):
    """As a key or in a comparison, it would silently match nothing."""

    def __eq__(cls, _other: object) -> NoReturn:
        refuse(cls._stagewise_path)

    def __hash__(cls) -> NoReturn:
        refuse(cls._stagewise_path)


def stand_in(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return (_Constant if name.isupper() else Unsupported)(name, (), {"_stagewise_path": path, "__module__": module})


def is_stand_in(value: Any, path: str) -> bool:
    return isinstance(value, Unsupported) and vars(value).get("_stagewise_path") == path
