"""What to try when a check fails, after the troubleshooting chapter of NCCL's user guide.

Within a host NCCL prefers peer-to-peer (P2P) access, then shared memory, then the network. Between hosts it prefers
InfiniBand or RoCE to sockets. Each setting below moves a link to the next transport, so one that is set is not offered.
"""

import os
from collections.abc import Sequence

from stagewise.cli.doctor.devices import Device

DEVICE = (
    "Check the GPU with nvidia-smi, which also lists the processes that hold its memory, and look for Xid errors in "
    "dmesg. CUDA_VISIBLE_DEVICES can leave a faulty GPU out.",
)
START = (
    "With several hosts, start the command on all of them at once, with the same address and port, and let them "
    "reach each other on any port.",
    "If importing torch is slow here, raise --timeout.",
)
SLOW = "If the machine is only slow or busy, raise --timeout."
OTHER_HOSTS = "The other hosts' output may name the cause."
SCHEDULE = "Each link passed on its own, so this may be a bug in stagewise. Please report it with this output."
_INTERFACES = "'ip -brief address' lists them"


def for_gloo(is_one_host: bool) -> list[str]:
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    if is_one_host and interface == "lo":
        return ["Gloo uses TCP on the loopback interface here. Check that it is up, and that no firewall filters it."]
    if is_one_host:
        return [f"Try GLOO_SOCKET_IFNAME=lo (lo0 on macOS){_now('GLOO_SOCKET_IFNAME')}."]
    return [
        f"Set GLOO_SOCKET_IFNAME to an interface on the hosts' common network{_now('GLOO_SOCKET_IFNAME')}; "
        f"{_INTERFACES}. The hosts must reach each other on any port.",
        OTHER_HOSTS,
    ]


def for_link(ends: Sequence[Device], backend: str) -> list[str]:
    """Return advice for communication among these devices, with the likeliest fix first."""
    is_one_host = len({end.host for end in ends}) == 1
    if backend == "gloo":
        return for_gloo(is_one_host)
    lines = _within_host(ends) if is_one_host else _between_hosts(ends)
    if os.environ.get("NCCL_DEBUG", "").upper() not in ("INFO", "TRACE"):
        lines.append("NCCL_DEBUG=INFO shows the transport that NCCL chose, and its warnings.")
    return lines


def _within_host(ends: Sequence[Device]) -> list[str]:
    may_be_peers = any(one.peers is None or other.gpu in one.peers for one in ends for other in ends)
    if may_be_peers and not _is_set(ends, "NCCL_P2P_DISABLE=1", "NCCL_P2P_LEVEL=LOC", "NCCL_P2P_LEVEL=0"):
        return [
            "Try NCCL_P2P_DISABLE=1. If that passes, peer-to-peer access between the GPUs is at fault: train with "
            "the same setting.",
            "The usual cause is the IOMMU (VT-d, AMD-Vi) or PCI Access Control Services (ACS), which is on if "
            "'sudo lspci -vvv | grep ACSCtl' shows SrcValid+. On bare metal, turn them off in the BIOS.",
        ]
    if not _is_set(ends, "NCCL_SHM_DISABLE=1"):
        return [
            "Without peer-to-peer access, NCCL uses shared memory. In a container, raise its limits, as with "
            "'docker run --shm-size=1g --ulimit memlock=-1'.",
            "Otherwise try adding NCCL_SHM_DISABLE=1, which is slower.",
            # NCCL connects its ranks over sockets first, whatever carries the data.
            *([] if _is_set(ends, "NCCL_SOCKET_IFNAME=lo") else ["On one host, also try NCCL_SOCKET_IFNAME=lo."]),
        ]
    lines = [] if _is_set(ends, "NCCL_IB_DISABLE=1") else ["Try adding NCCL_IB_DISABLE=1, so that NCCL uses sockets."]
    if not _is_set(ends, "NCCL_SOCKET_IFNAME=lo"):
        lines.append(f"On one host, try NCCL_SOCKET_IFNAME=lo{_now('NCCL_SOCKET_IFNAME')}.")
    return lines or ["NCCL has no other transport to try, so suspect the driver or a GPU.", *DEVICE]


def _between_hosts(ends: Sequence[Device]) -> list[str]:
    lines = [
        f"Set NCCL_SOCKET_IFNAME to an interface on the hosts' common network{_now('NCCL_SOCKET_IFNAME')}; "
        f"{_INTERFACES}. The hosts must reach each other on any port."
    ]
    if not _is_set(ends, "NCCL_IB_DISABLE=1"):
        lines.append(
            "Try NCCL_IB_DISABLE=1 on every host. If that passes, InfiniBand or RoCE is at fault: test it with "
            "ib_write_bw, and check that 'ulimit -l' is unlimited."
        )
    return lines


def _is_set(ends: Sequence[Device], *settings: str) -> bool:
    return all(any(setting in end.variables for setting in settings) for end in ends)


def _now(name: str) -> str:
    return f" (it is now {os.environ[name]!r})" if name in os.environ else ""
