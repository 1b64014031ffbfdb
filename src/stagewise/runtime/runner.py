"""Call layers, each under its own random stream, and remember what all passes on a rank share."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise.averages import reporting_to
from stagewise.errors import PipelineError
from stagewise.model.chunk import Layer, title_of
from stagewise.model.module import PipelineModule
from stagewise.runtime.draws import ShardedDraws
from stagewise.runtime.replay import Witness
from stagewise.runtime.traits import Traits, traits_of
from stagewise.values.shards import local, sharding_of
from stagewise.values.strides import to_device

Layers = tuple[Layer, ...]
Around = Callable[[], contextlib.AbstractContextManager[Any]] | None  # entered for each layer's call
_NOTHING = contextlib.nullcontext()
_SLOW_RNN_DROPOUT = (
    "An nn.RNN, nn.LSTM or nn.GRU has dropout > 0. Each layer call has its own seed, so cuDNN rebuilds its dropout "
    "state for every call, which is slow. Use RNNs with num_layers=1 and dropout=0, with nn.Dropout between them."
)


class Call(NamedTuple):
    """A call's arguments, where they are more than one value."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Runner:
    def __init__(self, module: PipelineModule, warns: bool) -> None:
        grid = module.mpu()
        self.streams, self.device = module._streams, grid.cluster.device
        self.loss_fn = module.loss_fn
        self.user_function = module.activation_checkpoint_func
        self._autocast = module._precision.autocast
        self._shard, self._shards = grid.get_slice_parallel_rank(), grid.slice_parallel_size
        self._is_bare = self._autocast is None and self._shards == 1
        self._watcher: Callable[[Layer, int, Any], None] | None = None
        self._drawing: set[int] = set()  # layers that have been seen to draw on sharded values
        self.layers: Sequence[Layer] = ()  # those at work, for error messages
        self.in_forward = False
        self.is_lockstep = False  # whether other ranks run the same layers, which may then hold collectives
        self.is_checking = True  # in steps 1, 2, 4, 8 and so on: checks that are too slow for every step
        self.traits: Callable[[Layers], Traits] = functools.cache(traits_of)
        self._steps = 0
        self._witnessed: set[Layers] = set()
        self._expected: list[tuple[Tensor, Callable[[int], str]]] = []
        self._warned: set[str] | None = set() if warns else None
        rnns = (part for part in module.modules() if isinstance(part, nn.RNNBase))
        if self.device.type == "cuda" and any(rnn.dropout for rnn in rnns):
            self.warn_once(_SLOW_RNN_DROPOUT)

    def start_step(self) -> None:
        self.forget_layers()  # the user may have changed them
        self._steps += torch.is_grad_enabled()
        self.is_checking = self._steps.bit_count() == 1
        self._witnessed.clear()
        self._expected.clear()

    def forget_layers(self) -> None:
        self.traits, self.layers = functools.cache(traits_of), ()

    def call(self, layers: Layers, stream: int, around: Around, value: Any) -> Any:
        for layer in layers:
            self.layers = alone = (layer,)
            self.streams.start_branch(stream, layer.index, torch_only=self.traits(alone).is_torchs)
            if around is None and self._is_bare:
                value = _apply(layer, value)
            else:
                with self._casting(), self._shard_draws(layer, stream), around() if around else _NOTHING:
                    value = _apply(layer, value)
                if self._watcher is not None:
                    self._watcher(layer, stream, value)
        return value

    def watch(self, watcher: Callable[[Layer, int, Any], None]) -> None:
        """Have it called with each layer, its stream and its output."""
        self._watcher, self._is_bare = watcher, False

    def _casting(self) -> contextlib.AbstractContextManager[Any]:
        """For each layer on its own, so that which casts of a weight are shared does not depend on the cuts."""
        return _NOTHING if self._autocast is None else torch.autocast(self.device.type, self._autocast)

    def _shard_draws(self, layer: Layer, stream: int) -> contextlib.AbstractContextManager[Any]:
        """Following values through a layer is slow, so one that has never drawn on a shard is seldom watched."""
        if self._shards == 1 or not (self.is_checking or layer.index in self._drawing):
            return _NOTHING
        shards = [local(p) for p in self.traits((layer,)).parameters if sharding_of(p, self._shards)]
        key = stream, layer.index, self._shard
        return ShardedDraws(self.streams, key, shards, lambda: self._drawing.add(layer.index)) if shards else _NOTHING

    def call_again(self, layers: Layers, stream: int, around: Around, value: Any) -> Any:
        if not self.in_forward:
            return self.call(layers, stream, around, value)
        # A later layer that takes a gradient inside its forward gets here in the midst of its own draws.
        with self.streams.borrowed(), reporting_to(None):
            return self.call(layers, stream, around, value)

    def note(self, layers: Layers, _gradients: object = None) -> None:
        self.layers = layers

    def witness(self, layers: Layers) -> Witness | None:
        if not self.is_checking or layers in self._witnessed:
            return None
        self._witnessed.add(layers)
        text = (
            f"{title_of(layers)} computed other values when it was recomputed, so its gradients are wrong. Keep the "
            "state that its forward pass changes in buffers, or leave it out with checkpointable_layers."
        )
        return Witness(lambda agrees: self.expect(agrees, lambda _: text))

    def expect(self, flags: Tensor, problem: Callable[[int], str]) -> None:
        """At the end of the step, warn with `problem(index)` of the first flag that is false."""
        self._expected.append((to_device(flags.flatten(), self.device), problem))

    def end_step(self) -> None:
        """All flags are read with one wait for the device."""
        values = iter(torch.cat([flags for flags, _ in self._expected]).tolist() if self._expected else ())
        for flags, problem in self._expected:
            if not all(own := list(itertools.islice(values, len(flags)))):
                self.warn_once(problem(own.index(False)))

    def warn_once(self, text: str) -> None:
        if self._warned is not None and text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, stacklevel=2)

    def refuse_inner_gradient(self) -> None:
        if self.in_forward:
            raise PipelineError(
                "it takes a gradient through an earlier block, which reentrant checkpointing cannot give. "
                'Set "use_reentrant": false in the config\'s "pipeline" section'
            )


def _apply(layer: Layer, value: Any) -> Any:
    return layer.function(*value.args, **value.kwargs) if type(value) is Call else layer.function(value)
