"""Write a run's metrics to CSV files, TensorBoard or Weights & Biases, with DeepSpeed's tags."""

import csv
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stagewise.errors import ConfigError
from stagewise.utils.extras import require_extra


class Monitors:
    def __init__(self, folders: Mapping[str, Path], wandb: Mapping[str, str] | None) -> None:
        """`folders` maps the name of each enabled config section to its output directory."""
        self._writers = [_WRITERS[name](_make_directory(name, folder)) for name, folder in folders.items()]
        try:
            self._writers += [] if wandb is None else [_wandb(wandb)]
        except Exception as error:  # a missing login or network must not prevent training
            text = f"'wandb' is enabled, but nothing is logged there. {type(error).__name__}: {error}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    def write(self, samples: int, metrics: Callable[[], Mapping[str, float]]) -> None:
        for name, value in metrics().items() if self._writers else ():
            for write in self._writers:
                try:
                    write(f"Train/Samples/{name}", value, samples)
                except OSError as error:  # the other ranks have continued, and logging must not end the run
                    warnings.warn(f"A metric could not be logged: {error}", RuntimeWarning, stacklevel=2)


def _make_directory(name: str, folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"'{name}.output_path' is {folder}, which cannot be created: {error.strerror}.") from None
    return folder.absolute()


def _csv(folder: Path) -> Callable[[str, float, int], None]:
    def write(tag: str, value: float, samples: int) -> None:
        with open(folder / f"{tag.replace('/', '_').replace(' ', '_')}.csv", "a", newline="") as file:
            header = [] if file.tell() else [["step", tag.rpartition("/")[2]]]
            csv.writer(file).writerows([*header, [samples, value]])

    return write


def _tensorboard(folder: Path) -> Callable[[str, float, int], None]:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ConfigError("'tensorboard' is enabled, but not installed. Run: pip install tensorboard") from None
    writer = SummaryWriter(str(folder))

    def write(tag: str, value: float, samples: int) -> None:
        writer.add_scalar(tag, value, samples)
        writer.flush()

    return write


def _wandb(arguments: Mapping[str, str]) -> Callable[[str, float, int], None]:
    require_extra("wandb")
    import wandb

    settings: dict[str, Any] = {"project": os.environ.get("WANDB_PROJECT", "stagewise"), **arguments}
    run = wandb.run or wandb.init(**settings)
    run.define_metric("Train/Samples/*", step_metric="samples")  # the script may log its own steps to the same run
    return lambda tag, value, samples: run.log({tag: value, "samples": samples})


_WRITERS = {"csv_monitor": _csv, "tensorboard": _tensorboard}
