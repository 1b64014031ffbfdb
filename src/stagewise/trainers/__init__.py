"""Train a Transformers or TRL trainer's model through the pipeline."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from stagewise.errors import ConfigError
from stagewise.utils.extras import require_extra

_Trainer = TypeVar("_Trainer")


def pipelined(
    trainer_class: type[_Trainer],
    num_stages: int = 2,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    **split_arguments: Any,
) -> type[_Trainer]:
    """Return a subclass of a trainer that trains through a pipeline. Use it exactly as the trainer itself.

    The job's ranks must be a multiple of `num_stages`. The quotient is the number of data-parallel replicas.

    Args:
        trainer_class: `transformers.Trainer` or a subclass, such as `trl.SFTTrainer`.
        num_stages: Number of pipeline stages.
        config: Further settings, such as `pipeline.memory_budget`, as a dict or the path of a JSON file. The batch
            size, optimizer, scheduler, clipping and precision come from the trainer's arguments.
        **split_arguments: Arguments of `split`, such as `blocks`. `partition_method` is `"auto"` by default.

    Returns:
        The subclass.

    Raises:
        ConfigError: If `trainer_class` is no trainer, or a setting belongs in the trainer's arguments.
        ImportError: If the `trainers` extra is not installed.

    Example:
        >>> DPOTrainer = pipelined(trl.DPOTrainer, num_stages=4)
    """
    require_extra("transformers", "accelerate", extra="trainers")
    from transformers import Trainer

    from stagewise.trainers.adapter import Adapter
    from stagewise.trainers.options import Options

    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        found = (
            trainer_class.__name__ if isinstance(trainer_class, type) else f"a {type(trainer_class).__name__} object"
        )
        raise ConfigError(f"pipelined takes transformers.Trainer or a subclass of it, but got {found}.")
    if issubclass(trainer_class, Adapter):
        raise ConfigError(f"{trainer_class.__name__} is pipelined already. Pass the original class.")
    fields = {
        "pipeline_options": Options.of(num_stages, config, split_arguments),
        "__module__": trainer_class.__module__,
    }
    return cast(type[_Trainer], type(trainer_class.__name__, (Adapter, trainer_class), fields))
