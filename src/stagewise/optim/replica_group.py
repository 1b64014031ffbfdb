"""Synchronize the copies of a tensor that several ranks hold: across replicas, shards or tied stages."""

import functools
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stagewise.distributed.context import DistributedContext
from stagewise.distributed.shards import local
from stagewise.errors import PipelineError
from stagewise.model.casting import gradient_dtype
from stagewise.model.parameter_index import Key
from stagewise.optim.buckets import PendingSum, broadcast, bucketed

Gradients = dict[Key, Tensor]


class Form(IntEnum):
    """The layout of a gradient. The layout of a sum is the maximum over its terms."""

    ABSENT = 0
    SPARSE = 1
    DENSE = 2

    @classmethod
    def of(cls, gradient: Tensor | None) -> "Form":
        return cls.ABSENT if gradient is None else cls.SPARSE if gradient.is_sparse else cls.DENSE


class ReplicaGroup:
    """Ranks that hold the same parameters. All ranks of the job must construct each group, in the same order."""

    def __init__(self, comm: DistributedContext, groups: Sequence[Sequence[int]], bucket_bytes: int) -> None:
        self._comm, self._bucket_bytes = comm, bucket_bytes
        self._group: Any = comm.groups.get_or_create(groups, comm.backend)
        self._agreements: Any = comm.groups.get_or_create(groups, "gloo", "agreements")
        self.ranks = next((sorted(ranks) for ranks in groups if comm.rank in ranks), [])
        self.size = len(self.ranks)

    def sum_gradients(self, parameters: Mapping[Key, Tensor], gradients: Gradients, only_on: int | None = None) -> None:
        """Sum ``gradients`` in place on every member, or on rank ``only_on``. One that no member has stays absent."""
        if self._group.size() == 1 or not parameters:
            return
        forms = self.agree(parameters, {key: [Form.of(gradients.get(key))] for key in parameters})
        present = {key: parameter for key, parameter in parameters.items() if forms[key][0]}
        sums = [self.start(keys, present, gradients, only_on) for keys in self.buckets(present, lambda _: only_on)]
        for each in sums:
            gradients |= {key: in_form(total, forms[key][0]) for key, total in each.result().items()}

    def agree(self, parameters: Mapping[Key, Tensor], forms: Mapping[Key, list[Form]]) -> dict[Key, list[int]]:
        own = [(p.requires_grad, not p.requires_grad, *forms[key]) for key, p in parameters.items()]
        rows = self._comm.all_reduce(torch.tensor(own, device="cpu"), self._agreements, dist.ReduceOp.MAX).tolist()
        for key, (trains, frozen, *_) in zip(parameters, rows, strict=True):
            if trains and frozen:
                raise PipelineError(f"{key} is frozen on some of the ranks that hold it. Freeze it on all, or on none.")
        return {key: row[2:] for key, row in zip(parameters, rows, strict=True)}

    def buckets(self, parameters: Mapping[Key, Tensor], receiver: Callable[[Key], int | None]) -> list[list[Key]]:
        """Return buckets in the order they fill. ``receiver(key)`` is the rank that needs the sum, or None for all."""
        keys, dtypes = list(parameters), [gradient_dtype(parameter) for parameter in parameters.values()]
        kinds = [(dtype, receiver(key), parameters[key].is_cpu) for key, dtype in zip(keys, dtypes, strict=True)]
        sizes = [local(parameters[key]).numel() * dtype.itemsize for key, dtype in zip(keys, dtypes, strict=True)]
        found = sorted(bucketed(kinds, sizes, self._bucket_bytes), key=lambda indices: indices[-1])
        return [[keys[index] for index in indices] for indices in found]

    def start(
        self, keys: list[Key], weights: Mapping[Key, Tensor], gradients: Gradients, only_on: int | None
    ) -> PendingSum:
        """Start reducing one bucket, removing its terms from ``gradients``."""
        group = self._agreements if self._is_offloaded(weights[keys[0]]) else self._group
        if only_on is None:
            collective = functools.partial(dist.all_reduce, group=group, async_op=True)
        else:
            collective = functools.partial(dist.reduce, dst=only_on, group=group, async_op=True)
        terms = {key: (local(weights[key]), gradients.pop(key, None)) for key in keys}
        is_kept = only_on in (None, self._comm.rank)
        return PendingSum(self._comm, terms, gradient_dtype(weights[keys[0]]), collective, is_kept)

    def all_gather_json(self, value: Any) -> list[Any]:
        return self._comm.all_gather_json(value, self._agreements)

    def copy_from(self, source: int, tensors: Sequence[Tensor]) -> None:
        routes = (False, self._group, self._comm.device), (True, self._agreements, torch.device("cpu"))
        for is_offloaded, group, device in routes:
            own = [local(tensor) for tensor in tensors if self._is_offloaded(tensor) == is_offloaded]
            broadcast(self._comm, own, source, group, device, self._bucket_bytes)

    def _is_offloaded(self, tensor: Tensor) -> bool:
        """Such a tensor goes through gloo, since the device may have no room for it."""
        return tensor.is_cpu and self._comm.device.type != "cpu"

    def copy_alike_from(self, source: int, tensors: dict[str, Tensor]) -> None:
        """Broadcast the tensors that have one shape on all members. The rest are caches that grow with local data."""
        if self._group.size() > 1:
            forms = {name: f"{list(each.shape)} {each.dtype} {each.device.type}" for name, each in tensors.items()}
            views = self.all_gather_json(forms)
            alike = [name for name, form in views[0].items() if all(view.get(name) == form for view in views)]
            self.copy_from(source, [tensors[name] for name in alike])


def in_form(total: Tensor, form: int) -> Tensor:
    return total.to_sparse(1) if form == Form.SPARSE else total
