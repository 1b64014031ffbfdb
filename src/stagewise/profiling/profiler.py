"""Profile a whole model on one example. A rank holds only its own layers or, before placement, one layer at a time.

The profiler runs the model's chunks with a context of its own, which records each layer's call. So it does not need
to know how the layers connect. Layers with the same signature are benchmarked only once.
"""

import contextlib
import copy
import functools
import gc
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from stagewise.distributed.p2p import P2P
from stagewise.distributed.serialization import CannotSend
from stagewise.errors import ConfigError, OutOfMemory, PipelineError
from stagewise.model.casting import cast_layer
from stagewise.model.chunk import Layer, Segment, StepOptions
from stagewise.model.definition import ModelDefinition
from stagewise.model.layer_list import LayerList
from stagewise.model.parameter_index import ParameterIndex, TensorRef, describe_uses
from stagewise.model.stage import PipelineStage
from stagewise.plan.actions import Method
from stagewise.plan.profile import LayerBytes, LayerCost, LayerTimes, Profile, RecomputeCost
from stagewise.profiling.benchmark import LayerBenchmark, as_inputs, backward_call_seconds, detached
from stagewise.profiling.isolation import preserve_layer
from stagewise.profiling.meters import Calibration
from stagewise.profiling.selection import Keep
from stagewise.profiling.signatures import signature
from stagewise.profiling.speeds import scaled, stage_speeds
from stagewise.runtime.boundary import GraphInputs
from stagewise.runtime.offloading.link import HostLink
from stagewise.runtime.offloading.weights import HostWeights
from stagewise.runtime.runner import Runner
from stagewise.utils.tree import Flat, flatten, map_tensors

_TIMED_BY_ALL = 3  # the first signatures, by which the stages' speeds are compared
_GPU_BLOCK_BYTES = 512  # to which the allocator rounds


class Example(NamedTuple):
    """One micro-batch to profile. With `labels_travel`, its labels are sent through the pipeline with it."""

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
    """Add padding to a language model's mask. Without any, attention uses less memory than it will on later data."""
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


class _LayerCall(NamedTuple):
    layer: int
    signature: str
    message: int | None  # bytes; None if the output cannot be sent to another stage
    gradient_message: int


@dataclass
class _ProfilingContext:
    """The `Context` that chunks get from the profiler. `record` runs one layer and returns its detached output."""

    options: StepOptions
    sent_labels: Any  # on the device from which they would be sent
    device: torch.device
    record: Callable[[Layer, Flat, Any], Flat]

    @property
    def labels(self) -> Any:
        return _to(self.device, self.sent_labels)

    def run(self, layers: Sequence[Layer], *args: Any, **kwargs: Any) -> Any:
        for layer in layers:
            output = self.record(layer, detached((args, kwargs)), self.sent_labels)
            args, kwargs = (output.build(),), {}
        return as_inputs(output, torch.Tensor.detach, GraphInputs())[0]


class Profiler:
    """Profiles a model once. `stage` is None before placement. With `recomputing`, it also times checkpointing."""

    def __init__(
        self,
        definition: ModelDefinition,
        stage: PipelineStage | None,
        options: StepOptions,
        recomputing: bool,
        calibration: Calibration | None = None,
        earlier: Profile | None = None,
        offloading: bool = False,
    ) -> None:
        """`earlier` is a profile that this one will be combined with. `offloading` measures what that would free."""
        self._earlier, self._offloading = earlier, offloading
        self._host_weights: HostWeights | None = None
        if stage is not None and "weights" in stage.offloaded:
            self._host_weights = HostWeights(stage, HostLink(definition.grid.comm.device))
        self._definition, self._stage, self._options, self._recomputing = definition, stage, options, recomputing
        self._grid, self._comm = definition.grid, definition.grid.comm
        self._p2p, self._runner = P2P(definition.grid), Runner(definition)
        # A layer may contain a collective, so ranks with the same layers must run them equally often.
        self._is_lockstep = self._comm.size > self._grid.pipe_parallel_size
        self._count, self._cached_bytes = len(definition.layer_names), 0
        self._calls: list[_LayerCall] = []
        self._signatures: set[str] = set()
        self._pending: list[tuple[Layer, Flat, str]] = []  # calls with a new signature, not benchmarked yet
        self._costs: dict[str, LayerCost] = {}  # by signature
        self._calibration = calibration or Calibration(self._comm.device)

    def run(self, example: Example | None) -> tuple[Profile, ParameterIndex]:
        """Profile the layers, but not the links or the optimizer. All ranks must call this.

        After placement, a stage needs only the parts of the example that it reads in training.
        """
        problem, layer_list = None, self._definition.layer_list
        try:
            with self._definition.rng.fork_rng(), torch.enable_grad(), self._definition.trial():
                if self._stage is not None:
                    parameter_index = self._current_index(self._stage)
                    with self._host_weights.running() if self._host_weights else contextlib.nullcontext():
                        self._run_stage(self._stage, example)
                elif layer_list is not None and example is not None:
                    parameter_index = self._run_unplaced(layer_list, example)
                else:
                    raise PipelineError("The layers are not placed yet, so profiling needs an example on every rank.")
        except LossDoesNotFit as error:
            problem = str(error)
            self._pending.clear()
        if problem := next(filter(None, self._comm.all_gather_json(problem)), None):
            gc.collect()  # the traceback held the layer's tensors
            raise self._comm.mark_collective(LossDoesNotFit(problem))
        costs, speeds = self._gather_costs()
        costs = _with_weights(costs, parameter_index, self._allocated)
        profile = Profile(
            layers=tuple(costs[: self._count]),
            loss=costs[self._count] if costs[self._count :] else None,
            speeds=speeds,
            shared=tuple(parameter_index.shared_weights()),
            # Doubled, because a layer builds its next cached tensor while a pass still holds the previous one.
            cached_bytes=2 * max(self._comm.all_gather_json(self._cached_bytes)),
            call_seconds=backward_call_seconds(self._comm.device, self._calibration),
        )
        return profile, parameter_index

    def _allocated(self, size: int) -> int:
        return size if self._comm.device.type == "cpu" else -(-size // _GPU_BLOCK_BYTES) * _GPU_BLOCK_BYTES

    def _current_index(self, stage: PipelineStage) -> ParameterIndex:
        """Return the stage's index with the current `requires_grad` flags, which may have changed since placement."""
        index = stage.parameter_index
        held = (pair for pair in enumerate(index.parameters) if stage.id in pair[1].stages)
        own = [place for place, entry in held if stage.tensor(entry).requires_grad]
        trained = {place for places in self._comm.all_gather_json(own) for place in places}
        entries = enumerate((*index.parameters, *index.buffers))
        return ParameterIndex([use._replace(trains=place in trained) for place, entry in entries for use in entry.uses])

    def _run_unplaced(self, layer_list: LayerList, example: Example) -> ParameterIndex:
        """Every rank runs the example through chunks of one layer each, and the stages divide the benchmarks."""
        device, groups = self._comm.device, math.ceil(self._grid.pipe_parallel_size / 2)
        value, labels = detached(_to(device, example.inputs)), _to(device, example.labels)
        sent_labels = example.labels if example.labels_travel else None
        context = _ProfilingContext(self._options, sent_labels, device, self._record)
        uses: list[TensorRef] = []
        seen: dict[str, tuple[Flat, _LayerCall, list[TensorRef]]] = {}
        for index in range(self._count + (layer_list.loss_fn is not None)):
            recipe = layer_list.spec_of(index) if index < self._count else None
            key = None if recipe is None else signature(recipe, value)
            if key in seen:  # an equal spec with an equal input is not even built
                value, call, own = seen[key]
                self._calls.append(call._replace(layer=index))
                uses += [use._replace(layer=index, marks=[f"{index} {use.marks[0]}"]) for use in own]
                continue
            layer = layer_list.build([index])[0] if index < self._count else layer_list.loss()
            if layer is None:
                break
            layer, own = self._as_placed(layer, layer_list)
            uses += own
            with layer_list.on_device(layer, device):
                if index < self._count:
                    value = detached(self._definition.build_chunk([layer], wrapped=False)(value.build(), context))
                else:
                    context.run([layer], value.build(), labels)
                if len(self._signatures) > _TIMED_BY_ALL and (len(self._signatures) - self._grid.stage_id) % groups:
                    self._pending.clear()
                self._benchmark_pending()
            if key:
                seen[key] = value, self._calls[-1], own
        return ParameterIndex(uses)

    def _as_placed(self, layer: Layer, layer_list: LayerList) -> tuple[Layer, list[TensorRef]]:
        """Return the layer sharded and cast as it will be in training, and its tensors."""
        shards = self._grid.slice_parallel_size
        marks = {use.name: use.marks for use in describe_uses([layer], layer_list, layer.index, shards)}
        placed = self._definition.sharder.sharded_copy(layer)
        cast_layer(placed, self._definition.precision)
        own = describe_uses([placed], layer_list, layer.index, shards)
        return placed, [use._replace(marks=marks[use.name]) for use in own]

    def _run_stage(self, stage: PipelineStage, example: Example | None) -> None:
        """Send the example through the pipeline. Then all stages benchmark their layers in parallel."""
        stage_of = stage.layout.stage_of
        sources = [stage_of[chunk - 1] for chunk in stage.chunks if chunk and stage_of[chunk - 1] != stage.id]
        self._p2p.expect({source: sources.count(source) for source in sources})
        try:
            for chunk in stage.chunks:
                self._forward(stage, chunk, example)
        except LossDoesNotFit:
            self._p2p.finish()
            raise
        self._p2p.finish()
        self._benchmark_pending()

    def _forward(self, stage: PipelineStage, chunk: int, example: Example | None) -> None:
        """Receive a chunk's input, run the chunk, and send its output on or compute the loss."""
        p2p, device, stage_of = self._p2p, self._comm.device, stage.layout.stage_of
        if chunk == 0 and example is not None:
            inputs, labels = _to(device, example.inputs), example.labels if example.labels_travel else None
        else:
            if stage_of[chunk - 1] != stage.id:
                p2p.receive(chunk, stage_of[chunk - 1])
            flat, metadata = p2p.take(chunk)
            inputs, labels = flat.build(list(map(torch.Tensor.requires_grad_, flat.tensors, metadata.requires_grad)))
        if is_last := chunk == stage.layout.chunks - 1:
            labels = _to(device, example.labels if example and not example.labels_travel else labels)
        context = _ProfilingContext(self._options, labels, device, self._record)
        layers = self._definition.build_chunk(stage.chunks[chunk].layers, wrapped=False)
        output = detached(layers(detached(inputs).build(), context)).build()
        if not is_last:
            with self._reporting_errors(stage.chunks[chunk].layers[-1]):
                p2p.put(chunk + 1, flatten((output, labels), to_send=True))
            if stage_of[chunk + 1] != stage.id:
                p2p.send(chunk + 1, stage_of[chunk + 1])
        elif stage.loss:
            context.run([stage.loss], output, labels)

    def _record(self, layer: Layer, arguments: Flat, labels: Any) -> Flat:
        """Run a layer once, record its message sizes, and queue it for a benchmark if its signature is new."""
        key = "" if isinstance(layer, Segment) else signature(layer.function, arguments)
        benchmark = LayerBenchmark(self._runner, layer, arguments, self._options, self._is_lockstep)
        with self._isolated(layer):
            # On a GPU, a first call also allocates cuBLAS's workspace, which the budget leaves out.
            is_metered = key not in self._signatures and self._comm.device.type == "cpu"
            output, cached = benchmark.first_output() if is_metered else (benchmark.output(), 0)
        if isinstance(layer, Segment):  # only a run shows which of its code the example reaches
            key = signature((layer.describe(), list(layer.parameters())), Flat(None, arguments.tensors, []))
        self._cached_bytes += cached * (key not in self._signatures)
        gradients = flatten([tensor.detach() for tensor in output.tensors if tensor.requires_grad])
        try:
            sizes = map(self._p2p.payload_bytes, (flatten((output.build(), labels), to_send=True), gradients))
            self._calls.append(_LayerCall(layer.index, key, *map(self._allocated, sizes)))
        except CannotSend:
            self._calls.append(_LayerCall(layer.index, key, None, 0))
        if key not in self._signatures:
            self._signatures.add(key)
            self._pending.append((layer, arguments, key))
        return output

    def _benchmark_pending(self) -> None:
        while self._pending:
            layer, arguments, key = self._pending.pop(0)
            benchmark = LayerBenchmark(self._runner, layer, arguments, self._options, self._is_lockstep)
            with self._isolated(layer):
                known = self._known(layer)
                self._costs[key] = benchmark.measure(self._recomputing, self._calibration, known, self._offloading)

    @contextlib.contextmanager
    def _isolated(self, layer: Layer) -> Iterator[None]:
        fetched = self._host_weights.holding(layer) if self._host_weights else contextlib.nullcontext()
        with self._reporting_errors(layer), fetched, preserve_layer(layer):
            yield

    def _known(self, layer: Layer) -> list[Keep] | None:
        if layer.index >= self._count:
            return []  # the loss is never recomputed
        costs = None if self._earlier is None else self._earlier.layers[layer.index].recompute
        return None if costs is None else [cost.keep for method, cost in costs if method is Method.CHEAP]

    @contextlib.contextmanager
    def _reporting_errors(self, layer: Layer) -> Iterator[None]:
        self._runner.forget_layers()  # its cache would keep temporarily built layers alive
        self._comm.begin(f"the profiling of {layer.title}")
        subject = f"{self._comm.names[self._comm.rank]}: {layer.title}"
        try:
            yield
        except torch.OutOfMemoryError as error:
            text = (
                f"{subject} does not fit the device with the example micro-batch, so no plan can fit. Use a smaller "
                f"micro-batch, or more stages. {error}"
            )
            # No other rank waits for the last layer or the loss, unless it shares a collective with them.
            can_retry = layer.index >= self._count - 1 and self._definition.loss_slices()[1:]
            raise (LossDoesNotFit if can_retry and self._grid.slice_parallel_size == 1 else OutOfMemory)(text) from None
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise PipelineError(f"{subject} failed on the example micro-batch: {cause}") from error

    def _gather_costs(self) -> tuple[list[LayerCost], tuple[float, ...]]:
        """Combine all ranks' results for each layer, as on a device of the mean speed. Also return the speeds."""
        reports, samples = self._comm.all_gather_json([self._calls, self._costs]), self._calibration.samples
        units = self._comm.all_gather_json(statistics.median(samples) if samples else None)
        unit = statistics.fmean(each for each in units if each is not None)
        by_layer: dict[int, list[_LayerCall]] = {}
        for call in (_LayerCall(*call) for calls, _ in reports for call in calls):
            by_layer.setdefault(call.layer, []).append(call)
        device, stages = self._comm.device, self._grid.rank_groups("data", "model")
        models = self._comm.all_gather_json(torch.cuda.get_device_name(device) if device.type == "cuda" else "")
        seconds = [{key: unit * sum(cost[0][:2]) for key, cost in costs.items()} for _, costs in reports]
        uses = Counter(calls[0].signature for calls in by_layer.values())
        speeds = stage_speeds(seconds, uses, stages, is_mixed=len(set(models)) > 1)
        by_rank = [costs for _, costs in reports]
        for speed, ranks in zip(speeds, stages, strict=False):
            for rank in ranks:
                by_rank[rank] = {key: scaled(cost, speed) for key, cost in by_rank[rank].items()}
        return [_combine(calls, by_rank, unit) for _, calls in sorted(by_layer.items())], speeds


def _combine(calls: list[_LayerCall], costs_by_rank: list[dict[str, Any]], unit: float) -> LayerCost:
    """Return one layer's cost: the mean of the ranks' times, converted to seconds, and the largest of their sizes."""
    keys = sorted({call.signature for call in calls})
    found = [costs[key] for key in keys for costs in costs_by_rank if key in costs]
    times, sizes, recompute, _, can_recompute, varies, is_segment = zip(*found, strict=True)
    mean = LayerTimes(*(unit * statistics.fmean(each) for each in zip(*times, strict=True)))
    message, gradient = max(call.message or 0 for call in calls), max(call.gradient_message for call in calls)
    largest = LayerBytes(*map(max, zip(*sizes, strict=True)))._replace(message=message, gradient_message=gradient)
    options: dict[tuple[Method, Keep], list[RecomputeCost]] = {}
    for method, (*numbers, keep) in itertools.chain(*recompute):
        options.setdefault((Method(method), tuple(keep)), []).append(RecomputeCost._make((*numbers, tuple(keep))))
    costs = []
    for (method, _), same in options.items():
        if len(same) == len(found):
            forward, replay = (unit * statistics.fmean(each) for each in zip(*(cost[:2] for cost in same), strict=True))
            largest_cost = functools.reduce(RecomputeCost.covering, same)
            costs.append((method, largest_cost._replace(forward=forward, replay=replay)))
    can_send = all(call.message is not None for call in calls)
    return LayerCost(mean, largest, tuple(costs), can_send, all(can_recompute), any(varies), is_segment[0])


def _with_weights(
    costs: Sequence[LayerCost], parameter_index: ParameterIndex, allocated: Callable[[int], int]
) -> list[LayerCost]:
    sizes = [cost.bytes for cost in costs]
    for entry in (*parameter_index.parameters, *parameter_index.buffers):
        own = sizes[entry.first.layer]
        size, gradient = allocated(entry.bytes), allocated(entry.gradient_bytes)
        movable = size * entry.first.can_offload
        sizes[entry.first.layer] = own._replace(
            weights=own.weights + size + entry.first.scale_bytes,
            frozen_weights=own.frozen_weights + movable * (not entry.first.trains),
            trained_weights=own.trained_weights + movable * entry.first.trains,
            trainable=own.trainable + gradient,
            largest_trainable=max(own.largest_trainable, gradient),
        )
    return [cost._replace(bytes=own) for cost, own in zip(costs, sizes, strict=True)]


def _to(device: torch.device, value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), value)
