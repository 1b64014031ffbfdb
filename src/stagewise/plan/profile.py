"""The measured costs of a model, its links and its optimizer, as plain numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stagewise.plan.actions import Method
from stagewise.plan.costs import Link


class LayerTimes(NamedTuple):
    """Seconds for one micro-batch."""

    forward: float = 0.0
    backward: float = 0.0
    # With the weight gradients deferred:
    deferring_forward: float = 0.0
    input_gradient: float = 0.0
    weight_gradient: float = 0.0


class LayerBytes(NamedTuple):
    """Bytes for one micro-batch. A peak includes the layer's input, and in a backward pass its output's gradient."""

    input: int = 0
    output: int = 0
    message: int = 0  # if the model is split after this layer
    gradient_message: int = 0
    saved: int = 0  # for the backward pass
    saved_input: int = 0  # the parts of `saved` that an adjacent layer may also hold
    saved_output: int = 0
    forward_peak: int = 0
    backward_peak: int = 0
    deferring_peak: int = 0
    deferred: int = 0
    weights_peak: int = 0
    # Independent of the micro-batch. A tensor that several layers use is counted in the first of them.
    weights: int = 0  # parameters and buffers
    trainable: int = 0  # the gradients' size; their dtype may be wider than the weights'
    largest_trainable: int = 0
    copied: int = 0  # buffers that each snapshot copies, because the forward pass writes them
    # For offloading:
    unmovable: int = 0  # the part of `saved` that stays on the device
    cached: int = 0  # saved tensors that the call did not create, such as masks that a chunk's layers share
    frozen_weights: int = 0  # the parts of `weights` that can be kept on the host
    trained_weights: int = 0


class RecomputeCost(NamedTuple):
    """The cost of one micro-batch when a layer is checkpointed with one method."""

    forward: float = 0.0  # seconds
    replay: float = 0.0  # seconds to recompute the activations
    saved: int = 0  # bytes kept for the backward pass
    # For selective recomputation, as in `LayerBytes`:
    saved_input: int = 0
    saved_output: int = 0
    forward_peak: int = 0
    backward_peak: int = 0
    keep: tuple[str, ...] = ()

    def covering(self, other: "RecomputeCost") -> "RecomputeCost":
        return RecomputeCost._make((*self[:2], *map(max, self[2:-1], other[2:-1]), self.keep))


# The selective method appears once for each `keep`. These are pairs because the planner's caches hash a layer's cost.
RecomputeCosts = tuple[tuple[Method, RecomputeCost], ...]


class LayerCost(NamedTuple):
    times: LayerTimes
    bytes: LayerBytes
    recompute: RecomputeCosts = ()
    can_split_after: bool = True
    can_recompute: bool = True
    is_data_dependent: bool = False
    is_segment: bool = False  # only a part of it is recomputed, and never together with another layer

    def recompute_cost(self, method: Method, keep: tuple[str, ...] = ()) -> RecomputeCost:
        return next((cost for own, cost in self.recompute if (own, cost.keep) == (method, keep)), RecomputeCost())

    def selections(self) -> list[tuple[str, ...]]:
        """Return each `keep` with which selective recomputation saves memory."""
        return [
            cost.keep for method, cost in self.recompute if method is Method.CHEAP and cost.saved < self.bytes.saved
        ]


class SharedWeight(NamedTuple):
    layers: tuple[int, ...]  # that use it
    bytes: int
    gradient_bytes: int
    can_offload: bool = False


class OptimizerCost(NamedTuple):
    """Costs per byte of gradients. The state includes master weights. The defaults are Adam's worst case."""

    state: float = 2.0
    temporaries: float = 1.0
    temporaries_of_largest: float = 2.0  # per byte of the largest parameter
    seconds: float = 0.0
    sharers: int = 1  # replicas among which ZeRO partitions the parameters
    master_bucket: int = 0  # the bytes of weights that are compared with their masters at once


@dataclass(frozen=True)
class Profile:
    layers: tuple[LayerCost, ...]
    loss: LayerCost | None = None
    shared: tuple[SharedWeight, ...] = ()
    links: Mapping[tuple[int, int], Link] = field(default_factory=dict)  # by (lower stage, higher stage)
    optimizer: OptimizerCost = field(default_factory=OptimizerCost)
    call_seconds: float = 0.0  # to start a backward pass: part of each layer's time, but paid once a chunk
    batch_bytes: int = 0  # one micro-batch of data, if the device is the CPU
    shapes: tuple[Any, ...] = ()  # of the micro-batches that were measured
    scales: tuple[float, ...] = ()  # the time of each micro-batch of a typical step, relative to the measured one
    header_bytes: int = 0  # of one message header, if the device is the CPU
    cached_bytes: int = 0  # what layers keep between calls outside their buffers, such as attention masks
    bucket_bytes: int = 0  # the maximum extra memory for reducing gradients across ranks
    speeds: tuple[float, ...] = ()  # of each stage's device, relative to the layers' times; all 1 by default
    host_optimizer: OptimizerCost = field(default_factory=OptimizerCost)  # if its state and step are on the host
    host_seconds_per_byte: float = 0.0  # of a copy between the device and the host
    offload: tuple[str, ...] = ()  # what the costs assume to be in host memory

    def timed_by_size(self) -> "Profile":
        """Return a copy whose times are derived from the sizes, and so are the same in every run."""

        def timed(layer: LayerCost) -> LayerCost:
            unit = 1.0 + layer.bytes.saved
            shares = (1.0 if method is Method.FULL else (1 - cost.saved / unit) / 2 for method, cost in layer.recompute)
            recompute = tuple(
                (method, cost._replace(forward=unit, replay=unit * share))
                for (method, cost), share in zip(layer.recompute, shares, strict=True)
            )
            return layer._replace(times=LayerTimes(unit, 2 * unit, unit, unit, unit), recompute=recompute)

        return replace(self, layers=tuple(map(timed, self.layers)), loss=self.loss and timed(self.loss), call_seconds=0)

    def covering(self, other: "Profile") -> "Profile":
        """Return a copy with the larger of each size, which is valid for both profiles' micro-batches."""

        def larger(own: LayerCost, theirs: LayerCost) -> LayerCost:
            sizes = LayerBytes(*map(max, own.bytes, theirs.bytes))
            known = {(method, cost.keep): cost for method, cost in theirs.recompute}
            pairs = ((method, cost, known.get((method, cost.keep))) for method, cost in own.recompute)
            recompute = tuple((method, cost.covering(other)) for method, cost, other in pairs if other is not None)
            varies = own.is_data_dependent or theirs.is_data_dependent
            return own._replace(bytes=sizes, recompute=recompute, is_data_dependent=varies)

        return replace(
            self,
            layers=tuple(map(larger, self.layers, other.layers)),
            loss=self.loss and other.loss and larger(self.loss, other.loss),
            batch_bytes=max(self.batch_bytes, other.batch_bytes),
            cached_bytes=max(self.cached_bytes, other.cached_bytes),
        )
