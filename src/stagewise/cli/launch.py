"""Start ranks through torchrun's elastic agent, which watches them and stops them all when one fails.

The agent is called directly. torchrun's command line would read a script's options as its own, and
bury a rank's error under the launcher's tracebacks.
"""

import logging
import os
import signal
import sys
import tempfile
import uuid
from collections.abc import Mapping, Sequence

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from stagewise.cluster.joining import threads_per_rank

_LOOPBACK = "127.0.0.1"


def launch(python_arguments: Sequence[str], ranks: int) -> int:
    """Run `python ARGUMENTS` once for each rank, and return the job's exit code."""
    os.environ.setdefault("OMP_NUM_THREADS", str(threads_per_rank(ranks)))
    if sys.platform == "linux":
        # Gloo would look up the host's name, which on laptops and in containers often leads nowhere.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if "TORCH_LOGS" not in os.environ:
        logging.disable(logging.ERROR)  # in this process only the agent logs, and its modules set their own levels
    # The agent reads each argument as a template, in which "$$" and "${local_rank}" have a meaning.
    escaped = [argument.replace("$", "$$") for argument in python_arguments]
    with tempfile.TemporaryDirectory(prefix="stagewise-") as logs:
        try:
            elastic_launch(_on_one_host(ranks, logs), sys.executable)("-u", *escaped)
        except ChildFailedError as error:
            return _report(error.failures)
        except SignalException as error:
            print(f"stagewise: stopped by {error.sigval.name}.", file=sys.stderr)
            return 128 + error.sigval
    return 0


def _on_one_host(ranks: int, logs: str) -> LaunchConfig:
    return LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint=f"{_LOOPBACK}:0",  # the system picks a free port, so jobs can run side by side
        rdzv_configs={"is_host": True},
        local_addr=_LOOPBACK,
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(log_dir=logs),
    )


def _report(failures: Mapping[int, ProcessFailure]) -> int:
    """Name the likeliest cause: the agent stops the survivors by SIGTERM, and any other signal came from outside."""
    codes = {rank: failure.exitcode for rank, failure in sorted(failures.items())}
    code = min(codes.values(), key=lambda code: (code == -signal.SIGTERM, code > 0))
    ranks = [str(rank) for rank in codes if codes[rank] == code]
    who = f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"
    if code > 0:
        print(f"stagewise: {who} exited with code {code}.", file=sys.stderr)
        return code
    hint = " The host may have run out of memory." if code == -signal.SIGKILL else ""
    print(f"stagewise: {who} died of signal {-code} ({signal.strsignal(-code)}).{hint}", file=sys.stderr)
    return 128 - code
