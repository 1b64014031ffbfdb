"""The reference for a model that is split by replay: a loop that calls `compute_loss` on the whole, unsplit model.

It shares only the RNG seeding with the engine, so that dropout matches. The generators are seeded when a block starts,
when it ends, and when the code between blocks first uses a weight of a later layer.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stagewise.cli.targets import Target
from stagewise.cli.verify.trace import FORWARD, Average, Location, Trace
from stagewise.huggingface.preparing import prepare
from stagewise.model.chunk import BlockCall, Layer
from stagewise.model.parameter_index import Key
from stagewise.splitting.replay.calls import Kind, arguments_of, classify
from stagewise.splitting.replay.definition import ReplayDefinition
from stagewise.splitting.replay.structure import Cursor
from stagewise.splitting.replay.weights import Weights
from stagewise.utils import torch_private
from stagewise.utils.averages import Mean
from stagewise.utils.tree import flatten, map_tensors

_CALLS = 2**30  # more than any RNG branch


class ModelCheck:
    ADVICE = (
        "The model or compute_loss may keep state outside the model's buffers, depend on the rank, or draw random "
        "numbers from a generator of its own. Every stage runs compute_loss from the top, and recomputation and other "
        "micro-batches come between a block's two passes."
    )

    def __init__(self, definition: ReplayDefinition) -> None:
        """Call this before the layers are placed."""
        self._definition, self._program, layers = definition, definition.program, definition.layer_list
        self._titles = [layers.title(index) for index in range(len(layers.names))] if layers is not None else []

    def watch(self, trace: Trace, layer: Layer, number: int, value: Any) -> None:
        """A later record replaces an earlier one, since the engine may discard a step and repeat it."""
        if not isinstance(layer, BlockCall):
            _record_loss(trace, layer.index, number, value)
        elif self._program.switch.handler is not None:  # otherwise it is a recomputation
            _record_block(trace, layer.index, layer.branch, number, value)

    def title(self, index: int) -> str:
        return self._titles[index] if index < len(self._titles) else "compute_loss"

    def run_plain_loop(self, target: Target, batches: Sequence[Any], keys: Sequence[Key]) -> Trace:
        program, trace, average = self._program, Trace(), Average(len(batches))
        model, structure = target.model.to(program.device), program.structure
        prepare(model, {})  # the same choice of kernels as in the pipeline
        if not model.training:  # as train_batch does
            model.train()
        compute_loss, weights = target.compute_loss or program.compute_loss, Weights(model, None, program.device)
        seeding = _Seeding(model, list(structure.blocks), trace)
        for number, item in enumerate(batches):
            batch = map_tensors(lambda each: each.to(program.device, copy=True), self._definition.parse_batch(item)[0])
            cursor = Cursor(structure, program.rng, program.rng.number(0, number))
            with seeding.of(number, cursor, weights.numbers(without=structure.constants)):
                loss = compute_loss(model, batch)
            _record_loss(trace, structure.layers, number, loss)
            average.backward(loss)
        tensors = {key: operator.attrgetter(key.name)(model) for key in keys}
        average.finish(tensors)
        trace.weights(tensors)
        return trace


def _record_block(trace: Trace, layer: int, branch: int, number: int, value: Any) -> None:
    """Each tensor has its own record, so that a run may omit trailing ones, as the engine does with an unused cache."""
    for position, tensor in enumerate(flatten(value).tensors):
        what = f"output{f' {position}' * bool(position)} in micro-batch {number}"
        trace.add(Location(FORWARD, layer + (number + branch / _CALLS) / 2**20, layer, what), tensor)


def _record_loss(trace: Trace, layer: int, number: int, loss: Any) -> None:
    parts = {"total": loss.total, "count": loss.count} if isinstance(loss, Mean) else {"loss": loss}
    for name, part in parts.items():
        location = Location(FORWARD, layer + number / 2**20, layer, f"{name} in micro-batch {number}")
        trace.add(location, torch.as_tensor(part))


class _Seeding(TorchFunctionMode):
    """Seeds the generators, and records the blocks' outputs. Every call runs unchanged."""

    def __init__(self, model: nn.Module, paths: list[str], trace: Trace) -> None:
        super().__init__()
        self._trace, self._is_in_block = trace, False
        for path in paths:
            block = model.get_submodule(path)
            # Not hooks: a block's own hooks run outside its RNG stream.
            vars(block)["forward"] = functools.wraps(block.forward)(functools.partial(self._call, path, block.forward))

    def of(self, number: int, cursor: Cursor, weights: dict[int, int]) -> "_Seeding":
        self._number, self._cursor, self._weights = number, cursor, weights
        return self

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, cursor = kwargs or {}, self._cursor
        is_use = classify(func)[1] not in (Kind.METADATA, Kind.AUTOGRAD) and not torch_private.is_transforming()
        for tensor in arguments_of(args, kwargs)[0] if is_use and not self._is_in_block else ():
            layer = cursor.layer_of_weight(self._weights[id(tensor)]) if id(tensor) in self._weights else None
            if layer is not None and layer != cursor.layer:
                cursor.move_to(layer)
                cursor.seed(layer)
        return func(*args, **kwargs)

    def _call(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_block or torch_private.is_in_backward():
            return forward(*args, **kwargs)
        cursor, self._is_in_block = self._cursor, True
        if (layer := cursor.layer_of_block(path)) != cursor.layer:
            cursor.move_to(layer)
        cursor.seed(branch := cursor.next_branch())
        # The model's own checkpoint has saved the RNG state from before the seeding, so it must not recompute this.
        keeping = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        try:
            with (
                keeping if torch_private.is_in_checkpoint() else contextlib.nullcontext(),
                torch_private.without_function_mode(self),
            ):
                result = forward(*args, **kwargs)
                _record_block(self._trace, layer, branch, self._number, result)
        finally:
            self._is_in_block = False
        cursor.seed(cursor.next_branch())
        return result
