"""One micro-batch's way through one chunk: which layers run whole, which are recomputed, and how."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stagewise.distributed import plain
from stagewise.model.chunk import Layer, title_of
from stagewise.plan.actions import Block, Method
from stagewise.runtime.activations.products import Products, SavedOutputs, WeightGradQueue
from stagewise.runtime.activations.recompute import Frame
from stagewise.runtime.activations.reentrant import reenter, through_user_function
from stagewise.runtime.activations.replay import ForwardState, KeptInputs, Replay, SharedCopies
from stagewise.runtime.boundary import aliases
from stagewise.runtime.runner import Around, Call, Layers, PassState, Runner
from stagewise.utils.strides import overlapping, to_device
from stagewise.utils.tree import Flat, flatten, map_tensors


class ChunkContext:
    def __init__(
        self, runner: Runner, state: PassState, labels: Any, blocks: Sequence[Block] = (), deferring: bool = False
    ) -> None:
        self.deferred = WeightGradQueue() if deferring else None
        self._runner, self.state, self._labels, self.options = runner, state, labels, state.options
        self._blocks = {block.start: block for block in blocks}
        self._shared: SharedCopies = {}
        self._last_frame: weakref.ref[Frame] | None = None
        self._unnamed: list[Layer] = []

    @property
    def labels(self) -> Any:
        device = self._runner.device
        if device.type == "cpu":
            return self._labels
        return map_tensors(lambda tensor: to_device(tensor, device), self._labels)

    def run(self, layers: Sequence[Layer], *args: Any, **kwargs: Any) -> Any:
        value = args[0] if len(args) == 1 and not kwargs else Call(args, kwargs)
        del args, kwargs
        runner, layers, position = self._runner, tuple(layers), 0
        if not (self._blocks or runner.is_checking) and runner.properties(layers).is_builtin:
            self._unnamed += layers
            return runner.call(layers, self.state, self._products(), value)
        while position < len(layers):
            block = self._blocks.get(layers[position].index)
            group = layers[position : position + (block.stop - block.start if block else 1)]
            position += len(group)
            # Torch's own layers seldom fail in a later backward pass, so they share one name there.
            is_named = runner.is_checking or not runner.properties(group).is_builtin
            if is_named and self._unnamed:
                self._name_in_backward(tuple(self._unnamed), None, value)
            given = value
            if block:
                value = self._checkpoint(group, block.method, given)
            else:
                value = runner.call(group, self.state, self._products(), given)
            if is_named:
                self._name_in_backward(group, given, value)
            else:
                self._unnamed += group
        return value

    def end_forward(self) -> None:
        self._labels, self.state.in_forward = None, False
        self._shared.clear()

    def recompute_last_block(self) -> None:
        if self._last_frame is not None and (frame := self._last_frame()):
            frame.recompute()

    def go_backward(self, layers: Layers, propagate: Callable[[], None]) -> None:
        if self.deferred is None:
            return propagate()
        self.deferred.is_open = True
        propagate()
        return self.deferred.close(self._runner.properties(layers).parameters)

    def compute_weight_gradients(self) -> None:
        if self.deferred is not None:
            self.deferred.deliver()

    def _products(
        self,
        kept: SavedOutputs | None = None,
        frame: Callable[[], Frame | None] = lambda: None,
        is_replay: bool = False,
    ) -> Around:
        deferred = self.deferred
        if deferred is None and kept is None:
            return None
        return lambda: Products(deferred, kept, frame(), is_replay)

    def _name_in_backward(self, layers: Layers, given: Any, value: Any) -> None:
        self._unnamed.clear()
        if type(value) is Tensor:
            made = [] if value is given else [value]
        else:
            passed_on = set(map(id, flatten(given).tensors))
            made = [tensor for tensor in flatten(value).tensors if id(tensor) not in passed_on]
        for tensor in made:
            if (node := tensor.grad_fn) is not None:
                node.register_prehook(functools.partial(self.state.note, layers))

    def _checkpoint(self, layers: Layers, method: Method, given: Any) -> Any:
        runner, state, inputs = self._runner, self.state, flatten(given)
        state.layers, properties = layers, runner.properties(layers)
        if reason := why_unchecked(layers, method, inputs):
            runner.warn_once(f"{title_of(layers)} runs without activation checkpointing: {reason}")
            return runner.call(layers, state, self._products(), given)
        if method in (Method.REENTRANT, Method.CUSTOM) and overlapping(inputs.tensors):
            method = Method.FULL  # only the layers' own graph knows that a write to one reaches the other
        if method is Method.CUSTOM and runner.user_function is not None:
            call = functools.partial(runner.call, layers, state, None)
            own_way = functools.partial(self._checkpoint, layers, Method.FULL)
            return through_user_function(runner.user_function, call, own_way, inputs, ForwardState(properties.state))

        frame, kept = Frame(), SavedOutputs() if method is Method.CHEAP else None
        reference = weakref.ref(frame)  # the frame holds its replay
        again = functools.partial(runner.call_again, layers, state, self._products(kept, reference, is_replay=True))
        kept_inputs = KeptInputs(inputs, self._shared, properties.may_write_input)
        replay = Replay(again, kept_inputs, ForwardState(properties.state), runner.check(layers))
        if method is Method.REENTRANT and properties.may_write_input:
            given = inputs.build(aliases(inputs.tensors))
        with frame.filling():
            value = runner.call(layers, state, self._products(kept, reference), given)
        outputs = flatten(value)
        if not kept_inputs.settle(inputs, outputs, self._shared):
            reason = "it writes into an input that shares its memory with another."
            runner.warn_once(f"{title_of(layers)} runs without activation checkpointing: {reason}")
            frame.stay_full()
            return value
        frame.empty(replay)
        if kept is not None:
            kept.prune(frame.saved())
        # Tensors that are hidden in an object, or are views of one another, cannot be cut from their graph.
        if method is Method.REENTRANT and _first_opaque(outputs) is None and not overlapping(outputs.tensors):
            return reenter(inputs, outputs, replay, state.refuse_inner_gradient)
        self._last_frame = reference
        return value


def why_unchecked(layers: Sequence[Layer], method: Method, inputs: Flat) -> str | None:
    if inputs.others and (opaque := _first_opaque(inputs)) is not None:
        return f"its input holds a {type(opaque).__name__}, which a second pass might not find as the first did."
    if (
        method is Method.REENTRANT
        and not any(tensor.is_floating_point() or tensor.is_complex() for tensor in inputs.tensors)
        and any(layer.trains() for layer in layers)
    ):
        return (
            "it has no floating-point input, which the reentrant mode needs. To checkpoint it too, set "
            "use_reentrant: false in the config's pipeline section."
        )
    return None


def _first_opaque(flat: Flat) -> Any:
    return next((other for other in flat.others if not (plain.is_plain(other) or callable(other))), None)
