"""Write a run's metrics to CSV files or TensorBoard, with DeepSpeed's tags."""

import csv
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

from stagewise.errors import ConfigError


class Monitors:
    def __init__(self, folders: Mapping[str, Path]) -> None:
        """`folders` maps the name of each enabled config section to its output directory."""
        self._writers = [_WRITERS[name](_make_directory(name, folder)) for name, folder in folders.items()]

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


_WRITERS = {"csv_monitor": _csv, "tensorboard": _tensorboard}
