"""`stagewise deepspeed`: DeepSpeed's command line, with stagewise behind `import deepspeed`."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch

from stagewise.cli.arguments import UsageError, positive_integer, whole_number
from stagewise.cli.launch import Template, launch
from stagewise.cli.run import check_module, check_script, command_line
from stagewise.compat import hosts, layer_files, patches
from stagewise.compat.modules import import_path

SUMMARY = "Run a DeepSpeed pipeline script as it is."
_DEFAULT_HOSTFILE = Path(hosts.DEFAULT_HOSTFILE)
_NO_EFFECT = "--no_ssh_check", "--save_pid", "--bind_cores_to_rank", "-q", "--quiet"
_NO_EFFECT_WITH_VALUE = "--bind_core_list", "--log_level", "--enable_each_rank_log", "--launcher_args"
_STOP_SECONDS = 40  # the agent gives its ranks 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION ...] SCRIPT [ARGUMENT ...]"
    add = parser.add_argument
    add("-H", "--hostfile", type=Path, help=f"lines of 'HOST slots=N' ({_DEFAULT_HOSTFILE}, if there is one)")
    add("-i", "--include", default="", metavar="HOST[:SLOT,...][@...]")
    add("-e", "--exclude", default="", metavar="HOST[:SLOT,...][@...]")
    add("--num_nodes", type=_count, metavar="N", help="use the first N hosts")
    add("--num_gpus", "--num_accelerators", type=_count, metavar="N", help="ranks on each host; without a GPU too")
    add("--master_addr", help="(the first host)")
    add("--master_port", type=positive_integer, help="(29500; on one host, any free port)")
    add("--no_ssh", action="store_true", help="start only this host's ranks; needs --node_rank")
    add("--node_rank", type=whole_number, metavar="N")
    add("--force_multi", action="store_true", help="use ssh even for one host")
    add("--ssh_port", type=positive_integer)
    add("--venv_script", help="a file for the other hosts' shells to source")
    add("--launcher", type=str.lower, choices=["pdsh"], help="other hosts are reached by ssh")
    add("--module", action="store_true", help="run a module, as 'python -m' does")
    add("--no_python", action="store_true", help="run a program, not a script")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank")
    add("--ignore_patches", "--ignore-patches", metavar="NAME[,...]", help="train without these patches of DeepSpeed")
    add(
        "--no_layer_files",
        "--no-layer-files",
        action="store_true",
        help="save checkpoints without DeepSpeed's layer files",
    )
    add(*_NO_EFFECT, action="store_true", dest="ignored", help="no effect")
    add(*_NO_EFFECT_WITH_VALUE, dest="ignored", metavar="X", help="no effect")
    add("--world_info", type=json.loads, help=argparse.SUPPRESS)  # from the launcher that started this one
    add("line", nargs=argparse.REMAINDER, metavar="SCRIPT", help="later arguments are passed to it")


def _count(text: str) -> int | None:
    return None if text == "-1" else positive_integer(text)


def execute(options: argparse.Namespace) -> int:
    options.line = command_line(options, "deepspeed --num_gpus 2")
    if options.module and options.no_python:
        raise UsageError("--module needs Python, so it cannot go with --no_python.")
    if not options.no_python:
        (check_module if options.module else check_script)(options.line[0])
    if options.ignored:
        print("stagewise: DeepSpeed's flags for logs, cores and its own launchers have no effect.", file=sys.stderr)
    if options.ignore_patches:
        os.environ[patches.WAIVED] = options.ignore_patches
    if options.no_layer_files:
        os.environ[layer_files.SWITCHED_OFF] = "1"
    if options.world_info:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
        return _start_locally(options, options.world_info, options.node_rank, pins_devices=True)

    hostfile = options.hostfile or _DEFAULT_HOSTFILE
    if not hostfile.exists() and options.hostfile not in (None, _DEFAULT_HOSTFILE):
        print(f"stagewise: there is no hostfile '{hostfile}', so only this host is used.", file=sys.stderr)
    slots = _slots(options, hosts.read_hostfile(hostfile) if hostfile.exists() else None)
    if options.no_ssh and (options.node_rank is None or options.node_rank >= len(slots)):
        raise UsageError(f"--no_ssh needs this host's --node_rank, from 0 to {len(slots) - 1}.")
    if options.no_ssh or not (len(slots) > 1 or options.force_multi):
        pins_devices = bool(hostfile.exists() or options.include or options.exclude)
        return _start_locally(options, slots, options.node_rank if options.no_ssh else 0, pins_devices)
    return _start_over_ssh(options, slots)


def _slots(options: argparse.Namespace, listed: hosts.Slots | None) -> hosts.Slots:
    filters = [text for text in (options.include, options.exclude) if text]
    if len(filters) + bool(options.num_nodes or options.num_gpus) > 1:
        raise UsageError("Give only one of --include, --exclude and the counts --num_nodes and --num_gpus.")
    if filters and listed is None and torch.cuda.device_count():
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # slots count all of the host's GPUs
    without_gpus = hosts.MOST_SLOTS if ":" in options.include else 1
    slots = listed or {"localhost": list(range(torch.cuda.device_count() or without_gpus))}
    if filters:
        return hosts.filtered(slots, filters[0], keeps=bool(options.include))
    if (options.num_nodes or 0) > len(slots):
        raise UsageError(f"--num_nodes is {options.num_nodes}, but the hostfile must then name as many hosts.")
    chosen = list(slots)[: options.num_nodes]
    return {host: list(range(options.num_gpus)) if options.num_gpus else slots[host] for host in chosen}


def _start_locally(options: argparse.Namespace, slots: hosts.Slots, node: int, pins_devices: bool) -> int:
    own = list(slots.values())[node]
    rendezvous = {"master-port": str(options.master_port)} if options.master_port else {}
    if len(slots) > 1:
        rendezvous |= {"nnodes": str(len(slots)), "node-rank": str(node)}
        rendezvous["master-addr"] = options.master_addr or next(iter(slots)).rpartition("@")[2]
    if pins_devices and torch.cuda.device_count():
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, own))
    target, *rest = options.line
    line = [*[Template("--local_rank=${local_rank}")] * (not options.no_local_rank), *rest]
    with import_path() as path:
        os.environ.update(PYTHONPATH=path, LOCAL_SIZE=str(len(own)), CROSS_RANK=str(node), CROSS_SIZE=str(len(slots)))
        if options.no_python:
            return launch(line, len(own), rendezvous, program=target)
        return launch(["-m" if options.module else "--", target, *line], len(own), rendezvous)


def _stop_when_stdin_closes() -> None:
    """Stop when stdin closes. ssh forwards no signals, but stdin closes when the remote launcher exits."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _start_over_ssh(options: argparse.Namespace, slots: hosts.Slots) -> int:
    flags = [f"--{name}" for name in ("module", "no_python", "no_local_rank") if getattr(options, name)]
    flags += [f"--{name}={value}" for name in ("master_addr", "master_port") if (value := getattr(options, name))]
    variables = [f"{name}={value}" for name, value in hosts.passed_on().items()]
    start = ["env", *variables, sys.executable, "-m", "stagewise", "deepspeed", "--world_info", json.dumps(slots)]
    setup = [shlex.join(["cd", os.getcwd()])]
    setup += [shlex.join([".", options.venv_script])] if options.venv_script else []
    port = ["-p", str(options.ssh_port)] if options.ssh_port else []
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    jobs: dict[str, subprocess.Popen[bytes]] = {}
    try:
        for node, host in enumerate(slots):
            command = shlex.join(["exec", *start, f"--node_rank={node}", *flags, "--", *options.line])
            jobs[host] = subprocess.Popen(["ssh", *port, host, " && ".join([*setup, command])], stdin=subprocess.PIPE)
        return _await_hosts(jobs)
    except FileNotFoundError:
        raise UsageError("Several hosts need ssh. Install it, or run this on each with --no_ssh.") from None
    finally:
        _stop(list(jobs.values()))


def _await_hosts(jobs: dict[str, "subprocess.Popen[bytes]"]) -> int:
    while True:
        codes = {host: job.poll() for host, job in jobs.items()}
        for host, code in codes.items():
            if code:
                print(f"stagewise: the job on {host} ended with code {code}, so all are stopped.", file=sys.stderr)
                return code if code > 0 else 128 - code
        if None not in codes.values():
            return 0
        time.sleep(0.2)


def _stop(jobs: list["subprocess.Popen[bytes]"]) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    for job in jobs:
        if job.stdin is not None:
            job.stdin.close()
    for job in jobs:
        try:
            job.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            job.kill()
