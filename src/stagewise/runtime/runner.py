"""Call layers, each with its own RNG stream, and hold the state that all passes on a rank share."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise.distributed.shards import local, sharding_of
from stagewise.errors import PipelineError
from stagewise.model.chunk import BlockCall, Layer, StepOptions, title_of
from stagewise.model.definition import ModelDefinition
from stagewise.runtime.activations.replay import DeterminismCheck
from stagewise.runtime.properties import LayerProperties
from stagewise.runtime.sharded_rng import ShardedRNG
from stagewise.utils.averages import reporting_to
from stagewise.utils.strides import to_device

Layers = tuple[Layer, ...]
Around = Callable[[], contextlib.AbstractContextManager[Any]] | None  # entered around each layer call
Watcher = Callable[[Layer, int, Any], None]  # called with each layer, its RNG stream and its output
_NOTHING = contextlib.nullcontext()
_SLOW_RNN_DROPOUT = (
    "An nn.RNN, nn.LSTM or nn.GRU has dropout > 0. Each layer call has its own seed, so cuDNN rebuilds its dropout "
    "state for every call, which is slow. Use RNNs with num_layers=1 and dropout=0, with nn.Dropout between them."
)


class Call(NamedTuple):
    """The arguments of a call that takes anything other than one positional value."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(slots=True)
class PassState:
    """The progress of one micro-batch through one chunk."""

    stream: int  # identifies its RNG stream
    options: StepOptions
    layers: Sequence[Layer] = ()  # the running layers, for error messages
    in_forward: bool = True

    def note(self, layers: Layers, _gradients: object = None) -> None:
        self.layers = layers

    def check_not_in_forward(self) -> None:
        if self.in_forward:
            raise PipelineError(
                "it computes a gradient through an earlier block, which reentrant checkpointing does not support. "
                'Set "use_reentrant": false in the config\'s "pipeline" section'
            )


class Runner:
    """Calls layers under the model's RNG and autocast settings, and collects warnings about them."""

    def __init__(
        self,
        definition: ModelDefinition,
        checkpoint_function: Callable[..., Any] | None = None,
        checks: bool = False,
        watcher: Watcher | None = None,
    ) -> None:
        """If `checks` is true, warn about layers that make results differ from single-process training."""
        grid = definition.grid
        self.rng, self.device, self.loss_fn = definition.rng, grid.comm.device, definition.loss_fn
        self.user_function, self._watcher = checkpoint_function, watcher
        self._autocast = definition.precision.autocast
        self._shard, self._shards = grid.get_slice_parallel_rank(), grid.slice_parallel_size
        self._is_bare = self._autocast is None and self._shards == 1 and watcher is None
        self._sharded_rng_layers: set[int] = set()  # layers seen to use random numbers on sharded tensors

        self.is_checking = checks  # true in steps 1, 2, 4, 8, ..., since the checks are too slow for every step
        self.properties: Callable[[Layers], LayerProperties] = functools.cache(LayerProperties)
        self._checks, self._steps = checks, 0
        self._checked_blocks: set[Layers] = set()
        self._expected: list[tuple[Tensor, Callable[[int], str]]] = []
        self._warned: set[str] | None = set() if checks and grid.data_parallel_id == self._shard == 0 else None

    def check_layers(self, module: nn.Module) -> None:
        has_dropout = (part.dropout for part in module.modules() if isinstance(part, nn.RNNBase))
        if self.device.type == "cuda" and any(has_dropout):
            self.warn_once(_SLOW_RNN_DROPOUT)

    def start_step(self, training: bool) -> None:
        self.forget_layers()  # the user may have changed them
        self._steps += training
        self.is_checking = self._checks and self._steps.bit_count() == 1
        self._checked_blocks.clear()
        self._expected.clear()

    def forget_layers(self) -> None:
        self.properties = functools.cache(LayerProperties)

    def call(self, layers: Layers, state: PassState, around: Around, value: Any) -> Any:
        for layer in layers:
            state.layers = alone = (layer,)
            self.rng.start_branch(state.stream, layer.rng_branch, torch_only=self.properties(alone).is_builtin)
            if around is None and self._is_bare:
                value = _apply(layer, value, state.options)
            else:
                with self._casting(layer), self._sharded_rng(layer, state.stream), around() if around else _NOTHING:
                    value = _apply(layer, value, state.options)
                if self._watcher is not None:
                    self._watcher(layer, state.stream, value)
        return value

    def _casting(self, layer: Layer) -> contextlib.AbstractContextManager[Any]:
        """Autocast is entered per layer, so that which weight casts are cached does not depend on the split."""
        if self._autocast is None or isinstance(layer, BlockCall):  # its segment has entered it
            return _NOTHING
        return torch.autocast(self.device.type, self._autocast)

    def _sharded_rng(self, layer: Layer, stream: int) -> contextlib.AbstractContextManager[Any]:
        """Tracking sharded tensors is slow, so layers not known to need it are tracked only in checking steps."""
        if self._shards == 1 or not (self.is_checking or layer.index in self._sharded_rng_layers):
            return _NOTHING
        shards = [local(p) for p in self.properties((layer,)).parameters if sharding_of(p, self._shards)]
        key, on_draw = (stream, layer.rng_branch, self._shard), lambda: self._sharded_rng_layers.add(layer.index)
        return ShardedRNG(self.rng, key, shards, on_draw) if shards else _NOTHING

    def call_again(self, layers: Layers, state: PassState, around: Around, value: Any) -> Any:
        """Recompute layers."""
        if not state.in_forward:
            return self.call(layers, state, around, value)
        # A later layer that computes a gradient in its forward pass gets here while its own RNG stream is active.
        with self.rng.fork_rng(), reporting_to(None):
            return self.call(layers, state, around, value)

    def check(self, layers: Layers) -> DeterminismCheck | None:
        """Return a determinism check for a block, once per checking step."""
        if not self.is_checking or layers in self._checked_blocks:
            return None
        self._checked_blocks.add(layers)
        text = (
            f"{title_of(layers)} computed other values when it was recomputed, so its gradients are wrong. Keep the "
            "state that its forward pass modifies in buffers, or exclude it with checkpointable_layers."
        )
        return DeterminismCheck(lambda agrees: self.expect(agrees, lambda _: text))

    def expect(self, flags: Tensor, problem: Callable[[int], str]) -> None:
        """At the end of the step, warn with `problem(index)` for the first flag that is false."""
        self._expected.append((to_device(flags.flatten(), self.device), problem))

    def end_step(self) -> None:
        """Issue the warnings of `expect`, with one device synchronization."""
        values = iter(torch.cat([flags for flags, _ in self._expected]).tolist() if self._expected else ())
        for flags, problem in self._expected:
            if not all(own := list(itertools.islice(values, len(flags)))):
                self.warn_once(problem(own.index(False)))

    def warn_once(self, text: str) -> None:
        if self._warned is not None and text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, stacklevel=2)


def _apply(layer: Layer, value: Any, options: StepOptions) -> Any:
    function = functools.partial(layer.function, options=options) if layer.takes_options else layer.function
    return function(*value.args, **value.kwargs) if type(value) is Call else function(value)
