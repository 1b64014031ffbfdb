"""What has been measured of the model, the links and the optimizer. Measuring does not change the model."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from stagewise.config import Settings
from stagewise.distributed.p2p import HEADER_BYTES, P2P
from stagewise.engine.shapes import KnownShapes, shapes_of
from stagewise.errors import ConfigError, PipelineError
from stagewise.model.chunk import StepOptions
from stagewise.model.definition import ModelDefinition
from stagewise.model.parameter_index import ParameterIndex
from stagewise.model.stage import PipelineStage
from stagewise.optim.optimizers import build_optimizer
from stagewise.plan.profile import OptimizerCost, Profile
from stagewise.profiling.machines import measure_host_link, measure_links, measure_optimizer
from stagewise.profiling.meters import Calibration
from stagewise.profiling.profiler import Example, LossDoesNotFit, Profiler
from stagewise.utils import torch_private
from stagewise.utils.text import format_bytes
from stagewise.utils.tree import flatten

_HOST_STEP_FACTOR = 2


class Measurements:
    """All ranks make every call. The work is done when a profile is asked for, and only once."""

    def __init__(
        self, definition: ModelDefinition, settings: Settings, recomputing: bool, offloads: Collection[str] = ()
    ) -> None:
        self._offloads = offloads
        self.shapes = KnownShapes()  # of the micro-batches that the profile covers
        self.count = 0  # of the times that the layers were measured
        self.slices = 1  # of the loss, in the profile
        self.latest: Profile | None = None
        self.parameter_index = ParameterIndex([])
        self._definition, self._settings, self._recomputing = definition, settings, recomputing
        self._grid, self._comm = definition.grid, definition.grid.comm
        self.scales: tuple[float, ...] = ()  # see `Profile.scales`
        self._examples: list[Example | None] = []  # kept only while the loss may be sliced finer
        self._measured = 0  # of these
        self._make_optimizer: Callable[[list[Any]], Any] | None = None
        self._machine: dict[str, Any] = {}  # the profile's fields for the optimizer and the host

    @property
    def has_example(self) -> bool:
        return self._measured < len(self._examples) or self.latest is not None

    def add_example(self, example: Example | None, is_typical: bool = False) -> None:
        """The profile has the largest sizes of all examples, and the times of the latest. Pass None for no data."""
        if example is not None and self._settings.pipeline.memory_budget is not None and not is_typical:
            example = example._replace(inputs=self._definition.worst_case(example.inputs))
        if self._measured == len(self._examples) and not self.scales:
            self._examples, self._measured = [], 0
        self._examples.append(example)

    def set_optimizer(self, optimizer: Any) -> None:
        """None means the config's. Only its class and settings are kept, so that a replaced one can be freed."""
        if optimizer is not None:
            settings = {key: value for key, value in next(iter(optimizer.param_groups), {}).items() if key != "params"}
            self._make_optimizer = functools.partial(_construct, type(optimizer), settings)
        elif self._settings.optimizer is not None:
            self._make_optimizer = functools.partial(build_optimizer, self._settings.optimizer)
        self._machine = {}

    def clear(self) -> None:
        self.latest, self.shapes, self._examples, self._measured = None, KnownShapes(), [], 0

    def profile(self, stage: PipelineStage | None, budgets: Sequence[int], slices: int) -> Profile:
        """Raises `LossDoesNotFit`, without running the loss, if it is known to need more than any stage has."""
        limit = max(budgets)
        due = self._examples[self._measured * (slices == self.slices) :]
        if due and slices != self._definition.loss_slices()[-1]:
            needed = max(self._definition.least_loss_bytes(each.inputs, slices) if each else 0 for each in due)
            if max(self._comm.all_gather_json(needed)) > limit:
                raise LossDoesNotFit(f"The loss in {slices} slices needs more than {format_bytes(limit)}.")
        for number, example in enumerate(due, len(self._examples) - len(due) + 1):
            self.latest, self._measured = self._measure_layers(stage, slices, example, number), number
        if not self._definition.loss_slices()[1:]:
            self._examples, self._measured = [], 0
        if self.latest is None:
            raise PipelineError("The layers cannot be profiled without an example.")
        self._machine = self._machine or self._measure_machine(min(budgets))
        return dataclasses.replace(self.latest, shapes=tuple(self.shapes.known), scales=self.scales, **self._machine)

    def _measure_layers(
        self, stage: PipelineStage | None, slices: int, example: Example | None, number: int
    ) -> Profile:
        grid, comm, is_host = self._grid, self._comm, self._comm.device.type == "cpu"
        with comm.propagate_errors("profiling"):
            if is_host and torch_private.is_profiling():
                raise ConfigError(
                    "The layers cannot be measured under torch's profiler. Start it after the first step."
                )
        earlier = self.latest if slices == self.slices else None
        calibration = Calibration(comm.device)
        if number < len(self._examples):  # a later example gives the times
            calibration.rounds = 1, 1
        options, offloading = StepOptions(slices), bool({"activations", "weights"} & {*self._offloads})
        profiler = Profiler(self._definition, stage, options, self._recomputing, calibration, earlier, offloading)
        found, self.parameter_index = profiler.run(example)
        if slices != self.slices:
            self.latest, self.shapes = None, KnownShapes()
        before, largest = self.latest, max(layer.bytes.message for layer in found.layers)
        parts = example[:2] if example and is_host else ()  # the fetcher copies each separately
        size = sum(tensor.nbytes for part in parts for tensor in flatten(part).tensors)
        found = dataclasses.replace(
            found,
            links=before.links if before else measure_links(grid, P2P(grid), largest),
            batch_bytes=max(comm.all_gather_json(size)),
            header_bytes=HEADER_BYTES * is_host,
            bucket_bytes=self._settings.reduce_bucket_bytes * (grid.data_parallel_size > 1),
        )
        if example is not None:
            self.shapes.known.append(shapes_of(flatten(example.inputs), example.labels))
        self.count, self.slices = self.count + 1, slices
        return found.covering(before) if before else found

    def _measure_machine(self, budget: int) -> dict[str, Any]:
        device = self._comm.device
        found: dict[str, Any] = {"optimizer": self._measure_optimizer(device, budget)}
        found["host_optimizer"] = found["optimizer"]._replace(master_bucket=0)
        if self._offloads:
            found["host_seconds_per_byte"] = max(self._comm.all_gather_json(measure_host_link(device, budget // 8)))
        if "optimizer" in self._offloads:
            on_host = self._measure_optimizer(torch.device("cpu"), budget)
            # The search for writes to the weights reads them on the host too.
            found["host_optimizer"] = on_host._replace(seconds=_HOST_STEP_FACTOR * on_host.seconds)
        return found

    def _measure_optimizer(self, device: torch.device, budget: int) -> OptimizerCost:
        if (make := self._make_optimizer) is None:
            return OptimizerCost(0.0, 0.0, 0.0, 0.0)
        sharers = self._grid.data_parallel_size if self._settings.zero_stage else 1
        trainable = sum(entry.gradient_bytes for entry in self.parameter_index.parameters)
        stepped = min(trainable / self._grid.pipe_parallel_size / sharers, budget / 4)
        with self._definition.rng.fork_rng():
            cost = measure_optimizer(make, device, stepped, is_offloaded=device != self._comm.device)
        cost = OptimizerCost(*map(max, zip(*self._comm.all_gather_json(cost), strict=True)))
        masters = self._settings.precision.weights is not None
        bucket = self._settings.reduce_bucket_bytes * (masters and device.type != "cpu")
        return cost._replace(state=cost.state + masters, sharers=sharers, master_bucket=bucket)


def _construct(kind: type, settings: dict[str, Any], parameters: list[Any]) -> Any:
    accepted = inspect.signature(kind).parameters
    return kind(parameters, **{key: value for key, value in settings.items() if key in accepted})
