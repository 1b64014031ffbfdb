"""Call layers, each under its own random stream, and remember what all passes on a rank share."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from stagewise.averages import reporting_to
from stagewise.errors import PipelineError
from stagewise.model.chunk import Layer, title_of
from stagewise.runtime.replay import Witness
from stagewise.runtime.traits import Traits, traits_of
from stagewise.streams import Streams

Layers = tuple[Layer, ...]
Around = Callable[[], contextlib.AbstractContextManager[Any]] | None  # entered for each layer's call


class Call(NamedTuple):
    """A call's arguments, where they are more than one value."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Runner:
    def __init__(
        self, streams: Streams, device: torch.device, user_function: Callable[..., Any] | None, warns: bool
    ) -> None:
        self.streams, self.device, self.user_function = streams, device, user_function
        self.layers: Sequence[Layer] = ()  # those at work, for error messages
        self.in_forward = False
        self.is_lockstep = False  # whether other ranks run the same layers, which may then hold collectives
        self.is_checking = True  # in steps 1, 2, 4, 8 and so on: checks that are too slow for every step
        self.traits: Callable[[Layers], Traits] = functools.cache(traits_of)
        self._steps = 0
        self._witnessed: set[Layers] = set()
        self._warned: set[str] | None = set() if warns else None

    def start_step(self) -> None:
        self.forget_layers()  # the user may have changed them
        self._steps += torch.is_grad_enabled()
        self.is_checking = self._steps.bit_count() == 1
        self._witnessed.clear()

    def forget_layers(self) -> None:
        self.traits, self.layers = functools.cache(traits_of), ()

    def call(self, layers: Layers, stream: int, around: Around, value: Any) -> Any:
        for layer in layers:
            self.layers = alone = (layer,)
            self.streams.start_branch(stream, layer.index, torch_only=self.traits(alone).is_torchs)
            if around is None:
                value = layer.function(*value.args, **value.kwargs) if type(value) is Call else layer.function(value)
            else:
                with around():
                    value = (
                        layer.function(*value.args, **value.kwargs) if type(value) is Call else layer.function(value)
                    )
        return value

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
        return Witness(functools.partial(self.warn_once, text))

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
