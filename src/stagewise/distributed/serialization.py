"""Pack a value for another rank.

A receiver must allocate before it can receive, yet shapes can change with every micro-batch, and a
dtype does not tell whether a gradient will come back: a float mask has none. So the sender describes
each value, and the receiver never guesses.

Tensors are copied into one buffer of bytes for the host and one for the device. So every dtype can
travel, and nothing that a layer does later can change a message that is still on its way.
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
    without_repeats,
)
from stagewise.utils.tree import Flat, Node

_QUICK_BYTES = 1 << 16  # up to here, copying takes less time than calling torch to do it


class CannotSend(TypeError):
    def __init__(self, flat: Flat, leaf: Any) -> None:
        self.path, self.what = flat.path(leaf), _describe(leaf)
        super().__init__(f"{self.what} at {self.path}")


class _Form(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int
    on_host: bool
    requires_grad: bool
    is_aliased: bool  # it shares elements with another tensor at the sender, and will not at the receiver


class _Slot(NamedTuple):
    """A tensor's place in its buffer. One with gaps travels without them, and gets them back on arrival."""

    form: _Form
    offset: int  # in elements
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    has_gaps: bool
    span_bytes: int  # if its memory can be copied as it lies; otherwise 0


class PayloadMetadata:
    """The structure of a value and the place of each tensor. Most steps use the same few over and over."""

    def __init__(self, structure: Node, fields: tuple[tuple[Any, ...], ...]) -> None:
        forms = [_Form(*each) for each in fields]
        self.structure = structure
        self.requires_grad = [form.requires_grad for form in forms]
        self.aliased = [index for index, form in enumerate(forms) if form.is_aliased]
        self.slots: list[_Slot] = []
        ends = {True: 0, False: 0}
        for form in forms:
            size = form.dtype.itemsize
            shape = tuple(min(n, 1) if step == 0 else n for n, step in zip(form.shape, form.strides, strict=True))
            has_gaps = extent(form.shape, form.strides) > math.prod(shape)
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))) if has_gaps else form.strides
            offset = ends[form.on_host] // size + form.misalignment
            self.slots.append(
                _Slot(form, offset, shape, strides, has_gaps, 0 if has_gaps else extent(shape, strides) * size)
            )
            ends[form.on_host] = aligned((offset + extent(shape, strides)) * size)
        self.has_device_part = any(not form.on_host for form in forms)
        self.host_bytes, self.device_bytes = ends[True], ends[False]
        described = [[plain.encode(form.dtype), *form[1:]] for form in forms]
        self.text = json.dumps([plain.encode_structure(structure), described]).encode()

    def write(self, tensors: list[Tensor], host: Tensor, start: int, device: Tensor | None) -> None:
        """The host's tensors begin `start` bytes into `host`."""
        for slot, tensor in zip(self.slots, tensors, strict=True):
            if slot.form.on_host and 0 < slot.span_bytes <= _QUICK_BYTES and not (tensor.is_conj() or tensor.is_neg()):
                place = host.data_ptr() + start + slot.offset * slot.form.dtype.itemsize
                ctypes.memmove(place, tensor.data_ptr(), slot.span_bytes)
            else:
                target = _window(slot, host, start, device, slot.shape, slot.strides)
                target.copy_(without_repeats(tensor.detach()))

    def read(self, host: Tensor, start: int, device: Tensor | None) -> list[Tensor]:
        tensors = []
        for slot in self.slots:
            form = slot.form
            if slot.has_gaps:
                packed = _window(slot, host, start, device, slot.shape, slot.strides)
                tensors.append(empty_with(form.shape, form.strides, form.misalignment, form.dtype, packed.device))
                without_repeats(tensors[-1]).copy_(packed)
            else:
                tensors.append(_window(slot, host, start, device, form.shape, form.strides))
        return tensors


def _window(
    slot: _Slot, host: Tensor, start: int, device: Any, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    """Not a view in autograd's eyes, so a write to one tensor does not seem to change its neighbours."""
    dtype = slot.form.dtype
    buffer, offset = (host, slot.offset + start // dtype.itemsize) if slot.form.on_host else (device, slot.offset)
    return buffer.new_empty(0, dtype=dtype).set_(buffer.untyped_storage(), offset, shape, strides)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Serializer:
    """Describes values and reads descriptions, and works a structure out only when it is new."""

    def __init__(self) -> None:
        self._metadata = lru_cache(256)(PayloadMetadata)
        self.metadata_from = lru_cache(256)(_read_metadata)

    def describe(self, flat: Flat) -> tuple[PayloadMetadata, bytes]:
        """The manifest, and the text of the leaves that are not tensors."""
        forms, aliased = [], overlapping(flat.tensors)
        for index, tensor in enumerate(flat.tensors):
            if not is_ordinary(tensor):
                raise CannotSend(flat, tensor)
            layout = tuple(tensor.shape), tensor.stride(), misalignment(tensor)
            forms.append((tensor.dtype, *layout, tensor.is_cpu, tensor.requires_grad, index in aliased))
        try:
            others = json.dumps([plain.encode(other) for other in flat.others]).encode() if flat.others else b""
        except plain.NotPlain as error:
            raise CannotSend(flat, error.value) from None
        return self._metadata(flat.structure, tuple(forms)), others

    @staticmethod
    def others_from(text: bytes) -> list[Any]:
        return [plain.decode(data) for data in json.loads(text)] if text else []


def _read_metadata(text: bytes) -> PayloadMetadata:
    structure, described = json.loads(text)
    forms = (_Form(plain.decode(dtype), tuple(shape), tuple(steps), *rest) for dtype, shape, steps, *rest in described)
    return PayloadMetadata(plain.decode_structure(structure), tuple(forms))


def _describe(leaf: Any) -> str:
    if not isinstance(leaf, Tensor):
        return f"a {type(leaf).__qualname__} ({repr(leaf)[:80]})"
    properties = {"nested": leaf.is_nested, "quantized": leaf.is_quantized, "meta": leaf.is_meta}
    properties[str(leaf.layout).removeprefix("torch.")] = leaf.layout is not torch.strided
    return f"a {next((name for name, holds in properties.items() if holds), type(leaf).__qualname__)} tensor"
