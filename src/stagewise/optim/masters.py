"""Master weights: give the optimizer only this rank's parameters, as plain local shards in fp32.

The user's optimizer is modified in place, as in DeepSpeed, so that LR schedulers and parameter groups keep working.
An offloaded optimizer gets its master weights in host memory, and so creates its state and takes its steps there.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise.distributed.shards import is_distributed, local
from stagewise.model.casting import gradient_dtype
from stagewise.model.parameter_index import Key
from stagewise.model.sharding import replacement
from stagewise.optim import multi_tensor
from stagewise.optim.buckets import bucketed
from stagewise.optim.fingerprints import Fingerprints, read
from stagewise.utils.strides import host_copy
from stagewise.utils.torch_private import local_tensor
from stagewise.utils.tree import map_tensors


class DeferredState(NamedTuple):
    """Loaded state, kept on the host, for a parameter that is frozen or not yet in a parameter group."""

    master: Tensor | None
    state: dict[str, Any]


class Masters:
    def __init__(self, bucket_bytes: int) -> None:
        """``bucket_bytes`` is the bucket size for comparing master weights with the model's weights."""
        self._bucket_bytes = bucket_bytes
        self.master_weights: dict[Key, Tensor] = {}
        self.left_out: dict[Key, int] = {}  # the group of each parameter that another rank steps
        self.deferred: dict[Key, DeferredState] = {}
        self._memory: dict[Key, Tensor] = {}  # storage that a master shares with a weight of the same dtype
        self.is_on_host = False
        self._checksums: dict[Hashable, int] = {}  # of weights on the device, when they last got their host masters

    def offload(self, optimizer: Any, parameters: Mapping[Key, Tensor]) -> None:
        """Move what exists of the master weights and their state to the host. `adopt` creates the rest there."""
        self.is_on_host, self._memory = True, {}
        for key, master in self.master_weights.items():
            master.data = host_copy(master.data, pinned=not parameters[key].is_cpu)
        for tensor in (*parameters.values(), *self.master_weights.values()):
            if tensor in optimizer.state:
                optimizer.state[tensor] = map_tensors(lambda value: local(value).cpu(), optimizer.state[tensor])

    def forget_checksums(self) -> None:
        self._checksums = {}

    def _checksums_of(self, parameters: Mapping[Key, Tensor]) -> dict[Hashable, int]:
        """Return the checksums of those weights whose master is on another device."""
        apart: dict[Hashable, Tensor] = {
            key: local(weight) for key, weight in parameters.items() if weight.device != self.master_weights[key].device
        }
        return read(Fingerprints(apart, next(iter(apart.values())).device, self._bucket_bytes))[0] if apart else {}

    def adopt(self, optimizer: Any, parameters: Mapping[Key, Tensor], steps: Callable[[Key], bool]) -> None:
        """Put master weights in the optimizer. Called before each step, as groups may be added or weights unfrozen."""
        keys = {id(parameter): key for key, parameter in parameters.items()}
        for number, group in enumerate(optimizer.param_groups):
            members = [(keys.get(id(tensor)), tensor) for tensor in map(replacement, group["params"])]
            self.left_out |= {key: number for key, _ in members if key is not None and not steps(key)}
            stepped = [self._stepped(optimizer, group, key, tensor, steps) for key, tensor in members]
            if "param_names" in group:
                names = zip(group["param_names"], stepped, strict=True)
                group["param_names"] = [name for name, tensor in names if tensor is not None]
            group["params"] = [tensor for tensor in stepped if tensor is not None]
        for key, memory in self._memory.items():
            self._share_memory(key, parameters[key], memory)

    def _share_memory(self, key: Key, parameter: Any, memory: Tensor) -> None:
        """Follow an assignment to `.data`. Copying would overwrite the old storage, which the script may restore."""
        master = self.master_weights[key]
        if not master.is_set_to(memory):
            local_tensor(parameter).data = master.data
        master.data = self._memory[key] = local(parameter)

    def separate(self, parameters: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        """Return the master weights of these parameters that have their own storage: wider, or on the host."""
        masters = self.master_weights
        return {key: masters[key] for key in parameters if key in masters and key not in self._memory}

    def follow_weights(self, parameters: Mapping[Key, Tensor]) -> None:
        """Copy to the master weights the elements that were written to the model's weights."""
        for key in self.differing(parameters):
            self.master_weights[key].data.copy_(_merged(self.master_weights[key], parameters[key]))

    def to_save(self, parameters: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        """Return the master weights as the next step would see them, without modifying them."""
        masters = {key: each for key, each in self.separate(parameters).items() if each.dtype != parameters[key].dtype}
        differing = self.differing({key: parameters[key] for key in masters})
        masters |= {key: _merged(masters[key], parameters[key]).cpu() for key in differing}
        for key, (master, _) in self.deferred.items():
            if master is not None and key in parameters:
                masters[key] = _merged(master, local(parameters[key]).cpu())
        return masters

    def differing(self, parameters: Mapping[Key, Tensor]) -> list[Key]:
        """Return the masters that do not round to their weights. Compares values, to catch writes through `.data`."""
        wide = {key: master for key, master in self.separate(parameters).items() if master.numel()}
        checksums = self._checksums_of({key: parameters[key] for key in wide})
        # A weight is copied to the host for the comparison only if it has changed.
        changed = [key for key in wide if key in checksums and checksums[key] != self._checksums.get(key)]
        found = [key for key in changed if not _rounds_to(wide[key], parameters[key])]
        wide = {key: master for key, master in wide.items() if key not in checksums}
        pairs = [(master.data, local(parameters[key])) for key, master in wide.items()]
        gaps: list[Tensor] = []
        for indices in bucketed([None] * len(pairs), [weight.nbytes for _, weight in pairs], self._bucket_bytes):
            masters, weights = zip(*(pairs[index] for index in indices), strict=True)
            rounded = [torch.empty_like(weight) for weight in weights]
            multi_tensor.copy_(rounded, masters)
            multi_tensor.sub_(rounded, weights)
            gaps += multi_tensor.norms(rounded, 1)
            del rounded
        return found + list(itertools.compress(wide, multi_tensor.values(gaps)))

    def _stepped(
        self, optimizer: Any, group: Mapping[str, Any], key: Key | None, parameter: Tensor, steps: Callable[[Key], bool]
    ) -> Tensor | None:
        if key is None:
            return parameter
        if not steps(key):
            optimizer.state.pop(parameter, None)
            return None
        dtype, deferred = gradient_dtype(parameter), self.deferred.get(key)
        if not (parameter.requires_grad or (deferred and deferred.state)):
            return parameter
        stepped = parameter
        is_apart = self.is_on_host and not parameter.is_cpu
        if is_distributed(parameter) or dtype is not parameter.dtype or is_apart:
            value = host_copy(local(parameter), dtype) if is_apart else local(parameter).to(dtype)
            self.master_weights[key] = stepped = nn.Parameter(value)
            if dtype is parameter.dtype and not is_apart:
                self._memory[key] = stepped.data
            elif deferred and deferred.master is not None:
                stepped.data.copy_(_merged(deferred.master.to(stepped.device), parameter))
            if parameter in optimizer.state:  # some optimizers create state in their constructor
                optimizer.state[stepped] = {
                    name: local(value).to(stepped.device, dtype) if isinstance(value, Tensor) and value.dim() else value
                    for name, value in optimizer.state.pop(parameter).items()
                }
        self.deferred.pop(key, None)
        if deferred and deferred.state:
            optimizer.state[stepped] = {name: _placed(name, v, stepped, group) for name, v in deferred.state.items()}
        return stepped

    def write_back(self, parameters: Mapping[Key, Tensor]) -> None:
        masters = self.separate(parameters)
        multi_tensor.copy_([local(parameters[key]) for key in masters], [each.detach() for each in masters.values()])
        self._checksums |= self._checksums_of({key: parameters[key] for key in masters})


def _rounds_to(master: Tensor, parameter: Tensor) -> bool:
    return torch.equal(master.detach().to(parameter.dtype), local(parameter).cpu())


def _merged(master: Tensor, parameter: Tensor) -> Tensor:
    wide, weight = master.detach(), local(parameter).to(master.device)
    return torch.where(wide.to(weight.dtype) == weight, wide, weight)


def _placed(name: str, value: Any, stepped: Tensor, group: Mapping[str, Any]) -> Any:
    """Cast and move a state value as `Optimizer.load_state_dict` does."""
    if not isinstance(value, Tensor) or (name == "step" and not (group.get("fused") or group.get("capturable"))):
        return value
    return value.to(stepped.device, stepped.dtype if value.is_floating_point() and name != "step" else value.dtype)
