"""Give this rank's optimizer the saved state of the parameters that it steps, or may come to step."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.checkpointer.changes import Change, group_changes
from stagewise.checkpointer.deepspeed.checkpoint import DeepSpeedCheckpoint
from stagewise.checkpointer.groups import Origin
from stagewise.checkpointer.manifest import Checkpoint
from stagewise.checkpointer.rank_state import settings_of
from stagewise.checkpointer.train_state import TrainState, snapshot
from stagewise.distributed.shards import is_distributed, local
from stagewise.model.parameter_index import Key, TensorInfo
from stagewise.optim.masters import WeightGradQueue
from stagewise.utils.tree import map_tensors


class OptimizerLoading:
    def __init__(
        self,
        run: TrainState,
        saved: Checkpoint | DeepSpeedCheckpoint,
        stages: Sequence[Any],
        origins: Sequence[Origin | None],
    ) -> None:
        self._run, self._saved, self._stages, self._origins = run, saved, stages, origins

    def _source(self, name: str) -> str:
        return self._saved.section("ties").get(name, name)

    def _slots(self, name: str, entry: TensorInfo, like: Tensor, device: torch.device) -> dict[str, Any]:
        """One parameter's optimizer state."""
        saved, state = self._saved, {}
        self._run.stage.grid.comm.begin(f"load_checkpoint, reading the optimizer's state of {name}")
        for section, values in saved.state.items():
            if section.startswith("optimizer/") and name in values:
                found = saved.tensor(data := values[name])
                if found and found.shape and list(found.shape) == entry.whole_shape:
                    value = self._run.fill(
                        self._saved, torch.empty_like(local(like), dtype=found.dtype, device=device), data, entry
                    )
                else:
                    value = saved.value(data)
                state[section.removeprefix("optimizer/")] = value
        return state

    def _defer(self, stepped: set[Key]) -> set[Key]:
        """Keep the state of parameters that the script may yet thaw, or add to the optimizer. Return which."""
        run, host = self._run, torch.device("cpu")
        masters, saved_masters = run.updater.masters, self._saved.section("masters")
        masters.deferred = {}
        for entry in run.stage.parameter_index.parameters:
            if entry.key in masters.master_weights or not run.updater.steps(entry.key):
                continue
            name, weight = self._source(run.stage.fqn(entry.key)), run.stage.tensor(entry)
            is_narrow = entry.gradient_dtype is not entry.dtype
            if name not in self._saved.section("model") or (
                entry.key in stepped and not (is_narrow or is_distributed(weight))
            ):
                continue
            master = None
            if is_narrow and name in saved_masters:
                master = torch.empty_like(local(weight), dtype=entry.gradient_dtype, device=host)
                self._run.fill(self._saved, master, saved_masters[name], entry)
            if (state := self._slots(name, entry, weight, host)) or master is not None:
                masters.deferred[entry.key] = WeightGradQueue(master, state)
        return set(masters.deferred)

    def changes(self) -> Iterator[Change]:
        """The settings that loading replaces. From here on, the saved ones count as this run's."""
        run = self._run
        arguments = inspect.signature(type(run.optimizer)).parameters
        for group, wanted, origin in zip(
            run.optimizer.param_groups, run.updater.initial_settings, self._origins, strict=False
        ):
            if origin is None or not (group["params"] or run.updater.masters.left_out):
                continue
            if not run.counts.steps and "initial_lr" not in group:  # the script may have set some since `initialize`
                wanted |= {key: value for key, value in snapshot(settings_of(group)).items() if key in arguments}
            stage_id, number = self._stages[origin[0]], origin[1]
            initial = dict(enumerate(stage_id.get("initial", ()))).get(number)
            changes = list(
                group_changes(
                    run.optimizer,
                    run.scheduler,
                    wanted,
                    stage_id["groups"][number],
                    initial,
                    bool(stage_id["scheduler"]),
                )
            )
            wanted |= {change.key: change.saved for change in changes}
            yield from changes

    def way_back(self) -> Callable[[], Any]:
        """The present state waits on the host, so that the old and the new are not both on the device."""
        whole = self._run.optimizer.state_dict()
        whole["state"] = map_tensors(Tensor.cpu, whole["state"])
        return functools.partial(self._run.optimizer.load_state_dict, whole)

    def load(self) -> None:
        run, stepped = self._run, self._run.stepped()
        whole = run.optimizer.state_dict()
        deferred = self._defer({entry.key for entry, _ in stepped.values()})
        for number, (entry, tensor) in stepped.items():
            name = self._source(run.stage.fqn(entry.key))
            if name in self._saved.section("groups") or entry.key in deferred:
                run.optimizer.state.pop(tensor, None)
                whole["state"].pop(number, None)
            if entry.key not in deferred and (state := self._slots(name, entry, tensor, tensor.device)):
                whole["state"][number] = state
        for group, origin in zip(whole["param_groups"], self._origins, strict=True):
            if origin is not None:
                group |= settings_of(self._stages[origin[0]]["groups"][origin[1]])
        run.optimizer.load_state_dict(whole | self._stages[next(filter(None, self._origins), (0, 0))[0]]["rest"])
