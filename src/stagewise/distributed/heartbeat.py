"""The sockets between each rank's watchdog and rank 0's, which carry one JSON value a line.

Neither gloo nor torch's store can serve: a gloo wait cannot be polled, and a call to a store on a
frozen rank ignores its timeout.
"""

import contextlib
import hmac
import json
import os
import secrets
import socket
from collections.abc import Callable
from typing import Any

from stagewise.errors import PipelineError

_CONNECT_SECONDS = 10.0
_GATHER_SECONDS = 120.0
_GREETING_BYTES = 64


class HeartbeatSocket:
    def __init__(self, connection: socket.socket, rank: int) -> None:
        connection.settimeout(1.0)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection, self.rank = connection, rank
        self._partial = b""

    def say(self, note: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # the reader learns of a closed line
            self.connection.sendall(json.dumps(note).encode() + b"\n")

    def hear(self) -> list[dict[str, Any]] | None:
        """The notes that have come, or None once the other end is gone."""
        try:
            data = self.connection.recv(1 << 16)
        except OSError:
            return None
        *whole, self._partial = (self._partial + data).split(b"\n")
        return [json.loads(text) for text in whole] if data else None


def connect_ranks(
    rank: int, size: int, loopback: bool, all_gather_json: Callable[[Any], list[Any]]
) -> list[HeartbeatSocket]:
    """Rank 0 gets a line to each other rank, and they get one to rank 0."""
    if rank:
        return [_call(rank, *all_gather_json(None)[0])]
    both = not loopback and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    address = "127.0.0.1" if loopback else "", 0
    with socket.create_server(address, family=family, dualstack_ipv6=both, backlog=size) as server:
        token = secrets.token_hex(16)
        all_gather_json([["127.0.0.1"] if loopback else _own_addresses(), server.getsockname()[1], token])
        server.settimeout(_GATHER_SECONDS)
        lines: list[HeartbeatSocket] = []
        while len(lines) < size - 1:
            try:
                connection = server.accept()[0]
            except TimeoutError:
                missing = sorted(set(range(1, size)) - {line.rank for line in lines})
                raise PipelineError(f"Ranks {missing} did not reach rank 0's watchdog. See their logs.") from None
            if line := _admit(connection, token):
                lines.append(line)
        return lines


def _own_addresses() -> list[str]:
    """Where other hosts may find this one, best first."""
    found = []
    with contextlib.suppress(OSError, KeyError):
        family, _, _, _, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(master)  # picks a route, and sends nothing
            found += [probe.getsockname()[0], os.environ["MASTER_ADDR"]]
    return list(dict.fromkeys([*found, socket.gethostname()]))


def _admit(connection: socket.socket, token: str) -> HeartbeatSocket | None:
    with contextlib.suppress(OSError, ValueError):
        connection.settimeout(_CONNECT_SECONDS)
        given, rank = connection.recv(_GREETING_BYTES, socket.MSG_WAITALL).split()
        if hmac.compare_digest(given, token.encode()):
            connection.sendall(b"+")
            return HeartbeatSocket(connection, int(rank))
    connection.close()
    return None


def _call(rank: int, hosts: list[str], port: int, token: str) -> HeartbeatSocket:
    for host in hosts:
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            connection = cleanup.enter_context(socket.create_connection((host, port), _CONNECT_SECONDS))
            connection.settimeout(_GATHER_SECONDS)
            connection.sendall(f"{token} {rank}".encode().ljust(_GREETING_BYTES))
            if connection.recv(1) == b"+":
                cleanup.pop_all()
                return HeartbeatSocket(connection, 0)
    raise PipelineError(
        f"Rank {rank} cannot reach rank 0 at {' or '.join(hosts)}, port {port}. Set MASTER_ADDR to an address of "
        "rank 0's host, and let the hosts reach each other on any port, as gloo and NCCL need too."
    )
