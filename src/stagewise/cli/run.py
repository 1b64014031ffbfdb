"""`stagewise run`: start a script once for each rank."""

import argparse
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from stagewise.cli.arguments import UsageError, positive_integer
from stagewise.cli.launch import launch

SUMMARY = "Start a training script on several ranks of this host."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --ranks N (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("--ranks", type=positive_integer, metavar="N", help="processes to start: stages times replicas")
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as 'python -m' does")
    # One remainder for the script and its arguments: as two positionals, argparse would drop a "--" between them.
    parser.add_argument("line", nargs=argparse.REMAINDER, metavar="SCRIPT", help="all that follows it goes to it as is")


def execute(options: argparse.Namespace) -> int:
    line = options.line[1:] if options.line[:1] == ["--"] else options.line
    if not line or not line[0]:
        raise UsageError("Name what to run, as in 'stagewise run --ranks 2 train.py'.")
    if options.ranks is None:
        raise UsageError("Give --ranks before the script, as in 'stagewise run --ranks 2 train.py'.")
    if options.module:
        _check_module(line[0])
    else:
        _check_script(line[0])
    return launch(["-m" if options.module else "--", *line], options.ranks)


def _check_script(name: str) -> None:
    if not os.path.exists(name):
        hint = " Leave 'python' out." if name.startswith("python") and not name.endswith(".py") else ""
        raise UsageError(f"The script '{name}' does not exist (the working directory is {Path.cwd()}).{hint}")
    if os.path.isdir(name) and not Path(name, "__main__.py").exists():
        raise UsageError(f"'{name}' is a folder. Name the script in it.")


def _check_module(name: str) -> None:
    # The outermost package only: to look inside it would run its code in the launcher.
    package = name.partition(".")[0]
    if not package or not (
        package in sys.modules or PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)
    ):
        raise UsageError(f"There is no module '{name}' in {Path.cwd()} or among the installed packages.")
