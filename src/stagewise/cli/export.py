"""`stagewise export`: a checkpoint's weights as one safetensors file."""

import argparse
from pathlib import Path

from stagewise.cli.arguments import UsageError
from stagewise.errors import CheckpointError
from stagewise.storage.export import weights_of, write_whole
from stagewise.storage.folder import Folder
from stagewise.storage.opening import open_alone
from stagewise.text import counted, format_bytes, listed

SUMMARY = "Write a checkpoint's weights as one safetensors file."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT_DIR", help="what save_checkpoint was given, or a tag in it")
    parser.add_argument("out", type=Path, metavar="FILE", help="such as model.safetensors")
    parser.add_argument("--tag", help="default: the one that the file 'latest' names")


def execute(options: argparse.Namespace) -> int:
    if options.out.is_dir() or not options.out.parent.is_dir():
        raise UsageError(f"'{options.out}' must be a file's name, in a folder that exists.")
    try:
        checkpoint = open_alone(Folder(options.checkpoint), options.tag)
        if options.out.resolve().parent == checkpoint.folder.resolve() and options.out.exists():
            raise UsageError(f"'{options.out}' may be part of the checkpoint. Name another file.")
        tensors, rest = weights_of(checkpoint)
        write_whole(options.out, tensors)
    except CheckpointError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"'{options.out}' cannot be written: {error.strerror}.") from None
    size = format_bytes(sum(tensor.bytes for tensor in tensors.values()))
    print(f"Wrote {counted(len(tensors), 'tensor')}, {size}, from {checkpoint.folder} to {options.out}.")
    if rest:
        print(f"Left out, since they were not saved or are no dense tensors: {listed(rest)}.")
    return 0
