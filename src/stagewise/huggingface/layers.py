"""The three kinds of layer in a language model: the embedding, the blocks, and the head, which computes the loss.

Only the hidden state and the micro-batch are sent between stages. Each stage recreates its blocks' masks and rotary
tables with a dry run of the model's forward pass.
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
from stagewise.huggingface.batches import Batch, counted_labels, token_mean
from stagewise.huggingface.scalars import ScalarCache, Scalars
from stagewise.huggingface.structure import Structure, as_result, take_hidden
from stagewise.model.chunk import DEFAULT_OPTIONS, StepOptions
from stagewise.splitting.original import OuterHooks
from stagewise.splitting.stubs import OnBlock, Stop, make_stubbed, placeholder, placeholder_weights, run_stubbed
from stagewise.utils.averages import Mean
from stagewise.utils.torch_private import call_hook_tables
from stagewise.utils.tree import flatten


class StageInput(NamedTuple):
    batch: Batch
    hidden: Tensor
    records: dict[str, list[Tensor]]  # outputs of earlier blocks that the loss needs, such as router logits
    scalars: Scalars


class LossOutput(NamedTuple):
    loss: Mean | None
    logits: Tensor | None
    router_loss: Tensor | None = None  # added to a custom loss


class SplitContext:
    """The state that the layers of one model share."""

    def __init__(self, model: nn.Module, structure: Structure, outer_hooks: Sequence[OuterHooks] = ()) -> None:
        self.structure, self.outer_hooks = structure, outer_hooks
        self.dtype: torch.dtype | None = None  # set if the engine casts the weights
        self.has_own_loss = True
        self._stubbed = make_stubbed(model, structure.blocks, ())
        self._hook_tables = [table for part in self._stubbed.modules() for table in call_hook_tables(part)]
        # Weak, so that layer copies share the context and profiling signatures skip it.
        self.reference = weakref.ref(self)
        self._dry_run_key: Any = None
        self._arguments: list[Any] = []

    def run(self, stubbed: nn.Module, inputs: dict[str, Any], on_block: OnBlock, scalars: Scalars) -> Any:
        device = flatten(inputs).tensors[0].device

        def make(shape: torch.Size, dtype: torch.dtype) -> Tensor:
            return placeholder(shape, (dtype.is_floating_point and self.dtype) or dtype, device)

        weights = placeholder_weights(stubbed, make)
        if device.type == "cpu":
            return run_stubbed(stubbed, inputs, weights, on_block)
        cache = ScalarCache(scalars)

        def from_first_block(*call: Any) -> Any:
            cache.is_active = False  # later values depend on the blocks, and differ between stubbed models
            return on_block(*call)

        with cache:
            return run_stubbed(stubbed, inputs, weights, from_first_block)

    def arguments(self, batch: Batch, number: int, training: bool, scalars: Scalars) -> Any:
        """Return a block's arguments other than the hidden state, and the names of the outputs that it records."""
        hooks = [list(table) for table in filter(None, self._hook_tables)]
        key = batch.digest, training, self.dtype, torch.is_inference_mode_enabled(), hooks
        if key != self._dry_run_key:
            self._dry_run_key, self._arguments = None, []
            stubbed = self._stubbed.train(training).to(flatten(batch.inputs).tensors[0].device)
            # This runs inside a block's RNG stream, and possibly under hooks that count its saved tensors.
            with torch.no_grad(), _fork_rng(batch):
                self.run(stubbed, batch.inputs, self._record_arguments, dict(scalars))
            self._dry_run_key = key
        return self._arguments[number]

    def _record_arguments(self, number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, *rest = take_hidden(args, kwargs)
        self._arguments.append((*rest, list(library.records())))
        if number == self.structure.depth - 1:
            raise Stop
        return as_result(hidden, self.structure.width)


def _fork_rng(batch: Batch) -> contextlib.AbstractContextManager[None]:
    device = flatten(batch.inputs).tensors[0].device
    return torch.random.fork_rng(devices=[device] * (device.type == "cuda"))


class Part(nn.Module):
    """A layer of a language model. The pipeline registers `inner`.

    This is a module only so that the profiler can recognize identical layers.
    """

    def __init__(self, inner: nn.Module, context: SplitContext, block_index: int = 0) -> None:
        super().__init__()
        self.inner, self.block_index = inner, block_index
        self._context = context.reference

    @property
    def context(self) -> SplitContext:
        return self._context()  # type: ignore[return-value]


class Embedding(Part):
    """Runs the model's forward pass up to its first block."""

    def forward(self, batch: Batch) -> StageInput:
        found, scalars = [], Scalars()

        def on_block(_number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            found.append(take_hidden(args, kwargs)[0])
            raise Stop

        self.context.run(self.inner, batch.inputs, on_block, scalars)
        return StageInput(batch, found.pop(), {}, scalars)


class Block(Part):
    """Runs one transformer block."""

    def forward(self, value: StageInput) -> StageInput:
        training = self.inner.training
        args, kwargs, recorded = self.context.arguments(value.batch, self.block_index, training, value.scalars)
        mutable = [each for each in (*(args or ()), *kwargs.values()) if isinstance(each, dict | list)]
        before = flatten(mutable)
        with library.recording({name: list(value.records.get(name, ())) for name in recorded}) as records:
            if args is None:
                result = self.inner(hidden_states=value.hidden, **kwargs)
            else:
                result = self.inner(value.hidden, *args, **kwargs)
        after = flatten(mutable)
        if before.structure != after.structure or list(map(id, before.tensors)) != list(map(id, after.tensors)):
            raise ValueError("it passes state to later blocks through an argument, so this model cannot be split")
        return value._replace(hidden=result if isinstance(result, Tensor) else result[0], records=records)


class Head(Part):
    """Runs the model's forward pass after its last block: the final norm, the output projection and the loss."""

    def forward(self, value: StageInput, options: StepOptions = DEFAULT_OPTIONS) -> LossOutput:
        labels, context = value.batch.labels, self.context
        if not context.has_own_loss:
            output = self._run(value, {})
            return LossOutput(None, output.logits, router_loss(self.inner, output, value.records.get("router_logits")))
        if options.loss_slices == 1 or options.returns_outputs or not labels or any(context.outer_hooks):
            output = self._run(value, labels)
            logits = output.logits if options.returns_outputs else None
            return LossOutput(self._mean(output.loss, labels) if labels else None, logits)
        # Each slice's logits are freed immediately and recomputed in its backward pass.
        overlap = context.structure.shifts and "shift_labels" not in labels
        length = labels["labels"].shape[1] - overlap
        size = max(-(-length // options.loss_slices), 1)
        parts = [slice(start, start + size + overlap) for start in range(0, max(length, 1), size)]
        totals = [checkpoint(self._slice_total, value, part, use_reentrant=False) for part in parts]
        return LossOutput(Mean(torch.stack(totals).sum(), counted_labels(labels, context.structure.shifts)), None)

    def _slice_total(self, value: StageInput, part: slice) -> Any:
        labels = {name: tensor[:, part].contiguous() for name, tensor in value.batch.labels.items()}
        head = self.inner.get_output_embeddings()  # type: ignore[operator]
        narrowing = head.register_forward_pre_hook(lambda _head, args: (args[0][:, part], *args[1:]), prepend=True)
        with narrowing, _fork_rng(value.batch):  # each slice reruns the head's dropout, and must get the same masks
            return self._mean(self._run(value, labels).loss, labels).total

    def _mean(self, loss: Tensor, labels: dict[str, Tensor]) -> Mean:
        return token_mean(loss, labels, self.context.structure.shifts)

    def _run(self, value: StageInput, labels: dict[str, Tensor]) -> Any:
        if value.batch.inputs.get("output_router_logits") and "router_logits" not in value.records:
            raise ValueError("this model's router loss cannot be sent between stages")
        on_block = functools.partial(_return_hidden, value, self.context.structure)
        inputs = value.batch.inputs | labels
        output = self.context.run(self.inner, inputs, on_block, dict(value.scalars))
        for hooks in self.context.outer_hooks:
            output = hooks.run(self.inner, inputs, output)
        return output


def router_loss(model: nn.Module, output: Any, router_logits: Any) -> Tensor | None:
    """Return the term that the model's own loss would add for its routers."""
    loss, weight = getattr(output, "aux_loss", None), library.router_loss_weight(model)
    if isinstance(loss, Tensor) and weight is not None:
        return weight * loss
    if (loss is not None or router_logits) and weight != 0:
        warnings.warn("This model's router loss, if it has one, is not added to your loss_fn.", stacklevel=1)
    return None


def _return_hidden(value: StageInput, structure: Structure, number: int, _args: object, _kwargs: object) -> Any:
    for name, found in library.records().items() if number == 0 else ():
        found += value.records.get(name, ())
    return as_result(value.hidden, structure.width)
