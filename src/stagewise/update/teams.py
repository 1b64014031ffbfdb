"""Keep equal the copies that several ranks hold of one tensor: across replicas, or tied across stages."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stagewise.cluster.cluster import Cluster
from stagewise.errors import PipelineError
from stagewise.model.catalog import Key
from stagewise.update.buckets import broadcast, in_buckets

_ABSENT, _SPARSE, _DENSE = range(3)


class Team:
    """Ranks that hold the same parameters. All ranks of the job must make each team, in the same order."""

    def __init__(self, cluster: Cluster, teams: Sequence[Sequence[int]], bucket_bytes: int) -> None:
        self._cluster, self._bucket_bytes = cluster, bucket_bytes
        self._group: Any = cluster.groups.among(teams, cluster.backend)
        self._agreements = cluster.groups.among(teams, "gloo", "agreements")

    def sum_gradients(self, parameters: dict[Key, Tensor], only_on: int | None = None) -> None:
        """Leave the sum on every member, or `only_on` one rank. If no member has a gradient, there is none."""
        if self._group.size() == 1 or not parameters:
            return
        summed = []
        for parameter, kind in zip(parameters.values(), self._agree_on_kinds(parameters), strict=True):
            if kind != _ABSENT:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                summed.append((parameter, parameter.grad, kind))

        def start(flat: Tensor) -> Any:
            if only_on is None:
                return dist.all_reduce(flat, group=self._group, async_op=True)
            return dist.reduce(flat, only_on, group=self._group, async_op=True)

        in_buckets(self._cluster, [gradient for _, gradient, _ in summed], self._bucket_bytes, start)
        for parameter, gradient, kind in summed:
            if only_on not in (None, self._cluster.rank):
                parameter.grad = None
            elif kind == _SPARSE:
                parameter.grad = gradient.to_sparse(1)

    def _agree_on_kinds(self, parameters: dict[Key, Tensor]) -> list[int]:
        own = [
            (
                _ABSENT if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE,
                p.requires_grad,
                not p.requires_grad,
            )
            for p in parameters.values()
        ]
        rows = self._cluster.all_reduce(torch.tensor(own, device="cpu"), self._agreements, dist.ReduceOp.MAX).tolist()
        for key, (_, trains, frozen) in zip(parameters, rows, strict=True):
            if trains and frozen:
                raise PipelineError(f"{key} is frozen on some of the ranks that hold it. Freeze it on all, or on none.")
        return [row[0] for row in rows]

    def copy_from(self, source: int, tensors: Sequence[Tensor]) -> None:
        broadcast(self._cluster, tensors, source, self._group, self._bucket_bytes)

    def copy_alike_from(self, source: int, tensors: dict[str, Tensor]) -> None:
        """Copy those that all members hold in one shape. Any other is a cache that grew with a member's own data."""
        if self._group.size() > 1:
            own = {name: f"{list(tensor.shape)} {tensor.dtype}" for name, tensor in tensors.items()}
            views = self._cluster.exchange(own, self._agreements)
            alike = [name for name, form in views[0].items() if all(view.get(name) == form for view in views)]
            self.copy_from(source, [tensors[name] for name in alike])
