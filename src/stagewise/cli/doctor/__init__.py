"""`stagewise doctor`: check that this machine's devices, links and backend train correctly."""

import argparse

from stagewise.cli.arguments import UsageError, positive_integer, positive_number
from stagewise.cli.doctor.supervisor import supervise
from stagewise.cli.run import add_torchrun_options, read_rendezvous

SUMMARY = "Check the devices, the links between them and every schedule, and say what to try if one fails."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=positive_integer, metavar="N", help="processes on this host (one per GPU, 2 or more in all)")
    add("--timeout", type=positive_number, default=30.0, metavar="SECONDS", help="after which a check has hung (30)")
    add_torchrun_options(parser, without={"max-restarts"})


def execute(options: argparse.Namespace) -> int:
    rendezvous = read_rendezvous(options)
    fewest_hosts = int(rendezvous.get("nnodes", "1").partition(":")[0])
    fewest_ranks = 2 if fewest_hosts == 1 else 1
    if options.ranks is not None and options.ranks < fewest_ranks:
        raise UsageError("A link needs two ranks, so --ranks must be 2 or more. They may share one GPU.")
    failure = supervise(options.ranks, fewest_ranks, rendezvous, options.timeout)
    if failure is None:
        return 0
    print(f"\nFAILED: {failure.text}", *(f"  - {line}" for line in failure.advice), sep="\n")
    return 1
