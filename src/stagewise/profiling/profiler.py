"""Profile a whole model on one example, with no rank ever holding more than its own layers, or one at a time."""

import contextlib
import copy
import gc
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stagewise.distributed.p2p import P2P
from stagewise.distributed.serialization import CannotSend
from stagewise.errors import ConfigError, OutOfMemory, PipelineError
from stagewise.model.casting import cast_layer
from stagewise.model.chunk import Layer, StepOptions
from stagewise.model.definition import ModelDefinition
from stagewise.model.layer_list import LayerList
from stagewise.model.parameter_index import ParameterIndex, TensorRef, describe_uses
from stagewise.model.stage import PipelineStage
from stagewise.plan.profile import LayerBytes, LayerCost, LayerTimes, Profile
from stagewise.profiling.benchmark import LayerBenchmark, backward_call_seconds, detached, untouched
from stagewise.profiling.meters import Calibration
from stagewise.profiling.signatures import signature
from stagewise.runtime.runner import Runner
from stagewise.utils.tree import Flat, flatten, map_tensors


class Example(NamedTuple):
    inputs: Any
    labels: Any
    labels_travel: bool

    @classmethod
    def of(cls, definition: ModelDefinition, item: Any, labels_travel: bool) -> "Example":
        try:
            return cls(*definition.parse_batch(_padded(item)), labels_travel)
        except TypeError as error:
            raise ConfigError(f"The example cannot be used: {error}.") from None


def _padded(item: Any) -> Any:
    """With padding in a language model's mask. Without any, attention takes a leaner path than later data will."""
    if isinstance(item, tuple | list) and item and isinstance(item[0], Mapping):
        return [_padded(item[0]), *item[1:]]
    mask = item.get("attention_mask") if isinstance(item, Mapping) and "input_ids" in item else None
    if not isinstance(mask, torch.Tensor) or mask.dim() != 2 or mask.shape[1] < 2 or not (mask == 1).all():
        return item
    padded, mask = copy.copy(item), mask.clone()
    mask[-1:, -1] = 0
    padded["attention_mask"] = mask
    return padded


class LossDoesNotFit(ConfigError):
    """The device ran out of memory in the last layer or the loss. Raised on every rank."""


class _Visit(NamedTuple):
    layer: int
    kind: str
    message: int | None  # None if the output cannot cross
    gradient_message: int


class Profiler:
    def __init__(
        self,
        definition: ModelDefinition,
        stage: PipelineStage | None,
        options: StepOptions,
        recomputing: bool,
        calibration: Calibration | None = None,
    ) -> None:
        self._definition, self._stage, self._options, self._recomputing = definition, stage, options, recomputing
        self._p2p = P2P(definition.grid)
        self._grid, self._comm = definition.grid, definition.grid.comm
        self._runner = Runner(definition)
        # A layer may hold a collective, so ranks with the same layers must run them equally often.
        self._is_lockstep = self._comm.size > self._grid.pipe_parallel_size
        self._count = len(self._definition.layer_names)
        self._visits: list[_Visit] = []
        self._kinds: set[str] = set()
        self._cached = 0
        self._costs: dict[str, LayerCost] = {}
        self._calibration = calibration or Calibration(self._comm.device)

    @property
    def _placed(self) -> PipelineStage:
        if self._stage is None:
            raise PipelineError("The layers are not placed yet.")
        return self._stage

    def run(self, example: Example | None) -> tuple[Profile, ParameterIndex]:
        """Called by all ranks. The profile lacks the machines' part. Placed stages need only theirs of the example."""
        problem = None
        try:
            with self._definition.rng.fork_rng(), torch.enable_grad():
                if self._definition.layer_list is not None and self._stage is None and example is not None:
                    parameter_index = self._walk_alone(self._definition.layer_list, example)
                else:
                    parameter_index = self._present_catalog()
                    self._walk_in_turn(example)
        except LossDoesNotFit as error:
            problem = str(error)
        if problem := next(filter(None, self._comm.all_gather_json(problem)), None):
            gc.collect()  # the traceback held the layer's tensors
            raise self._comm.mark_collective(LossDoesNotFit(problem))
        costs = _with_weights(self._pooled(), parameter_index)
        profile = Profile(
            layers=tuple(costs[: self._count]),
            loss=costs[self._count] if costs[self._count :] else None,
            shared=tuple(parameter_index.shared_weights()),
            cached_bytes=2
            * max(self._comm.all_gather_json(self._cached)),  # the next is made while a pass holds the last
            call_seconds=backward_call_seconds(self._comm.device, self._calibration),
        )
        return profile, parameter_index

    def _present_catalog(self) -> ParameterIndex:
        """With the parameters that train now, which the script may have changed since they were placed."""
        parameter_index = self._placed.parameter_index
        held = (pair for pair in enumerate(parameter_index.parameters) if self._grid.stage_id in pair[1].stages)
        own = [place for place, entry in held if self._placed.tensor(entry).requires_grad]
        trained = {place for places in self._comm.all_gather_json(own) for place in places}
        entries = enumerate((*parameter_index.parameters, *parameter_index.buffers))
        return ParameterIndex([use._replace(trains=place in trained) for place, entry in entries for use in entry.uses])

    def _walk_alone(self, layer_list: LayerList, example: Example) -> ParameterIndex:
        """Before placement: every rank takes the example through all layers, and they share out the measuring."""
        device, teams = self._comm.device, math.ceil(self._grid.pipe_parallel_size / 2)
        value, labels = detached(_to(device, example.inputs)), _to(device, example.labels)
        carried_labels = example.labels if example.labels_travel else None
        uses: list[TensorRef] = []
        twins: dict[str, tuple[Flat, _Visit, list[TensorRef]]] = {}
        for index in range(self._count + (layer_list.loss_fn is not None)):
            arguments = self._arguments(index, value, labels)
            described = layer_list.recipe(index) if index < self._count else None
            recipe = None if described is None else signature(described, arguments)
            if recipe in twins:  # not even built
                value, visit, own = twins[recipe]
                self._visits.append(visit._replace(layer=index))
                uses += [use._replace(layer=index, marks=[f"{index} {use.marks[0]}"]) for use in own]
                continue
            layer = layer_list.build([index])[0] if index < self._count else layer_list.loss()
            if layer is None:
                break
            layer, own = self._as_placed(layer, layer_list)
            uses += own
            with layer_list.lent(layer, device):
                value, kind = self._visit(layer, arguments, carried_labels)
                if kind and (len(self._kinds) - self._grid.stage_id) % teams == 0:
                    self._measure(layer, arguments, kind)
            if recipe:
                twins[recipe] = value, self._visits[-1], own
        return ParameterIndex(uses)

    def _as_placed(self, layer: Layer, layer_list: LayerList) -> tuple[Layer, list[TensorRef]]:
        """The layer in the form in which it will run, and its tensors."""
        shards, placed = self._grid.slice_parallel_size, self._definition.sharder.sharded_copy(layer)
        cast_layer(placed, self._definition.precision)
        original, own = (describe_uses([each], layer_list, layer.index, shards) for each in (layer, placed))
        marks = {use.name: use.marks for use in original}
        return placed, [use._replace(marks=marks[use.name]) for use in own]

    def _walk_in_turn(self, example: Example | None) -> None:
        """After placement: the example goes down the pipeline, and then all stages measure at once."""
        p2p, stage_of = self._p2p, self._placed.layout.stage_of
        sources = [
            stage_of[chunk - 1] for chunk in self._placed.chunks if chunk and stage_of[chunk - 1] != self._grid.stage_id
        ]
        p2p.expect({stage: sources.count(stage) for stage in sources})
        try:
            pending = self._visit_chunks(example)
        except LossDoesNotFit:
            p2p.finish()
            raise
        p2p.finish()
        while pending:
            self._measure(*pending.pop(0))

    def _visit_chunks(self, example: Example | None) -> list[tuple[Layer, Flat, str]]:
        """Return one layer of each kind, with its arguments."""
        p2p, device = self._p2p, self._comm.device
        layout, stage_of = self._placed.layout, self._placed.layout.stage_of
        pending = []
        for chunk, part in self._placed.chunks.items():
            if chunk == 0 and example is not None:
                value, labels = detached(_to(device, example.inputs)), example.labels if example.labels_travel else None
            else:
                if stage_of[chunk - 1] != self._grid.stage_id:
                    p2p.receive(chunk, stage_of[chunk - 1])
                flat, metadata = p2p.take(chunk)
                carried, labels = flat.build(
                    list(map(torch.Tensor.requires_grad_, flat.tensors, metadata.requires_grad))
                )
                value = detached(carried)
            is_last = chunk == layout.chunks - 1
            if is_last:
                labels = _to(device, example.labels if example and not example.labels_travel else labels)
            for layer in (*part.layers, *([self._placed.loss] if is_last and self._placed.loss else [])):
                arguments = self._arguments(layer.index, value, labels)
                value, kind = self._visit(layer, arguments, labels)
                pending += [(layer, arguments, kind)] if kind else []
            if not is_last:
                with self._naming(part.layers[-1]):
                    p2p.put(chunk + 1, flatten((value.build(), labels), to_send=True))
                if stage_of[chunk + 1] != self._grid.stage_id:
                    p2p.send(chunk + 1, stage_of[chunk + 1])
        return pending

    def _arguments(self, index: int, value: Flat, labels: Any) -> Flat:
        return flatten(((value.build(),) if index < self._count else (value.build(), labels), {}))

    def _visit(self, layer: Layer, arguments: Flat, labels: Any) -> tuple[Flat, str | None]:
        """The layer's output, and its kind if that is new."""
        kind = signature(layer.function, arguments)
        is_new, trials = (
            kind not in self._kinds,
            LayerBenchmark(self._runner, layer, arguments, self._options, self._is_lockstep),
        )
        with self._naming(layer), untouched(layer):
            # On a GPU, a first call also allocates cuBLAS's workspace, which the budget leaves out.
            if is_new and self._comm.device.type == "cpu":
                output, cached = trials.first_output()
                self._cached += cached
            else:
                output = trials.output()
        gradients = flatten([tensor.detach() for tensor in output.tensors if tensor.requires_grad])
        try:
            sizes = (
                self._p2p.payload_bytes(flatten((output.build(), labels), to_send=True)),
                self._p2p.payload_bytes(gradients),
            )
            self._visits.append(_Visit(layer.index, kind, *sizes))
        except CannotSend:
            self._visits.append(_Visit(layer.index, kind, None, 0))
        self._kinds.add(kind)
        return output, kind if is_new else None

    def _measure(self, layer: Layer, arguments: Flat, kind: str) -> None:
        with self._naming(layer), untouched(layer):
            self._costs[kind] = LayerBenchmark(
                self._runner, layer, arguments, self._options, self._is_lockstep
            ).measure(self._recomputing, self._calibration)

    @contextlib.contextmanager
    def _naming(self, layer: Layer) -> Iterator[None]:
        self._runner.forget_layers()  # or it would keep each one that is built for a moment
        self._comm.begin(f"the profiling of {layer.title}")
        try:
            yield
        except torch.OutOfMemoryError as error:
            text = (
                f"{self._comm.names[self._comm.rank]}: {layer.title} does not fit the device with the example "
                f"micro-batch, so no plan can. Use a smaller micro-batch, or more stages. {error}"
            )
            # No other rank waits for the end of the model, unless it shares a collective with it.
            can_go_on = layer.index >= self._count - 1 and self._definition.loss_slices()[1:]
            raise (LossDoesNotFit if can_go_on and self._grid.slice_parallel_size == 1 else OutOfMemory)(text) from None
        except Exception as error:
            name = self._comm.names[self._comm.rank]
            raise PipelineError(
                f"{name}: {layer.title} failed on the example micro-batch: {type(error).__name__}: {error}"
            ) from error

    def _pooled(self) -> list[LayerCost]:
        """All ranks' findings: the mean of their times, and the largest of their sizes."""
        reports = self._comm.all_gather_json([self._visits, self._costs])
        paces = self._comm.all_gather_json(
            statistics.median(self._calibration.samples) if self._calibration.samples else None
        )
        unit = statistics.fmean(calibration for calibration in paces if calibration is not None)
        by_kind: dict[str, list[Any]] = {}
        by_layer: dict[int, list[_Visit]] = {}
        for visits, costs in reports:
            for kind, cost in costs.items():
                by_kind.setdefault(kind, []).append(cost)
            for visit in visits:
                by_layer.setdefault(visit[0], []).append(_Visit(*visit))
        pooled = []
        for _, visits in sorted(by_layer.items()):
            found = [cost for kind in sorted({visit.kind for visit in visits}) for cost in by_kind.get(kind, ())]
            times, sizes, _, can_recompute, varies = zip(*found, strict=True)
            largest = LayerBytes(*map(max, zip(*sizes, strict=True)))._replace(
                message=max(visit.message or 0 for visit in visits),
                gradient_message=max(visit.gradient_message for visit in visits),
            )
            can_cut = all(visit.message is not None for visit in visits)
            mean = LayerTimes(*(unit * statistics.fmean(each) for each in zip(*times, strict=True)))
            pooled.append(LayerCost(mean, largest, can_cut, all(can_recompute), any(varies)))
        return pooled


def _with_weights(costs: Sequence[LayerCost], parameter_index: ParameterIndex) -> list[LayerCost]:
    sizes = [cost.bytes for cost in costs]
    for entry in (*parameter_index.parameters, *parameter_index.buffers):
        own = sizes[entry.first.layer]
        sizes[entry.first.layer] = own._replace(
            weights=own.weights + entry.bytes,
            trainable=own.trainable + entry.gradient_bytes,
            largest_trainable=max(own.largest_trainable, entry.gradient_bytes),
        )
    return [cost._replace(bytes=own) for cost, own in zip(costs, sizes, strict=True)]


def _to(device: torch.device, value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), value)
