"""Write and read safetensors files, one tensor at a time.

The writer is hand-written because the library's needs all of a file's tensors in host memory at once, and computes
no checksum. The reader uses ``pread``, since a memory-mapped file would count towards the process's memory.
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
from safetensors import SafetensorError, safe_open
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
_BLOCK_BYTES = 1 << 22  # small enough to checksum and write while in the CPU cache


class Lazy(NamedTuple):
    """A tensor's dtype and shape, with a function that produces it on demand."""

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
    """Write a file and sync it to disk. A dtype that safetensors lacks is stored as bytes in an extra dimension."""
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
    """Return a byte view of a contiguous CPU tensor."""
    size = tensor.numel()
    return tensor.as_strided((size,), (1,)).view(torch.uint8).numpy().data if size else memoryview(bytearray())


class TensorFile:
    """An open safetensors file. Raises ``ValueError`` if the file is damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = self._checked(lambda: safe_open(path, "pt", backend="pread"))

    def _checked(self, function: Callable[[], Any]) -> Any:
        try:
            return function()
        except SafetensorError as error:
            raise ValueError(f"{self.path} is cut short, or is not a valid safetensors file: {error}") from None

    def names(self) -> list[str]:
        return self._file.offset_keys()

    def lazy(self, name: str) -> Lazy:
        stored = self._checked(lambda: self._file.get_slice(name))
        dtype, shape = _DTYPES[stored.get_dtype()], stored.get_shape()
        return Lazy(dtype, shape, lambda: self.read_into(name, torch.empty(shape, dtype=dtype, device="cpu")))

    def read_into(self, name: str, target: Tensor) -> Tensor:
        """Fill ``target``, a contiguous CPU tensor with the dtype that was written.

        Bytes are copied, which also covers dtypes that the format lacks. The library's own tensor is not returned,
        because its storage is not resizable and is less strictly aligned than torch's.
        """
        stored = self._checked(lambda: self._file.get_tensor(name))
        if stored.nbytes != target.nbytes:
            raise ValueError(f"{name!r} in {self.path} has the wrong size")
        memory_of(target)[:] = memory_of(stored)
        return target
