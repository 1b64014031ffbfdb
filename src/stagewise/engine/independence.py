"""Check that the loss of a row does not depend on the rows that share its micro-batch. All ranks call this."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from stagewise.data.collation import Collator
from stagewise.engine.evaluation import evaluation_mode
from stagewise.engine.parts import EngineParts
from stagewise.errors import ConfigError
from stagewise.model.chunk import StepOptions
from stagewise.plan.plan import Plan, evaluation
from stagewise.profiling.isolation import preserve_attributes
from stagewise.runtime.buffers import BufferWatch
from stagewise.runtime.executor import Step
from stagewise.utils import torch_private
from stagewise.utils.averages import Mean

_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout


class DependentRows(ConfigError):
    def __str__(self) -> str:
        return f"""'train_micro_batch_size_per_gpu' cannot be "auto": {self.args[0]}. Set it to a number of rows."""


def require_independent_rows(parts: EngineParts, plan: Plan, collator: Collator, rows: list[Any]) -> None:
    """Run two rows apart and together. `rows` is empty on ranks that read no data."""
    stage, comm = parts.stage, parts.stage.grid.comm
    module: Any = stage.module
    with _training(module):
        norms = (part for part in module.modules() if torch_private.is_batch_norm(part))
        is_norm = any(part.training or not part.track_running_stats for part in norms)
        if any(comm.all_gather_json(is_norm)):
            raise comm.mark_collective(DependentRows("batch norm mixes the rows of a micro-batch"))
        # Unequal lengths also show whether padding changes the loss.
        rows = sorted(rows, key=collator.length)
        first, second = (rows[0], rows[len(rows) // 2]) if rows else (None, None)
        groups = [[first], [second], [first, second], [first]]
        losses = _losses(parts, plan, collator, groups)
        if losses[0] != losses[3]:  # other random layers than dropout modules
            with evaluation_mode(module):
                losses = _losses(parts, plan, collator, groups)
    dtypes = {entry.dtype for entry in stage.parameter_index.parameters}
    is_half = dtypes & {torch.float16, torch.bfloat16} or parts.settings.precision.autocast
    tolerance = 2e-2 if is_half else 2e-5 if comm.device.type == "cpu" else 2e-3  # a GPU may use TF32
    (total, count), (other_total, other_count), together, again = losses
    problem = None
    if count is None or other_count is None or together[1] is None:
        problem = "the loss is a plain tensor, so each micro-batch would count the same. Return a stagewise.Mean"
    elif not math.isclose(count + other_count, together[1], rel_tol=1e-5):
        problem = f"the Mean of two rows counts {count:g} and {other_count:g} apart, but {together[1]:g} together"
    elif again == losses[0] and abs(total + other_total - together[0]) > tolerance * (abs(total) + abs(other_total)):
        problem = (
            f"the rows of a micro-batch affect each other, or padding affects them. Two rows have a total loss of "
            f"{total + other_total:.6g} apart, but {together[0]:.6g} together"
        )
    if problem is not None:
        raise comm.mark_collective(DependentRows(problem))


def refuse_known_dependence(collator: Collator) -> None:
    if collator.format.dependence is not None:
        raise DependentRows(collator.format.dependence)


@contextlib.contextmanager
def _training(module: Any) -> Iterator[None]:
    """Set the modes that `train_batch` will, but without dropout. Afterwards, undo every change to an attribute."""
    with preserve_attributes(module.all_modules()):
        if not module.training:
            module.train()
        for part in module.all_modules():
            part.training &= not isinstance(part, _DROPOUTS)
        yield


def _losses(parts: EngineParts, plan: Plan, collator: Collator, groups: list[list[Any]]) -> list[Any]:
    """Return each micro-batch's total and count in the first replica. A plain loss has no count."""
    stage, definition, found = parts.stage, parts.stage.definition, list[Any]()

    def collated() -> Iterator[Any]:
        for rows in groups:
            definition.rng.start("example")
            yield collator(rows) if rows[1:] else collator.without_packing()(rows)

    def conclude(_output: Any, loss: Any) -> None:
        value = loss()
        found.append([float(value.total), float(value.count)] if isinstance(value, Mean) else [0.0, None])

    buffers = BufferWatch(stage)
    with torch.no_grad(), definition.rng.fork_rng(), definition.trial():
        batches, _ = parts.fetcher.fetch("initialize", collated(), len(groups))
        step = Step(("rows",), False, StepOptions(plan.slices), {}, batches, False, conclude)
        while True:
            found.clear()
            definition.start_step()
            parts.executor.run(evaluation(plan.layout, len(groups), plan)[stage.id], step)
            buffers.undo()
            if not definition.must_repeat():
                return next(filter(None, stage.grid.comm.all_gather_json(found)))
