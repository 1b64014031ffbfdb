"""The `stagewise` command. Each subcommand is a module with `add_arguments` and `execute`."""

import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from stagewise.cli import deepspeed, demo, doctor, export, finetune, plan, run, verify
from stagewise.cli.arguments import Parser, UsageError
from stagewise.errors import ConfigError, PipelineError

_MODULES = run, deepspeed, finetune, plan, verify, doctor, export, demo
_COMMANDS = {module.__name__.rpartition(".")[2]: module for module in _MODULES}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(prog="stagewise", description="Exact pipeline-parallel training for PyTorch.")
    parser.add_argument("--version", action="version", version=f"stagewise {version('stagewise')}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY))
    try:
        options = parser.parse_args(arguments)
        if options.command is None:
            parser.print_help(sys.stderr)
            return 2
        return _COMMANDS[options.command].execute(options)
    except (UsageError, ConfigError, PipelineError) as error:
        print(f"stagewise: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
