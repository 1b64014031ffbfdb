"""Resume a run. Each rank reads what it holds now, whoever held it then, and only once all ranks know that it fits."""

import warnings
from typing import Any

import torch
from torch import Tensor

from stagewise.errors import CheckpointError
from stagewise.model.catalog import Entry, Key
from stagewise.model.chunk import Layer
from stagewise.storage.deepspeed.checkpoint import DeepSpeedCheckpoint
from stagewise.storage.groups import Origin, find_origins, regrouped
from stagewise.storage.manifest import Checkpoint
from stagewise.storage.run import Item, Run, attempt
from stagewise.storage.share import settings_of
from stagewise.text import listed
from stagewise.update.scaling import ScaleState
from stagewise.values.shards import local
from stagewise.values.strides import is_ordinary


class Loading:
    def __init__(self, run: Run, checkpoint: Checkpoint | DeepSpeedCheckpoint) -> None:
        self._run, self._saved, self._grid = run, checkpoint, run.module.mpu()
        self._model, self._ties = checkpoint.section("model"), checkpoint.section("ties")
        self._stages: list[Any] = []
        self._origins: list[Origin | None] = []

    def load(self, strict: bool, optimizer: bool, scheduler: bool, module_only: bool) -> dict[str, Any]:
        """Called by all ranks. Return the client state."""
        run, cluster = self._run, self._grid.cluster
        optimizer = optimizer and not module_only and run.optimizer is not None
        scheduler = scheduler and not module_only and hasattr(run.scheduler, "load_state_dict")
        items = list(run.items())
        names = {name for own in cluster.exchange([item.name for item in items]) for name in own}
        try:
            attempt(cluster, lambda: self._check_model(items, names, strict))
            attempt(cluster, lambda: self._check_optimizer(optimizer, scheduler))
        except CheckpointError as error:
            raise CheckpointError(
                f"{self._saved.path} does not match this job, so nothing is loaded. {error}"
            ) from None
        try:
            self._load_model(items)
            if optimizer:
                self._load_optimizer()
            if scheduler and self._stages[0]["scheduler"]:
                run.scheduler.load_state_dict(regrouped(self._stages, self._origins, run.scheduler.state_dict()))
            elif scheduler:
                self._warn("The checkpoint has no state for the scheduler, which therefore starts from its beginning.")
            if not module_only:
                self._load_progress()
            client_state = self._client_state()
        except Exception as error:  # no CheckpointError, after which a script could go on with a mixture
            raise RuntimeError(f"Loading {self._saved.path} failed midway: {type(error).__name__}: {error}") from error
        cluster.meet("load_checkpoint")
        return client_state

    def _source(self, name: str) -> str:
        return self._ties.get(name, name)

    def _check_model(self, items: list[Item], names: set[str], strict: bool) -> None:
        known = self._model.keys() | self._ties.keys() | self._saved.section("left_out").keys()
        mend = "Build the same model, or pass load_module_strict=False."
        if strict and names - known:
            raise CheckpointError(f"It lacks the model's {listed(names - known)}. {mend}")
        if strict and known - names:
            raise CheckpointError(f"The model lacks its {listed(known - names)}. {mend}")
        for name, value, _, entry in items:
            if entry is None or self._source(name) not in self._model:
                continue
            shape = entry.whole_shape if entry.sharding else list(value.shape)
            if (found := self._saved.tensor(self._model[self._source(name)])) and list(found.shape) != shape:
                raise CheckpointError(f"{name!r} was saved with shape {list(found.shape)}, but has {shape} now.")
            first = self._source(self._run.module._name_of(entry.key))
            if first in self._model and first != self._source(name):
                raise CheckpointError(f"{name!r} and {first!r} are tied now, but were saved as two tensors.")

    def _check_optimizer(self, optimizer: bool, scheduler: bool) -> None:
        run, stages = self._run, self._saved.section("stages")
        if not (optimizer or scheduler):
            return
        if not stages:
            raise CheckpointError("It was saved without an optimizer. Pass load_module_only=True.")
        self._stages = [self._saved.value(stages[str(stage)]) for stage in range(len(stages))]
        groups = self._saved.section("groups")
        kinds = [("optimizer", run.optimizer, "optimizer")] * optimizer + [
            ("scheduler", run.scheduler, "lr_scheduler")
        ] * scheduler
        for key, own, flag in kinds:
            saved = {stage.get(key) for stage in self._stages} - {None}
            if saved and type(own).__name__ not in saved:
                raise CheckpointError(
                    f"Its {key} is {listed(saved)}, not {type(own).__name__!r}. Use the same, or pass "
                    f"load_{flag}_states=False."
                )
        members = run.group_numbers() if optimizer else {}
        self._origins = find_origins(members, len(run.optimizer.param_groups), groups, self._stages)

    def _fill(self, target: Tensor, data: Any, entry: Entry) -> Tensor:
        if entry.sharding is None:
            return self._saved.read_into(data, target)
        spans = entry.sharding.spans(self._grid.get_slice_parallel_rank(), self._grid.slice_parallel_size)
        return self._saved.read_into(data, target, entry.sharding.dim, spans)

    def _load_model(self, items: list[Item]) -> None:
        module, masters = self._run.module, self._saved.section("masters")
        done: set[Key] = set()
        others: dict[Layer, dict[str, Any]] = {}
        for name, value, layer, entry in items:
            if (source := self._source(name)) not in self._model or (entry and entry.key in done):
                continue
            self._grid.cluster.begin(f"load_checkpoint, reading {name}")
            data = self._model[source]
            if entry is None or (found := self._saved.tensor(data)) is None or not is_ordinary(local(value)):
                prefix = module._name_of(Key(layer.index, ""))
                others.setdefault(layer, {})[name.removeprefix(prefix)] = self._saved.value(data)
                continue
            done.add(entry.key)
            finest = masters.get(source, data)
            self._fill(local(value), data if found.dtype is value.dtype else finest, entry)
            if (master := self._run.updater.masters.stand_ins.get(entry.key, value)).dtype is not value.dtype:
                self._fill(master.detach(), finest, entry)
        for layer, state in others.items():
            if layer.module is not None:
                layer.module.load_state_dict(state, strict=False)

    def _load_optimizer(self) -> None:
        run, saved = self._run, self._saved
        whole = run.optimizer.state_dict()
        slots = {
            name.removeprefix("optimizer/"): values
            for name, values in saved.state.items()
            if name.startswith("optimizer/")
        }
        for number, (entry, tensor) in run.stepped().items():
            name = self._source(run.module._name_of(entry.key))
            if name not in saved.section("groups"):
                continue
            self._grid.cluster.begin(f"load_checkpoint, reading the optimizer's state of {name}")
            run.optimizer.state.pop(tensor, None)  # so that the old and the new are not both in memory
            whole["state"].pop(number, None)
            for slot, data in ((slot, values[name]) for slot, values in slots.items() if name in values):
                found = saved.tensor(data)
                if found and found.shape and list(found.shape) == entry.whole_shape:
                    value = self._fill(torch.empty_like(local(tensor), dtype=found.dtype), data, entry)
                else:
                    value = saved.value(data)
                whole["state"].setdefault(number, {})[slot] = value
        for group, origin in zip(whole["param_groups"], self._origins, strict=True):
            if origin is not None:
                group |= settings_of(self._stages[origin[0]]["groups"][origin[1]])
        run.optimizer.load_state_dict(whole | self._stages[next(filter(None, self._origins), (0, 0))[0]]["rest"])

    def _load_progress(self) -> None:
        run, saved = self._run, self._saved
        facts = {name: saved.value(data) for name, data in saved.section("run").items()}
        vars(run.counts).update(facts["counts"])
        run.module._streams.seed = facts.get("seed", run.module._streams.seed)
        if facts["loss_scale"] and run.updater.scaler.settings.is_dynamic:
            run.updater.scaler.state = ScaleState(**facts["loss_scale"])
        replica, shard = self._grid.data_parallel_id, self._grid.get_slice_parallel_rank()
        states = saved.section(f"generators/{replica}/{shard}") or saved.section(f"generators/{replica}/0")
        states = states or saved.section("generators")
        for name, generator in run.generators().items():
            if name in states:
                generator.set_state(saved.value(states[name]))
        loaders = saved.section("loaders")
        if loaders and facts["replicas"] != self._grid.data_parallel_size:
            self._warn(f"Your loader's position is not restored: it was saved for {facts['replicas']} replicas.")
            loaders = {}
        run.data.restore(
            facts["training_data"], {role: saved.value(loaders[role]) for role in run.data.roles() if role in loaders}
        )

    def _client_state(self) -> dict[str, Any]:
        saved, topology = self._saved, self._grid.topology()
        states, own = saved.section("client"), str(self._grid.global_rank)
        if len(states) > 1 and saved.value(saved.section("run")["topology"]) != [topology.axes, topology.dims]:
            self._warn("The ranks saved different client states. On this other layout, all get rank 0's.")
            own = "0"
        return saved.value(states.get(own, states["0"]))

    def _warn(self, text: str) -> None:
        if self._grid.global_rank == 0:
            warnings.warn(text, RuntimeWarning, stacklevel=5)
