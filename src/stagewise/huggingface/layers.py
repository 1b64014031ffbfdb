"""The three kinds of layer in a language model: the embedding, the blocks, and the head, which computes the loss.

Only the hidden state and the micro-batch are sent between stages. Each stage recreates its blocks' masks and rotary
tables with a dry run of the model's forward pass.
"""

import contextlib
import functools
import math
import sys
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stagewise.distributed.shards import is_distributed
from stagewise.huggingface import library
from stagewise.huggingface.batches import Batch, counted_labels, token_mean
from stagewise.huggingface.losses import labelled_total, slice_size
from stagewise.huggingface.packing import PackedMask
from stagewise.huggingface.scalars import ScalarCache, Scalars
from stagewise.huggingface.structure import Structure, as_result, has_router_loss, take_hidden
from stagewise.model.chunk import DEFAULT_OPTIONS, StepOptions
from stagewise.model.rows import IGNORED_LABEL
from stagewise.splitting.original import OuterHooks
from stagewise.splitting.stubs import OnBlock, Stop, make_stubbed, placeholder, placeholder_weights, run_stubbed
from stagewise.utils.averages import Mean
from stagewise.utils.torch_private import call_hook_tables, has_call_hooks, is_compiled_in_place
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
        self.has_router_loss = has_router_loss(model)
        self.is_per_token = False  # whether the loss can run on the labelled tokens alone
        config = model.config.get_text_config()  # type: ignore[union-attr, operator]
        # A slice of tokens runs as one row. Some models reserve their first positions.
        self.longest_slice = max((getattr(config, "max_position_embeddings", None) or sys.maxsize) - 3, 1)
        self.made_up_scalars = Scalars()  # for runs on made-up tokens, in which they matter to no result
        self._single_row: tuple[Any, int, list[Any]] = None, 0, []  # a key, a length, and the blocks' arguments

    def with_count(self, batch: Batch) -> Batch:
        return (
            batch._replace(labelled=int(counted_labels(batch.labels, self.structure.shifts))) if batch.labels else batch
        )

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
        key = training, self.dtype, torch.is_inference_mode_enabled(), hooks
        if (batch.digest, key) != self._dry_run_key:
            self._dry_run_key, self._arguments = None, []
            self._stubbed.train(training).to(batch.inputs["input_ids"].device)
            # This runs inside a block's RNG stream, and possibly under hooks that count its saved tensors.
            with torch.no_grad(), _fork_rng(batch):
                self._arguments = self._dry_run(inputs_of(batch), dict(scalars))
                if batch.lengths:
                    self._arguments = self._with_patterns(self._arguments, batch, key)
            self._dry_run_key = batch.digest, key
        return self._arguments[number]

    def _dry_run(self, inputs: dict[str, Any], scalars: Scalars) -> list[Any]:
        found = []

        def on_block(number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            hidden, *rest = take_hidden(args, kwargs)
            found.append((*rest, list(library.records())))
            if number == self.structure.depth - 1:
                raise Stop
            return as_result(hidden, self.structure.width)

        self.run(self._stubbed, inputs, on_block, scalars)
        return found

    def _with_patterns(self, arguments: list[Any], batch: Batch, key: Any) -> list[Any]:
        """Give each block's packed mask the pattern of its mask for one long row, such as a sliding window."""
        lengths, ids = batch.lengths or [], batch.inputs["input_ids"]
        if self._single_row[0] != key or self._single_row[1] < max(lengths):
            single = self._dry_run({"input_ids": ids.new_zeros(1, max(lengths))}, self.made_up_scalars)
            masks = [_paired(own, other) for own, other in zip(arguments, single, strict=True)]
            self._single_row = key, max(lengths), masks
        made: dict[int, PackedMask] = {}
        result = []
        for (args, kwargs, recorded), pattern in zip(arguments, self._single_row[2], strict=True):
            if id(pattern) not in made:
                made[id(pattern)] = PackedMask.of(lengths, ids.device, pattern)
            result.append((*_replace_mask(args, kwargs, made[id(pattern)]), recorded))
        return result


def inputs_of(batch: Batch) -> dict[str, Any]:
    if not batch.lengths:
        return batch.inputs
    return batch.inputs | {"attention_mask": PackedMask.of(batch.lengths, batch.inputs["input_ids"].device)}


def _paired(packed: Any, single: Any) -> Tensor | None:
    """Return the argument of a block for a single row that stands where its `PackedMask` does."""
    pairs = (
        *zip(packed[0] or (), single[0] or (), strict=True),
        *((each, single[1].get(key)) for key, each in packed[1].items()),
    )
    return next(other for own, other in pairs if isinstance(own, PackedMask))


def _replace_mask(args: Any, kwargs: dict[str, Any], mask: Tensor | None = None) -> tuple[Any, dict[str, Any]]:
    """Replace a block's `PackedMask`, by default with its dense form."""

    def replaced(value: Any) -> Any:
        return value if not isinstance(value, PackedMask) else value.dense() if mask is None else mask

    return args and tuple(map(replaced, args)), {key: replaced(value) for key, value in kwargs.items()}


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

        self.context.run(self.inner, inputs_of(batch), on_block, scalars)
        return StageInput(batch, found.pop(), {}, scalars)


class Block(Part):
    """Runs one transformer block."""

    def forward(self, value: StageInput) -> StageInput:
        training = self.inner.training
        args, kwargs, recorded = self.context.arguments(value.batch, self.block_index, training, value.scalars)
        if value.batch.lengths and is_compiled_in_place(self.inner):  # it would compile again for each pack
            args, kwargs = _replace_mask(args, kwargs)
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
        if options.returns_outputs or not labels or any(context.outer_hooks):
            return self.whole(value, options.returns_outputs)
        has_routers = bool(value.records.get("router_logits") or value.batch.inputs.get("output_router_logits"))
        is_per_token = context.is_per_token and not (has_routers and library.router_loss_weight(self.inner) is None)
        if options.loss_slices == 1 and not (is_per_token and not _has_users_hooks(self.inner)):
            return self.whole(value)
        if not is_per_token:
            return LossOutput(self._recomputed_slices(value, options.loss_slices), None)
        size = slice_size(labels["labels"].numel(), options.loss_slices, value.hidden.device)
        loss = self.labelled(value, size, options.loss_scale)
        if has_routers:
            routers = router_loss(self.inner, self._run(value, {"logits_to_keep": 1}), None)
            loss = loss if routers is None else Mean(loss.total + routers * loss.count, loss.count)
        return LossOutput(loss, None)

    def whole(self, value: StageInput, returns_outputs: bool = False) -> LossOutput:
        output, labels = self._run(value, value.batch.labels), value.batch.labels
        return LossOutput(
            self._mean(output.loss, labels) if labels else None, output.logits if returns_outputs else None
        )

    def labelled(self, value: StageInput, size: int, loss_scale: float = 1.0) -> Mean:
        """Return the loss from the labelled tokens alone."""
        labels, count = value.batch.labels, value.batch.labelled
        targets = labels["labels"]
        if self.context.structure.shifts:
            targets = (
                labels["shift_labels"]
                if "shift_labels" in labels
                else F.pad(targets[:, 1:], (0, 1), value=IGNORED_LABEL)
            )
        size = min(size, self.context.longest_slice)
        scale = 2.0 ** round(math.log2(loss_scale / max(count, 1))) if _is_fp16(value.hidden) else 1.0
        hidden = value.hidden.flatten(0, 1)
        return Mean(
            labelled_total(self._tokens_total, self.inner, hidden, targets.flatten(), count, size, scale), count
        )

    def _tokens_total(self, hidden: Tensor, targets: Tensor) -> Any:
        """Run the model's own code after the blocks, on some tokens that stand for one row."""
        context = self.context
        if context.structure.shifts:
            hidden, targets = torch.cat([hidden, hidden[-1:]]), F.pad(targets, (1, 0), value=IGNORED_LABEL)
        labels, result = {"labels": targets[None]}, as_result(hidden[None], context.structure.width)
        inputs: dict[str, Any] = {"input_ids": torch.zeros_like(labels["labels"]), **labels}
        inputs |= {"output_router_logits": False} if context.has_router_loss else {}
        output = context.run(self.inner, inputs, lambda *_: result, context.made_up_scalars)
        return self._mean(output.loss, labels).total

    def _recomputed_slices(self, value: StageInput, slices: int) -> Mean:
        """For a loss that needs whole rows. Each slice's logits are freed at once, and recomputed when needed."""
        labels = value.batch.labels
        overlap = self.context.structure.shifts and "shift_labels" not in labels
        length = labels["labels"].shape[1] - overlap
        size = max(-(-length // slices), 1)
        parts = [slice(start, start + size + overlap) for start in range(0, max(length, 1), size)]
        totals = [checkpoint(self._slice_total, value, part, use_reentrant=False) for part in parts]
        return Mean(torch.stack(totals).sum(), counted_labels(labels, self.context.structure.shifts))

    def _slice_total(self, value: StageInput, part: slice) -> Any:
        labels = {name: tensor[:, part].contiguous() for name, tensor in value.batch.labels.items()}
        head = self.inner.get_output_embeddings()  # type: ignore[operator]
        narrowing = head.register_forward_pre_hook(lambda _head, args: (args[0][:, part], *args[1:]), prepend=True)
        with narrowing, _fork_rng(value.batch):  # each slice reruns the head's dropout, and must get the same masks
            return self._mean(self._run(value, labels).loss, labels).total

    def _mean(self, loss: Tensor, labels: dict[str, Tensor]) -> Mean:
        return token_mean(loss, labels, self.context.structure.shifts)

    def _run(self, value: StageInput, labels: dict[str, Any]) -> Any:
        if value.batch.inputs.get("output_router_logits") and "router_logits" not in value.records:
            raise ValueError("this model's router loss cannot be sent between stages")
        on_block = functools.partial(_return_hidden, value, self.context.structure)
        inputs = value.batch.inputs | labels
        output = self.context.run(self.inner, inputs, on_block, dict(value.scalars))
        for hooks in self.context.outer_hooks:
            output = hooks.run(self.inner, inputs, output)
        return output


def _is_fp16(hidden: Tensor) -> bool:
    kind = hidden.device.type
    return (torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype) is torch.float16


def _has_users_hooks(head: nn.Module) -> bool:
    """Such a hook expects whole rows. Sharded modules have hooks of their own."""
    hooked = (part for part in head.modules() if has_call_hooks(part))
    return any((weights := list(part.parameters())) and not any(map(is_distributed, weights)) for part in hooked)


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
