"""Estimate the costs of chunks and stages from the profiled costs of single layers."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from stagewise.plan.actions import Blocks, Method
from stagewise.plan.costs import HEADERS_AHEAD, Link, PassCost, backlog_for
from stagewise.plan.layout import Layout
from stagewise.plan.profile import LayerBytes, LayerCost, OptimizerCost, Profile, RecomputeCost, SharedWeight

_FREE = Link()
_COLLECTIVE_HOPS = 3  # hops of a step's small collectives, for the data, the loss and the gradient norm
_HEADERS_IN_USE = 2  # per link, besides those posted or sent: one being packed and one being read


class BlockCost(NamedTuple):
    """The cost of consecutive layers. Most fields are as in `LayerTimes` and `LayerBytes`."""

    forward: float
    backward: float  # without recomputation
    replay: float
    deferring_extra: float  # added to the forward pass
    input_gradient: float
    weight_gradient: float
    input: int
    output: int
    saved: int
    saved_input: int
    saved_output: int
    forward_peak: int
    backward_peak: int
    deferring_peak: int
    deferred: int
    weights_temporaries: int
    recomputed_bytes: int = 0  # bytes that a block holds once it is recomputed
    replay_peak: int = 0


def not_checkpointed(layer: LayerCost) -> BlockCost:
    """Return the cost of a layer that is not checkpointed."""
    t, b = layer.times, layer.bytes
    extra = max(t.deferring_forward - t.forward, 0.0)
    times = t.forward, t.backward, 0.0, extra, t.input_gradient, t.weight_gradient
    sizes = b.input, b.output, b.saved, b.saved_input, b.saved_output, b.forward_peak, b.backward_peak
    return BlockCost(*times, *sizes, b.deferring_peak, b.deferred, max(b.weights_peak - b.deferred, 0))


def joined(first: BlockCost, second: BlockCost) -> BlockCost:
    """Return the cost of running `first` and then `second`."""
    retained = first.saved - min(first.saved_output, second.saved_input)
    return BlockCost(
        first.forward + second.forward,
        first.backward + second.backward,
        first.replay + second.replay,
        first.deferring_extra + second.deferring_extra,
        first.input_gradient + second.input_gradient,
        first.weight_gradient + second.weight_gradient,
        first.input,
        second.output,
        retained + second.saved,
        first.saved_input,
        second.saved_output,
        max(first.forward_peak, first.saved - first.saved_output + second.forward_peak),
        max(first.backward_peak, retained + second.backward_peak),
        max(first.deferring_peak + second.deferred, retained + second.deferring_peak),
        first.deferred + second.deferred,
        max(first.weights_temporaries, second.weights_temporaries),
    )


def recomputed(layers: Sequence[LayerCost], method: Method, keep: tuple[str, ...] = ()) -> BlockCost:
    """Return the cost of layers that are checkpointed as one block."""
    if method is Method.CHEAP and len(layers) == 1:
        return _selective(not_checkpointed(layers[0]), layers[0].recompute_cost(method, keep))
    if layers[0].is_segment and (len(layers) > 1 or not layers[0].can_recompute):
        each = [recomputed([one], method) if one.can_recompute else not_checkpointed(one) for one in layers]
        total = functools.reduce(joined, each)
        rest = total.saved - each[-1].saved
        return total._replace(
            recomputed_bytes=rest + each[-1].recomputed_bytes, replay_peak=rest + each[-1].replay_peak
        )
    inner, last = functools.reduce(joined, map(not_checkpointed, layers)), layers[-1]
    cost = last.recompute_cost(Method.FULL)
    before_last = inner.forward - last.times.forward
    replay_peak = inner.forward_peak + (inner.input - inner.saved_input if len(layers) > 1 else 0)
    copied = sum(layer.bytes.copied for layer in layers)  # the block saves a snapshot of its buffers
    replay_peak += 2 * copied  # and recomputation sets the current ones aside
    saved, saved_input = inner.input + copied, inner.input
    if last.is_segment:  # its input includes activations that only pass through it, and its other code saves some
        saved, saved_input = cost.saved, inner.saved_input
    return inner._replace(
        forward=before_last + cost.forward,
        replay=before_last + cost.replay,
        saved=saved,
        saved_input=saved_input,
        saved_output=0,
        forward_peak=replay_peak + inner.input,  # the copy, in case the block writes into its input
        backward_peak=max(inner.backward_peak + copied, replay_peak + inner.output),
        deferring_peak=max(inner.deferring_peak + copied, replay_peak + inner.output),
        recomputed_bytes=inner.saved + copied,
        replay_peak=replay_peak,
    )


def _selective(plain: BlockCost, cost: RecomputeCost) -> BlockCost:
    extra = max(cost.saved - cost.saved_input - cost.saved_output, 0)  # at most this much is kept but not saved
    return plain._replace(
        forward=cost.forward,
        replay=cost.replay,
        saved=cost.saved,
        saved_input=cost.saved_input,
        saved_output=cost.saved_output,
        forward_peak=cost.forward_peak,
        backward_peak=cost.backward_peak,
        deferring_peak=max(plain.deferring_peak, cost.backward_peak) + extra,
        recomputed_bytes=max(plain.saved, cost.saved),
        replay_peak=plain.forward_peak + extra,
    )


class StaticMemory(NamedTuple):
    """The part of a stage's memory that does not depend on the micro-batches in flight."""

    weights: int
    optimizer: int
    gradients: int
    in_transit: int  # the data, the headers, a bucket of gradients that is being filled, and the step's first buffers
    update: int


class Estimator:
    """Computes and caches the costs of any range of layers in one profiled model."""

    def __init__(self, profile: Profile, micro_batches: int) -> None:
        self.profile, self._count = profile, micro_batches
        known = profile.scales or (1.0,)
        self.scales = [known[number * len(known) // micro_batches] for number in range(micro_batches)]
        self.of_range = functools.cache(self._of_range)
        self.joins = 0  # a measure of the work done so far
        self._total = functools.cache(self._total_of)
        layers = self.layers_in(0, len(profile.layers))
        self._plain = [not_checkpointed(layer) for layer in layers]
        self._copied = [0, *itertools.accumulate(layer.bytes.copied for layer in layers)]
        self._unmovable = [0, *itertools.accumulate(layer.bytes.unmovable for layer in layers)]
        self._cached = [(at, layer.bytes.cached) for at, layer in enumerate(layers) if layer.bytes.cached]
        self.offloaded = functools.cache(self._offloaded)
        alike = functools.cache(recomputed)
        self._block = functools.cache(lambda block: alike(profile.layers[block.start : block.stop], *block[2:]))

    def _total_of(self, start: int, stop: int, blocks: Blocks) -> BlockCost:
        parts: list[BlockCost] = []
        for block in blocks:
            parts += *self._plain[start : block.start], self._block(block)
            start = block.stop
        parts += self._plain[start:stop]
        self.joins += len(parts)
        return functools.reduce(joined, parts)

    def _of_range(self, start: int, stop: int, blocks: Blocks, early: bool, deferring: bool) -> PassCost:
        profile, last_block = self.profile, self._block(blocks[-1]) if blocks else None
        is_last = stop == len(profile.layers)
        end = len(self._plain) if is_last else stop  # with the loss
        sent, gradient = (0, 0) if is_last else self.messages(stop)
        received, returned = self.messages(start) if start else (0, 0)
        total = self._total(start, end, blocks)

        # A message is one allocation, so any tensor in it, including the labels, keeps all of it alive.
        rest_of_input = max(max(received, total.input) - total.saved_input, 0)
        pinned = rest_of_input if start and (total.saved_input or is_last) else 0
        # Chunks take turns, so a cache of the latest micro-batch's masks leaves each pass with a copy of its own.
        cached = self._cached_bytes(start, end, blocks) if self._cached else 0
        pinned, rest_of_input = pinned + cached, rest_of_input + cached
        kept = total.saved + pinned
        packing = total.saved + total.output - total.saved_output + sent
        deferred = total.deferred + pinned if deferring else 0
        backward_peak = pinned + self._partial_gradients(start, stop)
        backward_peak += total.deferring_peak if deferring else total.backward_peak
        backward_peak = max(backward_peak, deferred + 2 * returned)

        ahead, recomputed_bytes, recompute_peak = 0.0, kept, kept
        if early and last_block:
            backward_peak = max(backward_peak, pinned + self._early_backward_peak(start, end, blocks, deferring))
            ahead = last_block.replay
            recomputed_bytes = kept + max(last_block.recomputed_bytes - last_block.saved, 0)
            recompute_peak = kept + max(last_block.replay_peak - last_block.saved, 0)
        shared_calls = profile.call_seconds * (stop - start - 1 + bool(is_last and profile.loss))
        backward = total.input_gradient if deferring else total.backward
        # A pass keeps a snapshot of the buffers, and each of its computations sets the current ones aside.
        copied = self._copied[end] - self._copied[start]
        return PassCost(
            forward=total.forward + total.deferring_extra * deferring,
            backward=max(backward - shared_calls, backward / 2) + total.replay - ahead,
            recompute=ahead,
            weights=total.weight_gradient * deferring,
            forward_peak=max(total.forward_peak, packing) + rest_of_input + 2 * copied,
            kept=kept + copied,
            recompute_peak=recompute_peak + copied,
            recomputed=recomputed_bytes + copied,
            backward_peak=max(backward_peak, recomputed_bytes + gradient) + 2 * copied,
            deferred=deferred + copied * deferring,
            weights_peak=deferred + total.weights_temporaries + 2 * copied * deferring,
            offloadable=max(kept - cached - (self._unmovable[end] - self._unmovable[start]), 0),
        )

    def _cached_bytes(self, start: int, end: int, blocks: Blocks) -> int:
        whole = {at for block in blocks if block.method is not Method.CHEAP for at in range(*block[:2])}
        return max((size for at, size in self._cached if start <= at < end and at not in whole), default=0)

    def _offloaded(self, ranges: tuple[tuple[int, int], ...]) -> tuple[int, int]:
        """Return the bytes of these layers' weights, and of their gradients, that are kept in host memory."""
        if "weights" not in self.profile.offload:
            return 0, 0
        trained = "optimizer" in self.profile.offload  # a weight is kept where its optimizer runs
        sizes = [layer.bytes for part in ranges for layer in self.layers_in(*part)]
        tied = [each for each in self._tied(ranges) if each.can_offload and (trained or not each.gradient_bytes)]
        weights = sum(size.frozen_weights + size.trained_weights * trained for size in sizes)
        gradients = sum(size.trainable for size in sizes) + sum(each.gradient_bytes for each in tied)
        return weights + sum(each.bytes for each in tied), gradients * trained

    def _holds(self, ranges: Sequence[tuple[int, int]], layer: int) -> bool:
        return any(start <= min(layer, len(self.profile.layers) - 1) < stop for start, stop in ranges)

    def _tied(self, ranges: Sequence[tuple[int, int]]) -> list[SharedWeight]:
        """Return the weights that these layers use, but that are counted in another layer."""
        holds = functools.partial(self._holds, ranges)
        return [each for each in self.profile.shared if any(map(holds, each.layers)) and not holds(each.layers[0])]

    def _early_backward_peak(self, start: int, end: int, blocks: Blocks, deferring: bool) -> int:
        """A selective block that was recomputed early holds all its saved tensors at once, unlike one that waits."""
        if blocks[-1].method is not Method.CHEAP:
            return 0
        total = self._total(start, end, blocks[:-1])
        return total.deferring_peak if deferring else total.backward_peak

    def _partial_gradients(self, start: int, stop: int) -> int:
        """Return the partial gradients' bytes. Autograd holds one from a weight's last use in a chunk to its first."""
        reused = (weight for weight in self.profile.shared if sum(start <= i < stop for i in weight.layers) > 1)
        return sum(weight.gradient_bytes for weight in reused)

    def messages(self, boundary: int) -> tuple[int, int]:
        """Return the bytes of the output and the gradient that are sent if the model is split before this layer."""
        sizes = self.profile.layers[boundary - 1].bytes
        return sizes.message, sizes.gradient_message

    def layers_in(self, start: int, stop: int) -> Sequence[LayerCost]:
        loss = self.profile.loss
        return (*self.profile.layers[start:stop], *([loss] if loss and stop == len(self.profile.layers) else []))

    def static_memory(self, ranges: Sequence[tuple[int, int]]) -> StaticMemory:
        """Return the device's part. It leaves out the weights and gradients that are there only for their passes."""
        profile, end, tied = self.profile, len(self.profile.layers), self._tied(ranges)
        sizes = [layer.bytes for start, stop in ranges for layer in self.layers_in(start, stop)]
        offloaded_weights, offloaded_gradients = self.offloaded(tuple(ranges))
        gradients = sum(size.trainable for size in sizes) + sum(weight.gradient_bytes for weight in tied)
        gradients -= offloaded_gradients
        links = sum((start > 0) + (stop < end) for start, stop in ranges)
        state, stepping, _ = (0, 0, 0) if "optimizer" in profile.offload else _optimizer(profile.optimizer, sizes)
        return StaticMemory(
            weights=sum(size.weights for size in sizes) + sum(weight.bytes for weight in tied) - offloaded_weights,
            optimizer=state,
            gradients=gradients,
            in_transit=self._count * profile.batch_bytes * (self._holds(ranges, 0) or self._holds(ranges, end))
            + min(profile.bucket_bytes, gradients)
            + sum(size.copied for size in sizes)
            + links * (min(self._count, HEADERS_AHEAD) + _HEADERS_IN_USE) * profile.header_bytes
            + profile.cached_bytes,
            update=max(stepping, min(profile.bucket_bytes, gradients) * (profile.optimizer.sharers > 1)),
        )

    def host_bytes(self, ranges: Sequence[tuple[int, int]]) -> int:
        """Return the bytes that a stage with these layers offloads, other than activations."""
        profile, (weights, gradients) = self.profile, self.offloaded(tuple(ranges))
        if "optimizer" not in profile.offload:
            return weights
        sizes = [layer.bytes for part in ranges for layer in self.layers_in(*part)]
        state, stepping, stepped = _optimizer(profile.host_optimizer, sizes)
        is_wide = all(size.trained_weights >= size.trainable for size in sizes)  # otherwise `state` has the masters
        masters = stepped * (is_wide and "weights" not in profile.offload)
        return weights + state + masters + (gradients or stepped) + max(stepping, min(profile.bucket_bytes, gradients))


def _optimizer(cost: OptimizerCost, sizes: Sequence[LayerBytes]) -> tuple[int, int, int]:
    """Return the bytes of the state, of the step's temporaries, and of the gradients that one rank steps."""
    trainable, largest = sum(size.trainable for size in sizes), max(size.largest_trainable for size in sizes)
    stepped = (trainable + largest * (cost.sharers - 1)) / cost.sharers  # the most that ZeRO assigns to one rank
    stepping = cost.temporaries * stepped + cost.temporaries_of_largest * largest
    return int(cost.state * stepped), int(max(stepping, min(cost.master_bucket, stepped / 2))), int(stepped)


class ProfiledCosts:
    """The simulator's costs for one placement of a profiled model. Every micro-batch has the same sizes.

    `speeds` gives each stage's compute speed relative to the profiled device. The default is the profile's.
    """

    def __init__(
        self, estimator: Estimator, layout: Layout, bounds: Sequence[int], bundle: int = 1, speeds: Sequence[float] = ()
    ) -> None:
        self._links = {
            pair: link._replace(overhead=link.overhead - link.envelope * (1 - 1 / bundle))
            for pair, link in estimator.profile.links.items()
        }
        self._estimator, self._layout, self._bounds = estimator, layout, bounds
        self._speeds = speeds or estimator.profile.speeds or (1.0,) * layout.stages
        self.static_memory = [estimator.static_memory(layout.ranges_of(i, bounds)) for i in range(layout.stages)]
        self._messages = [estimator.messages(boundary) for boundary in bounds[1:-1]]

    def of_pass(self, chunk: int, micro_batch: int, blocks: Blocks, *, early: bool, deferring: bool) -> PassCost:
        cost = self._estimator.of_range(self._bounds[chunk], self._bounds[chunk + 1], blocks, early, deferring)
        speed = self._speeds[self._layout.stage_of[chunk]] / self._estimator.scales[micro_batch]
        return cost if speed == 1 else PassCost._make((*(seconds / speed for seconds in cost[:4]), *cost[4:]))

    def message_bytes(self, cut: int, micro_batch: int, is_gradient: bool) -> int:
        return self._messages[cut][is_gradient]

    def header_bytes(self) -> int:
        return self._estimator.profile.header_bytes

    def link(self, stage: int, other: int) -> Link:
        return self._links.get((stage, other) if stage < other else (other, stage), _FREE)

    def resting_bytes(self, stage: int) -> int:
        own = self.static_memory[stage]
        return own.weights + own.optimizer + own.in_transit

    def gradient_bytes(self, chunk: int) -> int:
        stage = self._layout.stage_of[chunk]
        if {"optimizer", "weights"} <= set(self._estimator.profile.offload):
            return self.offloaded_bytes("gradients", chunk)
        if self._estimator.profile.shared:  # any chunk may use another's weights, and the last runs backward first
            return self.static_memory[stage].gradients * (chunk == self._layout.chunks_of(stage)[-1])
        layers = self._estimator.layers_in(self._bounds[chunk], self._bounds[chunk + 1])
        return sum(layer.bytes.trainable for layer in layers)

    def update_bytes(self, stage: int) -> int:
        return self.static_memory[stage].update

    def update_seconds(self, stage: int) -> float:
        profile, ranges = self._estimator.profile, self._layout.ranges_of(stage, self._bounds)
        sizes = [layer.bytes for part in ranges for layer in self._estimator.layers_in(*part)]
        trainable = sum(size.trainable for size in sizes)
        gradients = self.static_memory[stage].gradients + self._estimator.offloaded(ranges)[1]
        slowest = max(profile.links.values(), default=_FREE, key=lambda link: link.seconds_per_byte)
        tied = 2 * (gradients - trainable) * slowest.seconds_per_byte
        step = trainable * profile.optimizer.seconds / self._speeds[stage]
        if "optimizer" in profile.offload:
            copied = 2 * trainable * ("weights" not in profile.offload)  # the gradients, and the master weights
            step = trainable * profile.host_optimizer.seconds + copied * profile.host_seconds_per_byte
        return step / profile.optimizer.sharers + tied + _COLLECTIVE_HOPS * (slowest.latency + 2 * slowest.overhead)

    def offloaded_bytes(self, what: str, chunk: int) -> int:
        return self._estimator.offloaded(((self._bounds[chunk], self._bounds[chunk + 1]),))[what == "gradients"]

    def host_bytes(self, stage: int) -> int:
        return self._estimator.host_bytes(self._layout.ranges_of(stage, self._bounds))

    def host_seconds_per_byte(self) -> float:
        return self._estimator.profile.host_seconds_per_byte

    def backlog(self) -> int | None:
        return backlog_for(self._estimator.profile.offload)
