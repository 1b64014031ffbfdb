"""The summary that rank 0 logs at start-up: every choice that affects the result or the memory use."""

import math
from collections.abc import Sequence
from typing import cast

import torch

from stagewise.config import Precision, Settings
from stagewise.model.intervals import interval_of, method_of
from stagewise.model.module import PipelineModule
from stagewise.model.stage import PipelineStage
from stagewise.plan.actions import Method
from stagewise.plan.plan import Plan
from stagewise.utils.text import counted, format_bytes, format_table


def summarize(stage: PipelineStage, settings: Settings, plan: Plan, budgets: Sequence[int]) -> str:
    """Return the summary. All ranks must call this."""
    grid, batch = stage.grid, settings.batch
    comm, replicas = grid.comm, grid.data_parallel_size
    local = [index for index, layer in stage.layers.items() if layer.module is not None and not layer.module.training]
    in_eval = sorted({index for indices in comm.all_gather_json(local * stage.module.training) for index in indices})

    stages = [["stage", "layers", "parameters", "trainable", "recomputed", *plan.predicted_columns()]]
    for index in range(stage.layout.stages):
        held = [entry.first for entry in stage.parameter_index.parameters if index in entry.stages]
        total, trainable = (sum(math.prod(use.shape) for use in held if use.trains or every) for every in (True, False))
        stages.append([str(index), plan.layers_of(index), f"{total:,}", f"{trainable:,}", plan.recomputed_by(index)])
        stages[-1] += plan.predicted_for(index)

    counts = f"{counted(batch.micro_batches, 'micro-batch')} × {counted(replicas, 'replica')}"
    size = f"= {batch.micro_batch_size} per micro-batch × {counts}"
    facts = [
        ["batch", f"{batch.train_batch_size} {'rows, in micro-batches of equal cost' if batch.is_auto else size}"],
        ["schedule", plan.headline()],
        ["checkpointing", _checkpointing(cast(PipelineModule, stage.module), settings, plan, budgets)],
        ["clipping", _clipping(settings)],
        ["labels", _labels(stage, settings)],
    ]
    if settings.pipeline.offload or settings.required_offload:
        facts.append(["offloading", _offloading(plan, comm.device)])
    if precision := _precision(settings.precision):
        facts.append(["precision", precision])
    if any(entry.first.trains and entry.gradient_dtype.itemsize == 2 for entry in stage.parameter_index.parameters):
        facts.append(["masters", "none, so half-precision weights lose small updates; the bf16 section adds them"])
    if settings.zero_stage:
        facts.append(["ZeRO", f"stage 1: optimizer state is sharded over {counted(replicas, 'replica')}"])
    if in_eval:
        facts.append(["eval mode", f"layers {', '.join(map(str, in_eval))} stay in eval mode until engine.train()"])
    shards = f" × {grid.slice_parallel_size} shards" * (grid.slice_parallel_size > 1)
    title = (
        f"stagewise: {counted(stage.layout.stages, 'stage')} × {counted(replicas, 'replica')}{shards} "
        f"on {comm.device.type} with {comm.backend}, "
        f"{counted(torch.get_num_threads(), 'thread')} per rank, seed {stage.definition.rng.seed}"
    )
    return "\n".join([title, format_table(stages), format_table(facts)])


def _checkpointing(module: PipelineModule, settings: Settings, plan: Plan, budgets: Sequence[int]) -> str:
    interval = interval_of(module, settings.pipeline)
    ignored = "; activation_checkpoint_interval is ignored" * bool(interval)
    if settings.pipeline.plan is not None:
        return f"from the saved plan{ignored}"
    if budgets:
        sizes = list(map(format_bytes, budgets))
        budget = f"a memory budget of {sizes[0]}" if len(set(sizes)) == 1 else f"memory budgets of {', '.join(sizes)}"
        when = "" if plan.prediction else ", at the first step, since there is no example"
        return f"non-reentrant, planned for {budget}{when}{ignored}"
    if not interval:
        return "off"
    if not module.pipeline_definition.checkpoints_by_interval:
        return "non-reentrant, each block by itself"
    method = {
        Method.FULL: "non-reentrant (use_reentrant: false)",
        Method.REENTRANT: "reentrant (use_reentrant: true; skips a trainable block with no floating-point input)",
        Method.CUSTOM: "by activation_checkpoint_func",
    }[method_of(module, settings.pipeline)]
    is_used = any(action.blocks for program in plan.programs for action in program)
    return f"{method}, in blocks of {counted(interval, 'layer')}" + ("" if is_used else ", but no block qualifies")


def _offloading(plan: Plan, device: torch.device) -> str:
    if device.type == "cpu":
        return "its settings do nothing, since the job has no GPU"
    if plan.offload:
        return f"{' and '.join(plan.offload)} in host memory"
    return "none, since the plan fits without it" if plan.prediction else "chosen at the first step"


def _precision(precision: Precision) -> str:
    parts = []
    if precision.weights:
        inputs = {None: "; an input that is one tensor is cast", True: "; inputs are cast", False: ""}
        parts.append(f"{precision.weights} weights, with fp32 masters and gradients{inputs[precision.auto_cast]}")
    if precision.autocast:
        parts.append(f"autocast to {precision.autocast}")
    if scaling := precision.scaling:
        parts.append(f"{'dynamic loss scale, from' if scaling.is_dynamic else 'loss scale'} {scaling.initial:g}")
    return "; ".join(parts).replace("torch.", "")


def _clipping(settings: Settings) -> str:
    if not settings.gradient_clipping:
        return "off"
    note = " (the default; gradient_clipping: 0 turns it off)" if settings.clipping_is_default else ""
    return f"global gradient norm, at most {settings.gradient_clipping}{note}"


def _labels(stage: PipelineStage, settings: Settings) -> str:
    if not stage.definition.has_loss:
        return "unused: there is no loss_fn, so the last layer returns the loss"
    if settings.pipeline.labels == "last_stage":
        return "read by the last stage from its own iterator"
    return "sent from the first stage; if they are None there, the last stage reads its own iterator"
