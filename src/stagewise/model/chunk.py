"""The seam between a model and the executor, which runs chunks and knows nothing of layer lists."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import nn


class StepOptions(NamedTuple):
    """What a step asks of the last layer."""

    loss_slices: int = 1  # one of the definition's `loss_slices`
    returns_outputs: bool = False  # the caller wants the model's outputs, and not only the loss


DEFAULT_OPTIONS = StepOptions()


@dataclass(frozen=True, eq=False)
class Layer:
    """The unit of random streams, recomputation and profiling. The loss is one too, after the last."""

    index: int
    title: str  # for messages
    function: Callable[..., Any]
    module: nn.Module | None
    takes_options: bool = False  # whether the function also takes the `StepOptions`, as `options`

    def trains(self) -> bool:
        return self.module is not None and any(parameter.requires_grad for parameter in self.module.parameters())


def title_of(layers: Sequence[Layer]) -> str:
    return layers[0].title if len(layers) == 1 else f"{layers[0].title} to {layers[-1].title}"


class Context(Protocol):
    options: StepOptions

    @property
    def labels(self) -> Any:
        """What came from the data beside the inputs. It travels with the micro-batch, hop by hop."""

    def run(self, layers: Sequence[Layer], *args: Any, **kwargs: Any) -> Any:
        """Call the first layer with these arguments, and each later one with the result before it."""


class Chunk(Protocol):
    @property
    def layers(self) -> Sequence[Layer]: ...

    def __call__(self, value: Any, context: Context) -> Any:
        """Return what the next chunk gets or, from the last chunk, the model's output."""
