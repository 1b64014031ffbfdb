"""Export a checkpoint's weights to one file, in a single process that holds one tensor at a time."""

import os
import tempfile
from pathlib import Path

from stagewise.checkpointer.manifest import Checkpoint
from stagewise.checkpointer.tensor_files import Lazy, write_tensors


def weights_of(checkpoint: Checkpoint) -> tuple[dict[str, Lazy], list[str]]:
    """Return the model's dense tensors, with a tied tensor under each of its names, and the names of other entries."""
    model = checkpoint.section("model")
    model = model | {name: model[first] for name, first in checkpoint.section("ties").items() if first in model}
    tensors = {name: tensor for name, data in model.items() if (tensor := checkpoint.tensor(data))}
    return tensors, [*(name for name in model if name not in tensors), *checkpoint.section("left_out")]


def write_atomically(path: Path, tensors: dict[str, Lazy]) -> None:
    """Write the file atomically: an existing file is kept until the new one is complete."""
    with tempfile.TemporaryDirectory(prefix=".stagewise-", dir=path.parent) as folder:
        write_tensors(Path(folder, path.name), tensors)
        os.replace(Path(folder, path.name), path)
