"""A checkpoint's weights as one file, in one process that holds one tensor at a time."""

import os
import tempfile
from pathlib import Path

from stagewise.checkpointer.manifest import Checkpoint
from stagewise.checkpointer.tensor_files import Lazy, write_tensors


def weights_of(checkpoint: Checkpoint) -> tuple[dict[str, Lazy], list[str]]:
    """The dense tensors of the model's state dict, a tied one under each of its names; and the names of the rest."""
    model = checkpoint.section("model")
    model = model | {name: model[first] for name, first in checkpoint.section("ties").items() if first in model}
    tensors = {name: tensor for name, data in model.items() if (tensor := checkpoint.tensor(data))}
    return tensors, [*(name for name in model if name not in tensors), *checkpoint.section("left_out")]


def write_whole(path: Path, tensors: dict[str, Lazy]) -> None:
    """An earlier file stays until the new one is complete."""
    with tempfile.TemporaryDirectory(prefix=".stagewise-", dir=path.parent) as folder:
        write_tensors(Path(folder, path.name), tensors)
        os.replace(Path(folder, path.name), path)
