"""Read and write DeepSpeed checkpoint files. They are pickles, from which only tensors and plain values are read."""

import argparse
import os
import pickle
import re
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stagewise.checkpointer.manifest import Checkpoint
from stagewise.errors import CheckpointError
from stagewise.utils.text import listed

LAYER = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")


def stage_file(stage: int) -> str:
    return f"mp_rank_{stage:02}_model_states.pt"


def layer_file(index: int, shard: str = "") -> str:
    """`shard` is the rank's position on the topology's other axes, such as "model_00"."""
    return f"layer_{index:02}{'-' * bool(shard)}{shard}-model_states.pt"


def layer_files(folder: Path) -> dict[int, list[Path]]:
    """Return each layer's files, in the order of its shards."""
    layers: dict[int, dict[int, Path]] = {}
    for path in sorted(folder.iterdir()):
        if found := LAYER.fullmatch(path.name):
            other = layers.setdefault(int(found[1]), {}).setdefault(int(found[2] or 0), path)
            if other != path:
                raise CheckpointError(f"{other} and {path.name} are for the same layer. Remove the older one.")
    for shards in layers.values():
        if lacking := set(range(max(shards))) - shards.keys():
            raise CheckpointError(f"{shards[max(shards)]} has no file beside it for shard {min(lacking)}.")
    return {index: [shards[number] for number in sorted(shards)] for index, shards in layers.items()}


def read_layer(path: Path) -> Mapping[str, Any]:
    if not isinstance(state := read(path), Mapping):
        raise CheckpointError(f"{path} holds a {type(state).__name__}, but must hold the layer's state dict.")
    return state


def stage_record(steps: int, samples: int) -> dict[str, Any]:
    """Return the least that DeepSpeed needs beside the layer files, to load them with `load_module_only`."""
    record: dict[str, Any] = dict.fromkeys(("module", "optimizer", "lr_scheduler"))
    return record | {
        "dp_world_size": 1,
        "mp_world_size": 1,
        "global_steps": steps,
        "global_samples": samples,
        "skipped_steps": 0,
    }


def is_deepspeed(folder: Path) -> bool:
    return any(folder.glob("mp_rank_*_model_states.pt")) or any(folder.glob("layer_*-model_states.pt"))


class _Placeholder:
    """A placeholder for one of DeepSpeed's own classes, which only stores its fields."""

    def __init__(self, *_arguments: object) -> None:
        pass


def _safe_globals() -> dict[str, Any]:
    """Return the globals allowed in addition to torch's. Client state often holds arguments or NumPy RNG state."""
    known: dict[str, Any] = {
        "argparse.Namespace": argparse.Namespace,
        "numpy.ndarray": np.ndarray,
        "numpy.dtype": np.dtype,
        **{f"{module}.PosixPath": Path for module in ("pathlib", "pathlib._local")},
    }
    for name, maker in {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float64().__reduce__()[0]}.items():
        known |= {f"numpy.{core}.multiarray.{name}": maker for core in ("core", "_core")}
    return known


def verify(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            has_sums = any(part.CRC for part in archive.infolist())  # torch.save can omit them
            if has_sums and archive.testzip() is not None:
                raise zipfile.BadZipFile("its checksum does not match")
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, NotImplementedError) as error:
        raise CheckpointError(f"{path} is damaged: {error}.") from None


def read(path: Path) -> Any:
    """Load a file. Tensors are memory-mapped, so each rank reads only those that it uses."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing.")
    try:
        names, safe = torch.serialization.get_unsafe_globals_in_checkpoint(path), _safe_globals()
        if unsafe := [name for name in names if name not in safe and not name.startswith("deepspeed.")]:
            raise CheckpointError(
                f"{path} contains {listed(unsafe)}, and loading that could run code. If you trust the file, open it "
                "with torch.load, remove that value, and save it again."
            )
        allowed: list[Any] = [(safe.get(name, _Placeholder), name) for name in names]
        with torch.serialization.safe_globals([*allowed, *(type(np.dtype(code)) for code in "?bBhHiIlLefd")]):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
    except CheckpointError:
        raise
    except (pickle.UnpicklingError, RuntimeError, OSError, ValueError, EOFError) as error:
        raise CheckpointError(f"{path} cannot be read safely: {str(error)[-300:]}") from None


def write_layers(checkpoint: Checkpoint, folder: Path) -> int:
    """Write one file per layer, and return their number.

    ``folder`` can be loaded both as a tag and, with ``load_module_only``, as a folder of tags.
    """
    model, layers = checkpoint.section("model"), checkpoint.section("layers")
    if any(prefix != index for index, prefix in layers.items()):
        raise CheckpointError("DeepSpeed's layout is for a list of layers, and this checkpoint is of a split model.")
    if missing := checkpoint.section("left_out"):
        raise CheckpointError(f"{checkpoint.folder} was saved without {listed(missing)}, which DeepSpeed would need.")
    indices = sorted(filter(str.isdecimal, {*layers, *(name.partition(".")[0] for name in model)}), key=int)
    model = model | {name: model[first] for name, first in checkpoint.section("ties").items()}
    counts = checkpoint.value(checkpoint.section("run")["counts"])
    with tempfile.TemporaryDirectory(prefix=".stagewise-", dir=folder.parent) as draft:
        (new := Path(draft, "new")).mkdir()
        for index in indices:
            own = {name.partition(".")[2]: data for name, data in model.items() if name.startswith(f"{index}.")}
            state = {name: checkpoint.value(data) for name, data in own.items()}
            torch.save(state, new / layer_file(int(index)))
        torch.save(stage_record(counts["steps"], counts["samples"]), new / stage_file(0))
        (new / "latest").write_text(".")
        os.replace(new, folder)
    return len(indices)
