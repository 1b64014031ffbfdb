"""Present a DeepSpeed checkpoint with the sections of a native one, so that the same code loads both."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.checkpointer.deepspeed import files
from stagewise.checkpointer.deepspeed.optimizers import ParamState, from_flat, from_numbers, in_deepspeed_order
from stagewise.checkpointer.rank_state import fingerprint
from stagewise.checkpointer.tensor_files import Lazy
from stagewise.checkpointer.train_state import TrainState, attempt
from stagewise.distributed.shards import Span
from stagewise.errors import CheckpointError
from stagewise.model.names import uncompiled
from stagewise.model.parameter_index import Key, TensorInfo

_DEEPSPEED_KEYS = """
module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments lr_scheduler
data_sampler random_ltd sparse_tensor_module_names csr_tensor_module_names skipped_steps global_steps global_samples
dp_world_size mp_world_size checkpoint_parallel_dimensions ds_config ds_version
"""
_STUB = {"optimizer": None, "lr_scheduler": None, "global_steps": 0, "skipped_steps": 0}
_IDENTIFYING_SETTINGS = {"betas", "eps", "momentum", "max_coeff", "use_muon"}  # the files name no optimizer class


def open_deepspeed(folder: Path, run: TrainState, with_optimizer: bool, batch_size: int) -> "DeepSpeedCheckpoint":
    """Verify and open a DeepSpeed checkpoint. All ranks must call this."""
    comm = run.stage.grid.comm
    attempt(comm, lambda: list(map(files.verify, sorted(folder.glob("*_states.pt"))[comm.rank :: comm.size])))
    with_optimizer &= run.optimizer is not None
    own = run.group_numbers() if with_optimizer else {}
    groups = {name: number for each in comm.all_gather_json(own) for name, number in each.items()}
    return attempt(comm, lambda: DeepSpeedCheckpoint(folder, run, groups if with_optimizer else None, batch_size))


class _Shard(NamedTuple):
    """This rank's part of a tensor, from its own file."""

    tensor: Tensor
    entry: TensorInfo

    def full_shape(self) -> list[int]:
        """One that does not fit its parameter reports its own shape, which the loader then rejects."""
        shape = list(self.tensor.shape)
        if shape != self.entry.first.shape and shape == self.entry.full_shape:
            raise CheckpointError(f"Each shard's file holds all of {self.entry.key}. Keep one file for the layer.")
        return self.entry.full_shape if shape == self.entry.first.shape else shape


class DeepSpeedCheckpoint:
    def __init__(self, folder: Path, run: TrainState, groups: dict[str, int] | None, batch_size: int) -> None:
        """``groups`` maps parameter names to group indices. If it is None, the optimizer state is not read."""
        self.path, self._folder, self._run, self._stage = folder / files.stage_file(0), folder, run, run.stage
        self.state: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        first = files.read(self.path)
        if first.get("module") is not None:
            raise CheckpointError(f"{self.path} is a DeepSpeed checkpoint, but not of a pipeline.")
        self._read_layers()
        # A converter writes only the keys, and often only the files, without which DeepSpeed would not load.
        paths = [folder / files.stage_file(number) for number in range(1, first.get("mp_world_size", 1))]
        is_stub = not first.get("lr_scheduler") and groups is None
        stages = [
            _STUB | each for each in (first, *(files.read(path) for path in paths if path.exists() or not is_stub))
        ]
        first = stages[0]
        for number, record in enumerate(stages):
            if record["global_steps"] != first["global_steps"]:
                raise CheckpointError(
                    f"{folder} mixes two saves: {files.stage_file(0)} is of step {first['global_steps']}, and "
                    f"{files.stage_file(number)} of step {record['global_steps']}. Load another tag."
                )
            schedule = record["lr_scheduler"]
            own = run.scheduler.state_dict() if hasattr(run.scheduler, "state_dict") else {}
            is_same_kind = schedule and ("last_epoch" in schedule) == ("last_epoch" in own)
            kind = type(run.scheduler).__name__ if is_same_kind else "another kind" if schedule else None
            self.state["stages"][str(number)] = {"groups": [], "rest": {}, "scheduler": kind, "schedule": schedule}
        if groups is not None:
            self._read_optimizer(stages, groups)
        counts = {"steps": first["global_steps"], "skipped_steps": first["skipped_steps"]}
        counts["samples"] = first.get("global_samples", first["global_steps"] * batch_size)
        self.state["run"] = {"counts": counts, "loss_scale": None, "training_data": None}
        self.state["client"]["0"] = self._client_state(stages)

    def _client_state(self, stages: list[Any]) -> dict[str, Any]:
        states = [{key: each[key] for key in each if key not in _DEEPSPEED_KEYS.split()} for each in stages]
        if len(states) == self._stage.layout.stages:
            return states[self._stage.id]
        with contextlib.suppress(CheckpointError):  # a value that cannot be compared
            if self._stage.grid.global_rank == 0 and len({fingerprint(each, "") for each in states}) > 1:
                text = "The stages saved different client states. The layout has changed, so all get stage 0's."
                warnings.warn(text, RuntimeWarning, stacklevel=2)
        return states[0]

    def _read_layers(self) -> None:
        stage, model = self._stage, self.state["model"]
        shards, from_shards = stage.grid.slice_parallel_size, set[str]()
        for index, paths in files.layer_files(self._folder).items():
            if index >= len(stage.definition.layer_names):
                raise CheckpointError(f"{paths[0]} is for a layer that is not in the model. Build the same model.")
            if len(paths) not in (1, shards):
                raise CheckpointError(
                    f"{paths[0]} is one of {len(paths)} shards, which do not record how they were split, and this job "
                    f"has {shards}. Give the topology a model axis of {len(paths)}."
                )
            path = paths[stage.grid.get_slice_parallel_rank() % len(paths)]
            own = {stage.fqn(Key(index, uncompiled(name))): value for name, value in files.read_layer(path).items()}
            model |= own
            from_shards.update(own if paths[1:] else ())
        self._has_shards = bool(from_shards)
        for entry in (*stage.parameter_index.parameters, *stage.parameter_index.buffers):
            first, *later = (stage.fqn(Key(use.layer, use.name)) for use in entry.uses)
            if copies := [model.pop(name) for name in (first, *later) if name in model]:
                is_shard = entry.sharding and not from_shards.isdisjoint((first, *later))
                model[first] = _Shard(copies[0], entry) if is_shard else copies[0]
                self.state["ties"] |= dict.fromkeys(later, first)
                if stage.grid.global_rank == 0 and not all(torch.equal(copies[0], copy) for copy in copies[1:]):
                    text = f"{first!r} is tied, but its copies in the DeepSpeed checkpoint differ. Using the first."
                    warnings.warn(text, stacklevel=2)

    def _read_optimizer(self, stages: list[Any], groups: dict[str, int]) -> None:
        stage, parameter_index = self._stage, self._stage.parameter_index
        if self._has_shards:
            raise CheckpointError(
                f"The optimizer state of a DeepSpeed checkpoint with a model axis, such as {self._folder}, cannot be "
                "read. Pass load_optimizer_states=False or load_module_only=True."
            )
        if any(self._folder.glob("*zero_pp_rank_*")):
            shards = [self._shards(number, record["dp_world_size"]) for number, record in enumerate(stages)]
            saved = [own[0]["base_optimizer_state"] for own in shards]
            found = [from_flat(number, own, parameter_index) for number, own in enumerate(shards)]
        elif all(saved := [record["optimizer"] for record in stages]):
            if any("base_optimizer_state" in each for each in saved):
                raise CheckpointError(f"{self._folder} is missing its optimizer state files, *_optim_states.pt.")
            self._require_model_order()
            numbers = {e.key: groups[name] for e in parameter_index.parameters if (name := stage.fqn(e.key)) in groups}
            found = from_numbers(saved, parameter_index, len(stage.definition.layer_names), numbers)
        else:
            raise CheckpointError(f"{self._folder} has no optimizer state. Pass load_module_only=True.")
        for number, each in enumerate(saved):
            self._take_settings(self.state["stages"][str(number)], each["param_groups"])
        for own in reversed(found):  # each stage has state for a tied weight, and the first stage's wins
            for key, each in own.items():
                self._take_state(stage.fqn(key), each, saved[each.stage])

    def _shards(self, stage_id: int, replicas: int) -> list[Any]:
        prefix = "bf16_" if any(self._folder.glob("bf16_zero_pp_rank_*")) else ""
        names = (f"{prefix}zero_pp_rank_{replica}_mp_rank_{stage_id:02}_optim_states.pt" for replica in range(replicas))
        return [files.read(self._folder / name)["optimizer_state_dict"] for name in names]

    def _require_model_order(self) -> None:
        stage, run = self._stage, self._run
        uses = [pair for index in stage.layers for pair in stage.parameter_index.uses_by(index)]
        places = {entry.key: place for place, entry in enumerate(in_deepspeed_order(uses))}
        order = [(group, places[key]) for key, group in run.optimizer_state().local_groups().items()]
        if order != sorted(order):
            raise CheckpointError(
                "The saved optimizer state has no names, and this optimizer's parameters are not in model order, so "
                "matching them is ambiguous. Pass load_optimizer_states=False to continue without it."
            )

    def _take_settings(self, record: dict[str, Any], groups: list[dict[str, Any]]) -> None:
        optimizer = self._run.optimizer
        known = {key for group in optimizer.param_groups for key in group}
        is_same_kind = {key for group in groups for key in group} & _IDENTIFYING_SETTINGS <= known
        is_same_kind &= known & {"betas", "eps"} <= {key for group in groups for key in group} or "use_muon" in known
        record["optimizer"] = type(optimizer).__name__ if is_same_kind else "another kind"
        record["groups"] = [{key: group[key] for key in group if key in known - {"params"}} for group in groups]

    def _take_state(self, name: str, found: ParamState, saved: dict[str, Any]) -> None:
        slots, group = dict(found.slots), saved["param_groups"][found.group]
        if "step" in slots and "step" in group:  # FusedAdam counts steps only in a group's last parameter
            slots["step"] = max(saved["state"].get(number, {}).get("step", 0) for number in group["params"])
        self.state["groups"][name] = [found.stage, found.group]
        for slot, value in slots.items():
            self.state[f"optimizer/{slot}"][name] = value
        if found.master is not None:
            self.state["masters"][name] = found.master

    def section(self, name: str) -> dict[str, Any]:
        return self.state.get(name, {})

    def value(self, data: Any) -> Any:
        return data if (tensor := self.tensor(data)) is None else tensor.get().clone()

    def tensor(self, data: Any) -> Lazy | None:
        if isinstance(data, Tensor) and data.layout is torch.strided:
            return Lazy.of(data.detach())
        if isinstance(data, _Shard):
            return Lazy(data.tensor.dtype, data.full_shape(), data.tensor.detach)
        return data if isinstance(data, Lazy) else None

    def read_into(self, data: Any, target: Tensor, dim: int = 0, spans: Sequence[Span] | None = None) -> Tensor:
        if isinstance(data, _Shard):
            return target.copy_(data.tensor.detach())
        whole = data.get() if isinstance(data, Lazy) else data.detach()
        if spans is not None:
            whole = torch.cat([whole.narrow(dim, span.start, span.length) for span in spans], dim)
        return target.copy_(whole)
