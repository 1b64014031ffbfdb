"""`stagewise export`: a checkpoint's weights as one safetensors file, or as DeepSpeed's layer files."""

import argparse
from pathlib import Path

from stagewise.checkpointer.deepspeed.files import write_layers
from stagewise.checkpointer.directory import CheckpointDirectory
from stagewise.checkpointer.export import weights_of, write_atomically
from stagewise.checkpointer.manifest import Checkpoint
from stagewise.checkpointer.opening import open_locally
from stagewise.cli.arguments import UsageError
from stagewise.utils.text import counted, format_bytes, listed

SUMMARY = "Write a checkpoint's weights as one safetensors file."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT_DIR", help="what save_checkpoint was given, or a tag in it")
    parser.add_argument("out", type=Path, metavar="FILE", help="such as model.safetensors; for deepspeed, a new folder")
    parser.add_argument("--tag", help="default: the one that the file 'latest' names")
    parser.add_argument("--format", type=str.lower, choices=["safetensors", "deepspeed"], default="safetensors")


def execute(options: argparse.Namespace) -> int:
    out, is_file = options.out.resolve(), options.format == "safetensors"
    if is_file and (out.is_dir() or not out.parent.is_dir()):
        raise UsageError(f"'{options.out}' must be a file's name, in a folder that exists.")
    if not is_file and out.exists() and (out.is_file() or any(out.iterdir())):
        raise UsageError(f"'{options.out}' must be a new or empty folder.")
    checkpoint = open_locally(CheckpointDirectory(options.checkpoint), options.tag)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        written = _write_file(checkpoint, out) if is_file else counted(write_layers(checkpoint, out), "layer file")
    except OSError as error:
        raise UsageError(f"'{options.out}' cannot be written: {error.strerror}.") from None
    print(f"Wrote {written} from {checkpoint.folder} to {options.out}.")
    return 0


def _write_file(checkpoint: Checkpoint, out: Path) -> str:
    if out.parent == checkpoint.folder.resolve() and out.exists():
        raise UsageError(f"'{out}' may be part of the checkpoint. Name another file.")
    tensors, rest = weights_of(checkpoint)
    write_atomically(out, tensors)
    if rest:
        print(f"Left out, since they were not saved or are not dense tensors: {listed(rest)}.")
    return f"{counted(len(tensors), 'tensor')} ({format_bytes(sum(tensor.bytes for tensor in tensors.values()))})"
