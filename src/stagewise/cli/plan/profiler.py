"""Profile the model for `stagewise plan`, in a single process."""

import contextlib
import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from stagewise.cli.targets import Target, call_target, names_function, token_example
from stagewise.config import Precision
from stagewise.errors import ConfigError, PipelineError
from stagewise.model.chunk import StepOptions
from stagewise.model.module import PipelineModule
from stagewise.plan.costs import Link
from stagewise.plan.profile import OptimizerCost, Profile
from stagewise.profiling.counting import CountedCalibration, Counting
from stagewise.profiling.machines import measure_optimizer
from stagewise.profiling.profiler import Example, Profiler

_MEMORY_BANDWIDTH = 2e12
_LINK_LATENCY = 2e-5
_OPTIMIZER_PASSES = 7  # Adam reads four tensors and writes three
# A model is measured if one layer of each kind takes no more than this.
_MEASURABLE_OPERATIONS, _MEASURABLE_BYTES = 1e11, 2**28


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    model: str
    stages: int
    length: int
    micro_batch: int
    dtype: str | None
    lora: int | None
    method: str | None  # "measure" or "count"
    tflops: float
    link: float  # GB/s


class ModelProfiler:
    def __init__(self, options: PlanOptions) -> None:
        self._options = options
        self._counting: Counting | None = None
        if options.method != "measure":
            self._counting = Counting(1e12 * options.tflops, _MEMORY_BANDWIDTH)
        self._build()
        if options.method is None and self._is_small():
            self._counting = None
            self._build()

    def _is_small(self) -> bool:
        try:
            layers = self.profile(1).layers
        except PipelineError:  # for example, from a layer that checks its values
            return True
        largest = max(layer.bytes.weights + layer.bytes.trainable + layer.bytes.backward_peak for layer in layers)
        operations = self._counting.operations if self._counting else math.inf
        return largest <= _MEASURABLE_BYTES and operations <= _MEASURABLE_OPERATIONS

    def _build(self) -> None:
        options, self._profiles = self._options, dict[int, Profile]()
        if names_function(options.model):
            if options.lora:
                raise ConfigError("--lora is for a hub name or a folder. Add the adapters in the function.")
            with self._counting or contextlib.nullcontext():
                target = call_target(options.model)
            self.module, self.dtype = target.pipeline(1, partition_method="auto"), options.dtype
        else:
            target = Target(None)
            self.module, self.dtype = self._language_model()
        self.definition = self.module.pipeline_definition
        if (layers := len(self.definition.layer_names)) < options.stages:
            raise ConfigError(f"The model has {layers} layers, too few for {options.stages} stages.")
        half = getattr(torch, self.dtype) if self.dtype in ("bfloat16", "float16") else None
        self.definition.set_precision(Precision(weights=half))
        item = token_example(options.micro_batch, options.length) if target.example is None else target.example
        self._example = Example.of(self.definition, item, labels_travel=True)

    def _language_model(self) -> tuple[PipelineModule, str]:
        options = self._options
        from stagewise.huggingface.loading import build_empty, default_lora
        from stagewise.huggingface.module import LanguageModel
        from stagewise.huggingface.weights import PretrainedWeights

        model, weights = build_empty(options.model, options.dtype or "auto", {}).train(), PretrainedWeights()
        if options.length > (longest := getattr(model.config, "max_position_embeddings", None) or math.inf):
            raise ConfigError(f"--length is {options.length}, but this model takes at most {longest} tokens.")
        for name, weight in model.named_parameters():
            weights.add(weight, name, functools.partial(_random, weight.shape, weight.dtype))
        dtype = str(model.dtype).removeprefix("torch.")
        if options.lora:
            import peft

            with self._counting or contextlib.nullcontext():
                model = peft.get_peft_model(model, default_lora(options.lora))
        return LanguageModel(model, weights, 1, partition_method="auto"), dtype

    def profile(self, slices: int) -> Profile:
        if slices not in self._profiles:
            calibration = CountedCalibration(self._counting) if self._counting else None
            try:
                with self._counting or contextlib.nullcontext():
                    profiler = Profiler(self.definition, None, StepOptions(slices), True, calibration)
                    found = profiler.run(self._example)[0]
            except PipelineError as error:
                hint = "\nCounting runs the layers on meaningless values. Try --method measure."
                raise PipelineError(f"{error}{hint * bool(self._counting)}") from error
            link, stages = Link(_LINK_LATENCY, 1e-9 / self._options.link), range(self._options.stages)
            links = {(low, high): link for low in stages for high in stages if low < high}
            self._profiles[slices] = dataclasses.replace(found, links=links, optimizer=self._optimizer(found))
        return self._profiles[slices]

    def _optimizer(self, profile: Profile) -> OptimizerCost:
        if self._counting:
            cost = OptimizerCost(2.0, 1.0, 0.0, _OPTIMIZER_PASSES / _MEMORY_BANDWIDTH)  # torch's AdamW on a GPU
        else:
            stepped = sum(layer.bytes.trainable for layer in profile.layers) / self._options.stages
            cost = measure_optimizer(torch.optim.AdamW, self.module.mpu().comm.device, stepped)
        return cost._replace(state=cost.state + (self.definition.precision.weights is not None))

    def method(self) -> str:
        device = self.module.mpu().comm.device
        if self._counting:
            speeds = f"{self._options.tflops:g} TFLOP/s and {_MEMORY_BANDWIDTH / 1e12:g} TB/s of memory bandwidth"
            how = f"Estimated from shapes and operation counts alone, for devices with {speeds}"
        else:
            how = f"Measured on this machine's {'CPU' if device.type == 'cpu' else 'GPU'}, from one block of each kind"
        masters = " and fp32 master weights" * (self.definition.precision.weights is not None)
        return f"{how}. Assumed: links of {self._options.link:g} GB/s, AdamW{masters}."


def _random(shape: torch.Size, dtype: torch.dtype) -> Any:
    return torch.empty(shape, dtype=dtype).normal_(std=0.02)
