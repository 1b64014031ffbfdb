"""`stagewise verify`: check that a user's own layers learn in a pipeline what they learn in a plain loop."""

import argparse
import os

from stagewise.cli.arguments import positive_integer
from stagewise.cli.launch import launch
from stagewise.cli.targets import locate

SUMMARY = "Train your layers for a step in a pipeline and in a plain loop, and name the first that differs."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="FILE.py:FUNCTION", help="which returns (layers, loss_fn, example)")
    parser.add_argument("--stages", type=positive_integer, default=2, metavar="N", help="number of stages (2)")
    parser.add_argument("--gpu", action="store_true", help="run on GPUs, whose kernels may be nondeterministic")


def execute(options: argparse.Namespace) -> int:
    locate(options.target)
    if not options.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return launch(["-P", "-m", "stagewise.cli.verify.rank", options.target], options.stages)
