"""The interface between a model and the executor, which runs chunks without knowing how their layers connect."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import nn


class StepOptions(NamedTuple):
    """A step's options for the last layer."""

    loss_slices: int = 1  # one of the definition's `loss_slices`
    returns_outputs: bool = False  # the caller wants the model's outputs, and not only the loss
    loss_scale: float = 1.0  # roughly the gradient of a micro-batch's mean loss


DEFAULT_OPTIONS = StepOptions()


@dataclass(frozen=True, eq=False)
class Layer:
    """The unit of RNG seeding, recomputation and profiling. The loss counts as one more layer, after the last."""

    index: int
    title: str  # for messages
    function: Callable[..., Any]
    module: nn.Module | None
    takes_options: bool = False  # whether the function also takes the `StepOptions`, as `options`
    can_recompute: bool = True

    @property
    def rng_branch(self) -> int:
        return self.index

    def trains(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters())

    def parameters(self) -> Iterable[nn.Parameter]:
        return () if self.module is None else self.module.parameters()


@dataclass(frozen=True, eq=False, kw_only=True)
class Segment(Layer):
    """A part of a model's own forward pass, with at most one block. `module` only holds its weights.

    Consecutive segments run in one call, `function(value, segments, context)`, where `context` is a `SegmentContext`.
    """

    describe: Callable[[], Any]  # returns what determined the cost of its latest run in the profiler


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockCall(Layer):
    """One call of a segment's block. Only this part of a segment can be recomputed."""

    branch: int

    @property
    def rng_branch(self) -> int:
        return self.branch


def title_of(layers: Sequence[Layer]) -> str:
    return layers[0].title if len(layers) == 1 else f"{layers[0].title} to {layers[-1].title}"


class Context(Protocol):
    options: StepOptions

    @property
    def labels(self) -> Any:
        """The micro-batch's labels, which are sent from stage to stage along with the activations."""

    def run(self, layers: Sequence[Layer], *args: Any, **kwargs: Any) -> Any:
        """Call the first layer with these arguments, and each later layer with the previous one's output."""


class SegmentContext(Protocol):
    options: StepOptions

    @property
    def stream(self) -> int:
        """The micro-batch's RNG stream."""

    def start(self) -> None:
        """Note that the replay of earlier chunks has ended."""

    def enter(self, layer: Layer) -> None:
        """Note the segment that is running."""

    def recomputes(self, layer: Layer) -> bool:
        """Return whether the plan checkpoints this segment."""

    def call(self, layer: BlockCall, value: Any, recompute: bool) -> None: ...

    def deferring(self) -> AbstractContextManager[Any]:
        """Return a context for an operation on weights outside a block, whose gradients the plan may defer."""


class Chunk(Protocol):
    @property
    def layers(self) -> Sequence[Layer]: ...

    def __call__(self, value: Any, context: Context) -> Any:
        """Return the next chunk's input or, from the last chunk, the model's output."""
