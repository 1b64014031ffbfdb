"""A plan: where the layers are placed, and what each stage does in a step."""

import functools
import itertools
import json
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from stagewise.plan.actions import Blocks, Kind, Method, Program, with_blocks
from stagewise.plan.costs import Costs, UnitCosts
from stagewise.plan.layout import Layout
from stagewise.plan.memory import host_peak, memory_levels
from stagewise.plan.schedules import SCHEDULES, computations, forward_only
from stagewise.plan.simulator import simulate
from stagewise.plan.traffic import add_traffic
from stagewise.plan.transfers import with_activation_transfers, with_weight_transfers
from stagewise.utils.text import counted, format_bytes, format_range, format_seconds, format_table

FORMAT = 2  # of a saved plan
_MAX_RANGES = 3  # with more ranges than this, a stage's recomputation is shown as percentages
_MAX_CHUNKS = 4  # that are listed

Shapes = tuple[tuple[int, ...], ...]  # of a micro-batch's tensors


class Prediction(NamedTuple):
    """The simulated time and memory of one step."""

    seconds: float  # of a step
    busy_seconds: tuple[float, ...]  # by stage
    peak_bytes: tuple[int, ...]
    host_bytes: tuple[int, ...] = ()  # what each stage offloads; empty if none does

    @classmethod
    def of(cls, programs: Sequence[Program], layout: Layout, costs: Costs) -> "Prediction":
        timeline = simulate(programs, layout, costs)
        busy = (
            sum(end - start for start, end in spans) + costs.update_seconds(stage)
            for stage, spans in enumerate(timeline.spans)
        )
        peaks = (max(memory_levels(program, stage, layout, costs)) for stage, program in enumerate(programs))
        on_host = tuple(host_peak(program, stage, costs) for stage, program in enumerate(programs))
        return cls(timeline.seconds, tuple(busy), tuple(peaks), on_host if any(on_host) else ())


@dataclass(frozen=True, repr=False)
class Plan:
    """The placement of the layers and the actions of each stage, as in `engine.plan`. Printing it shows a table."""

    layout: Layout
    bounds: tuple[int, ...]  # chunk i holds layers bounds[i] to bounds[i + 1] - 1
    schedule: str
    micro_batches: int
    programs: tuple[Program, ...]  # by stage
    prediction: Prediction | None = None  # None unless the model was profiled
    bundle: int = 1  # the number of consecutive messages whose headers are sent together
    slices: int = 1  # the number of token slices in which a language model's head and loss run
    # What was profiled, so that a job that loads the plan can tell when it may exceed its budget:
    shapes: tuple[Shapes, ...] = ()
    batch_bytes: int = 0  # of one micro-batch, if the device is the CPU
    is_data_dependent: bool = False  # a layer's memory may depend on its input's values
    offload: tuple[str, ...] = ()  # what it keeps in host memory

    def __repr__(self) -> str:
        rows = [["stage", "layers", "recomputed", *self.predicted_columns()]]
        for stage in range(self.layout.stages):
            rows.append([str(stage), self.layers_of(stage), self.recomputed_by(stage), *self.predicted_for(stage)])
        return f"{self.headline()}\n{format_table(rows)}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan to a JSON file, which the config's `pipeline.plan` can then name.

        The file is replaced atomically, so any number of ranks may call this.

        Args:
            path: File to write. Its directory must exist.

        Raises:
            OSError: If the file cannot be written.
        """
        with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
            draft = Path(folder, "plan")
            draft.write_text(json.dumps(self.as_data()) + "\n")
            draft.replace(path)

    def as_data(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "layout"}
        prediction = {"prediction": self.prediction and self.prediction._asdict()}
        return {"stagewise_plan": FORMAT} | asdict(self.layout) | values | prediction

    def headline(self) -> str:
        time = f", predicted {format_seconds(self.prediction.seconds)} a step" if self.prediction else ""
        offloaded = f", offloading {' + '.join(self.offload)}" * bool(self.offload)
        rest = f", the loss in {self.slices} slices" * (self.slices > 1) + offloaded + time
        return f"{self.schedule} on a {self.layout.placement}, {counted(self.micro_batches, 'micro-batch')}{rest}"

    def predicted_columns(self) -> list[str]:
        return ["memory", *["host"] * bool(self.prediction.host_bytes), "busy"] if self.prediction else []

    def predicted_for(self, stage: int) -> list[str]:
        if self.prediction is None:
            return []
        sizes = self.prediction.peak_bytes[stage], *self.prediction.host_bytes[stage : stage + 1]
        return [*map(format_bytes, sizes), format_seconds(self.prediction.busy_seconds[stage])]

    def layers_of(self, stage: int) -> str:
        parts = [format_range(*part) for part in self.layout.ranges_of(stage, self.bounds)]
        return ", ".join(
            parts if len(parts) <= _MAX_CHUNKS else [*parts[:2], "…", f"{parts[-1]} ({len(parts)} chunks)"]
        )

    def recomputed_by(self, stage: int) -> str:
        """Describe the stage's recomputed layers, with the number of micro-batches unless it is all of them."""
        counts = Counter(
            (layer, block.method is Method.CHEAP)
            for action in self.programs[stage]
            for block in action.blocks
            for layer in range(block.start, block.stop)
        )
        runs: list[list[int]] = []
        for (layer, selective), count in sorted(counts.items(), key=lambda item: item[0][::-1]):
            if runs and runs[-1][1:] == [layer, selective, count]:
                runs[-1][1] += 1
            else:
                runs.append([layer, layer + 1, selective, count])
        parts = [
            format_range(start, stop)
            + " selective" * selective
            + f" ({count} of {self.micro_batches})" * (count < self.micro_batches)
            for start, stop, selective, count in sorted(runs)
        ]
        if len(parts) <= _MAX_RANGES:
            return ", ".join(parts) or "none"
        passes = self.micro_batches * sum(stop - start for start, stop in self.layout.ranges_of(stage, self.bounds))
        full, partial = (sum(counts[key] for key in counts if key[1] == each) / passes for each in (False, True))
        return f"{full:.0%} of layer passes, {partial:.0%} selective"


def unmeasured_plan(
    layout: Layout,
    bounds: Sequence[int],
    schedule: str,
    count: int,
    blocks: list[Blocks],
    ends_in_loss: bool = False,
    offload: tuple[str, ...] = (),
) -> Plan:
    """Return a plan for an unprofiled model, in which every micro-batch checkpoints its chunk's `blocks`.

    `offload` may name the optimizer, and the activations of the passes that checkpoint.
    """
    # Deferred weight gradients keep alive the activations that checkpointing is meant to free.
    defer = schedule != "auto" or not any(blocks)
    if schedule == "auto":
        schedule = {"line": "1f1b", "loop": "interleaved", "v": "dualpipev"}[layout.placement]
    # A block at a chunk's end is the first to be recomputed in any case, so doing it early takes no more memory.
    early = {chunk for chunk, own in enumerate(blocks[:-1]) if own and own[-1][1:3] == (bounds[chunk + 1], Method.FULL)}
    programs = computations(SCHEDULES[schedule].order, layout, count, defer=defer)
    order = [with_blocks(program, dict(enumerate(blocks)), early) for program in programs]
    if ends_in_loss:
        order = [_without_loss_block(program, bounds[-1]) for program in order]
    if "activations" in offload:
        order = [with_activation_transfers(program, only_checkpointed=True) for program in order]
    return Plan(layout, tuple(bounds), schedule, count, add_traffic(order, layout, UnitCosts()), offload=offload)


def _without_loss_block(program: Program, end: int) -> Program:
    """Do not checkpoint a block that ends in the loss if its backward pass comes next: it would save no memory."""
    return tuple(
        action._replace(blocks=action.blocks[:-1])
        if action.blocks and action.blocks[-1].stop == end and following[:3] == (Kind.BACKWARD, *action[1:3])
        else action
        for action, following in zip(program, (*program[1:], ()), strict=True)
    )


def evaluation(layout: Layout, count: int, training: Plan | None = None) -> tuple[Program, ...]:
    """Return forward-only programs for `count` micro-batches, which fetch weights as `training` does."""
    if training is None or "weights" not in training.offload:
        return add_traffic(computations(forward_only, layout, count), layout, UnitCosts())
    first = [action for action in training.programs[0] if action.kind in (Kind.FETCH_WEIGHTS, Kind.FORWARD)]
    passes = (action for action in first if action.kind is Kind.FORWARD)
    group = len(list(itertools.takewhile(lambda action: action.chunk == 0, passes)))
    overlaps = first[1].kind is Kind.FETCH_WEIGHTS if first[1:] else False
    order = computations(functools.partial(forward_only, group=group), layout, count)
    return add_traffic([with_weight_transfers(each, overlaps, False) for each in order], layout, UnitCosts())
