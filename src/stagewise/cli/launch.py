"""Start ranks through torchrun's elastic agent, which watches them and stops them all when one fails.

The agent is called directly. torchrun's command line would read a script's options as its own, and
bury a rank's error under the launcher's tracebacks.
"""

import contextlib
import fcntl
import logging
import os
import signal
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.launcher.api import elastic_launch
from torch.distributed.run import config_from_args, parse_args

from stagewise.cli import guard
from stagewise.distributed.init import threads_per_rank

_LOOPBACK = "127.0.0.1"


class Template(str):
    """An argument in which the agent replaces "${local_rank}"."""


def _print_error(text: str) -> None:
    print(f"stagewise: {text}", file=sys.stderr)


def launch(
    arguments: Sequence[str],
    ranks: int,
    rendezvous: Mapping[str, str] | None = None,
    program: str = sys.executable,
    on_error: Callable[[str], None] = _print_error,
) -> int:
    """Run `PROGRAM ARGUMENTS` once for each of this host's ranks, and return the job's exit code.

    `rendezvous` holds torchrun's options, by their names without the leading dashes. `on_error` is told why the job
    failed.
    """
    options = dict(rendezvous or {})
    os.environ.setdefault("OMP_NUM_THREADS", str(threads_per_rank(ranks)))
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    if options.get("nnodes", "1") == "1" and not options.keys() & {"rdzv-endpoint", "master-addr", "master-port"}:
        options = _on_one_host() | options
    if options.get("nnodes", "1") == "1" and sys.platform == "linux":
        # Gloo would look up the host's name, which on laptops and in containers often does not resolve.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    options.setdefault("master-port", "29500")
    if "TORCH_LOGS" not in os.environ:
        logging.disable(logging.ERROR)  # in this process only the agent logs, and its modules set their own levels
    if int(options.get("max-restarts", 0)):
        # A new store for each attempt, in which a script's own init_process_group finds no dead rank's address.
        os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    with tempfile.TemporaryDirectory(prefix="stagewise-") as logs, _alive(Path(logs, "launcher")) as lock:
        command = ["-I", "-S", guard.__file__, str(lock), program, *arguments]
        # The agent reads each argument as a template, in which "$$" and "${local_rank}" have a meaning.
        escaped = [argument if isinstance(argument, Template) else argument.replace("$", "$$") for argument in command]
        line = [f"--{name}={value}" for name, value in (options | {"nproc-per-node": ranks, "log-dir": logs}).items()]
        try:
            elastic_launch(config_from_args(parse_args([*line, "unused"]))[0], sys.executable)(*escaped)
        except ChildFailedError as error:
            return _report(error.failures, on_error)
        except SignalException as error:
            on_error(f"stopped by {error.sigval.name}.")
            return 128 + error.sigval
        except (RendezvousError, DistError) as error:
            on_error(f"the rendezvous failed, or the hosts lost their connection: {error!r}")
            return 1
    return 0


@contextlib.contextmanager
def _alive(path: Path) -> Iterator[Path]:
    """Hold the lock that the ranks' guard processes wait on."""
    with open(path, "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:  # a file system without locks, on which the guards cannot wait
            path.unlink()
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)


def _on_one_host() -> dict[str, str]:
    return {
        "rdzv-id": uuid.uuid4().hex,
        "rdzv-backend": "c10d",
        "rdzv-endpoint": f"{_LOOPBACK}:0",  # the system picks a free port, so jobs can run side by side
        "rdzv-conf": "is_host=1",
        "local-addr": _LOOPBACK,
    }


def _report(failures: Mapping[int, ProcessFailure], on_error: Callable[[str], None]) -> int:
    """Name the likeliest cause: the agent stops the survivors by SIGTERM, and any other signal came from outside."""
    codes = {rank: failure.exitcode for rank, failure in sorted(failures.items())}
    code = min(codes.values(), key=lambda code: (code == -signal.SIGTERM, code > 0))
    ranks = [str(rank) for rank in codes if codes[rank] == code]
    who = f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"
    if code > 0:
        on_error(f"{who} exited with code {code}.")
        return code
    hint = " The host may have run out of memory." if code == -signal.SIGKILL else ""
    on_error(f"{who} died of signal {-code} ({signal.strsignal(-code)}).{hint}")
    return 128 - code
