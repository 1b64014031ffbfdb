"""Profile the model for `stagewise plan`, in a single process."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.cli.plan.devices import Devices
from stagewise.cli.plan.meta import with_values
from stagewise.cli.plan.quantizing import quantized, quantized_weights
from stagewise.cli.targets import Target, call_target, generates_text, names_function, token_example
from stagewise.config import Precision
from stagewise.errors import ConfigError, PipelineError
from stagewise.huggingface.preparing import base_of, prepare
from stagewise.model.chunk import StepOptions
from stagewise.model.module import PipelineModule
from stagewise.plan.costs import Link
from stagewise.plan.profile import OptimizerCost, Profile
from stagewise.profiling.counting import CountedCalibration, Counting
from stagewise.profiling.machines import measure_optimizer
from stagewise.profiling.profiler import Example, Profiler
from stagewise.utils.torch_private import can_swap_memory

_HOST_BANDWIDTH = 25e9  # that one rank gets of the host's memory
_LINK_LATENCY = 2e-5
_OPTIMIZER_PASSES = 7  # Adam reads four tensors and writes three
_HOST_PASSES = 2 * _OPTIMIZER_PASSES  # with clipping, and the search for writes to the weights
# A model is measured if one layer of each kind takes no more than this.
_MEASURABLE_OPERATIONS, _MEASURABLE_BYTES = 1e11, 2**28
_MOST_UNASKED_BYTES = 2**32  # of the weights of a model that is measured only because counting has failed
_COUNTING_HINT = "Counting runs the layers on meaningless values. Try --method measure."


class _NeedsValues(PipelineError):
    """The model failed while it was counted, for example in a layer that checks its values."""


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    model: str
    length: int
    micro_batch: int
    dtype: str | None
    lora: int | None
    quantize: str | None
    method: str | None  # "measure" or "count"


class ModelProfiler:
    def __init__(self, options: PlanOptions, devices: Devices) -> None:
        self._options, self.devices, self.quantize = options, devices, options.quantize
        self._counting: Counting | None = None
        if options.method != "measure":
            self._counting = Counting(1e12 * devices.tflops, 1e12 * devices.bandwidth)
        if options.method is not None:
            self._build()
        elif self._is_small():
            self._counting = None
            self._build()

    def _is_small(self) -> bool:
        try:
            self._build()
            layers = self.profile(1, 1).layers
        except _NeedsValues:
            if self._weight_bytes > _MOST_UNASKED_BYTES:
                raise
            return True
        largest = max(layer.bytes.weights + layer.bytes.trainable + layer.bytes.backward_peak for layer in layers)
        operations = self._counting.operations if self._counting else math.inf
        return largest <= _MEASURABLE_BYTES and operations <= _MEASURABLE_OPERATIONS

    def _build(self) -> None:
        options, self._profiles = self._options, dict[int, Profile]()
        if names_function(options.model):
            if options.lora or options.quantize:
                flag = "--lora" if options.lora else "--quantize"
                raise ConfigError(f"{flag} is for a hub name or a folder. Prepare the model in the function.")
            with self._mode():
                target = with_values(call_target(options.model))
            weights, self.dtype = None, options.dtype
        else:
            target, weights, self.dtype = self._pretrained()
        self.tokens = options.micro_batch * options.length if target.example is None else None  # of a micro-batch
        if target.example is None:
            target = target._replace(example=token_example(options.micro_batch, options.length))
        is_module = isinstance(target.model, nn.Module)
        self._weight_bytes = sum(each.nbytes for each in target.model.parameters()) if is_module else 0
        self.module = self._split(target, weights)
        self.definition = self.module.pipeline_definition
        layer_list = self.definition.layer_list
        self._rounds = layer_list.rounds if layer_list is not None else 1
        self.most_stages = len(self.definition.layer_names) // self._rounds
        if self.most_stages < (stages := self.devices.stages or 1):
            raise ConfigError(f"The model has {self.most_stages} layers, too few for {stages} stages.")
        self._quantized: list[list[Tensor]] = []
        if self.quantize and layer_list is not None:
            head = base_of(target.model).get_output_embeddings()
            self._quantized = [quantized_weights(entry, head) for entry in layer_list.entries]
        half = getattr(torch, self.dtype) if self.dtype in ("bfloat16", "float16") else None
        self.definition.set_precision(Precision(weights=half))
        self._example = Example.of(self.definition, target.example, labels_travel=True)

    def rounds(self, stages: int) -> int:
        return self._rounds if stages > 1 else 1

    def _split(self, target: Target, weights: Any) -> PipelineModule:
        """The general splitter runs the example, so it is counted. The causal one needs values, but little work."""
        if target.is_list:
            return target.pipeline(1, partition_method="auto")
        if generates_text(target.model) and target.compute_loss is target.blocks is None:
            from stagewise.huggingface.causal import ReplayedLanguageModel, is_language_model
            from stagewise.huggingface.module import LanguageModel
            from stagewise.huggingface.structure import NeedsReplay

            if is_language_model(target.model, target.example, target.loss_fn):
                arguments = {"partition_method": "auto", "loss_fn": target.loss_fn, "example": target.example}
                prepare(target.model, arguments)
                with contextlib.suppress(NeedsReplay):
                    return LanguageModel(target.model, weights, 1, **arguments)
                with self._running():
                    return ReplayedLanguageModel(target.model, weights, 1, **arguments)
        with self._running():
            return target.pipeline(1, partition_method="auto")

    def _pretrained(self) -> tuple[Target, Any, str]:
        """Return the model without its weights, random weights for it, and its dtype."""
        options = self._options
        from stagewise.huggingface.loading import build_empty, default_lora, stored_quantization
        from stagewise.huggingface.weights import PretrainedWeights

        model, weights = build_empty(options.model, options.dtype or "auto", {}).train(), PretrainedWeights()
        if options.length > (longest := getattr(model.config, "max_position_embeddings", None) or math.inf):
            raise ConfigError(f"--length is {options.length}, but this model takes at most {longest} tokens.")
        if stored := stored_quantization(model):
            self.quantize = "8bit" if stored.get("load_in_8bit") else "4bit"
        if self.quantize and not options.lora:
            raise ConfigError("Quantized weights cannot be trained. Add --lora RANK, to train adapters beside them.")
        for name, weight in model.named_parameters():
            weights.add(weight, name, functools.partial(_random, weight.shape, weight.dtype))
        dtype = str(model.dtype).removeprefix("torch.")
        if options.lora:
            import peft

            with self._mode():
                model = peft.get_peft_model(model, default_lora(options.lora))
        return Target(model), weights, dtype

    def _mode(self) -> contextlib.AbstractContextManager[Any]:
        return self._counting or contextlib.nullcontext()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Guard code that runs the model."""
        try:
            with self._mode():
                yield
        except (ConfigError, PipelineError) as error:
            # A ConfigError has a cause if the model's own code has raised.
            if self._counting is None or (isinstance(error, ConfigError) and error.__cause__ is None):
                raise
            raise _NeedsValues(f"{error}\n{_COUNTING_HINT}") from error

    def profile(self, slices: int, stages: int) -> Profile:
        if slices not in self._profiles:
            self._profiles[slices] = self._profile(slices)
        link, speeds = Link(_LINK_LATENCY, 1e-9 / self.devices.link), self.devices.speeds
        links = dict.fromkeys(itertools.combinations(range(stages), 2), link)
        return dataclasses.replace(self._profiles[slices], links=links, speeds=speeds if speeds[1:] else ())

    def _profile(self, slices: int) -> Profile:
        calibration = CountedCalibration(self._counting) if self._counting else None
        profiler = Profiler(self.definition, None, StepOptions(slices), True, calibration, None, can_swap_memory())
        with self._running():
            found = profiler.run(self._example)[0]
        if self.quantize:
            found = quantized(found, self._quantized, self.quantize, 1e-12 / self.devices.bandwidth)
        masters = self.definition.precision.weights is not None
        on_host = OptimizerCost(2.0 + masters, 0.0, 0.0, _HOST_PASSES / _HOST_BANDWIDTH)
        cost, host_link = self._optimizer(found), 1e-9 / self.devices.host_link
        cost = cost._replace(state=cost.state + masters)
        return dataclasses.replace(found, optimizer=cost, host_optimizer=on_host, host_seconds_per_byte=host_link)

    def _optimizer(self, profile: Profile) -> OptimizerCost:
        if self._counting:  # torch's AdamW on a GPU
            return OptimizerCost(2.0, 1.0, 0.0, 1e-12 * _OPTIMIZER_PASSES / self.devices.bandwidth)
        stepped = sum(layer.bytes.trainable for layer in profile.layers) / (self.devices.stages or 1)
        return measure_optimizer(torch.optim.AdamW, self.module.mpu().comm.device, stepped)

    def method(self, offloads: bool = False) -> str:
        device, devices = self.module.mpu().comm.device, self.devices
        if self._counting:
            speeds = f"{devices.tflops:g} TFLOP/s and {devices.bandwidth:g} TB/s of memory bandwidth"
            how = f"Estimated from shapes and operation counts alone, for devices with {speeds}"
        else:
            how = f"Measured on this machine's {'CPU' if device.type == 'cpu' else 'GPU'}, from one block of each kind"
        masters = " and fp32 master weights" * (self.definition.precision.weights is not None)
        host = f"{devices.host_link:g} GB/s to the host, " * offloads
        return f"{how}. Assumed: links of {devices.link:g} GB/s, {host}AdamW{masters}."


def _random(shape: torch.Size, dtype: torch.dtype) -> Any:
    return torch.empty(shape, dtype=dtype).normal_(std=0.02)
