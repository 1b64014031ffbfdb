"""Serialize a value for another rank.

A receiver must allocate before it can receive, yet shapes can change with every micro-batch, and a dtype does not tell
whether a gradient will come back: a float mask has none. So the sender describes each value, and the receiver never
guesses.

Tensors are copied into one byte buffer on the host and one on the device. Any dtype can therefore be sent, and a layer
cannot modify a message that is still in transit.
"""

import ctypes
import json
import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.distributed import plain
from stagewise.utils.strides import (
    ALIGNMENT,
    empty_with,
    extent,
    is_ordinary,
    misalignment,
    overlapping,
    unexpanded,
)
from stagewise.utils.tree import Flat, Node

_SMALL_BYTES = 1 << 16  # up to this size, memmove is faster than a call to torch
_Dims = tuple[int, ...]


class CannotSend(TypeError):
    def __init__(self, flat: Flat, leaf: Any) -> None:
        self.path, self.what = flat.path(leaf), _describe(leaf)
        super().__init__(f"{self.what} at {self.path}")


class _TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: _Dims
    strides: _Dims
    misalignment: int
    on_host: bool
    requires_grad: bool
    is_aliased: bool  # overlaps another tensor on the sender, which it will not on the receiver


class _Slot(NamedTuple):
    """A tensor's location in its buffer. A tensor with gaps is sent packed, and the receiver restores the gaps."""

    spec: _TensorSpec
    offset: int  # in elements
    shape: _Dims
    strides: _Dims
    has_gaps: bool
    span_bytes: int  # 0 unless its memory can be copied as one block


class PayloadMetadata:
    """The structure of a value and the location of each tensor. Most steps reuse a few of these."""

    def __init__(self, structure: Node, fields: tuple[tuple[Any, ...], ...]) -> None:
        specs = [_TensorSpec(*each) for each in fields]
        self.structure = structure
        self.requires_grad = [spec.requires_grad for spec in specs]
        self.aliased = [index for index, spec in enumerate(specs) if spec.is_aliased]
        self.slots: list[_Slot] = []
        ends = {True: 0, False: 0}
        for spec in specs:
            size = spec.dtype.itemsize
            shape = tuple(min(n, 1) if step == 0 else n for n, step in zip(spec.shape, spec.strides, strict=True))
            has_gaps = extent(spec.shape, spec.strides) > math.prod(shape)
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))) if has_gaps else spec.strides
            offset = ends[spec.on_host] // size + spec.misalignment
            span_bytes = 0 if has_gaps else extent(shape, strides) * size
            self.slots.append(_Slot(spec, offset, shape, strides, has_gaps, span_bytes))
            ends[spec.on_host] = aligned((offset + extent(shape, strides)) * size)
        self.has_device_part = any(not spec.on_host for spec in specs)
        self.host_bytes, self.device_bytes = ends[True], ends[False]
        described = [[plain.encode(spec.dtype), *spec[1:]] for spec in specs]
        self.text = json.dumps([plain.encode_structure(structure), described]).encode()

    def write(self, tensors: list[Tensor], host: Tensor, start: int, device: Tensor | None) -> None:
        """Copy tensors into the buffers. The host tensors begin `start` bytes into `host`."""
        for slot, tensor in zip(self.slots, tensors, strict=True):
            if slot.spec.on_host and 0 < slot.span_bytes <= _SMALL_BYTES and not (tensor.is_conj() or tensor.is_neg()):
                address = host.data_ptr() + start + slot.offset * slot.spec.dtype.itemsize
                ctypes.memmove(address, tensor.data_ptr(), slot.span_bytes)
            else:
                target = _tensor_at(slot, host, start, device, slot.shape, slot.strides)
                target.copy_(unexpanded(tensor.detach()))

    def read(self, host: Tensor, start: int, device: Tensor | None) -> list[Tensor]:
        tensors = []
        for slot in self.slots:
            spec = slot.spec
            if slot.has_gaps:
                packed = _tensor_at(slot, host, start, device, slot.shape, slot.strides)
                tensors.append(empty_with(spec.shape, spec.strides, spec.misalignment, spec.dtype, packed.device))
                unexpanded(tensors[-1]).copy_(packed)
            else:
                tensors.append(_tensor_at(slot, host, start, device, spec.shape, spec.strides))
        return tensors


def _tensor_at(slot: _Slot, host: Tensor, start: int, device: Any, shape: _Dims, strides: _Dims) -> Tensor:
    """Return a tensor in a buffer. It is not an autograd view, so writing to it leaves the others' versions alone."""
    dtype = slot.spec.dtype
    buffer, offset = (host, slot.offset + start // dtype.itemsize) if slot.spec.on_host else (device, slot.offset)
    return buffer.new_empty(0, dtype=dtype).set_(buffer.untyped_storage(), offset, shape, strides)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Serializer:
    """Creates and parses payload metadata, with a cache for structures it has seen before."""

    def __init__(self) -> None:
        self._metadata = lru_cache(256)(PayloadMetadata)
        self.metadata_from = lru_cache(256)(_read_metadata)

    def describe(self, flat: Flat) -> tuple[PayloadMetadata, bytes]:
        """Return the value's metadata, and the JSON of its non-tensor leaves."""
        specs, aliased = [], overlapping(flat.tensors)
        for index, tensor in enumerate(flat.tensors):
            if not is_ordinary(tensor):
                raise CannotSend(flat, tensor)
            layout = tuple(tensor.shape), tensor.stride(), misalignment(tensor)
            specs.append((tensor.dtype, *layout, tensor.is_cpu, tensor.requires_grad, index in aliased))
        try:
            others = json.dumps([plain.encode(other) for other in flat.others]).encode() if flat.others else b""
        except plain.NotPlain as error:
            raise CannotSend(flat, error.value) from None
        return self._metadata(flat.structure, tuple(specs)), others

    @staticmethod
    def others_from(text: bytes) -> list[Any]:
        return [plain.decode(data) for data in json.loads(text)] if text else []


def _read_metadata(text: bytes) -> PayloadMetadata:
    structure, described = json.loads(text)
    specs = ((plain.decode(dtype), tuple(shape), tuple(strides), *rest) for dtype, shape, strides, *rest in described)
    return PayloadMetadata(plain.decode_structure(structure), tuple(specs))


def _describe(leaf: Any) -> str:
    if not isinstance(leaf, Tensor):
        return f"a {type(leaf).__qualname__} ({repr(leaf)[:80]})"
    properties = {"nested": leaf.is_nested, "quantized": leaf.is_quantized, "meta": leaf.is_meta}
    properties[str(leaf.layout).removeprefix("torch.")] = leaf.layout is not torch.strided
    return f"a {next((name for name, applies in properties.items() if applies), type(leaf).__qualname__)} tensor"
