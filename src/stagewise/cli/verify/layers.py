"""The reference for a list of layers: a loop that calls one after the other."""

import operator
from collections.abc import Sequence
from typing import Any

from stagewise.cli.targets import Target
from stagewise.cli.verify.trace import Average, Trace
from stagewise.errors import PipelineError
from stagewise.model.chunk import Layer
from stagewise.model.parameter_index import Key
from stagewise.utils.tree import map_tensors


class LayerCheck:
    ADVICE = (
        "It may keep state outside its buffers, share state with another layer, or draw random numbers from a "
        "generator that is not its own attribute. Recomputation and other micro-batches come between its two passes."
    )

    def __init__(self, stages: int) -> None:
        self._stages, self._titles = stages, list[str]()

    def watch(self, trace: Trace, layer: Layer, number: int, value: Any) -> None:
        trace.output(layer, number, value)

    def title(self, index: int) -> str:
        return self._titles[min(index, len(self._titles) - 1)]

    def run_plain_loop(self, target: Target, batches: Sequence[Any], keys: Sequence[Key]) -> Trace:
        """It shares only the RNG seeding with the engine, so that dropout matches."""
        module = target.pipeline(self._stages, partition_method="auto")
        definition, average = module.pipeline_definition, Average(len(batches))
        trace, layer_list, device = Trace(), definition.layer_list, module.mpu().comm.device
        if layer_list is None:
            raise PipelineError("The layers are already placed.")
        layers, loss_layer = layer_list.build(range(len(layer_list.entries))), layer_list.loss()
        layers += [loss_layer] if loss_layer else []
        self._titles = [layer.title for layer in layers]
        for layer in layers:
            if layer.module is not None:
                layer.module.to(device).train(layer.module.training or not module.training)
        for number, item in enumerate(batches):
            value, labels = map_tensors(lambda tensor: tensor.to(device, copy=True), definition.parse_batch(item))
            for layer in layers:
                definition.rng.start_branch(definition.rng.number(0, number), layer.index)
                value = layer.function(value, labels) if layer is loss_layer else layer.function(value)
                trace.output(layer, number, value)
            average.backward(value)
        tensors = {key: operator.attrgetter(key.name)(layers[key.layer].module) for key in keys}
        average.finish(tensors)
        trace.weights(tensors)
        return trace
