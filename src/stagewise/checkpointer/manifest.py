"""The manifest, which lists a checkpoint's contents and their checksums. See docs/checkpoint-format.md."""

import functools
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stagewise.checkpointer.encoding import decode, dtype_named
from stagewise.checkpointer.tensor_files import Digest, Lazy, TensorFile, digest_of
from stagewise.distributed.shards import Span
from stagewise.errors import CheckpointError
from stagewise.model.names import uncompiled

NAME = "manifest.json"
FORMAT = 1
MOST_BYTES = 2**30


def manifest_text(content: dict[str, Any]) -> bytes:
    return _canonical({"format_version": FORMAT, "crc32": zlib.crc32(_canonical(content)), "content": content})


def _canonical(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _renamed(section: str, values: dict[str, Any]) -> dict[str, Any]:
    """Remove the `torch.compile` prefixes that some checkpoints have in their names."""
    return {uncompiled(name): uncompiled(value) if section == "ties" else value for name, value in values.items()}


class Checkpoint:
    """An open checkpoint tag. Its state is divided into sections, each of which maps names to encoded values."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / NAME
        self.content: dict[str, Any] = self._read()
        self.state = {name: _renamed(name, section) for name, section in self.content["state"].items()}
        self._file = functools.lru_cache(64)(lambda name: TensorFile(folder / name))  # each holds a file descriptor

    def _read(self) -> Any:
        try:
            if self.path.stat().st_size > MOST_BYTES:
                raise ValueError(f"it is over the limit of {MOST_BYTES >> 30} GiB")
            data = json.loads(self.path.read_bytes())
            if (version := data["format_version"]) > FORMAT:
                raise CheckpointError(
                    f"{self.path} has format {version}, but this release reads up to {FORMAT}. Upgrade stagewise."
                )
            if version != FORMAT or zlib.crc32(_canonical(data["content"])) != data["crc32"]:
                raise ValueError("its checksum does not match")
            if any(Path(name).name != name for name in data["content"]["files"]):
                raise ValueError("it names a file outside its folder")
        except OSError as error:
            raise CheckpointError(f"{self.path} cannot be read: {error.strerror}.") from None
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise CheckpointError(f"{self.path} is damaged: {cause}.") from None
        return data["content"]

    def files(self) -> dict[str, Digest]:
        return {name: Digest(**digest) for name, digest in self.content["files"].items()}

    def verify(self, name: str) -> None:
        path, expected = self.folder / name, Digest(**self.content["files"][name])
        try:
            if (size := path.stat().st_size) != expected.bytes:
                raise CheckpointError(f"{path} is damaged: it has {size:,} bytes, and should have {expected.bytes:,}.")
            if digest_of(path) != expected:
                raise CheckpointError(f"{path} is damaged: its checksum does not match.")
        except FileNotFoundError:
            raise CheckpointError(f"{path} is missing.") from None
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from None

    def section(self, name: str) -> dict[str, Any]:
        return self.state.get(name, {})

    def value(self, data: Any) -> Any:
        return decode(data, lambda key: self.tensor({"tensor": key}).get())  # type: ignore[union-attr]

    def tensor(self, data: Any) -> Lazy | None:
        """Return the full tensor that the encoded value refers to, or None if the value is not a tensor."""
        if not (isinstance(data, dict) and "tensor" in data):
            return None
        record = self.content["tensors"][data["tensor"]]
        dtype, shape = dtype_named(record["dtype"]), record["shape"]
        return Lazy(dtype, shape, lambda: self.read_into(data, torch.empty(shape, dtype=dtype, device="cpu")))

    def read_into(self, data: Any, target: Tensor, dim: int = 0, spans: Sequence[Span] | None = None) -> Tensor:
        """Fill ``target`` with the full tensor, or with ``spans`` of it, reading one saved shard at a time."""
        key = data["tensor"]
        record = self.content["tensors"][key]
        dtype, shape, along = dtype_named(record["dtype"]), record["shape"], record["dim"]
        if along is None and spans is None and target.is_cpu and target.is_contiguous() and target.dtype is dtype:
            return self._file(record["pieces"][0]["file"]).read_into(key, target)
        wanted = _boxes(shape, None if spans is None else dim, spans or ())
        for piece in record["pieces"]:
            own = [Span(*span) for span in piece["spans"]]
            pairs = [pair for held in _boxes(shape, along, own) for box in wanted if (pair := _overlap(held, box))]
            if pairs:
                size = [sum(span.length for span in own) if axis == along else n for axis, n in enumerate(shape)]
                source = self._file(piece["file"]).read_into(key, torch.empty(size, dtype=dtype, device="cpu"))
                for given, taken in pairs:
                    target[taken] = source[given]
        return target


def _boxes(shape: Sequence[int], dim: int | None, spans: Sequence[Span]) -> list[list[Span]]:
    """Return the blocks of the full tensor that make up a shard, each as one span per dimension."""
    whole = [Span(0, 0, size) for size in shape]
    return [whole] if dim is None else [[*whole[:dim], span, *whole[dim + 1 :]] for span in spans]


def _overlap(one: list[Span], other: list[Span]) -> tuple[tuple[slice, ...], ...] | None:
    """Return the slices that select the intersection of two blocks in each one's shard, or None if it is empty."""
    pairs = zip(one, other, strict=True)
    ends = [(max(a.start, b.start), min(a.start + a.length, b.start + b.length)) for a, b in pairs]
    if any(low >= high for low, high in ends):
        return None
    shifts = ([span.offset - span.start for span in box] for box in (one, other))
    return tuple(tuple(slice(low + n, high + n) for n, (low, high) in zip(own, ends, strict=True)) for own in shifts)
