"""Activation checkpointing policies, one for each `Method`.

A policy runs the forward pass of a block and decides what is saved for its backward pass. To add one, implement
`ActivationPolicy` and list it in `_POLICIES`.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from stagewise.distributed import plain
from stagewise.model.chunk import Layer, title_of
from stagewise.plan.actions import Block, Method
from stagewise.runtime.activations.interceptor import OpInterceptor
from stagewise.runtime.activations.recompute import Frame, FrameRef
from stagewise.runtime.activations.reentrant import reenter, through_user_function
from stagewise.runtime.activations.replay import ForwardState, Replay, SavedInputs, SharedCopies
from stagewise.runtime.activations.tape import Tape
from stagewise.runtime.boundary import aliases
from stagewise.runtime.offloading.activations import SavedActivations
from stagewise.runtime.runner import Around, Layers, PassState, Runner
from stagewise.runtime.weight_grad import WeightGradQueue
from stagewise.utils.strides import overlapping
from stagewise.utils.tree import Flat, flatten


@dataclass(slots=True)
class ActivationState:
    """The state that the blocks of one chunk share for one micro-batch."""

    runner: Runner
    pass_state: PassState
    weight_grads: WeightGradQueue | None  # None unless weight gradients are deferred
    shared_copies: SharedCopies
    saved: SavedActivations | None = None  # if the pass will be offloaded
    # The last non-reentrant block, which a plan may recompute early.
    last_frame: weakref.ref[Frame] | weakref.ref[Tape] | None = None
    on_tape: Callable[[Tape], None] | None = None  # lets the profiler study a tape

    def call(self, layers: Layers, value: Any) -> Any:
        """Run layers in the forward pass."""
        return self.runner.call(layers, self.pass_state, self.interceptor(), value)

    def interceptor(self, recomputed: FrameRef = None) -> Around:
        """Return a factory of `OpInterceptor`, or None if no operator needs to be intercepted."""
        return None if self.weight_grads is None else functools.partial(OpInterceptor, self.weight_grads, recomputed)

    def warn_not_checkpointed(self, layers: Layers, reason: str) -> None:
        self.runner.warn_once(f"{title_of(layers)} runs without activation checkpointing: {reason}")


class ActivationPolicy(Protocol):
    def run(self, layers: Layers, value: Any, inputs: Flat, state: ActivationState) -> Any:
        """Run a block's forward pass on `value` and return its output. `inputs` is `flatten(value)`."""


class FullRecompute:
    """Non-reentrant checkpointing that saves only the block's input."""

    def run(self, layers: Layers, value: Any, inputs: Flat, state: ActivationState) -> Any:
        runner, properties = state.runner, state.runner.properties(layers)
        frame = Frame()
        reference = weakref.ref(frame)  # the frame owns the replay, so a strong reference would be a cycle
        interceptor = state.interceptor(reference)
        recompute = functools.partial(runner.call_again, layers, state.pass_state, interceptor)
        saved_inputs = SavedInputs(inputs, state.shared_copies, properties.may_write_input)
        replay = Replay(recompute, saved_inputs, ForwardState(properties.state), runner.check(layers))
        with frame.recording():
            value = state.call(layers, value)
        outputs = flatten(value)
        if not saved_inputs.finalize(inputs, outputs, state.shared_copies):
            state.warn_not_checkpointed(layers, "it modifies in place an input that shares its memory with another.")
            frame.keep_tensors()
            return value
        frame.release_tensors(replay)
        if state.saved is not None:
            saved_inputs.replace_tensors(state.saved.alias)
        if self._replaces_graph(outputs):
            return reenter(inputs, outputs, replay, state.pass_state.check_not_in_forward)
        state.last_frame = reference
        return value

    def _replaces_graph(self, outputs: Flat) -> bool:
        """Return whether to replace the block's autograd graph with one reentrant node."""
        return False


@dataclass(frozen=True)
class SelectiveRecompute:
    """Keeps the results of the operators in `keep`, and recomputes each other saved tensor when it is needed."""

    keep: tuple[str, ...]

    def run(self, layers: Layers, value: Any, inputs: Flat, state: ActivationState) -> Any:
        runner, properties = state.runner, state.runner.properties(layers)
        if properties.is_compiled:  # its kernels do not go through torch's dispatcher
            return FullRecompute().run(layers, value, inputs, state)
        tape = Tape(self.keep, properties.parameters, runner.rng.generators)
        if (check := runner.check(layers)) is not None:
            tape.check = check.of_one
        if state.on_tape is not None:
            state.on_tape(tape)
        with tape.recording(), tape:
            value = state.call(layers, value)
        tape.finish(flatten(value).tensors, state.saved)
        state.last_frame = weakref.ref(tape)
        return value


class ReentrantRecompute(FullRecompute):
    """Reentrant checkpointing. It falls back to the non-reentrant kind wherever it would be incorrect."""

    def run(self, layers: Layers, value: Any, inputs: Flat, state: ActivationState) -> Any:
        if overlapping(inputs.tensors):  # only the layers' own graph knows that a write to one input changes another
            return FullRecompute().run(layers, value, inputs, state)
        if state.runner.properties(layers).may_write_input:
            value = inputs.build(aliases(inputs.tensors))
        return super().run(layers, value, inputs, state)

    def _replaces_graph(self, outputs: Flat) -> bool:
        # Tensors that are hidden in an object, or are views of one another, cannot be detached from their graph.
        return _first_opaque(outputs) is None and not overlapping(outputs.tensors)


class CustomRecompute:
    """Checkpointing with the user's `activation_checkpoint_func`, which may be reentrant."""

    def run(self, layers: Layers, value: Any, inputs: Flat, state: ActivationState) -> Any:
        def fallback(value: Any) -> Any:
            return FullRecompute().run(layers, value, flatten(value), state)

        if state.runner.user_function is None or overlapping(inputs.tensors):  # as in ReentrantRecompute
            return fallback(value)
        call = functools.partial(state.runner.call, layers, state.pass_state, None)
        forward_state = ForwardState(state.runner.properties(layers).state)
        return through_user_function(state.runner.user_function, call, fallback, inputs, forward_state)


_POLICIES: Mapping[Method, ActivationPolicy] = {
    Method.FULL: FullRecompute(),
    Method.REENTRANT: ReentrantRecompute(),
    Method.CUSTOM: CustomRecompute(),
}


def checkpoint_block(layers: Layers, block: Block, value: Any, state: ActivationState) -> Any:
    """Run a block's forward pass under its policy, or warn if the block cannot be checkpointed."""
    inputs, state.pass_state.layers = flatten(value), layers
    if reason := why_not_checkpointed(layers, block.method, inputs):
        state.warn_not_checkpointed(layers, reason)
        return state.call(layers, value)
    policy = SelectiveRecompute(block.keep) if block.method is Method.CHEAP else _POLICIES[block.method]
    return policy.run(layers, value, inputs, state)


def why_not_checkpointed(layers: Sequence[Layer], method: Method, inputs: Flat) -> str | None:
    """Return the reason why a block cannot be checkpointed with these inputs, or None if it can."""
    if inputs.others and (opaque := _first_opaque(inputs)) is not None:
        return f"its input holds a {type(opaque).__name__}, which might change before the block is recomputed."
    floats = (tensor.is_floating_point() or tensor.is_complex() for tensor in inputs.tensors)
    if method is Method.REENTRANT and not any(floats) and any(layer.trains() for layer in layers):
        return (
            "it has no floating-point input, which the reentrant mode needs. To checkpoint it too, set "
            "use_reentrant: false in the config's pipeline section."
        )
    return None


def _first_opaque(flat: Flat) -> Any:
    return next((other for other in flat.others if not (plain.is_plain(other) or callable(other))), None)
