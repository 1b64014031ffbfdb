"""The part of a checkpoint that one rank writes. State that several ranks hold is written by only one of them."""

import dataclasses
import json
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from stagewise.checkpointer.encoding import encode
from stagewise.checkpointer.tensor_files import memory_of
from stagewise.checkpointer.train_state import TrainState
from stagewise.distributed.shards import Sharding, local
from stagewise.errors import CheckpointError
from stagewise.model.parameter_index import TensorInfo
from stagewise.utils.generators import get_state


class RankState:
    def __init__(self, run: TrainState) -> None:
        self.state: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self.tensors: dict[str, Tensor] = {}
        self.records: dict[str, dict[str, Any]] = {}
        self._run, self.grid = run, run.stage.grid
        self._shard = self.grid.get_slice_parallel_rank()
        self._is_stage_leader = self._shard == self.grid.data_parallel_id == 0

    def collect(self, without_frozen: bool) -> None:
        run, grid = self._run, self.grid
        self._collect_model(without_frozen)
        if run.optimizer is not None:
            self._collect_optimizer()
        for role, state in run.data.own_loaders().items() if self._shard == 0 else ():
            self.add("loaders", role, state)
        if grid.global_rank == 0:
            self.add("run", "counts", dataclasses.asdict(run.progress))
            self.add("run", "seed", run.stage.definition.rng.seed)
            self.add("run", "topology", [grid.topology().axes, grid.topology().dims])
            self.add("run", "replicas", grid.data_parallel_size)
            self.add("run", "training_data", run.data.of_training_data())
            scaler = run.updater.scaler
            self.add("run", "loss_scale", dataclasses.asdict(scaler.state) if scaler.settings.is_dynamic else None)

    def add(self, section: str, name: str, value: Any) -> None:
        self.state[section][name] = encode(value, f"{section}/{name}", self._put)

    def _put(self, key: str, tensor: Tensor, sharding: Sharding | None = None) -> Any:
        while key in self.tensors:  # for example, the keys 1 and "1" in one dict
            key += "'"
        self.tensors[key] = tensor = local(tensor)
        self.records[key] = {
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": sharding.full_shape(tensor.shape) if sharding else list(tensor.shape),
            "dim": sharding.dim if sharding else None,
            "spans": sharding.spans(self._shard, self.grid.slice_parallel_size) if sharding else [],
        }
        return {"tensor": key}

    def _add_like(self, entry: TensorInfo, section: str, name: str, value: Any, key: str) -> None:
        """Add a value that belongs to a parameter or buffer. If it has the same shape, it is sharded the same way."""
        if entry.sharding and isinstance(value, Tensor) and list(local(value).shape) == entry.first.shape:
            self.state[section][name] = self._put(key, value, entry.sharding)
        elif entry.sharding and isinstance(value, Tensor) and value.numel() > 1:
            raise CheckpointError(f"{key} differs in shape from its sharded parameter, so it cannot be merged.")
        elif self._shard == 0:
            self.state[section][name] = encode(value, key, self._put)

    def _writes(self, entry: TensorInfo) -> bool:
        grid = self.grid
        writer = self._run.updater.owners.get(entry.key, grid.dp_group[0])
        return entry.first.stage == grid.stage_id and writer == grid.global_rank

    def _collect_model(self, without_frozen: bool) -> None:
        run, stage, items = self._run, self._run.stage, list(self._run.items())
        written = {entry.key: value for _, value, _, entry in items if entry and self._writes(entry)}
        masters = run.optimizer_state().master_weights(written)
        for item in items:
            name, value, _, entry = item
            if entry is None:
                if without_frozen and run.described_weight(item):
                    self.state["left_out"][name] = True
                elif self._is_stage_leader:
                    self.add("model", name, value)
            elif without_frozen and entry.first.is_parameter and not value.requires_grad:
                self.state["left_out"][name] = True
            elif name != (first := stage.fqn(entry.key)):
                self.state["ties"][name] = first
            elif self._writes(entry):
                self._add_like(entry, "model", name, value, name)
                if entry.key in masters:
                    self._add_like(entry, "masters", name, masters[entry.key], f"masters/{name}")
        for layer in stage.layers.values() if self._is_stage_leader else ():
            if isinstance(layer.function, nn.Module) and layer is not stage.loss:
                self.state["layers"][str(layer.index)] = stage.definition.prefix(layer.index)
        section = "generators" if self._is_stage_leader else f"generators/{self.grid.data_parallel_id}/{self._shard}"
        for name, generator in self._run.generators().items():
            self.add(section, name, get_state(generator))

    def _collect_optimizer(self) -> None:
        run, saved = self._run, self._run.optimizer_state().state_dict()
        for entry in run.stage.parameter_index.parameters:
            name = run.stage.fqn(entry.key)
            for slot, value in saved["state"].get(entry.key, {}).items() if self._writes(entry) else ():
                self._add_like(entry, f"optimizer/{slot}", name, value, f"optimizer/{slot}/{name}")
        if self._is_stage_leader:
            stage_id = self.grid.stage_id
            self.state["groups"] |= {name: [stage_id, number] for name, number in run.group_numbers().items()}
            own = {
                "optimizer": type(run.optimizer).__name__,
                "groups": [settings_of(group) for group in saved["param_groups"]],
                "initial": [settings_of(group) for group in run.updater.initial_settings],
                "rest": {key: value for key, value in saved.items() if key not in ("state", "param_groups")},
                "scheduler": type(run.scheduler).__name__ if hasattr(run.scheduler, "state_dict") else None,
                "schedule": run.scheduler.state_dict() if hasattr(run.scheduler, "state_dict") else None,
            }
            self.add("stages", str(stage_id), own)


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a group's settings, without its parameters and the machine-specific choice of kernels."""
    return {k: v for k, v in group.items() if k not in ("params", "param_names", "foreach", "fused", "capturable")}


def fingerprint(value: Any, path: str) -> int:
    def checksum(_key: str, tensor: Tensor) -> Any:
        return [list(tensor.shape), zlib.crc32(memory_of(local(tensor).cpu().resolve_conj().contiguous()))]

    return zlib.crc32(json.dumps(encode(value, path, checksum)).encode())
