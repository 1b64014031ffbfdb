"""The collectives of one model's ranks. Every wait goes through here, so the watchdog and the tracer see it."""

import contextlib
import json
import os
import re
import socket
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from stagewise.distributed import init
from stagewise.distributed.groups import Groups
from stagewise.distributed.heartbeat import connect_ranks
from stagewise.distributed.watchdog import Watchdog
from stagewise.errors import ConfigError, PipelineError

_Error = TypeVar("_Error", bound=BaseException)
_NAME_BYTES, _FLAGS = 32, 6
_CONNECTION_ERROR = re.compile(r"gloo|nccl|Connection (closed|reset)|pair closure|Broken pipe", re.IGNORECASE)


class Observer(Protocol):
    def begin(self, activity: object) -> None: ...

    def wait(self, work: Any) -> None: ...


class DistributedContext:
    def __init__(self, stage_of_rank: Sequence[int]) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.groups = Groups()
        self.observer: Observer | None = None
        self.control = self.group([range(self.size)], "gloo", "control")  # for message headers and small collectives
        self.watchdog = Watchdog(self.rank, [], [], self.groups.abort)
        self._collective_error: BaseException | None = None
        self._calls_made: set[str] = set()

        hosts = self.all_gather_json([socket.gethostname(), init.network_identity()])
        self._may_restart = self.size > 1 and self.all_gather_json(init.may_find_stale_addresses())[0]
        self.names = [f"rank {rank} (stage {stage_of_rank[rank]}, host {hosts[rank][0]})" for rank in range(self.size)]
        local_ranks = [rank for rank, host in enumerate(hosts) if host[0] == hosts[self.rank][0]]
        self.device = init.choose_device(local_ranks.index(self.rank))
        if self.device.type == "cpu":  # ranks on GPUs use too little CPU to compete for cores
            init.share_cores(len(local_ranks))
        self.ranks_on_host = len(local_ranks)
        self.backend, self.sharers = self._choose_backend(len(local_ranks))

        loopback = all(host == hosts[0] for host in hosts)
        peers = connect_ranks(self.rank, self.size, loopback, self.all_gather_json) if self.size > 1 else []
        self.watchdog.stop()
        self.watchdog = Watchdog(self.rank, self.names, peers, self.groups.abort)
        self._release = weakref.finalize(self, _release, os.getpid(), self.watchdog, self.groups)

    def _choose_backend(self, ranks_on_host: int) -> tuple[str, int]:
        """Return the backend, and the number of ranks that share this rank's device.

        NCCL does not allow two ranks on one GPU, and cannot reach a rank without a GPU.
        """
        on_gpu = self.device.type == "cuda"
        uuids = self.all_gather_json(str(torch.cuda.get_device_properties(self.device).uuid) if on_gpu else None)
        if None in uuids and any(uuids):
            raise ConfigError(
                f"{self.names[uuids.index(None)]} sees no GPU, but other ranks do. Check its driver and "
                "CUDA_VISIBLE_DEVICES."
            )
        backend = "nccl" if on_gpu and len(set(uuids)) == len(uuids) and dist.is_nccl_available() else "gloo"
        return backend, uuids.count(uuids[self.rank]) if on_gpu else ranks_on_host

    def group(self, ranks: Sequence[Sequence[int]], backend: str | None = None, purpose: str = "") -> dist.ProcessGroup:
        """Return this rank's group. The lists in `ranks` must cover all ranks."""
        group = self.groups.get_or_create(ranks, backend or self.backend, purpose)
        if group is None:
            raise PipelineError(f"Rank {self.rank} is in none of {ranks}.")
        return group

    def close(self) -> None:
        self._release()
        self.groups.destroy(gloo_only=False)

    def wait(self, work: Any) -> None:
        self.watchdog.waiting = True
        try:
            work.wait() if self.observer is None else self.observer.wait(work)
        finally:
            self.watchdog.waiting = False

    def begin(self, activity: object) -> None:
        """Record that the previous action has finished and that `activity` starts."""
        watchdog = self.watchdog
        if watchdog.failure is not None:
            raise PipelineError(watchdog.failure)
        if self.observer is not None:
            self.observer.begin(activity)
        watchdog.activity = activity
        watchdog.progress += 1

    def all_reduce(self, tensor: Tensor, group: dist.ProcessGroup | None = None, op: Any = dist.ReduceOp.SUM) -> Tensor:
        group = group or self.control
        if group.size() > 1:
            self.wait(dist.all_reduce(tensor, op, group, async_op=True))
        return tensor

    def all_gather(self, tensor: Tensor, group: dist.ProcessGroup | None = None) -> list[Tensor]:
        group = group or self.control
        if group.size() == 1:
            return [tensor]
        gathered = [torch.empty_like(tensor) for _ in range(group.size())]
        self.wait(dist.all_gather(gathered, tensor, group, async_op=True))
        return gathered

    def all_gather_json(self, value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
        """Gather a JSON-serializable value from every rank of the group."""
        text = json.dumps(value).encode()
        longest = int(self.all_reduce(torch.tensor([len(text)], device="cpu"), group, dist.ReduceOp.MAX))
        padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
        return [json.loads(row.numpy().tobytes()) for row in self.all_gather(padded, group)]

    def broadcast_json(self, value: Any) -> Any:
        """Broadcast a JSON-serializable value from rank 0."""
        text = json.dumps(value).encode()
        size = self.all_gather_json(len(text))[0]
        buffer = torch.frombuffer(bytearray(text if self.rank == 0 else size), dtype=torch.uint8)
        self.wait(dist.broadcast(buffer, 0, self.control, async_op=True))
        return json.loads(buffer.numpy().tobytes())

    def check_same_call(self, call: str, *flags: int, error: Exception | None = None) -> list[list[int]]:
        """Check that all ranks are in the same call and that none has an `error`. Return each rank's flags.

        Every collective call starts here, with a message of a fixed size, so mismatched calls cannot hang.
        """
        words = memoryview(call.encode().ljust(_NAME_BYTES)).cast("q").tolist()
        own = [*words, error is not None, *flags, *[0] * (_FLAGS - len(flags))]
        rows = [row.tolist() for row in self.all_gather(torch.tensor(own, device="cpu"))]
        if any(row[: len(words)] != words for row in rows):
            calls = self.all_gather_json(call)
            other = next(rank for rank, name in enumerate(calls) if name != calls[0])
            found = f"{self.names[0]} called {calls[0]}, but {self.names[other]} called {calls[other]}"
            text = f"The ranks made different calls: {found}. Every rank must make the same calls, in the same order."
            raise self.mark_collective(PipelineError(text))
        if any(row[len(words)] for row in rows):
            self._raise_first(error)
        return [row[len(words) + 1 :][: len(flags)] for row in rows]

    def _raise_first(self, error: Exception | None) -> None:
        reports = self.all_gather_json(None if error is None else [isinstance(error, ConfigError), _error_text(error)])
        rank = self.rank if error else next(rank for rank, report in enumerate(reports) if report)
        is_config, text = reports[rank]
        if is_config and all(report == reports[rank] for report in reports) and error:
            raise self.mark_collective(error)
        kind = ConfigError if is_config else PipelineError
        raise self.mark_collective(kind(f"{self.names[rank]}: {text}")) from error

    @contextlib.contextmanager
    def propagate_errors(self, call: str) -> Iterator[None]:
        """Run code that does not communicate. If it raises on any rank, all ranks raise, and the job can continue."""
        try:
            yield
        except Exception as error:
            self.check_same_call(call, error=error)
        else:
            self.check_same_call(call)

    def require_agreement(self, local: dict[str, str]) -> None:
        gathered = self.all_gather_json(local)
        for rank, values in enumerate(gathered):
            for key in {**gathered[0], **values}:
                if values.get(key) != gathered[0].get(key):
                    found = f"rank 0 has {gathered[0].get(key, 'none')}, but rank {rank} has {values.get(key, 'none')}"
                    fix = "Use the same layers, arguments and config on every rank."
                    raise self.mark_collective(ConfigError(f"The ranks disagree on {key}: {found}. {fix}"))

    def mark_collective(self, error: _Error) -> _Error:
        """Mark an error that all ranks raise at the same point. The ranks stay in sync, so the job is not aborted."""
        self._collective_error = error
        return error

    @contextlib.contextmanager
    def call(self, name: str) -> Iterator[None]:
        """Guard a collective call. If one rank fails inside it, the other ranks raise an error with the cause."""
        watchdog = self.watchdog
        if not self._release.alive:
            raise PipelineError(f"{name} was called after engine.destroy().")
        self.begin(name)
        outer, watchdog.caller = watchdog.caller, threading.get_ident()
        try:
            yield
            if outer is None and name not in self._calls_made:
                self._calls_made.add(name)
                self._prepare_for_restart()
        except BaseException as error:
            if error is self._collective_error or self.size == 1 or outer is not None:
                raise
            if watchdog.failure is not None or _is_connection_error(error):
                cause = watchdog.cause(timeout=2.0)
                if cause is not None:
                    watchdog.fail(cause)
                    raise PipelineError(cause) from None
            text = _error_text(error)
            watchdog.fail(text if text.startswith(self.names[self.rank]) else f"{self.names[self.rank]}: {text}")
            raise
        finally:
            watchdog.caller = outer
            watchdog.progress += 1
            if outer is None:
                self._collective_error = None

    def _prepare_for_restart(self) -> None:
        """Remove stale addresses from torchrun's store, while no rank is connecting.

        This runs after the first call of each kind, since that is when ranks connect.
        """
        if self._may_restart:
            self.all_gather_json(None)
            if self.rank == 0:
                init.remove_addresses()
            self.all_gather_json(None)


def _error_text(error: BaseException) -> str:
    return str(error) if isinstance(error, ConfigError | PipelineError) else f"{type(error).__name__}: {error}"


def _is_connection_error(error: BaseException) -> bool:
    root = error.__cause__ if isinstance(error, PipelineError) else error  # a layer may use a group itself
    return isinstance(root, RuntimeError) and bool(_CONNECTION_ERROR.search(str(root)))


def _release(owner: int, watchdog: Watchdog, groups: Groups) -> None:
    if os.getpid() == owner:  # not in a forked loader worker
        watchdog.stop()
        groups.destroy(gloo_only=True)
