"""What every rank knows about the whole model, before and after its layers are placed."""

import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from stagewise.config import Precision
from stagewise.distributed.grid import PipelineParallelGrid
from stagewise.errors import ConfigError
from stagewise.model.casting import cast_inputs
from stagewise.model.chunk import Chunk, Context, Layer
from stagewise.model.layer_list import LayerList
from stagewise.model.parameter_index import Key
from stagewise.model.rows import RowFormat
from stagewise.model.sharding import Sharder
from stagewise.utils.rng import RNG


@dataclass(eq=False, kw_only=True)
class ModelDefinition:
    """A list of layers. A model that is more than that overrides how it reads batches, names tensors and saves."""

    averages_outputs: ClassVar[bool] = True  # in eval_batch, as DeepSpeed does
    checkpoints_by_interval: ClassVar[bool] = True  # and in the mode that the config names

    grid: PipelineParallelGrid
    rng: RNG
    is_seeded: bool
    sharder: Sharder
    requested_layout: tuple[str | None, int | None]  # the placement, and the chunks on each stage
    rounds: int  # see `LayerList.rounds`
    forward: Callable[[Sequence[Layer], Any, Context], Any]  # runs layers through the user's module
    loss_fn: Any
    layer_names: list[str]
    # `initialize` drops these two, so that the other stages' layers can be freed.
    layer_list: LayerList | None
    example: Any
    precision: Precision = field(default_factory=Precision)
    rows: RowFormat = field(default_factory=RowFormat)

    @property
    def has_loss(self) -> bool:
        return self.loss_fn is not None

    def set_precision(self, precision: Precision) -> None:
        self.precision = precision

    def build_chunk(self, layers: Sequence[Layer], *, wrapped: bool = True) -> Chunk:
        """Connect consecutive layers that `layer_list` has built.

        Unless `wrapped`, the chunk bypasses `PipelineModule.forward`. The profiler needs this, because it cannot undo
        the side effects of a subclass's override, which would change what the model learns.
        """
        return _SequentialChunk(self, layers, wrapped)

    def parse_batch(self, item: Any) -> tuple[Any, Any]:
        """Return an item of the data as (inputs, labels)."""
        if isinstance(item, tuple | list) and len(item) >= (2 if self.has_loss else 1):
            return cast_inputs(item[0], self.precision), (item[1] if len(item) > 1 else None)
        found = f"has {len(item)} parts" if isinstance(item, tuple | list) else f"is a {type(item).__name__}"
        raise TypeError(f"a micro-batch must be a pair (inputs, labels), but this one {found}")

    def visible_output(self, output: Any) -> Any:
        """Return what `eval_batch` gives the user of the last layer's result."""
        return output

    def prefix(self, index: int) -> str:
        """Return a layer's name among the children of the `PipelineModule`."""
        return str(index) if index < len(self.layer_names) else "loss_fn"

    def fqn(self, key: Key) -> str:
        """Return a tensor's fully qualified name in the whole model."""
        return f"{self.prefix(key.layer)}.{key.name}"

    def ends_in_loss(self) -> bool:
        """Return whether the last layer is known to compute the loss."""
        return False

    def loss_slices(self) -> tuple[int, ...]:
        """Return the numbers of slices in which the last layer can run to save memory, the fastest first."""
        return (1,)

    def least_loss_bytes(self, inputs: Any, slices: int) -> int:
        """Return a lower bound on the last layer's memory for these inputs, without running it."""
        return 0

    def worst_case(self, inputs: Any) -> Any:
        """Return inputs of the same shapes that take as much memory as any."""
        return inputs

    def row_format(self) -> RowFormat:
        return self.rows

    def trial(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for forward passes that must leave no trace outside their layers, as in profiling."""
        return contextlib.nullcontext()

    def start_step(self) -> None:
        """Note that the forward passes of a step or an evaluation are about to run."""

    def after_loss(self) -> None:
        """Note that a training micro-batch's loss has been computed. This may `report` metrics."""

    def must_repeat(self) -> bool:
        """Return whether the passes since `start_step` were invalid, and must be run again. All ranks call this."""
        return False

    def whole_model(self, stage: Any) -> Any:
        """Return the `WholeModel` on which code such as `generate` can run."""
        raise ConfigError("A list of layers has no generate(). Use a model from split or from_pretrained.")

    def save_pretrained(
        self, stage: Any, folder: str | os.PathLike[str], gather: Callable[[Collection[str]], Any]
    ) -> None:
        raise self.grid.comm.mark_collective(
            ConfigError("save_pretrained is not for a list of layers. Use save_checkpoint or full_state_dict.")
        )


@dataclass(frozen=True, eq=False)
class _SequentialChunk:
    definition: ModelDefinition
    layers: Sequence[Layer]
    wrapped: bool

    def __call__(self, value: Any, context: Context) -> Any:
        return self.definition.forward(self.layers, value, context) if self.wrapped else context.run(self.layers, value)
