"""The optimizer step: reduce and clip gradients, update the weights, and send them to their copies."""

import functools
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.config import Settings
from stagewise.distributed.shards import is_distributed, local, sees_one_shard
from stagewise.errors import PipelineError
from stagewise.model.parameter_index import Key, TensorInfo
from stagewise.model.stage import PipelineStage
from stagewise.optim import multi_tensor
from stagewise.optim.accumulation import fused_accumulation
from stagewise.optim.clipping import clip_factor, each_norm, norm_table, total_norm
from stagewise.optim.masters import Masters
from stagewise.optim.optimizers import fused_on_host
from stagewise.optim.owners import assign_owners
from stagewise.optim.probing import dependence_on_split
from stagewise.optim.replica_group import Gradients, ReplicaGroup
from stagewise.optim.replicas import ReplicaSums, take_gradients
from stagewise.optim.scaling import LossScaler
from stagewise.optim.shards import ModelAxis
from stagewise.optim.state import OptimizerState
from stagewise.optim.writes import Copies, Writes
from stagewise.utils.strides import host_copy, is_ordinary, unexpanded
from stagewise.utils.tree import map_tensors

_logger = logging.getLogger(__name__)


class _Tie(NamedTuple):
    """Tied tensors that are held by the same set of stages."""

    group: ReplicaGroup
    owner: int  # a rank
    entries: list[TensorInfo]

    @property
    def weights(self) -> list[TensorInfo]:
        return [entry for entry in self.entries if entry.first.is_parameter]


class Updater:
    def __init__(self, stage: PipelineStage, settings: Settings) -> None:
        self.norm: float | None = None
        self.scaler = LossScaler(settings.precision.scaling)
        self._stage, self._grid = stage, stage.grid
        grid, parameter_index, bucket_bytes = self._grid, stage.parameter_index, settings.reduce_bucket_bytes
        self._held = [entry for entry in parameter_index.parameters if grid.stage_id in entry.stages]
        self._own = [entry for entry in self._held if entry.first.stage == grid.stage_id]
        self._positions = {entry.key: position for position, entry in enumerate(parameter_index.parameters)}
        # Ranks that disagree on what is frozen get an error later, when gradients are reduced.
        trains = grid.comm.broadcast_json([entry.first.trains for entry in parameter_index.parameters])
        self.owners = assign_owners(stage, trains)  # the rank that saves, and under ZeRO steps, a parameter
        self._uses_zero = bool(settings.zero_stage) and grid.data_parallel_size > 1
        self._zero_owners = self.owners if self._uses_zero else {}
        self._gradients: Gradients = {}
        self._offloaded = frozenset[str]()
        trained = [entry for entry in parameter_index.parameters if entry.first.trains] or parameter_index.parameters
        dtypes = {entry.gradient_dtype.to_real() for entry in trained}
        self._norm_dtype = functools.reduce(torch.promote_types, dtypes or {torch.float32})

        self._masters = Masters(bucket_bytes * (grid.comm.device.type != "cpu"))
        self._fuses = bool(settings.precision.weights) and grid.comm.device.type != "cpu"
        self._has_masters = bool(self._zero_owners or settings.precision.weights or grid.slice_parallel_size > 1)
        self._replicas = ReplicaGroup(grid.comm, grid.rank_groups("data"), bucket_bytes)
        self.replica_sums = ReplicaSums(self._replicas, stage.bounds[1:-1], self._zero_owners.get)
        self._model_axis = ModelAxis(grid, self._held, bucket_bytes)
        self._ties = list(self._find_ties(bucket_bytes))
        self._expect_sums({entry.key for entry, flag in zip(parameter_index.parameters, trains, strict=True) if flag})
        held = {entry.key for entry in self._held}
        copies = [Copies(self._model_axis.group, held - self._model_axis.sharded), Copies(self._replicas, held)]
        copies += [Copies(tie.group, {entry.key for entry in tie.weights}) for tie in self._ties]
        self._writes = Writes(stage, self._held, self._masters, copies, self._steps, bucket_bytes)
        self.initial_settings: list[dict[str, Any]] = []  # per group, before a scheduler or a step changes them

    def _find_ties(self, bucket_bytes: int) -> Iterator[_Tie]:
        grid, parameter_index = self._grid, self._stage.parameter_index
        tied: dict[tuple[int, tuple[int, ...]], list[TensorInfo]] = {}
        for entry in (*parameter_index.parameters, *parameter_index.buffers):
            if len(entry.stages) > 1:
                tied.setdefault((entry.first.stage, entry.stages), []).append(entry)
        for (owner, stages), entries in tied.items():
            ranks = [[pipeline[stage_id] for stage_id in stages] for pipeline in grid.rank_groups("pipe")]
            group = ReplicaGroup(grid.comm, ranks, bucket_bytes)
            if grid.stage_id in stages:
                yield _Tie(group, grid.pp_group[owner], entries)

    def _tensors(self, entries: Sequence[TensorInfo]) -> dict[Key, Tensor]:
        return {entry.key: self._stage.tensor(entry) for entry in entries}

    def _steps(self, key: Key) -> bool:
        """Return whether this rank's optimizer steps the parameter."""
        entry = self._stage.parameter_index.parameters[self._positions[key]]
        return entry.first.stage == self._grid.stage_id and self._zero_owners.get(key) in (None, self._grid.global_rank)

    def make_copies_equal(self) -> None:
        self._model_axis.make_equal(self._tensors(self._held))
        self._replicas.copy_from(self._grid.dp_group[0], list(self._tensors(self._held).values()))
        self.share_buffers()
        for tie in self._ties:
            tie.group.copy_from(tie.owner, [_writable(tensor) for tensor in self._tensors(tie.entries).values()])

    def share_buffers(self) -> None:
        if self._grid.data_parallel_size > 1:
            buffers = self._stage.module.named_buffers()
            ordinary = {name: _writable(tensor) for name, tensor in buffers if is_ordinary(tensor)}
            self._replicas.copy_alike_from(self._grid.dp_group[0], ordinary)

    def adopt(self, optimizer: Any) -> None:
        """Take over a new optimizer. All ranks must call this, once."""
        self.accept_weights(optimizer)
        has_shards = any(entry.sharding for entry in self._stage.parameter_index.parameters)
        stages = {entry.first.stage for entry in self._stage.parameter_index.parameters}
        if optimizer is not None and (has_shards or self._uses_zero or len(stages) > 1):
            comm = self._grid.comm
            own = dependence_on_split(optimizer, self._stage.definition.rng, comm.device, has_shards)
            if text := next(filter(None, comm.all_gather_json(own)), None):
                self._warn(text)

    def state_of(self, optimizer: Any) -> OptimizerState:
        """Return access to the optimizer's state and the master weights, keyed by parameter."""
        return OptimizerState(optimizer, self._stage, self._masters, self._steps)

    def accept_weights(self, optimizer: Any) -> None:
        """Treat the current weights as equal on all their copies, as they are after initialization or loading."""
        self._adopt_groups(optimizer)
        self._masters.forget_checksums()
        self._writes.record()

    def follow_offloading(self, optimizer: Any) -> None:
        """Account for what a new plan has offloaded."""
        if self._offloaded != self._stage.offloaded:
            self.accept_weights(optimizer)

    def _adopt_groups(self, optimizer: Any) -> None:
        """Account for parameter groups that were added, and weights that were unfrozen, since the last call."""
        if optimizer is None:
            return
        if self._offloaded != self._stage.offloaded:
            self._offloaded = self._stage.offloaded
            self._expect_sums(set())
            if "optimizer" in self._offloaded:
                self._has_masters = True
                self._masters.offload(optimizer, self._tensors(self._held))
        for group in optimizer.param_groups[len(self.initial_settings) :]:
            plain = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            self.initial_settings.append(map_tensors(Tensor.clone, plain))
        if self._has_masters or self._masters.deferred:
            steps = self._steps if self._has_masters else lambda _: True
            self._masters.adopt(optimizer, self._tensors(self._held), steps)

    def synchronize(self, optimizer: Any) -> None:
        """Propagate writes to the weights. All ranks must call this before the weights are used or saved."""
        self._adopt_groups(optimizer)
        self._writes.propagate()

    def accumulating(self) -> Callable[[list[Any]], AbstractContextManager[None]] | None:
        """Return a context manager factory for each backward pass, which takes the pass's root nodes."""
        if not self._fuses:
            return None
        untied = self._tensors([entry for entry in self._held if len(entry.uses) == 1])
        return functools.partial(fused_accumulation, untied.values())

    def _expect_sums(self, trained: set[Key]) -> None:
        """Choose the gradients to reduce early. Not those that are offloaded, or summed over stages or shards."""
        if self._grid.data_parallel_size == 1:
            return
        parameters = self._tensors([entry for entry in self._own if entry.key in trained and len(entry.stages) == 1])
        parameters = {key: p for key, p in parameters.items() if p.device.type == self._grid.comm.device.type}
        sharded = self._model_axis.sharded
        self.replica_sums.expect(
            {key: p for key, p in parameters.items() if key in sharded or not (is_distributed(p) or sees_one_shard(p))}
        )

    def sum_gradients(self, optimizer: Any) -> list[float]:
        """Sum gradients over shards, tied stages and replicas. Return this rank's term of the norms for `clip`."""
        parameters = self._tensors(self._held)
        self._check_stray_gradients(optimizer, parameters)
        self._adopt_groups(optimizer)
        gradients = take_gradients(parameters)
        self._model_axis.sum_partial_gradients(parameters, gradients)
        for tie in self._ties:
            tie.group.sum_gradients(self._tensors(tie.weights), gradients, only_on=tie.owner)
        if self._grid.data_parallel_size > 1:
            own = {entry.key: parameters[entry.key] for entry in self._own}
            gradients = self.replica_sums.finish(own, gradients)
            self._expect_sums({key for key, p in own.items() if p.requires_grad})  # the replicas just agreed on these
        self._gradients = gradients
        for key, gradient in gradients.items():
            stepped = self._masters.master_weights.get(key, parameters[key])
            if not is_distributed(stepped) and stepped.device == gradient.device:
                stepped.grad = gradient
        contributes = bool(self._zero_owners) or self._grid.data_parallel_id == 0
        return norm_table(self._model_axis.counted_once(each_norm(gradients)) if contributes else {}, self._positions)

    def clip(self, norms: Sequence[float], rescale: float, limit: float, number: int) -> bool:
        """Rescale and clip the gradients. Return whether they are finite."""
        norm, rescale = (total_norm(norms, self._norm_dtype, self._grid.comm.device), rescale / self.scaler.state.scale)
        norm = norm if norm is None or rescale == 1.0 else norm * rescale
        self.norm = 0.0 if norm is None else float(norm)
        if not self._check_norm(norm, number):
            return False
        clipped = clip_factor(norm, limit) if limit and norm is not None else None
        if clipped is not None or rescale != 1.0:
            factor = rescale if clipped is None else clipped * rescale
            multi_tensor.mul_(list(self._gradients.values()), float(factor))
        return True

    def step(self, optimizer: Any, number: int) -> None:
        self._stage.definition.rng.start("update", number)  # a stochastic optimizer must match on all replicas
        own = self._tensors(self._own) if self._has_masters else {}
        if self._masters.is_on_host:
            self._step_on_host(optimizer, own)
        else:
            self._masters.follow_weights(own)
            optimizer.step()
        self._broadcast_weights(own)
        self._writes.record()

    def _step_on_host(self, optimizer: Any, own: dict[Key, Tensor]) -> None:
        begin, masters = self._grid.comm.begin, self._masters.master_weights
        begin("the copy of the gradients to the host")
        for key in [key for key, gradient in self._gradients.items() if key in masters and not gradient.is_cpu]:
            masters[key].grad = host_copy(self._gradients.pop(key))
        self._masters.follow_weights(own)
        begin("the optimizer step on the host")
        with fused_on_host(optimizer):
            optimizer.step()
        begin("the copy of the new weights")

    def _check_norm(self, norm: Tensor | None, number: int) -> bool:
        overflowed, before = not math.isfinite(self.norm or 0.0), self.scaler.state.scale
        try:
            self.scaler.note_step(overflowed)
        except PipelineError as error:
            raise self._grid.comm.mark_collective(error) from None
        if norm is None:
            self._warn("No parameter got a gradient in this step. Is the loss detached, or is every parameter frozen?")
        elif overflowed and not self.scaler.settings.is_dynamic:
            self._warn(f"The gradient's norm is {self.norm}, so step {number + 1} is skipped and no weight changes.")
        elif overflowed and self._grid.global_rank == 0:  # expected while a dynamic scale is being calibrated
            scales = f"at loss scale {before:g}, which is now {self.scaler.state.scale:g}"
            _logger.info("stagewise: step %d is skipped: its gradient overflowed %s", number + 1, scales)
        return not overflowed

    def _broadcast_weights(self, own: dict[Key, Tensor]) -> None:
        """Copy each updated tensor to all its copies."""
        self._masters.write_back(own)
        for rank in self._grid.dp_group if self._zero_owners else ():
            owned = [p for key, p in own.items() if p.requires_grad and self._zero_owners[key] == rank]
            self._replicas.copy_from(rank, owned)
        for tie in self._ties:
            weights = self._tensors(tie.weights).values()
            tie.group.copy_from(tie.owner, [weight for weight in weights if weight.requires_grad])

    def clear_gradients(self, optimizer: Any) -> None:
        self._gradients = {}
        self.replica_sums.reset()
        for parameter in (*self._tensors(self._held).values(), *self._other_parameters(optimizer)):
            parameter.grad = None

    def _other_parameters(self, optimizer: Any) -> list[Tensor]:
        """Return other stages' parameters that exist in this process, and all that the optimizer steps."""
        foreign = [parameter for reference in self._stage.foreign if (parameter := reference()) is not None]
        return foreign + [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def _check_stray_gradients(self, optimizer: Any, parameters: dict[Key, Tensor]) -> None:
        held = set(map(id, parameters.values()))
        for parameter in self._other_parameters(optimizer):
            if parameter.grad is not None and id(parameter) not in held:
                raise PipelineError(
                    f"A layer or the loss on this stage uses a parameter of shape {list(parameter.shape)} that none "
                    "of them holds, through a closure or a plain attribute, so it would be trained wrongly. Make "
                    "that layer a module with the parameter as an attribute: it is then tied to its other uses."
                )

    def _warn(self, text: str) -> None:
        if self._grid.global_rank == 0:
            warnings.warn(text, RuntimeWarning, stacklevel=5)


def _writable(tensor: Tensor) -> Tensor:
    return unexpanded(local(tensor))
