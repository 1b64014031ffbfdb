"""A language model's three kinds of layer: the front, each block, and the tail, which ends in the loss.

What crosses a cut is the hidden state and the micro-batch. A block's masks and rotary tables are
made again where it runs, by a rehearsal of the model's forward pass.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stagewise.huggingface import library
from stagewise.huggingface.batches import Batch, counted_labels
from stagewise.huggingface.scalars import ScalarCache, Scalars
from stagewise.huggingface.structure import Structure, as_result, take_hidden
from stagewise.model.chunk import DEFAULT_OPTIONS, StepOptions
from stagewise.splitting.original import OuterHooks
from stagewise.splitting.stubs import OnBlock, Stop, absent_weights, make_view, placeholder, run_view
from stagewise.utils.averages import Mean
from stagewise.utils.torch_private import call_hook_tables
from stagewise.utils.tree import flatten


class StageInput(NamedTuple):
    batch: Batch
    hidden: Tensor
    records: dict[str, list[Tensor]]  # what the blocks so far have left for the loss, such as routers' logits
    scalars: Scalars


class LossOutput(NamedTuple):
    loss: Mean | None
    logits: Tensor | None
    router_loss: Tensor | None = None  # to add to a loss other than the model's own


class SplitContext:
    """What the layers of one model share."""

    def __init__(self, model: nn.Module, structure: Structure, outer_hooks: Sequence[OuterHooks] = ()) -> None:
        self.structure, self.outer_hooks = structure, outer_hooks
        self.dtype: torch.dtype | None = None  # if the engine casts the weights
        self.has_own_loss = True
        self._view = make_view(model, structure.blocks, ())
        self._hook_tables = [table for part in self._view.modules() for table in call_hook_tables(part)]
        self.reference = weakref.ref(self)  # which a copy of a layer shares, and a signature does not look behind
        self._rehearsed: Any = None
        self._arguments: list[Any] = []

    def run(self, view: nn.Module, inputs: dict[str, Any], on_block: OnBlock, scalars: Scalars) -> Any:
        device = flatten(inputs).tensors[0].device
        weights = absent_weights(
            view, lambda shape, dtype: placeholder(shape, (dtype.is_floating_point and self.dtype) or dtype, device)
        )
        if device.type == "cpu":
            return run_view(view, inputs, weights, on_block)
        cache = ScalarCache(scalars)

        def from_first_block(*call: Any) -> Any:
            cache.is_active = False  # later values depend on the blocks, and differ from one view to the next
            return on_block(*call)

        with cache:
            return run_view(view, inputs, weights, from_first_block)

    def arguments(self, batch: Batch, number: int, training: bool, scalars: Scalars) -> Any:
        """A block's arguments other than the hidden state, and the names of what it is to record."""
        hooks = [list(table) for table in filter(None, self._hook_tables)]
        key = batch.digest, training, self.dtype, torch.is_inference_mode_enabled(), hooks
        if key != self._rehearsed:
            self._rehearsed, self._arguments = None, []
            view = self._view.train(training).to(flatten(batch.inputs).tensors[0].device)
            # In the midst of a block's own draws, and perhaps under hooks that count what it saves.
            with torch.no_grad(), _same_draws(batch):
                self.run(view, batch.inputs, self._note, dict(scalars))
            self._rehearsed = key
        return self._arguments[number]

    def _note(self, number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, *rest = take_hidden(args, kwargs)
        self._arguments.append((*rest, list(library.records())))
        if number == self.structure.depth - 1:
            raise Stop
        return as_result(hidden, self.structure.width)


def _same_draws(batch: Batch) -> contextlib.AbstractContextManager[None]:
    device = flatten(batch.inputs).tensors[0].device
    return torch.random.fork_rng(devices=[device] * (device.type == "cuda"))


class Part(nn.Module):
    """A module only so that the profiler can tell like parts. The pipeline holds `inner`."""

    def __init__(self, inner: nn.Module, context: SplitContext, block_index: int = 0) -> None:
        super().__init__()
        self.inner, self.block_index = inner, block_index
        self._context = context.reference

    @property
    def context(self) -> SplitContext:
        return self._context()  # type: ignore[return-value]


class Embedding(Part):
    def forward(self, batch: Batch) -> StageInput:
        found, scalars = [], Scalars()

        def on_block(_number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            found.append(take_hidden(args, kwargs)[0])
            raise Stop

        self.context.run(self.inner, batch.inputs, on_block, scalars)
        return StageInput(batch, found.pop(), {}, scalars)


class Block(Part):
    def forward(self, carried: StageInput) -> StageInput:
        training = self.inner.training
        args, kwargs, recorded = self.context.arguments(carried.batch, self.block_index, training, carried.scalars)
        mutable = [value for value in (*(args or ()), *kwargs.values()) if isinstance(value, dict | list)]
        before = flatten(mutable)
        with library.recording({name: list(carried.records.get(name, ())) for name in recorded}) as records:
            if args is None:
                result = self.inner(hidden_states=carried.hidden, **kwargs)
            else:
                result = self.inner(carried.hidden, *args, **kwargs)
        after = flatten(mutable)
        if before.structure != after.structure or list(map(id, before.tensors)) != list(map(id, after.tensors)):
            raise ValueError("it leaves state for later blocks in an argument, so this model cannot be split")
        return carried._replace(hidden=result if isinstance(result, Tensor) else result[0], records=records)


class Head(Part):
    def forward(self, carried: StageInput, options: StepOptions = DEFAULT_OPTIONS) -> LossOutput:
        labels, context = carried.batch.labels, self.context
        if not context.has_own_loss:
            output = self._run(carried, {})
            return LossOutput(None, output.logits, self._router_loss(carried, output))
        if options.loss_slices == 1 or options.returns_outputs or not labels or any(context.outer_hooks):
            output = self._run(carried, labels)
            logits = output.logits if options.returns_outputs else None
            return LossOutput(self._mean(output.loss, labels) if labels else None, logits)
        # Each slice's logits are let go at once, and made again for its backward pass.
        overlap = context.structure.shifts and "shift_labels" not in labels
        length = labels["labels"].shape[1] - overlap
        size = max(-(-length // options.loss_slices), 1)
        parts = [slice(start, start + size + overlap) for start in range(0, max(length, 1), size)]
        totals = [checkpoint(self._slice_total, carried, part, use_reentrant=False) for part in parts]
        return LossOutput(Mean(torch.stack(totals).sum(), counted_labels(labels, context.structure.shifts)), None)

    def _router_loss(self, carried: StageInput, output: Any) -> Tensor | None:
        loss, weight = getattr(output, "aux_loss", None), library.router_loss_weight(self.inner)
        if isinstance(loss, Tensor) and weight is not None:
            return weight * loss
        if (loss is not None or carried.records.get("router_logits")) and weight != 0:
            warnings.warn("This model's routers' loss, if it has one, is not added to your loss_fn's.", stacklevel=1)
        return None

    def _slice_total(self, carried: StageInput, part: slice) -> Any:
        labels = {name: tensor[:, part].contiguous() for name, tensor in carried.batch.labels.items()}
        # Each slice runs the tail's dropout again, and must draw the same masks.
        with _same_draws(carried.batch), _narrowed(self.inner.get_output_embeddings(), part):  # type: ignore[operator]
            return self._mean(self._run(carried, labels).loss, labels).total

    def _mean(self, loss: Tensor, labels: dict[str, Tensor]) -> Mean:
        count = counted_labels(labels, self.context.structure.shifts)
        return Mean(torch.where(count > 0, loss, 0.0).float() * count, count)  # a mean of nothing is NaN

    def _run(self, carried: StageInput, labels: dict[str, Tensor]) -> Any:
        if carried.batch.inputs.get("output_router_logits") and "router_logits" not in carried.records:
            raise ValueError("this model's routers' loss cannot be carried between stages")
        on_block = functools.partial(_hand_over, carried, self.context.structure)
        inputs = carried.batch.inputs | labels
        output = self.context.run(self.inner, inputs, on_block, dict(carried.scalars))
        for hooks in self.context.outer_hooks:
            output = hooks.run(self.inner, inputs, output)
        return output


def _hand_over(carried: StageInput, structure: Structure, number: int, _args: object, _kwargs: object) -> Any:
    for name, found in library.records().items() if number == 0 else ():
        found += carried.records.get(name, ())
    return as_result(carried.hidden, structure.width)


def _narrowed(head: nn.Module, part: slice) -> contextlib.AbstractContextManager[Any]:
    return head.register_forward_pre_hook(lambda _head, args: (args[0][:, part], *args[1:]), prepend=True)
