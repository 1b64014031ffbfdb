"""Safetensors files, streamed.

The safetensors library wants all of a file's tensors in host memory at once, and maps the file to
read it. Here one tensor at a time passes through, the checksum is taken on the way, and a tensor
is read straight into its place.
"""

import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CODES = {
    torch.bool: "BOOL",
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_LENGTH = struct.Struct("<Q")
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_BLOCK_BYTES = 1 << 22  # checked and written while it is in the processor's cache


class Lazy(NamedTuple):
    """A tensor that need not exist until it is written."""

    dtype: torch.dtype
    shape: Sequence[int]
    get: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "Lazy":
        return cls(tensor.dtype, tensor.shape, lambda: tensor)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Digest(NamedTuple):
    bytes: int
    crc32: int


def write_tensors(path: Path, tensors: Mapping[str, Lazy]) -> Digest:
    """The file is on the disk when this returns. A dtype that the format lacks goes as bytes, in one more dimension."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    names, end = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize), 0  # so that each is aligned
    for name in names:
        dtype, shape, _ = lazy = tensors[name]
        form = (_CODES[dtype], list(shape)) if dtype in _CODES else ("U8", [*shape, dtype.itemsize])
        header[name] = {"dtype": form[0], "shape": form[1], "data_offsets": [end, end := end + lazy.bytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    def blocks() -> Iterator[Any]:
        yield _LENGTH.pack(len(text)) + text
        for name in names:
            memory = memory_of(tensors[name].get().detach().cpu().resolve_conj().resolve_neg().contiguous())
            yield from (memory[start : start + _BLOCK_BYTES] for start in range(0, len(memory), _BLOCK_BYTES))

    crc = 0
    with open(path, "wb") as file:
        for block in blocks():
            crc = zlib.crc32(block, crc)
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
    return Digest(_LENGTH.size + len(text) + end, crc)


def digest_of(path: Path) -> Digest:
    size = crc = 0
    block = memoryview(bytearray(_BLOCK_BYTES))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(block):
            size, crc = size + count, zlib.crc32(block[:count], crc)
    return Digest(size, crc)


def memory_of(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor on the host."""
    return (
        tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")
    )


class TensorFile:
    """Raises ValueError for a file that is not what it should be."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open(path, "rb") as file:
            length = int.from_bytes(file.read(_LENGTH.size), "little")
            if not 0 < length <= _MOST_HEADER_BYTES:
                raise ValueError(f"{path} is no safetensors file")
            self._start, self._entries = _LENGTH.size + length, json.loads(file.read(length))
        self._entries.pop("__metadata__", None)
        if (
            self._start + max((entry["data_offsets"][1] for entry in self._entries.values()), default=0)
            > path.stat().st_size
        ):
            raise ValueError(f"{path} is cut short")

    def names(self) -> list[str]:
        return list(self._entries)

    def lazy(self, name: str) -> Lazy:
        dtype, shape = _DTYPES[self._entries[name]["dtype"]], self._entries[name]["shape"]
        return Lazy(dtype, shape, lambda: self.read_into(name, torch.empty(shape, dtype=dtype, device="cpu")))

    def read_into(self, name: str, target: Tensor) -> Tensor:
        """`target` is contiguous, on the host, and has the stored tensor's dtype."""
        start, end = self._entries[name]["data_offsets"]
        with open(self.path, "rb") as file:
            file.seek(self._start + start)
            if end - start != target.nbytes or (target.nbytes and file.readinto(memory_of(target)) != target.nbytes):
                raise ValueError(f"{name!r} in {self.path} has the wrong size")
        return target
