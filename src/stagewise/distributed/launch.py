"""`launch`: run a function on several ranks, from a notebook or a script that no launcher started."""

import codecs
import contextlib
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import cloudpickle
import torch.distributed as dist

from stagewise.distributed.init import init_distributed, threads_per_rank
from stagewise.errors import ConfigError, PipelineError

_GRACE_SECONDS = 3.0  # in which the other ranks may report a failure, and then end by themselves
_POLL_SECONDS = 0.05
_MAIN = f"from {__name__} import run_rank; run_rank()"


def launch(function: Callable[..., Any], ranks: int = 2, args: Iterable[Any] = ()) -> list[Any]:
    """Call a function in several new processes on this host, which form the default process group.

    The ranks' output appears in this process's, and so in the notebook's cell. An interrupt stops all ranks.

    Args:
        function: Any function, including a closure or one that a notebook defines. Each rank gets a copy of it, and
            of the variables that it uses.
        ranks: Number of processes. Each uses one GPU, if there are any.
        args: Positional arguments of the function.

    Returns:
        The function's result on each rank.

    Raises:
        ConfigError: If the function or its arguments cannot be copied, or this process is a rank itself.
        PipelineError: If a rank fails. The message has its traceback.

    Example:
        >>> losses = launch(train, ranks=2, args=(1e-4,))
    """
    if isinstance(ranks, bool) or not isinstance(ranks, int) or ranks < 1:
        raise ConfigError(f"ranks is {ranks!r}, but must be a positive integer.")
    if not callable(function):
        raise ConfigError(f"launch takes a function, but got a {type(function).__name__}. Pass it without calling it.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ConfigError("launch was called in a rank of a running job. Start the script with 'python' instead.")
    # Only this user can write to the folder, so its files are safe to unpickle.
    with tempfile.TemporaryDirectory(prefix="stagewise-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        try:
            with open(folder / "call", "wb") as file:
                cloudpickle.dump((function, tuple(args)), file)
        except (TypeError, pickle.PicklingError, RuntimeError) as error:
            fix = "Create that object inside the function."
            raise ConfigError(f"The function or its arguments cannot be copied to the ranks: {error}. {fix}") from error
        processes: list[subprocess.Popen[bytes]] = []
        stack.callback(_stop, processes)
        for rank in range(ranks):
            processes.append(_start(folder, rank, ranks))
        if failed := _relay_output(processes):
            raise PipelineError(_explain(folder, failed))
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(ranks)]


def _start(folder: Path, rank: int, ranks: int) -> subprocess.Popen[bytes]:
    defaults = {"OMP_NUM_THREADS": str(threads_per_rank(ranks))} | (
        {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    )
    own = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) | dict.fromkeys(
        ("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)
    )
    own |= {"MASTER_ADDR": "127.0.0.1", "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONIOENCODING": "utf-8"}
    environment = defaults | dict(os.environ) | own
    if "inline" in environment.get("MPLBACKEND", ""):  # the notebook's backend works only in its kernel
        del environment["MPLBACKEND"]
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-u", "-c", _MAIN, str(folder)]
    return subprocess.Popen(command, env=environment, start_new_session=True, **pipes)


def _relay_output(processes: list[subprocess.Popen[bytes]]) -> dict[int, int]:
    """Wait until all ranks have ended, or shortly after one has failed. Return the exit codes of those that failed."""
    failed: dict[int, int] = {}
    deadline = None
    with selectors.DefaultSelector() as selector:
        for process in processes:
            for pipe, stream in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                selector.register(pipe, selectors.EVENT_READ, (stream, decoder))  # type: ignore[arg-type]
        while deadline is None or time.monotonic() < deadline:
            codes = [process.poll() for process in processes]
            failed |= {rank: code for rank, code in enumerate(codes) if code}
            if deadline is None and (failed or None not in codes):
                deadline = time.monotonic() + _GRACE_SECONDS
            if not (ready := selector.select(_POLL_SECONDS)) and None not in codes:
                break
            for key, _ in ready:
                stream, decoder = key.data
                if data := os.read(key.fd, 1 << 16):
                    stream.write(decoder.decode(data))
                    stream.flush()
                else:
                    selector.unregister(key.fileobj)
    return failed


def _explain(folder: Path, failed: dict[int, int]) -> str:
    """Name the likeliest cause: a rank that ended without an exception, or else the first exception."""
    reports = {rank: folder / f"error-{rank}" for rank in failed}
    for rank, code in failed.items():
        if not reports[rank].exists():
            hint = " The host may have run out of memory." * (code == -signal.SIGKILL)
            return f"Rank {rank} {f'died of signal {-code}' if code < 0 else f'exited with code {code}'}.{hint}"
    times = {int(path.name.rpartition("-")[2]): path.read_text().partition("\n") for path in folder.glob("error-*")}
    rank = min(times, key=lambda rank: int(times[rank][0]))
    return f"Rank {rank} failed:\n\n{times[rank][2]}"


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """Each rank leads a process group, to which its loader's workers belong."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    for process in processes:
        with process:  # closes the pipes, and waits
            pass


def run_rank() -> None:
    """The main function of each rank."""
    folder, rank, ranks = Path(sys.argv.pop()), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    threading.Thread(target=_end_with_launcher, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        init_distributed(init_method=(folder / "store").as_uri(), rank=rank, world_size=ranks)
        with open(folder / "call", "rb") as file:
            function, args = pickle.load(file)
        try:
            result = function(*args)
        except SystemExit as stop:
            if stop.code:
                raise
            result = None
        (folder / f"result-{rank}").write_bytes(cloudpickle.dumps(result))
    except BaseException:
        (draft := folder / f"draft-{rank}").write_text(f"{time.monotonic_ns()}\n{traceback.format_exc()}")
        draft.replace(folder / f"error-{rank}")
        sys.stdout.flush()
        os._exit(1)  # shutting down could wait for the other ranks
    if dist.is_initialized():
        dist.destroy_process_group()


def _end_with_launcher(pipe: int) -> None:
    os.read(pipe, 1)  # returns when the launcher's end closes
    os.killpg(0, signal.SIGKILL)
