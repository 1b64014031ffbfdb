"""`stagewise verify`: check that a user's own model learns in a pipeline what it learns in a plain loop."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from stagewise.cli.arguments import positive_integer
from stagewise.cli.launch import launch
from stagewise.cli.targets import locate

SUMMARY = "Train your model for a step in a pipeline and in a plain loop, and name the first layer that differs."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="FILE.py:FUNCTION", help="which returns a model, its loss and an example")
    parser.add_argument("--stages", type=positive_integer, default=2, metavar="N", help="number of stages (2)")
    parser.add_argument("--gpu", action="store_true", help="run on GPUs, whose kernels may be nondeterministic")


def execute(options: argparse.Namespace) -> int:
    locate(options.target)
    if not options.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(prefix="stagewise-") as folder:
        error, report, endings = Path(folder, "error"), Path(folder, "report"), list[str]()
        command = ["-P", "-m", "stagewise.cli.verify.rank", options.target, str(error), str(report)]
        code = launch(command, options.stages, on_error=endings.append)
        # After a signal, a rank's own error only says that it has lost the others.
        if endings and (code != 1 or not (report.exists() or error.exists())):
            print(f"stagewise: {endings[0]}", file=sys.stderr)
        elif report.exists():
            print(report.read_text(encoding="utf-8"))
        else:
            print(error.read_text(encoding="utf-8"), file=sys.stderr)
    return code
