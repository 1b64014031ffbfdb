"""Heartbeat sockets between each rank's watchdog and rank 0's. Each message is one line of JSON.

Neither gloo nor torch's store can be used: a gloo wait cannot be polled, and a call to a store on a frozen rank ignores
its timeout.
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
_HANDSHAKE_BYTES = 64


class HeartbeatSocket:
    def __init__(self, connection: socket.socket, rank: int) -> None:
        connection.settimeout(1.0)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection, self.rank = connection, rank
        self._partial = b""

    def send(self, message: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # `receive` detects a closed connection
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]] | None:
        """Return the messages that have arrived, or None if the connection is closed."""
        try:
            data = self.connection.recv(1 << 16)
        except OSError:
            return None
        *complete, self._partial = (self._partial + data).split(b"\n")
        return [json.loads(text) for text in complete] if data else None


def connect_ranks(rank: int, size: int, loopback: bool, gather: Callable[[Any], list[Any]]) -> list[HeartbeatSocket]:
    """Connect every rank to rank 0, and return this rank's sockets. `gather` all-gathers a JSON value."""
    if rank:
        return [_connect(rank, *gather(None)[0])]
    dual_stack = not loopback and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual_stack else socket.AF_INET
    address = "127.0.0.1" if loopback else "", 0
    with socket.create_server(address, family=family, dualstack_ipv6=dual_stack, backlog=size) as server:
        token = secrets.token_hex(16)
        gather([["127.0.0.1"] if loopback else _local_addresses(), server.getsockname()[1], token])
        server.settimeout(_GATHER_SECONDS)
        peers: list[HeartbeatSocket] = []
        while len(peers) < size - 1:
            try:
                connection = server.accept()[0]
            except TimeoutError:
                missing = sorted(set(range(1, size)) - {peer.rank for peer in peers})
                raise PipelineError(f"Ranks {missing} did not reach rank 0's watchdog. Check their logs.") from None
            if peer := _authenticate(connection, token):
                peers.append(peer)
        return peers


def _local_addresses() -> list[str]:
    """Return the addresses at which other hosts may reach this one, the most likely first."""
    found = []
    with contextlib.suppress(OSError, KeyError):
        family, _, _, _, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(master)  # picks a route, and sends nothing
            found += [probe.getsockname()[0], os.environ["MASTER_ADDR"]]
    return list(dict.fromkeys([*found, socket.gethostname()]))


def _authenticate(connection: socket.socket, token: str) -> HeartbeatSocket | None:
    with contextlib.suppress(OSError, ValueError):
        connection.settimeout(_CONNECT_SECONDS)
        given, rank = connection.recv(_HANDSHAKE_BYTES, socket.MSG_WAITALL).split()
        if hmac.compare_digest(given, token.encode()):
            connection.sendall(b"+")
            return HeartbeatSocket(connection, int(rank))
    connection.close()
    return None


def _connect(rank: int, hosts: list[str], port: int, token: str) -> HeartbeatSocket:
    for host in hosts:
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            connection = cleanup.enter_context(socket.create_connection((host, port), _CONNECT_SECONDS))
            connection.settimeout(_GATHER_SECONDS)
            connection.sendall(f"{token} {rank}".encode().ljust(_HANDSHAKE_BYTES))
            if connection.recv(1) == b"+":
                cleanup.pop_all()
                return HeartbeatSocket(connection, 0)
    raise PipelineError(
        f"Rank {rank} cannot reach rank 0 at {' or '.join(hosts)}, port {port}. Set MASTER_ADDR to an address of "
        "rank 0's host, and allow connections between the hosts on all ports, which gloo and NCCL also need."
    )
