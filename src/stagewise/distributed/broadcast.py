"""Broadcast any value from one stage to the others of its pipeline."""

import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stagewise.distributed.grid import PipelineParallelGrid
from stagewise.distributed.serialization import Serializer, aligned
from stagewise.errors import PipelineError
from stagewise.utils.tree import Flat, flatten


class StagesDiffer(PipelineError):
    """All stages of a pipeline raise this together, other than one that has failed by itself."""


class Broadcaster:
    """Each message starts with a header from every stage, so a stage that fails or diverges cannot cause a hang."""

    def __init__(self, grid: PipelineParallelGrid) -> None:
        self._grid, self._comm, self._serializer = grid, grid.comm, Serializer()
        self._host_group = grid.comm.group(grid.rank_groups("pipe"), "gloo", "payloads")

    def broadcast(self, what: str, source: int, value: Any = None) -> Any:
        """Return the `value` of the stage `source`. All stages must give the same `what`."""
        if self._grid.pipe_parallel_size == 1:
            return value
        if self._grid.stage_id != source:
            return self._receive(source, *self._agree(what)[source])
        metadata, others = self._serializer.describe(flat := flatten(value))
        text, device = metadata.text + others, self._comm.device
        host = torch.empty(aligned(len(text)) + metadata.host_bytes, dtype=torch.uint8, device="cpu")
        host[: len(text)] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        on_device = torch.empty(metadata.device_bytes, dtype=torch.uint8, device=device)
        metadata.write(flat.tensors, host, aligned(len(text)), on_device)
        self._agree(what, len(metadata.text), len(others), len(host), len(on_device))
        self._transfer(source, host, on_device)
        return value

    def _receive(self, source: int, metadata_bytes: int, other_bytes: int, host_bytes: int, device_bytes: int) -> Any:
        host = torch.empty(host_bytes, dtype=torch.uint8, device="cpu")
        on_device = self._transfer(source, host, torch.empty(device_bytes, dtype=torch.uint8, device=self._comm.device))
        text = host[: metadata_bytes + other_bytes].numpy().tobytes()
        metadata = self._serializer.metadata_from(text[:metadata_bytes])
        tensors = metadata.read(host, aligned(len(text)), on_device)
        return Flat(metadata.structure, tensors, self._serializer.others_from(text[metadata_bytes:])).build()

    def _transfer(self, source: int, host: Tensor, on_device: Tensor) -> Tensor:
        comm, rank, is_direct = self._comm, self._grid.pp_group[source], self._comm.backend == "nccl"
        comm.wait(dist.broadcast(host, rank, self._host_group, async_op=True))
        if not len(on_device):
            return on_device
        staged, group = (on_device, self._grid.get_pipe_parallel_group()) if is_direct else (on_device.cpu(), None)
        comm.wait(dist.broadcast(staged, rank, group or self._host_group, async_op=True))
        return staged.to(comm.device)

    def agree(self, what: str) -> None:
        """Raise `StagesDiffer` unless all stages give the same `what`."""
        self._agree(what)

    def fail(self, error: Exception) -> None:
        """Make the other stages raise at their next message."""
        self._exchange(f"{type(error).__name__}: {error}", True, ())

    def _agree(self, what: str, *sizes: int) -> list[list[int]]:
        rows, problem = self._exchange(what, False, sizes)
        if problem:
            raise StagesDiffer(problem)
        return rows

    def _exchange(self, text: str, has_failed: bool, sizes: tuple[int, ...]) -> tuple[list[list[int]], str]:
        comm, own = self._comm, [zlib.crc32(text.encode(errors="replace")), has_failed, *(sizes or (0, 0, 0, 0))]
        rows = [row.tolist() for row in comm.all_gather(torch.tensor(own, device="cpu"), self._host_group)]
        if all(row[:2] == [rows[0][0], 0] for row in rows):
            return [row[2:] for row in rows], ""
        texts, names = comm.all_gather_json(text, self._host_group), [comm.names[rank] for rank in self._grid.pp_group]
        if failed := [stage for stage, row in enumerate(rows) if row[1]]:
            return [], f"{names[failed[0]]}: {texts[failed[0]]}"
        other = next(stage for stage, each in enumerate(texts) if each != texts[0])
        return [], (
            f"The stages run different code: {names[0]} has {texts[0]}, but {names[other]} has {texts[other]}. Give "
            "all stages the same inputs and arguments."
        )
