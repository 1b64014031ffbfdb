"""`stagewise demo`: check the text, then start the two ranks that train on it."""

import argparse
import os
import tempfile
from pathlib import Path

from stagewise.cli.arguments import positive_integer
from stagewise.cli.demo.corpus import python_documentation, read_text
from stagewise.cli.launch import launch
from stagewise.utils.text import format_bytes

SUMMARY = "Train a small GPT on two stages, with use_reentrant true and false, and compare."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", metavar="FILE", help="a text file to learn (default: Python's own documentation)")
    parser.add_argument("--steps", type=positive_integer, default=60, metavar="N", help="steps of each run (60)")


def execute(options: argparse.Namespace) -> int:
    text = python_documentation() if options.text is None else read_text(options.text)
    source = options.text or "Python's documentation"
    print(f"Training a byte-level GPT twice on {format_bytes(len(text))} of {source}.", flush=True)
    # Bitwise equal results need deterministic kernels, which a GPU does not use by default.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(prefix="stagewise-") as folder:
        # The ranks get a copy, since the original may be a pipe, which can be read only once.
        copy = Path(folder, "text")
        copy.write_bytes(text)
        # -P: a file in the working directory must not shadow a module.
        return launch(["-P", "-m", "stagewise.cli.demo.training", str(copy), str(options.steps)], ranks=2)
