"""Move values between stages under NCCL's rules, whatever the backend.

A message is a header of one size on the CPU, then a payload whose receive is posted only after the
header, in the plan's order. There are no tags, and no send counts on being buffered. Small host
tensors ride in the header.
"""

import struct
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stagewise.cluster.grid import PipelineParallelGrid
from stagewise.plan.costs import HEADERS_AHEAD
from stagewise.values.parcel import Codec, Manifest, aligned
from stagewise.values.tree import Flat

HEADER_BYTES = 8192
# Messages taken from the receiver so far; bytes of the manifest, of the other leaves, of host and device tensors.
_PREAMBLE = struct.Struct("<5q")
_CPU = torch.device("cpu")


@dataclass(slots=True)
class _Parcel:
    """The front is the preamble, the description and the host tensors: in the header if it fits there."""

    front: Tensor
    device_part: Tensor | None
    header: Tensor | None = None
    source: int | None = None
    works: list[Any] = field(default_factory=list)


@dataclass(slots=True)
class _Peer:
    rank: int
    expected: int = 0  # headers of this step that have no receive yet
    headers: deque[tuple[Tensor, Any]] = field(default_factory=deque)
    unconfirmed: deque[_Parcel] = field(default_factory=deque)
    taken: int = 0
    confirmed: int = 0


class Wire:
    def __init__(self, grid: PipelineParallelGrid) -> None:
        self._cluster = cluster = grid.cluster
        self._host_group = cluster.group(grid.teams("pipe"), "gloo", "payloads")
        self._device_group = cluster.group(grid.teams("pipe"), purpose="payloads")
        # Gloo cannot send from a GPU, so ranks that share one go through host memory.
        self._staging = cluster.device if cluster.backend == "nccl" else _CPU
        self._peers = [_Peer(rank) for rank in grid.pp_group]
        self._codec = Codec()
        self._parcels: dict[Hashable, _Parcel] = {}
        self._due: deque[tuple[Hashable, int]] = deque()  # receives whose turn has come, not yet posted
        self._has_payloads = False

    def expect(self, counts: Mapping[int, int]) -> None:
        """Start a step in which each of these stages sends so many messages."""
        self._parcels.clear()
        for stage, count in counts.items():
            peer = self._peers[stage]
            peer.expected = count
            for _ in range(min(count, HEADERS_AHEAD)):
                self._post_header(peer)

    def put(self, key: Hashable, flat: Flat) -> None:
        """Copy a value into a parcel, for `send`, or for `take` on this same rank."""
        manifest, others = self._codec.describe(flat)
        start = aligned(_PREAMBLE.size + len(manifest.text) + len(others))
        front = _bytes(max(start + manifest.host_bytes, HEADER_BYTES), _CPU)
        view = front.numpy().data
        _PREAMBLE.pack_into(view, 0, 0, len(manifest.text), len(others), manifest.host_bytes, manifest.device_bytes)
        text = manifest.text + others
        view[_PREAMBLE.size : _PREAMBLE.size + len(text)] = text
        device_part = self._device_buffer(manifest)
        manifest.write(flat.tensors, front[start:], device_part)
        self._parcels[key] = _Parcel(front, device_part)

    def payload_bytes(self, flat: Flat) -> int:
        """What a message takes on this rank's device, beside its header."""
        manifest, others = self._codec.describe(flat)
        if self._cluster.device.type != "cpu":
            return manifest.device_bytes
        size = aligned(_PREAMBLE.size + len(manifest.text) + len(others)) + manifest.host_bytes
        return size if size > HEADER_BYTES else 0

    def _device_buffer(self, manifest: Manifest) -> Tensor | None:
        has_any = any(not slot.form.on_host for slot in manifest.slots)
        return _bytes(manifest.device_bytes, self._cluster.device) if has_any else None

    def send(self, key: Hashable, stage: int, most_unconfirmed: int | None = None) -> None:
        parcel, peer = self._parcels.pop(key), self._peers[stage]
        if parcel.device_part is not None:
            parcel.device_part = parcel.device_part.to(self._staging)
        payloads = self._payloads(parcel)
        self._has_payloads |= bool(payloads)
        taken = peer.taken + (sum(source == stage for _, source in self._due) if self._has_payloads else 0)
        parcel.header = parcel.front if len(parcel.front) == HEADER_BYTES else parcel.front[:HEADER_BYTES].clone()
        struct.pack_into("<q", parcel.header.numpy().data, 0, taken)
        # The header goes first, out of turn: it shares no link with the payloads, and the peer may be waiting.
        parcel.works.append(dist.isend(parcel.header, peer.rank, self._cluster.control))
        self.catch_up()
        parcel.works += [dist.isend(payload, peer.rank, group) for payload, group in payloads]
        peer.unconfirmed.append(parcel)
        if most_unconfirmed is not None:
            self._confirm(peer, peer.confirmed + len(peer.unconfirmed) - most_unconfirmed)

    def _payloads(self, parcel: _Parcel) -> list[tuple[Tensor, dist.ProcessGroup]]:
        payloads = [(parcel.front, self._host_group)] if len(parcel.front) > HEADER_BYTES else []
        if parcel.device_part is not None and len(parcel.device_part):
            payloads.append((parcel.device_part, self._device_group))
        return payloads

    def receive(self, key: Hashable, stage: int) -> None:
        self._due.append((key, stage))

    def catch_up(self) -> None:
        """Post the receives whose turn has come. While all fits in headers, they can wait until they are needed."""
        while self._due and self._has_payloads:
            self._post_next()

    def _post_next(self) -> None:
        key, stage = self._due.popleft()
        peer = self._peers[stage]
        header, work = peer.headers.popleft()
        self._cluster.wait(work)
        _, manifest_bytes, other_bytes, host_bytes, device_bytes = _PREAMBLE.unpack_from(header.numpy().data)
        size = aligned(_PREAMBLE.size + manifest_bytes + other_bytes) + host_bytes
        front = header if size <= HEADER_BYTES else _bytes(size, _CPU)
        parcel = _Parcel(front, _bytes(device_bytes, self._staging) if device_bytes else None, header, stage)
        parcel.works = [dist.irecv(payload, peer.rank, group) for payload, group in self._payloads(parcel)]
        self._has_payloads |= bool(parcel.works)
        self._parcels[key] = parcel
        peer.taken += 1
        if peer.expected:
            self._post_header(peer)

    def _post_header(self, peer: _Peer) -> None:
        header = _bytes(HEADER_BYTES, _CPU)
        peer.headers.append((header, dist.irecv(header, peer.rank, self._cluster.control)))
        peer.expected -= 1

    def take(self, key: Hashable) -> tuple[Flat, Manifest]:
        while key not in self._parcels:
            self._post_next()
        parcel = self._parcels.pop(key)
        for work in parcel.works:
            self._cluster.wait(work)
        if parcel.source is not None and parcel.header is not None:
            self._confirm(self._peers[parcel.source], _PREAMBLE.unpack_from(parcel.header.numpy().data)[0])
        view = parcel.front.numpy().data
        _, manifest_bytes, other_bytes, _, _ = _PREAMBLE.unpack_from(view)
        middle = _PREAMBLE.size + manifest_bytes
        manifest = self._codec.manifest_from(bytes(view[_PREAMBLE.size : middle]))
        others = self._codec.others_from(bytes(view[middle : middle + other_bytes]))
        arrived = parcel.device_part
        device_part = self._device_buffer(manifest) if arrived is None else arrived.to(self._cluster.device)
        tensors = manifest.read(parcel.front[aligned(middle + other_bytes) :], device_part)
        return Flat(manifest.structure, tensors, others), manifest

    def _confirm(self, peer: _Peer, count: int) -> None:
        """Free the first `count` parcels sent to a peer. Gloo cannot be polled, so the peer says what it took."""
        while peer.confirmed < count:
            for work in peer.unconfirmed.popleft().works:
                self._cluster.wait(work)
            peer.confirmed += 1

    def finish(self) -> None:
        for peer in self._peers:
            self._confirm(peer, peer.confirmed + len(peer.unconfirmed))


def _bytes(count: int, device: torch.device) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device=device)
