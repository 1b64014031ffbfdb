"""What was measured about a model and the machines, as plain numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stagewise.plan.costs import Link


class LayerTimes(NamedTuple):
    """Seconds for one micro-batch."""

    forward: float = 0.0
    backward: float = 0.0
    # With the weight gradients deferred:
    deferring_forward: float = 0.0
    input_gradient: float = 0.0
    weight_gradient: float = 0.0
    # With recomputation of everything, or of all but the products:
    full_forward: float = 0.0
    full_replay: float = 0.0
    cheap_forward: float = 0.0
    cheap_replay: float = 0.0


class LayerBytes(NamedTuple):
    """For one micro-batch. A peak counts the layer's input, and in a backward pass its output's gradient."""

    input: int = 0
    output: int = 0
    message: int = 0  # if the model is cut after this layer
    gradient_message: int = 0
    saved: int = 0  # for the backward pass
    saved_input: int = 0  # the parts of `saved` that a neighbour may hold too
    saved_output: int = 0
    cheap_saved: int = 0
    forward_peak: int = 0
    backward_peak: int = 0
    deferring_peak: int = 0
    deferred: int = 0
    weights_peak: int = 0
    # Whatever the micro-batch; a tensor that several layers use counts at the first.
    weights: int = 0  # parameters and buffers
    trainable: int = 0  # as gradients, which may be wider than the weights
    largest_trainable: int = 0
    copied: int = 0  # buffers of which each snapshot takes a copy, since the forward pass writes them


class LayerCost(NamedTuple):
    times: LayerTimes
    bytes: LayerBytes
    can_cut_after: bool = True
    can_recompute: bool = True
    is_data_dependent: bool = False


class SharedWeight(NamedTuple):
    layers: tuple[int, ...]  # that use it
    bytes: int
    gradient_bytes: int


class OptimizerCost(NamedTuple):
    """For each byte of gradients. The state includes master weights. The defaults are Adam's, at its worst."""

    state: float = 2.0
    temporaries: float = 1.0
    temporaries_of_largest: float = 2.0  # for each byte of the largest parameter
    seconds: float = 0.0
    sharers: int = 1  # replicas among which ZeRO deals the parameters
    master_bucket: int = 0  # the bytes of weights that are compared with their masters at once


@dataclass(frozen=True)
class Profile:
    layers: tuple[LayerCost, ...]
    loss: LayerCost | None = None
    shared: tuple[SharedWeight, ...] = ()
    links: Mapping[tuple[int, int], Link] = field(default_factory=dict)  # by (lower stage, higher stage)
    optimizer: OptimizerCost = field(default_factory=OptimizerCost)
    call_seconds: float = 0.0  # to start a backward pass: part of each layer's time, but paid once a chunk
    batch_bytes: int = 0  # one micro-batch of data, where the device is the host
    shapes: tuple[Any, ...] = ()  # of the micro-batches that were measured
    header_bytes: int = 0  # likewise
    cached_bytes: int = 0  # what layers keep between calls outside their buffers, such as attention masks
    bucket_bytes: int = 0  # the most that summing gradients over ranks takes beside them

    def timed_by_size(self) -> "Profile":
        """With times that follow from the sizes, and so are the same whenever the model is measured."""

        def timed(layer: LayerCost) -> LayerCost:
            unit = 1.0 + layer.bytes.saved
            return layer._replace(times=LayerTimes(unit, 2 * unit, *[unit] * 6)._replace(cheap_replay=unit / 4))

        return replace(self, layers=tuple(map(timed, self.layers)), loss=self.loss and timed(self.loss), call_seconds=0)

    def covering(self, other: "Profile") -> "Profile":
        """With sizes that hold for both profiles' micro-batches."""

        def larger(own: LayerCost, theirs: LayerCost) -> LayerCost:
            sizes = LayerBytes(*map(max, own.bytes, theirs.bytes))
            return own._replace(bytes=sizes, is_data_dependent=own.is_data_dependent or theirs.is_data_dependent)

        return replace(
            self,
            layers=tuple(map(larger, self.layers, other.layers)),
            loss=self.loss and other.loss and larger(self.loss, other.loss),
            batch_bytes=max(self.batch_bytes, other.batch_bytes),
            cached_bytes=max(self.cached_bytes, other.cached_bytes),
        )
