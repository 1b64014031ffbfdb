"""`stagewise run`: start a script once for each rank."""

import argparse
import os
import re
import sys
from collections.abc import Container
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from stagewise.cli.arguments import UsageError, positive_integer
from stagewise.cli.launch import launch

SUMMARY = "Start a training script on several ranks."

_TORCHRUN_OPTIONS = {
    "nnodes": "hosts in the job, on each of which this command runs",
    "node-rank": "this host's number, from 0",
    "master-addr": "the address of host 0",
    "master-port": "a free port on host 0",
    "rdzv-endpoint": "HOST:PORT of the rendezvous, in place of the last three",
    "rdzv-backend": "c10d by default with an endpoint and no --node-rank, else static",
    "rdzv-id": "the job's name at the endpoint",
    "rdzv-conf": "further rendezvous settings, as KEY=VALUE,...",
    "local-addr": "this host's address, if its name does not resolve to it",
    "max-restarts": "how often to start the ranks again after a failure",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --ranks N [OPTION ...] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    names = "--ranks", "--nproc-per-node", "--nproc_per_node"
    parser.add_argument(*names, type=positive_integer, metavar="N", help="processes to start on this host")
    torchrun = add_torchrun_options(parser)
    torchrun.add_argument("--standalone", action="store_true", help="one host, which is the default")
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as 'python -m' does")
    # One remainder for the script and its arguments: as two positionals, argparse would drop a "--" between them.
    parser.add_argument("line", nargs=argparse.REMAINDER, metavar="SCRIPT", help="later arguments are passed to it")


def add_torchrun_options(parser: argparse.ArgumentParser, without: Container[str] = ()) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("torchrun's options")
    for name, text in _TORCHRUN_OPTIONS.items():
        if name not in without:
            group.add_argument(*{f"--{name}": 0, f"--{name.replace('-', '_')}": 0}, dest=name, metavar="X", help=text)
    return group


def execute(options: argparse.Namespace) -> int:
    line = command_line(options, "run --ranks 2")
    if options.ranks is None:
        raise UsageError("Give --ranks before the script, as in 'stagewise run --ranks 2 train.py'.")
    (check_module if options.module else check_script)(line[0])
    return launch(["-m" if options.module else "--", *line], options.ranks, read_rendezvous(options))


def command_line(options: argparse.Namespace, example: str) -> list[str]:
    """Return the script and its arguments. ``example`` is a valid command to show if there is no script."""
    line = options.line[1:] if options.line[:1] == ["--"] else options.line
    if not line or not line[0]:
        raise UsageError(f"Name what to run, as in 'stagewise {example} train.py'.")
    return line


def read_rendezvous(options: argparse.Namespace) -> dict[str, str]:
    """Return torchrun's options. Reject combinations that would leave the hosts waiting for minutes."""
    given = {name: value for name in _TORCHRUN_OPTIONS if (value := getattr(options, name, None)) is not None}
    for name in given.keys() & {"node-rank", "master-port", "max-restarts"}:
        if not given[name].isdecimal():
            raise UsageError(f"--{name} must be a whole number, not {given[name]!r}.")
    hosts = re.fullmatch(r"(?:[1-9]\d*:)?([1-9]\d*)", given.get("nnodes", "1"))
    if not hosts:
        raise UsageError(f"--nnodes must be a count of hosts, or MIN:MAX, not {given['nnodes']!r}.")
    if "rdzv-endpoint" in given and "node-rank" not in given:
        given.setdefault("rdzv-backend", "c10d")
    is_static = given.get("rdzv-backend", "static") == "static"
    has_place = given.keys() & {"master-addr", "rdzv-endpoint"} and ("node-rank" in given or not is_static)
    if int(hosts[1]) > 1 and (getattr(options, "standalone", False) or not has_place):
        raise UsageError("Several hosts need --rdzv-endpoint HOST:PORT, or else --master-addr and --node-rank.")
    if int(given.get("node-rank", 0)) >= int(hosts[1]):
        raise UsageError(f"--node-rank counts from 0, so it must be below --nnodes, which is {hosts[1]}.")
    return given


def check_script(name: str) -> None:
    if not os.path.exists(name):
        hint = " Leave 'python' out." if name.startswith("python") and not name.endswith(".py") else ""
        raise UsageError(f"The script '{name}' does not exist (the working directory is {Path.cwd()}).{hint}")
    if os.path.isdir(name) and not Path(name, "__main__.py").exists():
        raise UsageError(f"'{name}' is a folder. Name the script in it.")


def check_module(name: str) -> None:
    # The outermost package only: to look inside it would run its code in the launcher.
    package = name.partition(".")[0]
    if not (package and (package in sys.modules or PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package))):
        raise UsageError(f"There is no module '{name}' in {Path.cwd()} or among the installed packages.")
