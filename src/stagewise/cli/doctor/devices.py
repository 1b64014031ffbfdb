"""Open and describe each rank's device."""

import contextlib
import os
import shutil
import socket
from collections.abc import Sequence
from importlib.metadata import version
from typing import NamedTuple

import torch
import torch.distributed as dist

from stagewise.utils.text import format_bytes, format_table

_PREFIXES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES")


class Device(NamedTuple):
    rank: int
    host: str
    software: str
    variables: list[str]  # as NAME=VALUE
    shared_memory: str
    gpu: int | None = None
    uuid: str | None = None
    name: str = ""
    memory: str = ""
    peers: list[int] | None = None  # the GPUs whose memory it can access, if that is known

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cpu") if self.gpu is None else torch.device("cuda", self.gpu)


def open_device(rank: int, local_rank: int) -> Device:
    """Select the device that training would use, and run a kernel on it."""
    variables = sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith(_PREFIXES))
    shared = format_bytes(shutil.disk_usage("/dev/shm").free) if os.path.isdir("/dev/shm") else "none"
    device = Device(rank, socket.gethostname(), _software(), variables, shared)
    if not torch.cuda.is_available():
        return device
    gpu = local_rank % torch.cuda.device_count()
    torch.cuda.set_device(gpu)
    ones = torch.ones(8, 8, device="cuda")
    if (total := float((ones @ ones).sum())) != 8**3:
        raise RuntimeError(f"A matrix product on cuda:{gpu} sums to {total}, not {8**3}.")
    properties = torch.cuda.get_device_properties(gpu)
    memory = " / ".join(map(format_bytes, torch.cuda.mem_get_info()))
    return device._replace(gpu=gpu, uuid=str(properties.uuid), name=properties.name, memory=memory, peers=_peers(gpu))


def _peers(gpu: int) -> list[int] | None:
    with contextlib.suppress(Exception):  # training does not query this, so a failure is not an error
        others = (other for other in range(torch.cuda.device_count()) if other != gpu)
        return [other for other in others if torch.cuda.can_device_access_peer(gpu, other)]
    return None


def _software() -> str:
    nccl = ".".join(map(str, torch.cuda.nccl.version()[:3])) if dist.is_nccl_available() else "none"
    cuda = torch.version.cuda or "none"
    return f"stagewise {version('stagewise')}, torch {torch.__version__}, CUDA {cuda}, NCCL {nccl}"


def choose_backend(devices: Sequence[Device]) -> tuple[str, str]:
    """Return the backend that training would use, and the reason if it is not NCCL."""
    uuids = [device.uuid for device in devices]
    if None in uuids:
        return "gloo", f"rank {uuids.index(None)} sees no GPU" if any(uuids) else "torch sees no GPU"
    if len(set(uuids)) < len(uuids):
        return "gloo", "ranks share a GPU"
    return ("nccl", "") if dist.is_nccl_available() else ("gloo", "torch was built without it")


def format_devices(devices: Sequence[Device]) -> str:
    lines = []
    for host in dict.fromkeys(device.host for device in devices):
        own = [device for device in devices if device.host == host]
        rows = [["rank", "device", "name", "memory free / total", "peer access to"]]
        for device in own:
            peers = "unknown" if device.peers is None else ", ".join(map(str, device.peers)) or "none"
            rows.append([str(device.rank), str(device.torch_device), device.name, device.memory, peers])
        lines += [
            f"\nHost {host}",
            f"  {own[0].software}",
            f"  Variables: {' '.join(own[0].variables) or 'none set'}",
            f"  Free in /dev/shm: {own[0].shared_memory}",
            format_table([row[:2] for row in rows] if own[0].gpu is None else rows),
        ]
    return "\n".join(lines)
