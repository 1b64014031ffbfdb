"""Join the job, and choose this rank's device and its share of the host's cores."""

import os
import re
import secrets
import socket
import time
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from stagewise.errors import ConfigError

_ACCELERATORS = ("cuda",)  # those that are tested; beside any other, such as a Mac's MPS, the CPU is used
_ADDRESS = re.compile(r"/?default_pg/.*/(cpu|cuda)/")


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta = timedelta(minutes=10),
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Make torch's default process group, unless there is one. A process with no launcher is a job of one rank.

    `auto_mpi_discovery`, `verbose`, `dist_init_required` and `config` are DeepSpeed's, and have no effect.
    """
    if dist.is_initialized():
        return
    has_gpu = _device_type() == "cuda"
    backend = dist_backend or ("cpu:gloo,cuda:nccl" if has_gpu else "gloo")
    if backend == "nccl" and not has_gpu:
        backend = "gloo"
    if "LOCAL_RANK" in os.environ:
        choose_device(0)
    if init_method is None and world_size < 0 and "WORLD_SIZE" not in os.environ:
        for name in ("OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
            if int(os.environ.get(name, "1")) > 1:
                raise ConfigError(
                    f"{name} says that this is one of several processes, but RANK and WORLD_SIZE are not set, so "
                    "each would train alone. Start the script with 'stagewise run' or torchrun."
                )
        store: Any = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=timeout)
        return
    os.environ.setdefault("MASTER_PORT", str(distributed_port))
    if init_method in (None, "env://") and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        shared, rank, world_size = next(rendezvous("env://", rank, world_size, timeout=timeout))
        store = dist.PrefixStore(_fresh_prefix(shared, rank, world_size, timeout), shared)  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
        return
    dist.init_process_group(backend, init_method=init_method, rank=rank, world_size=world_size, timeout=timeout)


def _fresh_prefix(store: Any, rank: int, world_size: int, timeout: timedelta) -> str:
    """torchrun's store outlives a restart, and a rank that read a dead peer's address there would hang.

    Hosts count restarts differently, so rank 0 makes a name up, and answers each rank's latest question with it.
    """
    own, deadline = f"stagewise/{secrets.token_hex(8)}", time.monotonic() + timeout.total_seconds()
    if rank:
        store.set(f"stagewise/question/{rank}", own)
        prefix = store.get(own).decode()
        store.set(f"{prefix}/answered/{rank}", "")
        return prefix
    waiting = list(range(1, world_size))
    while waiting := [other for other in waiting if not store.check([f"{own}/answered/{other}"])]:
        if time.monotonic() > deadline:
            raise ConfigError(f"rank {waiting[0]} has not joined the job within {timeout}. Its own log may say why.")
        for other in waiting:
            if store.check([question := f"stagewise/question/{other}"]):
                store.set(store.get(question).decode(), own)
        time.sleep(0.01)
    return own


def may_find_stale_addresses() -> bool:
    """Whether torchrun may restart this job with the same store."""
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    shares_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return shares_store and restarts > 0 and "TORCH_GLOO_LAZY_INIT" not in os.environ  # which reads them later


def remove_addresses() -> None:
    """Those that a script's own `init_process_group`, and the groups under it, have left in torchrun's store.

    They are not read again once the ranks are connected, except by the ranks of a restart, which would then hang.
    """
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))  # type: ignore[attr-defined]
    for key in filter(_ADDRESS.match, store.list_keys()):
        store.delete_key(key)


def network_identity() -> str:
    """Equal for two ranks only if they reach each other over loopback. A host name is not enough for that."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def _device_type() -> str:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return "cpu"
    if accelerator.type in _ACCELERATORS:
        return accelerator.type if torch.accelerator.is_available() else "cpu"
    if torch.cuda.is_available():  # torch prefers an extension's backend to its own
        warnings.warn(
            f"stagewise uses the CPU, not CUDA, because torch's accelerator is {accelerator.type!r}. Run without the "
            "package that registers it.",
            stacklevel=1,
        )
    return "cpu"


def choose_device(place_on_host: int) -> torch.device:
    if (device_type := _device_type()) == "cpu":
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", place_on_host)) % torch.accelerator.device_count()
    torch.accelerator.set_device_index(index)
    return torch.device(device_type, index)


def threads_per_rank(ranks_on_host: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // ranks_on_host)


def share_cores(ranks_on_host: int) -> None:
    """Left alone, each rank starts a thread for every core, and they all wait on one another."""
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > threads_per_rank(ranks_on_host):
        torch.set_num_threads(threads_per_rank(ranks_on_host))
