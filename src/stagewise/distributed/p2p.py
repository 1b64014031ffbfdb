"""Move values between stages under NCCL's rules, whatever the backend.

A message is a header of one size on the CPU, then a payload whose receive is posted only after the
header, in the plan's order. There are no tags, and no send counts on being buffered. Small host
tensors ride in the header. Where a plan sends several messages in a row, their headers can share
one envelope, since a small transfer costs more than its bytes.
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
# Bytes of the manifest, of the other leaves, and of the host's and the device's tensors.
_SIZES = struct.Struct("<4q")
_TAKEN = struct.Struct("<q")  # how many of the receiver's messages the sender has taken
_PREAMBLE_BYTES = _SIZES.size + _TAKEN.size
_Memory = ctypes.c_char * (1 << 40)  # one type for all sizes, since ctypes keeps each type that it makes
_CPU = torch.device("cpu")


@dataclass(slots=True)
class _Payload:
    """The front is the preamble, the description and the host's tensors. It rides in the header if it fits there."""

    front: Tensor
    start: int  # of the front in that buffer
    device_part: Tensor | None
    is_inline: bool
    works: list[Any] = field(default_factory=list)
    confirms: tuple["_Peer", int] | None = None


@dataclass(slots=True)
class _Peer:
    rank: int
    device_group: dist.ProcessGroup
    expected: int = 0  # envelopes of this step that have no receive yet
    envelopes: deque[tuple[Tensor, Any]] = field(default_factory=deque)
    opened: int = 0  # headers read from the first envelope
    outbox: list[_Payload] = field(default_factory=list)
    unconfirmed: deque[_Payload] = field(default_factory=deque)
    taken: int = 0
    confirmed: int = 0


class P2P:
    def __init__(self, grid: PipelineParallelGrid) -> None:
        self._comm = comm = grid.comm
        self._host_group = comm.group(grid.teams("pipe"), "gloo", "payloads")
        # Gloo cannot send from a GPU, so ranks that share one go through host memory.
        self._staging = comm.device if comm.backend == "nccl" else _CPU
        self._peers = [_Peer(rank, self._host_group) for rank in grid.pp_group]
        # A group that is bound to a device runs all its messages on one stream, where one pair would block another.
        for pair in grid.neighbours() if comm.backend == "nccl" else ():
            ranks = [[pipeline[stage] for stage in pair] for pipeline in grid.teams("pipe")]
            if (group := comm.groups.among(ranks, "nccl", "payloads")) is not None:
                self._peers[sum(pair) - grid.stage_id].device_group = group
        self._serializer = Serializer()
        self._pending: dict[Hashable, _Payload] = {}
        self._due: deque[tuple[Hashable, _Peer]] = deque()  # receives whose turn has come, not yet posted
        self._has_payloads = False
        self._bundle = 1

    def expect(self, counts: Mapping[int, int], bundle: int = 1) -> None:
        """Start a step in which each of these stages sends so many messages, `bundle` to an envelope."""
        self._pending.clear()
        self._bundle = bundle
        for stage, count in counts.items():
            peer = self._peers[stage]
            peer.expected = count // bundle
            for _ in range(min(peer.expected, max(HEADERS_AHEAD // bundle, 1))):
                self._await_envelope(peer)

    def payload_bytes(self, flat: Flat) -> int:
        """What a message takes on this rank's device, beside its header."""
        metadata, others = self._serializer.describe(flat)
        if self._comm.device.type != "cpu":
            return metadata.device_bytes
        size = aligned(_PREAMBLE_BYTES + len(metadata.text) + len(others)) + metadata.host_bytes
        return size if size > HEADER_BYTES else 0

    def put(self, key: Hashable, flat: Flat) -> None:
        """Copy a value into a parcel, for `send`, or for `take` on this same rank."""
        metadata, others = self._serializer.describe(flat)
        text = metadata.text + others
        start = aligned(_PREAMBLE_BYTES + len(text))
        size = start + metadata.host_bytes
        front = _bytes(max(size, HEADER_BYTES), _CPU)
        view = _view(front)
        _SIZES.pack_into(view, 0, len(metadata.text), len(others), metadata.host_bytes, metadata.device_bytes)
        view[_PREAMBLE_BYTES : _PREAMBLE_BYTES + len(text)] = text
        device_part = self._device_buffer(metadata)
        metadata.write(flat.tensors, front, start, device_part)
        self._pending[key] = _Payload(front, 0, device_part, size <= HEADER_BYTES)

    def _device_buffer(self, metadata: PayloadMetadata) -> Tensor | None:
        return _bytes(metadata.device_bytes, self._comm.device) if metadata.has_device_part else None

    def send(self, key: Hashable, stage: int, most_unconfirmed: int | None = None) -> None:
        payload, peer = self._pending.pop(key), self._peers[stage]
        if payload.device_part is not None:
            payload.device_part = payload.device_part.to(self._staging)
        self._has_payloads |= bool(self._parts(payload, peer))
        peer.outbox.append(payload)
        if len(peer.outbox) < self._bundle:
            return
        payloads, peer.outbox = peer.outbox, []
        taken = peer.taken + (sum(source is peer for _, source in self._due) if self._has_payloads else 0)
        # The headers go first, out of turn: they share no link with the payloads, and the peer may be waiting.
        payload.works.append(dist.isend(_envelope(payloads, taken), peer.rank, self._comm.control))
        self.catch_up()
        for each in payloads:
            each.works += [dist.isend(part, peer.rank, group) for part, group in self._parts(each, peer)]
        peer.unconfirmed += payloads
        if most_unconfirmed is not None:
            self._confirm(peer, peer.confirmed + len(peer.unconfirmed) - most_unconfirmed)

    def _parts(self, payload: _Payload, peer: _Peer) -> list[tuple[Tensor, dist.ProcessGroup]]:
        parts = [] if payload.is_inline else [(payload.front, self._host_group)]
        if payload.device_part is not None and payload.device_part.numel():
            parts.append((payload.device_part, peer.device_group))
        return parts

    def receive(self, key: Hashable, stage: int) -> None:
        self._due.append((key, self._peers[stage]))

    def catch_up(self) -> None:
        """Post the receives whose turn has come. While all fits in headers, they can wait until they are needed."""
        while self._due and self._has_payloads:
            self._post_next()

    def _post_next(self) -> None:
        key, peer = self._due.popleft()
        envelope, work = peer.envelopes[0]
        if not peer.opened:
            self._comm.wait(work)
        view, start = _view(envelope), peer.opened * HEADER_BYTES
        metadata_bytes, other_bytes, host_bytes, device_bytes = _SIZES.unpack_from(view, start)
        size = aligned(_PREAMBLE_BYTES + metadata_bytes + other_bytes) + host_bytes
        device_part = _bytes(device_bytes, self._staging) if device_bytes else None
        is_inline = size <= HEADER_BYTES
        payload = _Payload(*((envelope, start) if is_inline else (_bytes(size, _CPU), 0)), device_part, is_inline)
        payload.confirms = peer, _TAKEN.unpack_from(view, _SIZES.size)[0]
        payload.works = [dist.irecv(part, peer.rank, group) for part, group in self._parts(payload, peer)]
        self._has_payloads |= bool(payload.works)
        self._pending[key] = payload
        peer.taken += 1
        peer.opened = (peer.opened + 1) % self._bundle
        if not peer.opened:
            peer.envelopes.popleft()
            if peer.expected:
                self._await_envelope(peer)

    def _await_envelope(self, peer: _Peer) -> None:
        envelope = _bytes(self._bundle * HEADER_BYTES, _CPU)
        peer.envelopes.append((envelope, dist.irecv(envelope, peer.rank, self._comm.control)))
        peer.expected -= 1

    def take(self, key: Hashable) -> tuple[Flat, PayloadMetadata]:
        while key not in self._pending:
            self._post_next()
        payload = self._pending.pop(key)
        for work in payload.works:
            self._comm.wait(work)
        if payload.confirms is not None:
            self._confirm(*payload.confirms)
        view, first = _view(payload.front), payload.start + _PREAMBLE_BYTES
        metadata_bytes, other_bytes, _, _ = _SIZES.unpack_from(view, payload.start)
        middle, end = first + metadata_bytes, first + metadata_bytes + other_bytes
        metadata, others = (
            self._serializer.metadata_from(view[first:middle]),
            self._serializer.others_from(view[middle:end]),
        )
        arrived = payload.device_part
        device_part = self._device_buffer(metadata) if arrived is None else arrived.to(self._comm.device)
        return Flat(metadata.structure, metadata.read(payload.front, aligned(end), device_part), others), metadata

    def _confirm(self, peer: _Peer, count: int) -> None:
        """Free the first `count` parcels sent to a peer. Gloo cannot be polled, so the peer says what it took."""
        while peer.confirmed < count:
            for work in peer.unconfirmed.popleft().works:
                self._comm.wait(work)
            peer.confirmed += 1

    def finish(self) -> None:
        for peer in self._peers:
            self._confirm(peer, peer.confirmed + len(peer.unconfirmed))


def _envelope(payloads: list[_Payload], taken: int) -> Tensor:
    if len(payloads) == 1 and payloads[0].is_inline:
        envelope = payloads[0].front
    else:
        envelope = _bytes(len(payloads) * HEADER_BYTES, _CPU)
        for index, payload in enumerate(payloads):
            ctypes.memmove(envelope.data_ptr() + index * HEADER_BYTES, payload.front.data_ptr(), HEADER_BYTES)
    _TAKEN.pack_into(_view(envelope), _SIZES.size, taken)
    return envelope


def _bytes(count: int, device: torch.device) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device=device)


def _view(buffer: Tensor) -> Any:
    """The bytes of a buffer on the host, for as long as the buffer lives."""
    return _Memory.from_address(buffer.data_ptr())
