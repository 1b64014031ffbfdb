"""The end of a step, from the last gradient to the new weights."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.config import Settings
from stagewise.errors import PipelineError
from stagewise.model.catalog import Entry, Key
from stagewise.model.module import PipelineModule
from stagewise.update.clipping import clip_factor, norm_table, whole_norm
from stagewise.update.teams import Team
from stagewise.values.strides import is_ordinary, without_repeats


class _Tie(NamedTuple):
    """Weights that the same stages hold. The stage of their first use steps them, and the others copy it.

    So only one stage keeps optimizer state for them, and the copies cannot drift apart, as they
    would if two stages put them into groups with different settings.
    """

    team: Team
    owner: int  # a rank
    entries: list[Entry]

    @property
    def weights(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.first.is_parameter]


class Updater:
    def __init__(self, module: PipelineModule, settings: Settings) -> None:
        self.norm: float | None = None
        self._gradients: dict[int, Tensor] = {}
        self._module, self._grid, self._limit = module, module.mpu(), settings.gradient_clipping
        grid, catalog = self._grid, module._catalog
        self._replicas = Team(grid.cluster, grid.teams("data"), settings.reduce_bucket_bytes)
        self._held = [entry for entry in catalog.parameters if grid.stage_id in entry.stages]
        self._places = {entry.key: place for place, entry in enumerate(catalog.parameters)}
        trained = [entry for entry in catalog.parameters if entry.first.trains] or catalog.parameters
        dtypes = {entry.dtype.to_real() for entry in trained}
        self._norm_dtype = functools.reduce(torch.promote_types, dtypes or {torch.float32})

        tied: dict[tuple[int, tuple[int, ...]], list[Entry]] = {}
        for entry in (*catalog.parameters, *catalog.buffers):
            if len(entry.stages) > 1:
                tied.setdefault((entry.first.stage, entry.stages), []).append(entry)
        self._ties = []
        for (owner, stages), entries in tied.items():
            ranks = [[pipeline[stage] for stage in stages] for pipeline in grid.teams("pipe")]
            team = Team(grid.cluster, ranks, settings.reduce_bucket_bytes)
            if grid.stage_id in stages:
                self._ties.append(_Tie(team, grid.pp_group[owner], entries))

    def _tensors(self, entries: list[Entry]) -> dict[Key, Tensor]:
        return {entry.key: self._module._tensor(entry) for entry in entries}

    def make_copies_equal(self) -> None:
        self._replicas.copy_from(self._grid.dp_group[0], list(self._tensors(self._held).values()))
        self.share_buffers()
        for tie in self._ties:
            tie.team.copy_from(tie.owner, [_writable(tensor) for tensor in self._tensors(tie.entries).values()])

    def share_buffers(self) -> None:
        if self._grid.data_parallel_size > 1:
            buffers = self._module.named_buffers()
            ordinary = {name: _writable(tensor) for name, tensor in buffers if is_ordinary(tensor)}
            self._replicas.copy_alike_from(self._grid.dp_group[0], ordinary)

    def sum_gradients(self, optimizer: Any) -> list[float]:
        """Sum over replicas and ties. Return this rank's part of the table of norms, which `step` needs summed."""
        parameters = self._tensors(self._held)
        self._refuse_stray_gradients(optimizer, parameters)
        self._replicas.sum_gradients(parameters)
        for tie in self._ties:
            tie.team.sum_gradients(self._tensors(tie.weights), only_on=tie.owner)
        self._gradients = {self._places[key]: p.grad for key, p in parameters.items() if p.grad is not None}
        speaks = self._grid.data_parallel_id == 0 and self._grid.get_slice_parallel_rank() == 0
        return norm_table(self._gradients if speaks else {}, len(self._places))

    def step(self, optimizer: Any, norms: Sequence[float], rescale: float, number: int) -> bool:
        """Return whether the optimizer stepped."""
        norm = whole_norm(norms, self._norm_dtype, self._grid.cluster.device)
        norm = norm if norm is None or rescale == 1.0 else norm * rescale
        self.norm = 0.0 if norm is None else float(norm)
        if norm is None:
            self._warn("No parameter got a gradient in this step. Is the loss cut off from the model, or all frozen?")
        elif not math.isfinite(self.norm):
            self._warn(f"The gradient's norm is {self.norm}, so this step is skipped and the weights stay as they are.")
            return False
        clipped = clip_factor(norm, self._limit) if self._limit and norm is not None else None
        if clipped is not None or rescale != 1.0:
            factor = rescale if clipped is None else clipped * rescale
            for gradient in self._gradients.values():
                gradient.mul_(factor)

        self._module._streams.start("update", number)  # an optimizer that draws must draw alike on all replicas
        optimizer.step()
        for tie in self._ties:
            weights = self._tensors(tie.weights).values()
            tie.team.copy_from(tie.owner, [weight for weight in weights if weight.requires_grad])
        return True

    def clear_gradients(self, optimizer: Any) -> None:
        self._gradients = {}
        for parameter in (*self._tensors(self._held).values(), *self._outsiders(optimizer)):
            parameter.grad = None

    def _outsiders(self, optimizer: Any) -> list[Tensor]:
        """Other stages' parameters that this process has, and all that the optimizer steps."""
        foreign = [parameter for reference in self._module._foreign if (parameter := reference()) is not None]
        return foreign + [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def _refuse_stray_gradients(self, optimizer: Any, parameters: dict[Key, Tensor]) -> None:
        held = set(map(id, parameters.values()))
        for parameter in self._outsiders(optimizer):
            if parameter.grad is not None and id(parameter) not in held:
                raise PipelineError(
                    f"A layer or the loss on this stage uses a parameter of shape {list(parameter.shape)} that none "
                    "of them holds, through a closure or a plain attribute, so it would be trained wrongly. Make "
                    "that layer a module with the parameter as an attribute: it is then tied to its other uses."
                )

    def _warn(self, text: str) -> None:
        if self._grid.global_rank == 0:
            warnings.warn(text, RuntimeWarning, stacklevel=4)


def _writable(tensor: Tensor) -> Tensor:
    return without_repeats(tensor.detach())
