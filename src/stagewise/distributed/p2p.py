"""Send values between stages under NCCL's rules, on any backend.

A message is a fixed-size header on the CPU, followed by a payload. The payload's receive is posted after the header
arrives, in the plan's order. There are no tags, and no send relies on buffering. Small host tensors are stored inline
in the header. Where a plan sends several messages in a row, their headers can be sent as one bundle, since the cost of
a small transfer is mostly latency.
"""

import ctypes
import struct
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stagewise.distributed.grid import PipelineParallelGrid
from stagewise.distributed.serialization import PayloadMetadata, Serializer, aligned
from stagewise.plan.costs import HEADERS_AHEAD
from stagewise.utils.tree import Flat

HEADER_BYTES = 8192
# Sizes in bytes of the metadata, the non-tensor leaves, the host tensors and the device tensors.
_SIZES = struct.Struct("<4q")
_RECEIVED = struct.Struct("<q")  # acknowledgement: how many messages the sender has received from this peer
_PREAMBLE_BYTES = _SIZES.size + _RECEIVED.size
_Memory = ctypes.c_char * (1 << 40)  # one type for all sizes, since ctypes never frees the types it creates
_CPU = torch.device("cpu")


@dataclass(slots=True)
class _Payload:
    """A serialized value. `host_part` has the preamble, metadata and host tensors, and is inline if it fits."""

    host_part: Tensor
    start: int  # offset of the host part in that buffer
    device_part: Tensor | None
    is_inline: bool
    works: list[Any] = field(default_factory=list)
    ack: tuple["_Peer", int] | None = None


@dataclass(slots=True)
class _Peer:
    rank: int
    device_group: dist.ProcessGroup
    expected: int = 0  # header bundles of this step whose receive is not posted yet
    header_recvs: deque[tuple[Tensor, Any]] = field(default_factory=deque)
    headers_read: int = 0  # from the first bundle
    outbox: list[_Payload] = field(default_factory=list)
    in_flight: deque[_Payload] = field(default_factory=deque)
    received: int = 0
    released: int = 0


class P2P:
    def __init__(self, grid: PipelineParallelGrid) -> None:
        self._comm = comm = grid.comm
        self._host_group = comm.group(grid.rank_groups("pipe"), "gloo", "payloads")
        # Gloo cannot send from a GPU, so ranks that share one go through host memory.
        self._staging = comm.device if comm.backend == "nccl" else _CPU
        self._peers = [_Peer(rank, self._host_group) for rank in grid.pp_group]
        # A group that is bound to a device runs all its messages on one stream, where one pair would block another.
        for pair in grid.adjacent_stages() if comm.backend == "nccl" else ():
            ranks = [[pipeline[stage] for stage in pair] for pipeline in grid.rank_groups("pipe")]
            if (group := comm.groups.get_or_create(ranks, "nccl", "payloads")) is not None:
                self._peers[sum(pair) - grid.stage_id].device_group = group
        self._serializer = Serializer()
        self._pending: dict[Hashable, _Payload] = {}
        self._queued: deque[tuple[Hashable, _Peer]] = deque()  # receives that the plan has reached, not yet posted
        self._has_payloads = False
        self._bundle_size = 1

    def expect(self, counts: Mapping[int, int], bundle: int = 1) -> None:
        """Start a step in which each stage in `counts` sends that many messages, with `bundle` headers at a time."""
        self._pending.clear()
        self._bundle_size = bundle
        for stage, count in counts.items():
            peer = self._peers[stage]
            peer.expected = count // bundle
            for _ in range(min(peer.expected, max(HEADERS_AHEAD // bundle, 1))):
                self._post_header_recv(peer)

    def payload_bytes(self, flat: Flat) -> int:
        """Return the memory that a message needs on this rank's device, in addition to its header."""
        metadata, others = self._serializer.describe(flat)
        if self._comm.device.type != "cpu":
            return metadata.device_bytes
        size = aligned(_PREAMBLE_BYTES + len(metadata.text) + len(others)) + metadata.host_bytes
        return size if size > HEADER_BYTES else 0

    def put(self, key: Hashable, flat: Flat) -> None:
        """Serialize a value under `key`, for `send`, or for `take` on the same rank."""
        metadata, others = self._serializer.describe(flat)
        text = metadata.text + others
        start = aligned(_PREAMBLE_BYTES + len(text))
        size = start + metadata.host_bytes
        host_part = _bytes(max(size, HEADER_BYTES), _CPU)
        view = _view(host_part)
        _SIZES.pack_into(view, 0, len(metadata.text), len(others), metadata.host_bytes, metadata.device_bytes)
        view[_PREAMBLE_BYTES : _PREAMBLE_BYTES + len(text)] = text
        device_part = self._device_buffer(metadata)
        metadata.write(flat.tensors, host_part, start, device_part)
        self._pending[key] = _Payload(host_part, 0, device_part, size <= HEADER_BYTES)

    def _device_buffer(self, metadata: PayloadMetadata) -> Tensor | None:
        return _bytes(metadata.device_bytes, self._comm.device) if metadata.has_device_part else None

    def send(self, key: Hashable, stage: int, max_in_flight: int | None = None) -> None:
        payload, peer = self._pending.pop(key), self._peers[stage]
        if payload.device_part is not None:
            payload.device_part = payload.device_part.to(self._staging)
        self._has_payloads |= bool(self._parts(payload, peer))
        peer.outbox.append(payload)
        if len(peer.outbox) < self._bundle_size:
            return
        payloads, peer.outbox = peer.outbox, []
        received = peer.received + (sum(source is peer for _, source in self._queued) if self._has_payloads else 0)
        # Headers go first, ahead of the plan's order: they use another group, and the peer may be waiting.
        payload.works.append(dist.isend(_pack_headers(payloads, received), peer.rank, self._comm.control))
        self.post_receives()
        for each in payloads:
            each.works += [dist.isend(part, peer.rank, group) for part, group in self._parts(each, peer)]
        peer.in_flight += payloads
        if max_in_flight is not None:
            self._release(peer, peer.released + len(peer.in_flight) - max_in_flight)

    def _parts(self, payload: _Payload, peer: _Peer) -> list[tuple[Tensor, dist.ProcessGroup]]:
        parts = [] if payload.is_inline else [(payload.host_part, self._host_group)]
        if payload.device_part is not None and payload.device_part.numel():
            parts.append((payload.device_part, peer.device_group))
        return parts

    def receive(self, key: Hashable, stage: int) -> None:
        self._queued.append((key, self._peers[stage]))

    def post_receives(self) -> None:
        """Post the queued receives. While every message is inline, they can wait until they are needed."""
        while self._queued and self._has_payloads:
            self._post_next()

    def _post_next(self) -> None:
        key, peer = self._queued.popleft()
        headers, work = peer.header_recvs[0]
        if not peer.headers_read:
            self._comm.wait(work)
        view, start = _view(headers), peer.headers_read * HEADER_BYTES
        metadata_bytes, other_bytes, host_bytes, device_bytes = _SIZES.unpack_from(view, start)
        size = aligned(_PREAMBLE_BYTES + metadata_bytes + other_bytes) + host_bytes
        device_part = _bytes(device_bytes, self._staging) if device_bytes else None
        is_inline = size <= HEADER_BYTES
        payload = _Payload(*((headers, start) if is_inline else (_bytes(size, _CPU), 0)), device_part, is_inline)
        payload.ack = peer, _RECEIVED.unpack_from(view, _SIZES.size)[0]
        payload.works = [dist.irecv(part, peer.rank, group) for part, group in self._parts(payload, peer)]
        self._has_payloads |= bool(payload.works)
        self._pending[key] = payload
        peer.received += 1
        peer.headers_read = (peer.headers_read + 1) % self._bundle_size
        if not peer.headers_read:
            peer.header_recvs.popleft()
            if peer.expected:
                self._post_header_recv(peer)

    def _post_header_recv(self, peer: _Peer) -> None:
        headers = _bytes(self._bundle_size * HEADER_BYTES, _CPU)
        peer.header_recvs.append((headers, dist.irecv(headers, peer.rank, self._comm.control)))
        peer.expected -= 1

    def take(self, key: Hashable) -> tuple[Flat, PayloadMetadata]:
        while key not in self._pending:
            self._post_next()
        payload = self._pending.pop(key)
        for work in payload.works:
            self._comm.wait(work)
        if payload.ack is not None:
            self._release(*payload.ack)
        view, first = _view(payload.host_part), payload.start + _PREAMBLE_BYTES
        metadata_bytes, other_bytes, _, _ = _SIZES.unpack_from(view, payload.start)
        middle, end = first + metadata_bytes, first + metadata_bytes + other_bytes
        metadata = self._serializer.metadata_from(view[first:middle])
        others = self._serializer.others_from(view[middle:end])
        arrived = payload.device_part
        device_part = self._device_buffer(metadata) if arrived is None else arrived.to(self._comm.device)
        return Flat(metadata.structure, metadata.read(payload.host_part, aligned(end), device_part), others), metadata

    def _release(self, peer: _Peer, count: int) -> None:
        """Free the first `count` payloads sent to a peer. Gloo cannot be polled, so the peer acknowledges them."""
        while peer.released < count:
            for work in peer.in_flight.popleft().works:
                self._comm.wait(work)
            peer.released += 1

    def finish(self) -> None:
        for peer in self._peers:
            self._release(peer, peer.released + len(peer.in_flight))


def _pack_headers(payloads: list[_Payload], received: int) -> Tensor:
    if len(payloads) == 1 and payloads[0].is_inline:
        headers = payloads[0].host_part
    else:
        headers = _bytes(len(payloads) * HEADER_BYTES, _CPU)
        for index, payload in enumerate(payloads):
            ctypes.memmove(headers.data_ptr() + index * HEADER_BYTES, payload.host_part.data_ptr(), HEADER_BYTES)
    _RECEIVED.pack_into(_view(headers), _SIZES.size, received)
    return headers


def _bytes(count: int, device: torch.device) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device=device)


def _view(buffer: Tensor) -> Any:
    """Return the bytes of a host buffer. The view is valid only while the buffer is alive."""
    return _Memory.from_address(buffer.data_ptr())
