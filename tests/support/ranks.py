"""Run a function on real processes, joined in a real process group over loopback.

Importing torch takes seconds, so ranks are forked from a server that has imported it, and are reused by
later tests. The function and its arguments are pickled, so define them at the top level of a module.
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
import threading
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
_PRELOADED += ["torch.distributed.tensor.parallel", "hypothesis.strategies", "stagewise.cli"]
_PRELOADED += ["peft", "transformers.models.llama.modeling_llama", "stagewise.huggingface.module"]
_PRELOADED += ["trl.trainer.sft_trainer"]
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
if sys.platform == "darwin":
    _ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo0"
_GRACE_SECONDS = 1.0  # after one rank fails, for the others to report their errors
# Every gloo group has a thread that polls even while idle, so idle ranks and leaked groups slow down all other tests.
_MAX_IDLE_POOLS, _MAX_LEAKED_THREADS = 5, 48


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
    """A source of ranks. Each rank calls `join(rank, count, port)`, with the port of a running TCP store."""

    server: Server
    join: Callable


def _join_with_gloo(rank, count, port):
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=count)


_CPU = Host(Server({}), _join_with_gloo)


def on_ranks(count, function, *args, seconds=60, host=_CPU):
    """Return each rank's result of `function(*args)`. An exception on any rank, or a hang, fails the test."""
    __tracebackhide__ = True
    job = pickle.dumps((function, args))
    pool = _pools.pop((host, count), None) or _Ranks(host, count, _serve)
    try:
        replies = pool.request(job, seconds, grace=_GRACE_SECONDS)
        if failures := [f"rank {rank}: {failure}" for rank in range(count) if (failure := _failure(replies.get(rank)))]:
            pytest.fail("\n".join(failures), pytrace=False)
        leaked_threads = pool.clean_up(seconds)
    except BaseException:
        pool.close()
        raise
    _pools[host, count] = pool
    if leaked_threads > _MAX_LEAKED_THREADS:
        _pools.pop((host, count)).close()
    if len(_pools) > _MAX_IDLE_POOLS:
        _pools.pop(next(iter(_pools))).close()
    return [replies[rank].result for rank in range(count)]


def on_fresh_ranks(count, function, *args, seconds=60, joined=True, host=_CPU):
    """Run on new processes and return each rank's `Ending`, for tests that break the job.

    A rank that does not exit fails the test.
    With `joined=False` the ranks get no process group and none of a launcher's variables.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(_Ranks(host, count, _run_once, folder, joined)) as ranks:
            replies = ranks.request(pickle.dumps((function, args)), seconds)
            for process in ranks.processes:
                process.join(max(deadline - time.monotonic(), 0))
            codes = [process.exitcode for process in ranks.processes]
        outputs = [log.read_text() if (log := Path(folder, str(rank))).exists() else "" for rank in range(count)]
    if None in codes:
        pytest.fail(f"After {seconds} s the exit codes are {codes}.\n" + "\n".join(outputs), pytrace=False)
    return [Ending(replies[rank].result, replies[rank].error, codes[rank], outputs[rank]) for rank in range(count)]


@dataclass
class _Reply:
    result: Any = None
    error: str | None = None
    trace: str | None = None


def _failure(reply):
    return "hangs, or waits for a rank that failed" if reply is None else reply.trace


class _Ranks:
    def __init__(self, host, count, main, *args):
        # The store gets a socket that is already bound, so no other test run can take its port.
        server = socket.create_server(("127.0.0.1", 0))
        port = server.getsockname()[1]
        self._store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=server.detach())
        self._pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = multiprocessing.Pipe()
            process = host.server.fork(main, theirs, host.join, rank, count, port, *args)
            theirs.close()
            self._pipes.append(ours)
            self.processes.append(process)

    def request(self, job, seconds, grace=None):
        """Send a message to every rank. Return the replies that arrive in time, by rank."""
        for pipe in self._pipes:
            pipe.send_bytes(job)
        replies, waiting, deadline = {}, list(self._pipes), time.monotonic() + seconds
        while waiting and (ready := multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    reply = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    reply = _Reply(trace="died")
                replies[self._pipes.index(pipe)] = reply
                if reply.trace and grace is not None:
                    deadline = min(deadline, time.monotonic() + grace)
        return replies

    def clean_up(self, seconds):
        """Free the last job's engines, now that no rank uses them. Return the most threads that any rank leaked."""
        replies = self.request(b"", seconds)
        if failures := [failure for rank in range(len(self.processes)) if (failure := _failure(replies.get(rank)))]:
            pytest.fail(f"While freeing the engines, a rank {failures[0]}", pytrace=False)
        return max(reply.result for reply in replies.values())

    def close(self):
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()


_pools: dict[tuple[Host, int], _Ranks] = {}  # least recently used first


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


def _run_job(pipe):
    """Run one job, and return whether it succeeded."""
    job = pipe.recv_bytes()
    torch.manual_seed(0)
    try:
        function, args = pickle.loads(job)
        reply, succeeded = pickle.dumps(_Reply(function(*args))), True
    except BaseException as error:
        reply, succeeded = (
            pickle.dumps(_Reply(None, f"{type(error).__name__}: {error}", traceback.format_exc())),
            False,
        )
    sys.stdout.flush()
    pipe.send_bytes(reply)
    return succeeded


def _serve(pipe, join, rank, count, port):
    _prepare(join, rank, count, port)
    threads = _thread_count()
    with contextlib.suppress(EOFError):
        while True:
            _run_job(pipe)
            pipe.recv_bytes()  # sent by `clean_up`
            gc.collect()  # an engine's finalizer stops its watchdog and destroys its gloo groups
            pipe.send_bytes(pickle.dumps(_Reply(_thread_count() - threads)))


def _thread_count():
    """Count native threads too, where the system lists them."""
    return len(os.listdir("/proc/self/task")) if sys.platform == "linux" else threading.active_count()


def _run_once(pipe, join, rank, count, port, folder, joined):
    with open(Path(folder, str(rank)), "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    _prepare(join, rank, count, port, joined)
    sys.exit(0 if _run_job(pipe) else 1)
