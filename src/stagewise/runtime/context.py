"""Run the layers of one chunk on one micro-batch, checkpointing the blocks that the plan selects."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stagewise.model.chunk import BlockCall, Layer, Segment
from stagewise.plan.actions import Block, Method
from stagewise.runtime.activations.policies import ActivationState, checkpoint_block
from stagewise.runtime.activations.tape import Tape
from stagewise.runtime.offloading.activations import SavedActivations
from stagewise.runtime.runner import Call, Layers, PassState, Runner
from stagewise.runtime.weight_grad import WeightGradQueue
from stagewise.utils.strides import to_device
from stagewise.utils.tree import flatten, map_tensors


class ChunkContext:
    """The `Context` and `SegmentContext` through which a chunk calls its layers, for one micro-batch."""

    def __init__(
        self,
        runner: Runner,
        state: PassState,
        labels: Any,
        blocks: Sequence[Block] = (),
        deferring: bool = False,
        saved: SavedActivations | None = None,
    ) -> None:
        """`saved` collects what checkpointed blocks keep, if that is to be offloaded."""
        self.deferred = WeightGradQueue() if deferring else None
        self._runner, self.state, self._labels, self.options = runner, state, labels, state.options
        self._blocks = {block.start: block for block in blocks}
        self._activations = ActivationState(runner, state, self.deferred, {}, saved)
        self._unnamed: list[Layer] = []
        self.on_start: Callable[[], None] | None = None  # called when a segment has replayed the earlier chunks

    @property
    def labels(self) -> Any:
        device = self._runner.device
        if device.type == "cpu":
            return self._labels
        return map_tensors(lambda tensor: to_device(tensor, device), self._labels)

    def run(self, layers: Sequence[Layer], *args: Any, **kwargs: Any) -> Any:
        if isinstance(layers[0], Segment):
            return layers[0].function(args[0], layers, self)
        value = args[0] if len(args) == 1 and not kwargs else Call(args, kwargs)
        del args, kwargs
        runner, layers, position = self._runner, tuple(layers), 0
        if not (self._blocks or runner.is_checking) and runner.properties(layers).is_builtin:
            self._unnamed += layers
            return self._activations.call(layers, value)
        while position < len(layers):
            block = self._blocks.get(layers[position].index)
            group = layers[position : position + (block.stop - block.start if block else 1)]
            position += len(group)
            # Built-in layers rarely fail in the backward pass, so consecutive ones share one name in error messages.
            is_named = runner.is_checking or not runner.properties(group).is_builtin
            if is_named and self._unnamed:
                self._name_in_backward(tuple(self._unnamed), None, value)
            inputs = value
            if block:
                value = checkpoint_block(group, block, inputs, self._activations)
            else:
                value = self._activations.call(group, inputs)
            if is_named:
                self._name_in_backward(group, inputs, value)
            else:
                self._unnamed += group
        return value

    @property
    def stream(self) -> int:
        return self.state.stream

    def start(self) -> None:
        if self.on_start is not None:
            self.on_start()

    def enter(self, layer: Layer) -> None:
        self.state.layers = (layer,)

    def recomputes(self, layer: Layer) -> bool:
        return self._block_of(layer) is not None

    def _block_of(self, layer: Layer) -> Block | None:
        return next((each for each in self._blocks.values() if each.start <= layer.index < each.stop), None)

    def call(self, layer: BlockCall, value: Any, recompute: bool) -> None:
        if recompute:
            block = self._block_of(layer)
            # Never reentrant, which would cut off the activations that leave a block by a side effect.
            if block is None or block.method is not Method.CHEAP:
                block = Block(layer.index, layer.index + 1, Method.FULL)
            output = checkpoint_block((layer,), block, value, self._activations)
        else:
            output = self._activations.call((layer,), value)
        self._name_in_backward((layer,), value, output)

    def deferring(self) -> contextlib.AbstractContextManager[Any]:
        interceptor = self._activations.interceptor()
        return interceptor() if interceptor else contextlib.nullcontext()

    def study_tapes(self, on_tape: Callable[[Tape], None]) -> None:
        self._activations.on_tape = on_tape

    def end_forward(self) -> None:
        self._labels, self.state.in_forward = None, False
        self._activations.shared_copies.clear()

    def recompute_last_block(self) -> None:
        """Recompute the last non-reentrant block before its backward pass needs it."""
        if self._activations.last_frame is not None and (frame := self._activations.last_frame()):
            frame.recompute()

    def backward(self, layers: Layers, propagate: Callable[[], None]) -> None:
        """Run the backward pass `propagate`, and queue weight gradients if they are deferred."""
        if self.deferred is None:
            return propagate()
        self.deferred.is_open = True
        propagate()
        return self.deferred.close(self._runner.properties(layers).parameters)

    def compute_weight_gradients(self) -> None:
        if self.deferred is not None:
            self.deferred.flush()

    def _name_in_backward(self, layers: Layers, inputs: Any, value: Any) -> None:
        """Register hooks so that an error in the backward pass is attributed to `layers`."""
        self._unnamed.clear()
        if type(value) is Tensor:
            created = [] if value is inputs else [value]
        else:
            forwarded = set(map(id, flatten(inputs).tensors))
            created = [tensor for tensor in flatten(value).tensors if id(tensor) not in forwarded]
        for tensor in created:
            if (node := tensor.grad_fn) is not None:
                node.register_prehook(functools.partial(self.state.note, layers))
