"""Run a function on real processes, joined in a real process group over loopback.

Importing torch takes seconds, so ranks are forked from a server that has done it, and are kept for
the next test. The function and its arguments travel by pickle: define them at the top of a module.
Every rank has one thread, so that results can be compared bit for bit, and no GPU: see `support.gpus` for those.
"""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist

_PRELOADED = ["torch", "torch._dynamo", "pytest", "stagewise"]  # an optimizer imports _dynamo on first use
_PRELOADED += ["peft", "stagewise.huggingface.module"]
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
if sys.platform == "darwin":
    _ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo0"
_GRACE_SECONDS = 1.0  # after one rank fails, for the others to say what they saw


@dataclass
class Ending:
    """How a fresh rank ended. One that was killed has neither a result nor an error."""

    result: Any
    error: str | None  # as "TypeName: message"
    exit_code: int
    output: str  # stdout and stderr


class Server:
    """A process that has done the imports, with `variables` in its environment, and forks ranks."""

    def __init__(self, variables):
        self._variables = _ENVIRONMENT | variables
        self._server = multiprocessing.forkserver.ForkServer()
        self._server.set_forkserver_preload(_PRELOADED)

    def fork(self, main, *args):
        with mock.patch.dict(os.environ, self._variables):
            self._server.ensure_running()
        process = multiprocessing.get_context("forkserver").Process(target=main, args=args, daemon=True)
        # multiprocessing has no public way to choose among servers.
        with mock.patch.object(
            multiprocessing.forkserver, "connect_to_new_process", self._server.connect_to_new_process
        ):
            process.start()
        return process


@dataclass(frozen=True)
class Host:
    """Where ranks come from. Each calls `join(rank, count, port)`, with the port of a store that is listening."""

    server: Server
    join: Callable


def _join_with_gloo(rank, count, port):
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=count)


_CPU = Host(Server({}), _join_with_gloo)


def on_ranks(count, function, *args, seconds=60, host=_CPU):
    """Each rank's result of `function(*args)`. An exception on any rank, or a hang, fails the test."""
    __tracebackhide__ = True
    job = pickle.dumps((function, args))
    pool = _pools.pop((host, count), None) or _Ranks(host, count, _serve)
    try:
        answers = pool.ask(job, seconds, grace=_GRACE_SECONDS)
        if faults := [f"rank {rank}: {fault}" for rank in range(count) if (fault := _fault(answers.get(rank)))]:
            pytest.fail("\n".join(faults), pytrace=False)
    except BaseException:
        pool.close()
        raise
    _pools[host, count] = pool
    return [answers[rank].result for rank in range(count)]


def on_fresh_ranks(count, function, *args, seconds=60, joined=True, host=_CPU):
    """Each rank's `Ending`, for tests that break the job. A rank that does not exit fails the test.

    With `joined=False` the ranks get no process group and none of a launcher's variables.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(_Ranks(host, count, _run_once, folder, joined)) as ranks:
            answers = ranks.ask(pickle.dumps((function, args)), seconds)
            for process in ranks.processes:
                process.join(max(deadline - time.monotonic(), 0))
            codes = [process.exitcode for process in ranks.processes]
        outputs = [log.read_text() if (log := Path(folder, str(rank))).exists() else "" for rank in range(count)]
    if None in codes:
        pytest.fail(f"After {seconds} s the exit codes are {codes}.\n" + "\n".join(outputs), pytrace=False)
    return [Ending(answers[rank].result, answers[rank].error, codes[rank], outputs[rank]) for rank in range(count)]


@dataclass
class _Answer:
    result: Any = None
    error: str | None = None
    trace: str | None = None


def _fault(answer):
    return "hangs, or waits for a rank that failed" if answer is None else answer.trace


class _Ranks:
    def __init__(self, host, count, main, *args):
        # The store gets a socket that is already bound, so no other test run can take its port.
        server = socket.create_server(("127.0.0.1", 0))
        port = server.getsockname()[1]
        self._store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=server.detach())
        self._lines, self.processes = [], []
        for rank in range(count):
            ours, theirs = multiprocessing.Pipe()
            process = host.server.fork(main, theirs, host.join, rank, count, port, *args)
            theirs.close()
            self._lines.append(ours)
            self.processes.append(process)

    def ask(self, job, seconds, grace=None):
        """The answers that came in time, by rank."""
        for line in self._lines:
            line.send_bytes(job)
        answers, waiting, deadline = {}, list(self._lines), time.monotonic() + seconds
        while waiting and (ready := multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))):
            for line in ready:
                waiting.remove(line)
                try:
                    answer = pickle.loads(line.recv_bytes())
                except (EOFError, ConnectionError):
                    answer = _Answer(trace="died")
                answers[self._lines.index(line)] = answer
                if answer.trace and grace is not None:
                    deadline = min(deadline, time.monotonic() + grace)
        return answers

    def close(self):
        for process, line in zip(self.processes, self._lines, strict=True):
            process.kill()
            process.join()
            line.close()


_pools: dict[tuple[Host, int], _Ranks] = {}


def _prepare(join, rank, count, port, joined=True):
    multiprocessing.current_process().daemon = False  # or a DataLoader could start no workers
    gc.freeze()  # or each collection would walk all of torch
    torch.set_num_threads(1)
    # With more ranks than cores, gloo's threads wake, take the core from a lock's holder, and spin on that lock.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    for name in place:
        os.environ.pop(name, None)
    if joined:
        os.environ.update({name: str(value) for name, value in place.items()})
        join(rank, count, port)


def _answer(line):
    """Do one job, and return whether it went well."""
    job = line.recv_bytes()
    gc.collect()  # frees the last job's engines, now that all ranks are done with them
    torch.manual_seed(0)
    try:
        function, args = pickle.loads(job)
        reply, went_well = pickle.dumps(_Answer(function(*args))), True
    except BaseException as error:
        reply, went_well = (
            pickle.dumps(_Answer(None, f"{type(error).__name__}: {error}", traceback.format_exc())),
            False,
        )
    sys.stdout.flush()
    line.send_bytes(reply)
    return went_well


def _serve(line, join, rank, count, port):
    _prepare(join, rank, count, port)
    with contextlib.suppress(EOFError):
        while True:
            _answer(line)


def _run_once(line, join, rank, count, port, folder, joined):
    with open(Path(folder, str(rank)), "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    _prepare(join, rank, count, port, joined)
    sys.exit(0 if _answer(line) else 1)
