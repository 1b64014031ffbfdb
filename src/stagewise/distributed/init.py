"""Initialize the default process group, and choose this rank's device and number of CPU threads."""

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

_ACCELERATORS = ("cuda",)  # the tested ones; with any other, such as MPS, the CPU is used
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
    """Initialize torch's default process group, unless it already exists.

    A process that was not started by a launcher becomes a job of one rank.

    Args:
        dist_backend: Backend of the group. Defaults to NCCL for CUDA tensors and gloo for CPU tensors. `"nccl"` falls
            back to gloo if there is no GPU.
        auto_mpi_discovery: Accepted for DeepSpeed scripts, and ignored.
        distributed_port: Port to use if `MASTER_PORT` is not set.
        verbose: Accepted for DeepSpeed scripts, and ignored.
        timeout: Timeout of the rendezvous and of the default group's operations.
        init_method: URL for `torch.distributed.init_process_group`. Defaults to the environment variables.
        dist_init_required: Accepted for DeepSpeed scripts, and ignored.
        config: Accepted for DeepSpeed scripts, and ignored.
        rank: Rank of this process. By default it is read from `RANK`.
        world_size: Number of processes. By default it is read from `WORLD_SIZE`.

    Raises:
        ConfigError: If MPI or Slurm started several processes without setting `WORLD_SIZE`, or if a rank started by
            torchrun does not join in time.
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
                    f"{name} indicates a job of several processes, but RANK and WORLD_SIZE are not set, so each "
                    "process would train alone. Start the script with 'stagewise run' or torchrun."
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
    """Agree on a new key prefix. torchrun's store survives restarts, and a dead peer's address there causes a hang.

    Hosts count restarts differently, so rank 0 picks a random prefix and answers each rank's latest request with it.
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
            raise ConfigError(f"rank {waiting[0]} has not joined the job within {timeout}. Check its log.")
        for other in waiting:
            if store.check([request := f"stagewise/question/{other}"]):
                store.set(store.get(request).decode(), own)
        time.sleep(0.01)
    return own


def may_find_stale_addresses() -> bool:
    """Return whether torchrun may restart this job with the same store."""
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    shares_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return shares_store and restarts > 0 and "TORCH_GLOO_LAZY_INIT" not in os.environ  # lazy init reads addresses late


def remove_addresses() -> None:
    """Delete the addresses that the script's own `init_process_group` and its subgroups left in torchrun's store.

    Once the ranks are connected, only the ranks of a restart would read them again, and those would then hang.
    """
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))  # type: ignore[attr-defined]
    for key in filter(_ADDRESS.match, store.list_keys()):
        store.delete_key(key)


def network_identity() -> str:
    """Return an id that two ranks share only if they can connect over loopback. A host name does not ensure that."""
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


def choose_device(local_rank: int) -> torch.device:
    if (device_type := _device_type()) == "cpu":
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", local_rank)) % torch.accelerator.device_count()
    torch.accelerator.set_device_index(index)
    return torch.device(device_type, index)


def threads_per_rank(ranks_on_host: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // ranks_on_host)


def share_cores(ranks_on_host: int) -> None:
    """Divide the host's cores among its ranks. By default each rank starts one thread per core, and they contend."""
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > threads_per_rank(ranks_on_host):
        torch.set_num_threads(threads_per_rank(ranks_on_host))
