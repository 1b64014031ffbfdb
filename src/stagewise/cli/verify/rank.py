"""The program that each rank of `stagewise verify` runs: one step through the pipeline, and one through a plain loop.

A fault spreads forward through the outputs and backward through the gradients. So the culprit is
the first layer whose output differs or, if none does, the last whose gradients do.
"""

import functools
import math
import operator
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stagewise.cli.targets import call_target, token_example
from stagewise.config import load_settings
from stagewise.distributed.init import init_distributed
from stagewise.engine.initialize import build_engine
from stagewise.engine.planning import Planner
from stagewise.errors import ConfigError, PipelineError
from stagewise.model.chunk import DEFAULT_OPTIONS, Layer
from stagewise.model.module import PipelineModule
from stagewise.model.parameter_index import Key
from stagewise.profiling.profiler import Example, Profiler
from stagewise.utils.averages import Mean
from stagewise.utils.text import counted
from stagewise.utils.torch_private import has_gradient_hooks
from stagewise.utils.tree import flatten, map_tensors

_FORWARD, _BACKWARD, _STATE = range(3)
_ADVICE = (
    "It may keep state outside its buffers, share state with another layer, or draw random numbers from a generator "
    "that is not its own attribute. Recomputation and other micro-batches come between its two passes."
)


class _Location(NamedTuple):
    """Where a tensor was recorded. The likeliest cause of a difference sorts first."""

    phase: int
    order: float
    layer: int
    what: str


class _Trace(dict[_Location, list[Tensor]]):
    def output(self, layer: Layer, number: int, value: Any) -> None:
        location = _Location(_FORWARD, layer.index + number / 2**20, layer.index, f"output in micro-batch {number}")
        if location not in self:  # skip the recomputation
            tensors = flatten(value).tensors
            self[location] = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
            for position, tensor in enumerate(tensors):
                if tensor.grad_fn is None:
                    continue
                # A hook that the layer has put on its own output runs before this one.
                is_own = has_gradient_hooks(tensor) and not hasattr(tensor, "_stagewise_traced")
                index, side = (layer.index, "output") if is_own else (layer.index + 1, "input")
                what = f"gradient for {side} {position} in micro-batch {number}"
                tensor.register_hook(functools.partial(self.add, _Location(_BACKWARD, -index, index, what)))
                vars(tensor)["_stagewise_traced"] = True

    def add(self, location: _Location, tensor: Tensor | None) -> None:
        self[location] = [] if tensor is None else [tensor.detach().to("cpu", copy=True)]

    def weights(self, tensors: dict[Key, Tensor]) -> None:
        for (layer, name), tensor in tensors.items():
            if isinstance(tensor, torch.nn.Parameter):
                self.add(_Location(_BACKWARD, -layer, layer, f"gradient for {name!r}"), tensor.grad)
            else:
                self.add(_Location(_STATE, layer, layer, f"buffer {name!r}"), tensor)


def _micro_batches(example: Any, count: int) -> list[Any]:
    """Return copies of the example with rotated rows, so that a layer that confuses two is detected."""
    example = token_example(2, 16) if example is None else example
    rows = {len(tensor) for tensor in flatten(example).tensors if tensor.dim()}

    def rotated(shift: int, tensor: Tensor) -> Tensor:
        return tensor.roll(shift, 0) if len(rows) == 1 and tensor.dim() else tensor.clone()

    return [map_tensors(functools.partial(rotated, shift), example) for shift in range(count)]


def _run_pipeline(module: PipelineModule, batches: Sequence[Any]) -> _Trace:
    trace, count = _Trace(), len(batches)
    module.checkpointable_layers = module.pipeline_definition.layer_names  # a budget may have any layer recomputed
    config = {"train_batch_size": count, "gradient_accumulation_steps": count, "gradient_clipping": 0}
    pipeline = {"pipeline": {"activation_checkpoint_interval": 1, "use_reentrant": False}}
    settings, definition = load_settings(config | pipeline, 1), module.pipeline_definition
    stage, planner = module.finalize_stage(None), Planner(module, settings)
    optimizer = torch.optim.SGD([{"params": list(module.parameters())}], 0)
    numbers = {definition.rng.number(0, number): number for number in range(count)}

    def watcher(layer: Layer, rng_number: int, value: Any) -> None:
        trace.output(layer, numbers[rng_number], value)

    engine = build_engine(module, settings, planner, planner.compute(count), optimizer, watcher=watcher)
    # Profiling, as under a budget, must leave no trace.
    Profiler(definition, stage, DEFAULT_OPTIONS, recomputing=True).run(Example.of(definition, batches[0], True))
    index = stage.parameter_index
    own = [entry for entry in (*index.parameters, *index.buffers) if entry.first.stage == stage.id]
    optimizer.register_step_pre_hook(lambda *_: trace.weights({entry.key: stage.tensor(entry) for entry in own}))
    engine.train_batch(iter(batches))
    if engine.skipped_steps:
        raise ConfigError("The gradient is not finite, so nothing can be compared. Give an example that trains.")
    return trace


def _run_plain_loop(module: PipelineModule, batches: Sequence[Any], keys: Sequence[Key]) -> tuple[_Trace, list[Layer]]:
    """Run the reference loop. It shares only the RNG seeding with the engine, so that dropout matches."""
    definition = module.pipeline_definition
    trace, layer_list, device = _Trace(), definition.layer_list, module.mpu().comm.device
    if layer_list is None:
        raise PipelineError("The layers are already placed.")
    layers, loss_layer = layer_list.build(range(len(layer_list.entries))), layer_list.loss()
    layers += [loss_layer] if loss_layer else []
    for layer in layers:
        if layer.module is not None:
            layer.module.to(device).train(layer.module.training or not module.training)
    counts = []
    for number, item in enumerate(batches):
        value, labels = map_tensors(lambda tensor: tensor.to(device, copy=True), definition.parse_batch(item))
        for layer in layers:
            definition.rng.start_branch(definition.rng.number(0, number), layer.index)
            value = layer.function(value, labels) if layer is loss_layer else layer.function(value)
            trace.output(layer, number, value)
        counts.append(float(value.count) if isinstance(value, Mean) else 1.0)
        # Like the engine, divide a Mean by a power of two, and correct the scale at the end.
        first = next(filter(None, counts), 1.0) * len(batches)
        divisor = 2.0 ** math.ceil(math.log2(first)) if isinstance(value, Mean) else len(batches)
        ((value.total if isinstance(value, Mean) else value) / divisor).backward()  # type: ignore[union-attr]
    tensors = {key: operator.attrgetter(key.name)(layers[key.layer].module) for key in keys}
    for tensor in tensors.values():
        if tensor.grad is not None:
            tensor.grad *= divisor / sum(counts)
    trace.weights(tensors)
    return trace, layers


def _differences(got: _Trace, want: _Trace) -> Iterator[tuple[_Location, str]]:
    for location in got.keys() & want.keys():
        if [(t.shape, t.dtype) for t in got[location]] != [(t.shape, t.dtype) for t in want[location]]:
            yield location, "in shape or dtype"
            continue
        for ours, theirs in zip(got[location], want[location], strict=True):
            if theirs.numel():
                tolerance = torch.finfo(theirs.dtype).eps ** 0.5 / 4 if theirs.is_floating_point() else 0.0
                ours, theirs = (each.to_dense().to(torch.complex128) for each in (ours, theirs))
                size = float(theirs.abs().nan_to_num(0, 0, 0).max())
                if not torch.allclose(ours, theirs, rtol=0, atol=tolerance * size + 1e-9, equal_nan=True):
                    yield location, f"by {float((ours - theirs).abs().max()):.3g}, on values of up to {size:.3g}"


def verify(text: str) -> tuple[bool, str]:
    init_distributed()
    stages, target = dist.get_world_size(), call_target(text)
    module = target.pipeline(stages, partition_method="uniform")
    batches = _micro_batches(target.example, 2 * stages + 2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*computed other values when it was recomputed")
        got = _run_pipeline(module, batches)
    index = module.finalize_stage(None).parameter_index
    keys = [entry.key for entry in (*index.parameters, *index.buffers)]
    want, layers = _run_plain_loop(call_target(text).pipeline(stages, partition_method="auto"), batches, keys)
    gathered = module.mpu().comm.all_gather_json(list(_differences(got, want)))
    found = [(_Location(*location), how) for own in gathered for location, how in own]
    if not found:
        what = f"{counted(len(module.pipeline_definition.layer_names), 'layer')} on {counted(stages, 'stage')}"
        result = f"a plain loop's outputs, gradients and buffers over {len(batches)} micro-batches"
        return True, f"Sound: {what}, all recomputed, give {result}."
    location, how = min(found)
    culprit = f"{layers[min(location.layer, len(layers) - 1)].title} is the first to differ from a plain loop"
    return False, f"Unsound: {culprit}. Its {location.what} differs {how}.\n{_ADVICE}"


if __name__ == "__main__":
    try:
        is_sound, report = verify(sys.argv[1])
    except (ConfigError, PipelineError) as error:
        sys.exit(f"stagewise: {error}")
    if dist.get_rank() == 0:
        print(report, flush=True)
        sys.exit(not is_sound)
