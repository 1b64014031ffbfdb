"""Profile the model that `stagewise plan` is asked about, in this one process."""

import contextlib
import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from stagewise.config import Precision
from stagewise.errors import ConfigError, PipelineError
from stagewise.huggingface.entry import require_extra
from stagewise.model.module import PipelineModule
from stagewise.plan.costs import Link
from stagewise.plan.profile import OptimizerCost, Profile
from stagewise.runtime.wire import Wire
from stagewise.tuning.counting import CountedPace, Counting
from stagewise.tuning.machines import measure_optimizer
from stagewise.tuning.profiling import Example, Profiler
from stagewise.views.targets import Target, call_target, names_function, token_example

_MEMORY_BANDWIDTH = 2e12
_LINK_LATENCY = 2e-5
_OPTIMIZER_PASSES = 7  # Adam reads four tensors and writes three
# A model is measured if one layer of each kind takes no more than this.
_MEASURABLE_OPERATIONS, _MEASURABLE_BYTES = 1e11, 2**28


@dataclass(frozen=True, kw_only=True)
class Question:
    model: str
    stages: int
    length: int
    micro_batch: int
    dtype: str | None
    lora: int | None
    method: str | None  # "measure" or "count"
    tflops: float
    link: float  # GB/s


class Subject:
    def __init__(self, question: Question) -> None:
        self._question = question
        self._counting: Counting | None = None
        if question.method != "measure":
            self._counting = Counting(1e12 * question.tflops, _MEMORY_BANDWIDTH)
        self._build()
        if question.method is None and self._is_small():
            self._counting = None
            self._build()

    def _is_small(self) -> bool:
        try:
            layers = self.profile(1).layers
        except PipelineError:  # as from a layer that checks its values
            return True
        largest = max(layer.bytes.weights + layer.bytes.trainable + layer.bytes.backward_peak for layer in layers)
        operations = self._counting.operations if self._counting else math.inf
        return largest <= _MEASURABLE_BYTES and operations <= _MEASURABLE_OPERATIONS

    def _build(self) -> None:
        question, self._profiles = self._question, dict[int, Profile]()
        if names_function(question.model):
            if question.lora:
                raise ConfigError("--lora is for a hub name or a folder. Add the adapters in the function.")
            with self._counting or contextlib.nullcontext():
                target = call_target(question.model)
            self.module, self.dtype = target.pipeline(1, partition_method="auto"), question.dtype
        else:
            target = Target(None)
            self.module, self.dtype = self._language_model()
        if (layers := len(self.module._layer_names)) < question.stages:
            raise ConfigError(f"The model has {layers} layers, too few for {question.stages} stages.")
        half = getattr(torch, self.dtype) if self.dtype in ("bfloat16", "float16") else None
        self.module._set_precision(Precision(weights=half))
        item = token_example(question.micro_batch, question.length) if target.example is None else target.example
        self._example = Example.of(self.module, item, labels_travel=True)

    def _language_model(self) -> tuple[PipelineModule, str]:
        question = self._question
        require_extra("transformers", *["peft"] * bool(question.lora))
        from stagewise.huggingface.loading import StoredWeights, build_hollow, usual_lora
        from stagewise.huggingface.module import LanguageModel

        model, weights = build_hollow(question.model, question.dtype or "auto", {}).train(), StoredWeights()
        if question.length > (longest := getattr(model.config, "max_position_embeddings", None) or math.inf):
            raise ConfigError(f"--length is {question.length}, but this model takes at most {longest} tokens.")
        for name, weight in model.named_parameters():
            weights.add(weight, name, functools.partial(_random, weight.shape, weight.dtype))
        dtype = str(model.dtype).removeprefix("torch.")
        if question.lora:
            import peft

            with self._counting or contextlib.nullcontext():
                model = peft.get_peft_model(model, usual_lora(question.lora))
        return LanguageModel(model, weights, 1, partition_method="auto"), dtype

    def profile(self, slices: int) -> Profile:
        if slices not in self._profiles:
            self.module._slice_loss(slices)
            pace = CountedPace(self._counting) if self._counting else None
            try:
                with self._counting or contextlib.nullcontext():
                    found = Profiler(self.module, Wire(self.module.mpu()), True, pace).run(self._example)[0]
            except PipelineError as error:
                hint = "\nCounting runs the layers on meaningless values. Try --method measure."
                raise PipelineError(f"{error}{hint * bool(self._counting)}") from error
            link, stages = Link(_LINK_LATENCY, 1e-9 / self._question.link), range(self._question.stages)
            links = {(low, high): link for low in stages for high in stages if low < high}
            self._profiles[slices] = dataclasses.replace(found, links=links, optimizer=self._optimizer(found))
        return self._profiles[slices]

    def _optimizer(self, profile: Profile) -> OptimizerCost:
        if self._counting:
            cost = OptimizerCost(2.0, 1.0, 0.0, _OPTIMIZER_PASSES / _MEMORY_BANDWIDTH)  # as torch's runs on a GPU
        else:
            stepped = sum(layer.bytes.trainable for layer in profile.layers) / self._question.stages
            cost = measure_optimizer(torch.optim.AdamW, self.module.mpu().cluster.device, stepped)
        return cost._replace(state=cost.state + (self.module._precision.weights is not None))

    def method(self) -> str:
        device = self.module.mpu().cluster.device
        if self._counting:
            speeds = f"{self._question.tflops:g} TFLOP/s and {_MEMORY_BANDWIDTH / 1e12:g} TB/s of memory bandwidth"
            how = f"Estimated from shapes and operation counts alone, for devices with {speeds}"
        else:
            how = f"Measured on this machine's {'CPU' if device.type == 'cpu' else 'GPU'}, from one block of each kind"
        masters = " and fp32 master weights" * (self.module._precision.weights is not None)
        return f"{how}. Assumed: links of {self._question.link:g} GB/s, AdamW{masters}."


def _random(shape: torch.Size, dtype: torch.dtype) -> Any:
    return torch.empty(shape, dtype=dtype).normal_(std=0.02)
