"""One micro-batch's way through one chunk: each layer call with its random stream, and its recomputation."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.errors import PipelineError
from stagewise.model.chunk import Layer, title_of
from stagewise.plan.actions import Block, Method
from stagewise.runtime.boundary import stand_ins
from stagewise.runtime.buffers import Stateful
from stagewise.runtime.products import Deferred, Kept, Products
from stagewise.runtime.recompute import Frame
from stagewise.runtime.reentrant import reenter, through_user_function
from stagewise.runtime.replay import KeptInputs, Replay, Scene, SharedCopies, Witness
from stagewise.streams import Streams
from stagewise.values import plain
from stagewise.values.strides import overlapping
from stagewise.values.tree import Flat, flatten, map_tensors

Key = tuple[int | str, ...]  # of a pass's random streams
_MakeProducts = Callable[[], Products]


class Runner:
    """What all passes on a rank share."""

    def __init__(
        self, streams: Streams, device: torch.device, user_function: Callable[..., Any] | None, warns: bool
    ) -> None:
        self.streams, self.device, self.user_function = streams, device, user_function
        self.layers: Sequence[Layer] = ()  # those at work, for error messages
        self.in_forward = False
        self.is_lockstep = False  # whether other ranks run the same layers, which may then hold collectives
        self._steps = 0
        self._witnessed: set[tuple[Layer, ...]] = set()
        self._warned: set[str] | None = set() if warns else None
        self._stateful: dict[tuple[Layer, ...], Stateful] = {}
        self._parameters: dict[tuple[Layer, ...], list[Tensor]] = {}

    def start_step(self) -> None:
        self._stateful.clear()
        self._parameters.clear()
        self._steps += 1
        if self._steps.bit_count() == 1:  # ever more rarely, since it stalls a GPU
            self._witnessed.clear()

    def witness(self, layers: Sequence[Layer]) -> Witness | None:
        if tuple(layers) in self._witnessed:
            return None
        self._witnessed.add(tuple(layers))
        text = (
            f"{title_of(layers)} computed other values when it was recomputed, so its gradients are wrong. Keep the "
            "state that its forward pass changes in buffers, or leave it out with checkpointable_layers."
        )
        return Witness(functools.partial(self.warn_once, text))

    def state_of(self, layers: Sequence[Layer]) -> Stateful:
        key = tuple(layers)
        if key not in self._stateful:
            self._stateful[key] = Stateful.of(layers)
        return self._stateful[key]

    def parameters_of(self, layers: Sequence[Layer]) -> list[Tensor]:
        key = tuple(layers)
        if key not in self._parameters:
            self._parameters[key] = [
                p for layer in layers if layer.module is not None for p in layer.module.parameters()
            ]
        return self._parameters[key]

    def note(self, layers: Sequence[Layer], _gradients: object = None) -> None:
        self.layers = layers

    def warn_once(self, text: str) -> None:
        if self._warned is not None and text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, stacklevel=2)

    def call(
        self, layers: Sequence[Layer], key: Key, products: _MakeProducts | None, arguments: tuple[Any, Any]
    ) -> Any:
        args, kwargs = arguments
        for layer in layers:
            self.layers = (layer,)
            self.streams.start(*key, layer.index)
            if products is None:
                value = layer.function(*args, **kwargs)
            else:
                with products():
                    value = layer.function(*args, **kwargs)
            args, kwargs = (value,), {}
        return args[0]

    def call_again(
        self, layers: Sequence[Layer], key: Key, products: _MakeProducts | None, arguments: tuple[Any, Any]
    ) -> Any:
        # A later layer that takes a gradient inside its forward gets here in the midst of its own draws.
        with self.streams.borrowed() if self.in_forward else contextlib.nullcontext():
            return self.call(layers, key, products, arguments)

    def refuse_inner_gradient(self) -> None:
        if self.in_forward:
            raise PipelineError(
                "it takes a gradient through an earlier block, which reentrant checkpointing cannot give. "
                'Set "use_reentrant": false in the config\'s "pipeline" section'
            )


class Pass:
    def __init__(
        self, runner: Runner, key: Key, labels: Any, blocks: Sequence[Block] = (), deferring: bool = False
    ) -> None:
        self.deferred = Deferred() if deferring else None
        self._runner, self._key, self._labels = runner, key, labels
        self._blocks = {block.start: block for block in blocks}
        self._shared: SharedCopies = {}
        self._last_frame: weakref.ref[Frame] | None = None

    @property
    def labels(self) -> Any:
        device = self._runner.device
        return self._labels if device.type == "cpu" else map_tensors(lambda tensor: tensor.to(device), self._labels)

    def run(self, layers: Sequence[Layer], *args: Any, **kwargs: Any) -> Any:
        position = 0
        while position < len(layers):
            block = self._blocks.get(layers[position].index)
            group = layers[position : position + (block.stop - block.start if block else 1)]
            position += len(group)
            if block:
                value = self._checkpoint(group, block.method, (args, kwargs))
            else:
                value = self._runner.call(group, self._key, self._products(), (args, kwargs))
            self._name_in_backward(group, args, value)
            args, kwargs = (value,), {}
        return args[0]

    def end_forward(self) -> None:
        self._labels = None
        self._shared.clear()

    def recompute_last_block(self) -> None:
        if self._last_frame is not None and (frame := self._last_frame()):
            frame.refill()

    @contextlib.contextmanager
    def going_backward(self, layers: Sequence[Layer]) -> Iterator[None]:
        if self.deferred is not None:
            self.deferred.is_open = True
        yield
        if self.deferred is not None:
            self.deferred.close(self._runner.parameters_of(layers))

    def compute_weight_gradients(self) -> None:
        if self.deferred is not None:
            self.deferred.deliver()

    def _products(
        self, kept: Kept | None = None, frame: Callable[[], Frame | None] = lambda: None, is_replay: bool = False
    ) -> _MakeProducts | None:
        deferred = self.deferred
        if deferred is None and kept is None:
            return None
        return lambda: Products(deferred, kept, frame(), is_replay)

    def _name_in_backward(self, layers: Sequence[Layer], args: tuple[Any, ...], value: Any) -> None:
        if type(value) is Tensor:
            made = [] if args and value is args[0] else [value]
        else:
            given = set(map(id, flatten(args).tensors))
            made = [tensor for tensor in flatten(value).tensors if id(tensor) not in given]
        for tensor in made:
            if (node := tensor.grad_fn) is not None:
                node.register_prehook(functools.partial(self._runner.note, layers))

    def _checkpoint(self, layers: Sequence[Layer], method: Method, arguments: tuple[Any, Any]) -> Any:
        runner, inputs = self._runner, flatten(arguments)
        runner.layers = layers
        call = functools.partial(runner.call, layers, self._key, None)
        if reason := why_unchecked(layers, method, inputs):
            runner.warn_once(f"{title_of(layers)} runs without activation checkpointing: {reason}")
            return runner.call(layers, self._key, self._products(), arguments)
        if method in (Method.REENTRANT, Method.CUSTOM) and overlapping(inputs.tensors):
            method = Method.FULL  # only the layers' own graph knows that a write to one reaches the other
        if method is Method.CUSTOM and runner.user_function is not None:
            own_way = functools.partial(self._checkpoint, layers, Method.FULL)
            return through_user_function(runner.user_function, call, own_way, inputs, Scene(runner.state_of(layers)))

        frame, kept = Frame(), Kept() if method is Method.CHEAP else None
        reference = weakref.ref(frame)  # the frame holds its replay
        again = functools.partial(runner.call_again, layers, self._key, self._products(kept, reference, is_replay=True))
        replay = Replay(again, KeptInputs(inputs, self._shared), Scene(runner.state_of(layers)), runner.witness(layers))
        if method is Method.REENTRANT:
            arguments = inputs.build(stand_ins(inputs.tensors))
        value = frame.run(functools.partial(runner.call, layers, self._key, self._products(kept, reference), arguments))
        outputs = flatten(value)
        replay.inputs.settle(inputs, outputs, self._shared)
        if replay.inputs.has_written_through_alias(inputs):
            runner.warn_once(
                f"{title_of(layers)} runs without activation checkpointing: it writes into aliased inputs."
            )
            return value
        frame.empty(replay)
        if kept is not None:
            kept.prune(frame.saved())
        # Tensors that are hidden in an object, or are views of one another, cannot be cut from their graph.
        if method is Method.REENTRANT and _first_opaque(outputs) is None and not overlapping(outputs.tensors):
            return reenter(inputs, outputs, replay, runner.refuse_inner_gradient)
        self._last_frame = reference
        return value


def why_unchecked(layers: Sequence[Layer], method: Method, inputs: Flat) -> str | None:
    if (opaque := _first_opaque(inputs)) is not None:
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
