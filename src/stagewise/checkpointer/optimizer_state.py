"""Read a checkpoint's optimizer state and parameter group settings for this rank."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.checkpointer.changes import Change, group_changes
from stagewise.checkpointer.deepspeed.checkpoint import DeepSpeedCheckpoint
from stagewise.checkpointer.groups import Origin
from stagewise.checkpointer.manifest import Checkpoint
from stagewise.checkpointer.rank_state import settings_of
from stagewise.checkpointer.train_state import TrainState, snapshot
from stagewise.distributed.shards import local
from stagewise.model.parameter_index import TensorInfo


class OptimizerLoader(NamedTuple):
    """The `SavedState` from which `OptimizerState.load` reads."""

    run: TrainState
    saved: Checkpoint | DeepSpeedCheckpoint
    stages: Sequence[Any]
    origins: Sequence[Origin | None]

    def _name(self, entry: TensorInfo) -> str:
        name = self.run.stage.fqn(entry.key)
        return self.saved.section("ties").get(name, name)

    def has(self, section: str, entry: TensorInfo) -> bool:
        return self._name(entry) in self.saved.section(section)

    def read_state(self, entry: TensorInfo, like: Tensor, device: torch.device) -> dict[str, Any]:
        name, state = self._name(entry), {}
        self.run.stage.grid.comm.begin(f"load_checkpoint, reading the optimizer's state of {name}")
        for section, values in self.saved.state.items():
            if section.startswith("optimizer/") and name in values:
                found, slot = self.saved.tensor(data := values[name]), section.removeprefix("optimizer/")
                if found and found.shape and list(found.shape) == entry.full_shape:
                    target = torch.empty_like(local(like), dtype=found.dtype, device=device)
                    state[slot] = self.run.fill(self.saved, target, data, entry)
                else:
                    state[slot] = self.saved.value(data)
        return state

    def read_master(self, entry: TensorInfo, like: Tensor) -> Tensor:
        target = torch.empty_like(local(like), dtype=entry.gradient_dtype, device="cpu")
        return self.run.fill(self.saved, target, self.saved.section("masters")[self._name(entry)], entry)

    def changes(self) -> Iterator[Change]:
        """Yield the settings that loading replaces, and record the saved values as this run's initial settings."""
        run, groups = self.run, self.run.optimizer.param_groups
        arguments = inspect.signature(type(run.optimizer)).parameters
        for group, wanted, origin in zip(groups, run.updater.initial_settings, self.origins, strict=False):
            if origin is None or not (group["params"] or run.optimizer_state().remote_groups()):
                continue
            if not run.progress.steps and "initial_lr" not in group:  # the script may have set some since `initialize`
                wanted |= {key: value for key, value in snapshot(settings_of(group)).items() if key in arguments}
            changes = list(group_changes(run.optimizer, run.scheduler, wanted, self.stages[origin[0]], origin[1]))
            wanted |= {change.key: change.saved for change in changes}
            yield from changes

    def load(self) -> None:
        stages, origins = self.stages, self.origins
        groups = [settings_of(stages[origin[0]]["groups"][origin[1]]) if origin else {} for origin in origins]
        self.run.optimizer_state().load(self, groups, stages[next(filter(None, origins), (0, 0))[0]]["rest"])
