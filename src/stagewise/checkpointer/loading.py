"""Resume a run. Each rank reads what it holds now, on any layout, once all ranks have validated the checkpoint.

Steps that run user code can still fail, so they come first and are rolled back on all ranks on failure. The weights
are too large to back up, so they are loaded last.
"""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from stagewise.checkpointer.changes import Change, schedule_changes
from stagewise.checkpointer.deepspeed.checkpoint import DeepSpeedCheckpoint
from stagewise.checkpointer.groups import Origin, find_origins, regrouped
from stagewise.checkpointer.layer_state import load_layer_state
from stagewise.checkpointer.manifest import Checkpoint
from stagewise.checkpointer.optimizer_state import OptimizerLoader
from stagewise.checkpointer.rank_state import settings_of
from stagewise.checkpointer.train_state import Item, TrainState, attempt, snapshot
from stagewise.distributed.shards import local
from stagewise.errors import CheckpointError
from stagewise.model.chunk import Layer
from stagewise.model.parameter_index import Key
from stagewise.optim.scaling import ScaleState
from stagewise.utils.generators import get_state, set_state
from stagewise.utils.strides import is_ordinary
from stagewise.utils.text import listed


class CheckpointLoader:
    def __init__(self, run: TrainState, checkpoint: Checkpoint | DeepSpeedCheckpoint) -> None:
        self._run, self._saved, self._grid = run, checkpoint, run.stage.grid
        self._model, self._ties = checkpoint.section("model"), checkpoint.section("ties")
        self._stages: list[Any] = []
        self._origins: list[Origin | None] = []
        self._changes: list[Change] = []
        self._undo: list[Callable[[], Any]] = []

    def load(self, strict: bool, optimizer: bool, scheduler: bool, module_only: bool) -> dict[str, Any]:
        """Load the checkpoint and return the client state. All ranks must call this."""
        run, comm, path = self._run, self._grid.comm, self._saved.path
        optimizer = optimizer and not module_only and run.optimizer is not None
        scheduler = scheduler and not module_only and hasattr(run.scheduler, "load_state_dict")
        items = list(run.items())
        names = {name for own in comm.all_gather_json([item.name for item in items]) for name in own}
        try:
            attempt(comm, lambda: self._check_model(items, names, strict))
            attempt(comm, lambda: self._check_optimizer(optimizer, scheduler))
        except CheckpointError as error:
            raise CheckpointError(f"{path} does not match this job, so nothing is loaded. {error}") from None
        try:
            client_state, layer_states = attempt(comm, lambda: (self._client_state(), self._layer_states(items)))
            attempt(comm, lambda: self._load_reversibly(layer_states, optimizer, scheduler, not module_only))
        except CheckpointError as error:
            for undo in reversed(self._undo):
                with contextlib.suppress(Exception):  # an object that rejected the new state may reject the old too
                    undo()
            raise CheckpointError(f"Loading {path} failed, so nothing is loaded. {error}") from error
        self._undo.clear()
        try:
            self._load_model(items, layer_states)
            run.updater.accept_weights(run.optimizer)
        except Exception as error:  # not a CheckpointError: a script must not continue with mixed weights
            raise RuntimeError(f"Loading {path} failed midway: {type(error).__name__}: {error}") from error
        comm.check_same_call("load_checkpoint")
        by_rank = comm.all_gather_json(list(map(str, self._changes)))
        if changes := dict.fromkeys(text for own in by_rank for text in own):
            self._warn(
                f"The checkpoint's settings replace this job's: {'; '.join(changes)}. To use others, set them after "
                "loading, or pass load_optimizer_states=False, load_lr_scheduler_states=False or load_module_only=True."
            )
        return client_state

    def _load_reversibly(
        self, layers: dict[Layer, dict[str, Any]], optimizer: bool, scheduler: bool, progress: bool
    ) -> None:
        run = self._run
        for layer, state in layers.items():
            prefix, present = run.stage.fqn(Key(layer.index, "")), run.stage.state_of(layer)
            before = {name: snapshot(present[prefix + name]) for name in state}
            self._undo.append(functools.partial(load_layer_state, layer, before))
            load_layer_state(layer, state)
        if run.optimizer is not None:
            self._back_up_groups()
        if optimizer:
            loading = OptimizerLoader(run, self._saved, self._stages, self._origins)
            self._changes += loading.changes()
            self._undo.append(run.optimizer_state().backup())
            loading.load()
        if scheduler and self._stages[0]["scheduler"]:
            before = run.scheduler.state_dict()
            schedule = regrouped(self._stages, self._origins, before)
            self._changes += schedule_changes(run.scheduler, schedule)
            self._undo.append(functools.partial(run.scheduler.load_state_dict, snapshot(before)))
            run.scheduler.load_state_dict(schedule)
        elif scheduler:
            self._warn("The checkpoint has no state for the scheduler, so the schedule starts from the beginning.")
        if progress:
            self._load_progress()

    def _back_up_groups(self) -> None:
        """Back up the group settings, which loading either the optimizer or the scheduler changes."""
        optimizer, updater = self._run.optimizer, self._run.updater
        groups = [snapshot(settings_of(group)) for group in optimizer.param_groups]
        initial = [dict(each) for each in updater.initial_settings]

        def undo() -> None:
            updater.initial_settings = initial
            for group, settings in zip(optimizer.param_groups, groups, strict=True):
                group |= settings

        self._undo.append(undo)

    def _source(self, name: str) -> str:
        return self._ties.get(name, name)

    def _check_model(self, items: list[Item], names: set[str], strict: bool) -> None:
        known = self._model.keys() | self._ties.keys() | self._saved.section("left_out").keys()
        fix = "Build the same model, or pass load_module_strict=False."
        if strict and names - known:
            raise CheckpointError(f"Missing keys in checkpoint: {listed(names - known)}. {fix}")
        if strict and known - names:
            raise CheckpointError(f"Unexpected keys in checkpoint: {listed(known - names)}. {fix}")
        for name, value, _, entry in items:
            if entry is None or self._source(name) not in self._model:
                continue
            shape = entry.full_shape if entry.sharding else list(value.shape)
            if (found := self._saved.tensor(self._model[self._source(name)])) and list(found.shape) != shape:
                raise CheckpointError(f"{name!r} was saved with shape {list(found.shape)}, but has {shape} now.")
            if found and found.dtype.is_floating_point != value.dtype.is_floating_point and entry.first.is_parameter:
                fix = "Quantize the model as before."
                raise CheckpointError(f"{name!r} was saved as {found.dtype}, but is {value.dtype} now. {fix}")
            first = self._source(self._run.stage.fqn(entry.key))
            if first in self._model and first != self._source(name):
                raise CheckpointError(f"{name!r} and {first!r} are tied now, but were saved as two tensors.")

    def _check_optimizer(self, optimizer: bool, scheduler: bool) -> None:
        run, stages = self._run, self._saved.section("stages")
        if not (optimizer or scheduler):
            return
        if not stages:
            raise CheckpointError("The checkpoint was saved without an optimizer. Pass load_module_only=True.")
        self._stages = [self._saved.value(stages[str(stage_id)]) for stage_id in range(len(stages))]
        groups = self._saved.section("groups")
        kinds = ("optimizer", run.optimizer, "optimizer"), ("scheduler", run.scheduler, "lr_scheduler")
        for key, own, flag in itertools.compress(kinds, (optimizer, scheduler)):
            saved = {stage.get(key) for stage in self._stages} - {None}
            if saved and type(own).__name__ not in saved:
                raise CheckpointError(
                    f"The saved {key} is {listed(saved)}, not {type(own).__name__!r}. Use the same, or pass "
                    f"load_{flag}_states=False."
                )
        members = run.group_numbers() if optimizer else {}
        self._origins = find_origins(members, len(run.optimizer.param_groups), groups, self._stages)

    def _is_read_in_place(self, item: Item) -> bool:
        is_tensor = self._saved.tensor(self._model[self._source(item.name)]) is not None
        return item.entry is not None and is_tensor and is_ordinary(local(item.value))

    def _layer_states(self, items: list[Item]) -> dict[Layer, dict[str, Any]]:
        """Read the state that is not loaded in place, by layer."""
        states: dict[Layer, dict[str, Any]] = {}
        for item in items:
            needed = {self._source(item.name), self._source(self._run.described_weight(item) or item.name)}
            if needed <= self._model.keys() and not self._is_read_in_place(item):
                value = self._saved.value(self._model[self._source(item.name)])
                states.setdefault(item.layer, {})[self._run.name_in_layer(item)] = value
        return states

    def _load_model(self, items: list[Item], layer_states: dict[Layer, dict[str, Any]]) -> None:
        saved_masters, optimizer_state = self._saved.section("masters"), self._run.optimizer_state()
        done: set[Key] = set()
        for item in items:
            name, value, _, entry = item
            source = self._source(name)
            if source not in self._model or entry is None or entry.key in done or not self._is_read_in_place(item):
                continue
            self._grid.comm.begin(f"load_checkpoint, reading {name}")
            done.add(entry.key)
            data = self._model[source]
            found, most_precise = self._saved.tensor(data), saved_masters.get(source, data)
            fill = functools.partial(self._run.fill, self._saved, entry=entry)
            fill(local(value), data if found and found.dtype is value.dtype else most_precise)
            optimizer_state.load_master(entry.key, value, functools.partial(fill, data=most_precise))
        for layer, state in layer_states.items():  # again, since a module may derive state from its weights
            load_layer_state(layer, state)

    def _load_progress(self) -> None:
        run, saved = self._run, self._saved
        values = {name: saved.value(data) for name, data in saved.section("run").items()}
        rng = run.stage.definition.rng
        for holder, names in ((run.progress, vars(run.progress)), (rng, ["seed"]), (run.updater.scaler, ["state"])):
            self._undo += [functools.partial(setattr, holder, name, getattr(holder, name)) for name in names]
        vars(run.progress).update(values["counts"])
        if run.stage.definition.is_seeded and values.get("seed", rng.seed) != rng.seed:
            self._changes.append(Change("base_seed", rng.seed, values["seed"]))
        rng.seed = values.get("seed", rng.seed)
        if values["loss_scale"] and run.updater.scaler.settings.is_dynamic:
            run.updater.scaler.state = ScaleState(**values["loss_scale"])
        replica, shard = self._grid.data_parallel_id, self._grid.get_slice_parallel_rank()
        states = saved.section(f"generators/{replica}/{shard}") or saved.section(f"generators/{replica}/0")
        states = states or saved.section("generators")
        for name, generator in run.generators().items():
            if name in states:
                self._undo.append(functools.partial(set_state, generator, get_state(generator)))
                set_state(generator, saved.value(states[name]))
        loaders = saved.section("loaders")
        if loaders and values["replicas"] != self._grid.data_parallel_size:
            self._warn(f"Your loader's position is not restored: it was saved for {values['replicas']} replicas.")
            loaders = {}
        positions = run.data.of_training_data(), run.data.own_loaders()
        self._undo.append(functools.partial(run.data.restore, *snapshot(positions)))
        loader_states = {role: saved.value(loaders[role]) for role in run.data.roles() if role in loaders}
        run.data.restore(values["training_data"], loader_states)

    def _client_state(self) -> dict[str, Any]:
        saved, topology = self._saved, self._grid.topology()
        states, own = saved.section("client"), str(self._grid.global_rank)
        if len(states) > 1 and saved.value(saved.section("run")["topology"]) != [topology.axes, topology.dims]:
            self._warn("The ranks saved different client states. The layout has changed, so all ranks get rank 0's.")
            own = "0"
        return saved.value(states.get(own, states["0"]))

    def _warn(self, text: str) -> None:
        if self._grid.global_rank == 0:
            warnings.warn(text, RuntimeWarning, stacklevel=5)
