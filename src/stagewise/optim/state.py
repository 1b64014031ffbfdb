"""Read and restore optimizer state and master weights by parameter.

A rank's optimizer may hold master weights in place of the model's parameters, and under ZeRO holds only some of them.
This class hides both, and where the tensors are stored, from the code that saves and loads checkpoints.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from stagewise.distributed.shards import is_distributed
from stagewise.model.parameter_index import Key, TensorInfo
from stagewise.model.stage import PipelineStage
from stagewise.optim.masters import DeferredState, Masters
from stagewise.utils.tree import map_tensors


class SavedState(Protocol):
    """A checkpoint, read one parameter at a time. Tensors are returned with the layout of ``like``'s local shard."""

    def has(self, section: str, entry: TensorInfo) -> bool: ...
    def read_state(self, entry: TensorInfo, like: Tensor, device: torch.device) -> dict[str, Any]: ...
    def read_master(self, entry: TensorInfo, like: Tensor) -> Tensor: ...


class OptimizerState:
    def __init__(self, optimizer: Any, stage: PipelineStage, masters: Masters, steps: Callable[[Key], bool]) -> None:
        self._optimizer, self._stage, self._masters = optimizer, stage, masters
        self._entries = [entry for entry in stage.parameter_index.parameters if steps(entry.key)]

    def _stepped(self) -> dict[int, tuple[Key, Tensor]]:
        """Return the model's parameters in this rank's optimizer, by their index in its state dict."""
        keys = {id(self._masters.master_weights.get(e.key, self._stage.tensor(e))): e.key for e in self._entries}
        tensors = (tensor for group in self._optimizer.param_groups for tensor in group["params"])
        return {index: (keys[id(tensor)], tensor) for index, tensor in enumerate(tensors) if id(tensor) in keys}

    def local_groups(self) -> dict[Key, int]:
        """Return the group index of each parameter that this rank steps, in the optimizer's order."""
        groups = [number for number, group in enumerate(self._optimizer.param_groups) for _ in group["params"]]
        return {key: groups[index] for index, (key, _) in self._stepped().items()}

    def remote_groups(self) -> Mapping[Key, int]:
        """Return the group index of each parameter removed from the optimizer because another rank steps it."""
        return self._masters.left_out

    def master_weights(self, weights: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        """Return the master weights of those ``weights`` that have one in a wider dtype."""
        return self._masters.to_save(weights)

    def load_master(self, key: Key, weight: Tensor, read_into: Callable[[Tensor], Any]) -> None:
        """Fill the master weight with ``read_into``, if the parameter has one with its own storage."""
        for master in self._masters.separate({key: weight}).values():
            read_into(master.detach())

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state dict, with ``"state"`` keyed by parameter and including deferred state."""
        whole = self._optimizer.state_dict()
        states = {key: deferred.state for key, deferred in self._masters.deferred.items()}
        for index, (key, _) in self._stepped().items():
            states[key] = states.get(key) or whole["state"].get(index, {})
        return {**whole, "state": states}

    def backup(self) -> Callable[[], None]:
        """Return a function that undoes `load`. The copy is on the host, so the device never holds two states."""
        whole, deferred = self._optimizer.state_dict(), dict(self._masters.deferred)
        whole["state"] = map_tensors(Tensor.cpu, whole["state"])

        def restore() -> None:
            self._masters.deferred = deferred
            self._optimizer.load_state_dict(whole)

        return restore

    def load(self, saved: SavedState, groups: list[dict[str, Any]], rest: Mapping[str, Any]) -> None:
        """Load each parameter's state, each group's settings, and ``rest``, the other keys of the state dict."""
        stepped, whole = self._stepped(), self._optimizer.state_dict()
        entries = {entry.key: entry for entry in self._entries}
        self._defer(saved, {key for key, _ in stepped.values()})
        for index, (key, tensor) in stepped.items():
            if saved.has("groups", entries[key]) or key in self._masters.deferred:
                self._optimizer.state.pop(tensor, None)
                whole["state"].pop(index, None)
            if key not in self._masters.deferred and (state := saved.read_state(entries[key], tensor, tensor.device)):
                whole["state"][index] = state
        for group, settings in zip(whole["param_groups"], groups, strict=True):
            group |= settings
        self._optimizer.load_state_dict(whole | rest)

    def _defer(self, saved: SavedState, stepped: set[Key]) -> None:
        """Keep on the host the state of parameters that the script may later unfreeze or add to the optimizer."""
        self._masters.deferred = {}
        for entry in self._entries:
            weight, is_narrow = self._stage.tensor(entry), entry.gradient_dtype is not entry.dtype
            is_stepped_directly = entry.key in stepped and not (is_narrow or is_distributed(weight))
            if entry.key in self._masters.master_weights or is_stepped_directly or not saved.has("model", entry):
                continue
            master = saved.read_master(entry, weight) if is_narrow and saved.has("masters", entry) else None
            if (state := saved.read_state(entry, weight, torch.device("cpu"))) or master is not None:
                self._masters.deferred[entry.key] = DeferredState(master, state)
