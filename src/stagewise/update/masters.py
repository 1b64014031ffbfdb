"""Give the optimizer plain tensors to step: this rank's parameters alone, as local shards, in fp32.

The user's optimizer is changed in place, as DeepSpeed does it, so that schedulers and groups keep working.
"""

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.model.casting import gradient_dtype
from stagewise.model.catalog import Key
from stagewise.model.sharding import replacement
from stagewise.update import multi_tensor
from stagewise.update.buckets import bucketed
from stagewise.values.shards import is_distributed, local


class Masters:
    def __init__(self, bucket_bytes: int) -> None:
        """Masters are compared with their weights in buckets of so many bytes."""
        self._bucket_bytes = bucket_bytes
        self.stand_ins: dict[Key, Tensor] = {}
        self.left_out: dict[Key, int] = {}  # the group of each parameter that another rank steps

    def adopt(self, optimizer: Any, parameters: Mapping[Key, Tensor], steps: Callable[[Key], bool]) -> None:
        """Before each update, since groups may have been added, and weights thawed or written to."""
        keys = {id(parameter): key for key, parameter in parameters.items()}
        for number, group in enumerate(optimizer.param_groups):
            members = (keys.get(id(replacement(tensor))) for tensor in group["params"])
            self.left_out |= {key: number for key in members if key is not None and not steps(key)}
            stepped = [
                self._stepped(optimizer, keys.get(id(each)), each, steps) for each in map(replacement, group["params"])
            ]
            if "param_names" in group:
                names = zip(group["param_names"], stepped, strict=True)
                group["param_names"] = [name for name, tensor in names if tensor is not None]
            group["params"] = [tensor for tensor in stepped if tensor is not None]
        pairs = []
        for key, master in self.stand_ins.items():
            weight = local(parameters[key])
            if master.dtype is weight.dtype:
                master.data = weight
            elif weight.numel():
                pairs.append((master.data, weight))
        for wide, weight in self._differing(pairs):
            torch.where(wide.to(weight.dtype) == weight, wide, weight, out=wide)

    def _differing(self, pairs: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """The masters that do not round to their weights. By value, since a write through `.data` leaves no sign."""
        gaps: list[Tensor] = []
        for indices in bucketed([None] * len(pairs), [weight.nbytes for _, weight in pairs], self._bucket_bytes):
            masters, weights = zip(*(pairs[index] for index in indices), strict=True)
            rounded = [torch.empty_like(weight) for weight in weights]
            multi_tensor.copy_(rounded, masters)
            multi_tensor.sub_(rounded, weights)
            gaps += multi_tensor.norms(rounded, 1)
            del rounded
        return list(itertools.compress(pairs, torch.stack(gaps).tolist())) if pairs else []

    def _stepped(
        self, optimizer: Any, key: Key | None, parameter: Tensor, steps: Callable[[Key], bool]
    ) -> Tensor | None:
        if key is None:
            return parameter
        if not steps(key):
            optimizer.state.pop(parameter, None)
            return None
        dtype = gradient_dtype(parameter)
        if not (parameter.requires_grad and (is_distributed(parameter) or dtype is not parameter.dtype)):
            return parameter
        self.stand_ins[key] = master = nn.Parameter(local(parameter).to(dtype))
        if parameter in optimizer.state:  # some optimizers make theirs at once
            optimizer.state[master] = {
                name: local(value).to(dtype) if isinstance(value, Tensor) and value.dim() else value
                for name, value in optimizer.state.pop(parameter).items()
            }
        return master

    def write_back(self, parameters: Mapping[Key, Tensor], changed: Collection[Key]) -> None:
        keys = [key for key, each in self.stand_ins.items() if key in changed and each.dtype != parameters[key].dtype]
        multi_tensor.copy_([local(parameters[key]) for key in keys], [self.stand_ins[key].detach() for key in keys])
