"""The `ModelDefinition` of a split language model: its batch format, tensor names, layers and export."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from stagewise.config import Precision
from stagewise.huggingface.batches import read_batch, warn_of_unread_keys
from stagewise.huggingface.companions import Source
from stagewise.huggingface.generation import of_language_model
from stagewise.huggingface.layers import LossOutput, Part, SplitContext
from stagewise.huggingface.losses import slice_size
from stagewise.huggingface.packing import row_lengths
from stagewise.huggingface.saving import Gather, save_pretrained
from stagewise.huggingface.structure import NeedsReplay
from stagewise.huggingface.weights import PretrainedWeights
from stagewise.model.chunk import Layer
from stagewise.model.definition import ModelDefinition
from stagewise.model.layer_list import LayerList
from stagewise.model.parameter_index import Key
from stagewise.model.rows import RowFormat
from stagewise.model.stage import PipelineStage
from stagewise.splitting.spmd import WholeModel
from stagewise.utils.averages import Mean


@dataclass(eq=False, kw_only=True)
class LanguageModelDefinition(ModelDefinition):
    averages_outputs = False  # averaging the logits of different rows is meaningless

    context: SplitContext
    skeleton: Any  # the model without its weights
    sources: list[Source]
    known_inputs: set[str]
    paths: list[str]  # each layer's path in the model
    longest_row: float
    takes_packed_mask: bool

    def set_precision(self, precision: Precision) -> None:
        super().set_precision(precision)
        self.context.dtype, self.context.has_own_loss = precision.weights, self.ends_in_loss()

    def parse_batch(self, item: Any) -> tuple[Any, Any]:
        batch = read_batch(item, self.longest_row, self.ends_in_loss())
        warn_of_unread_keys(batch, self.known_inputs, self.ends_in_loss())
        batch = batch._replace(lengths=row_lengths(batch.inputs) if self.takes_packed_mask else None)
        # Never return None as the labels, which would make the last stage read them from its own iterator.
        if self.ends_in_loss():
            return self.context.with_count(batch), ()
        return batch._replace(labels={}), batch.labels.get("labels", ())

    def visible_output(self, output: Any) -> Any:
        return output.logits if isinstance(output, LossOutput) else output

    def ends_in_loss(self) -> bool:
        return self.loss_fn is own_loss

    def loss_slices(self) -> tuple[int, ...]:
        can_slice = self.ends_in_loss() and self.skeleton.get_output_embeddings() is not None
        return (1, 8, 64) if can_slice and not any(self.context.outer_hooks) else (1,)

    def least_loss_bytes(self, inputs: Any, slices: int) -> int:
        """Return a lower bound: the backward pass of cross entropy holds its output and two gradients, in fp32."""
        if not self.loss_slices()[1:]:
            return 0
        tokens = inputs.inputs["input_ids"].numel()
        size = tokens // slices
        if self.context.is_per_token:
            size = min(slice_size(tokens, slices, self.grid.comm.device), inputs.labelled, self.context.longest_slice)
        return 3 * 4 * size * self.skeleton.config.get_text_config().vocab_size

    def worst_case(self, inputs: Any) -> Any:
        """The head's memory stops growing with the labels at two full slices."""
        tokens = inputs.inputs["input_ids"].numel()
        least = min(2 * slice_size(tokens, 1, self.grid.comm.device), tokens)
        return inputs._replace(labelled=max(inputs.labelled, least))

    def row_format(self) -> RowFormat:
        return self.rows._replace(packs=self.rows.packs and self.ends_in_loss())  # a custom loss may need whole rows

    def prefix(self, index: int) -> str:
        ends = {0: "front", len(self.paths) - 1: "tail", len(self.paths): "loss_fn"}
        return ends.get(index) or self.paths[index].removesuffix(".")

    def fqn(self, key: Key) -> str:
        return self.paths[key.layer] + key.name if key.layer < len(self.paths) else super().fqn(key)

    def whole_model(self, stage: PipelineStage) -> WholeModel:
        self._follow_generation_config()
        return of_language_model(stage, unwrapped(self.skeleton)[0], self.context.structure, self.context.dtype)

    def save_pretrained(self, stage: PipelineStage, folder: str | os.PathLike[str], gather: Gather) -> None:
        self._follow_generation_config()
        save_pretrained(stage, self.skeleton, self.sources, folder, gather)

    def _follow_generation_config(self) -> None:
        if (inner := self.context.outer_hooks[0].module()) is not None:  # the script may have replaced this config
            unwrapped(self.skeleton)[0].generation_config = inner.generation_config


def own_loss(output: LossOutput, _labels: object) -> Mean:
    if output.loss is None:
        raise ValueError("the micro-batch has no 'labels'. To train on every token, set 'labels' to 'input_ids'")
    return output.loss


def user_loss(loss_fn: Callable[[Any, Any], Any], output: LossOutput, labels: Any) -> Any:
    loss = loss_fn(output.logits, labels)
    if output.router_loss is None:
        return loss
    if isinstance(loss, Mean):
        return Mean(loss.total + output.router_loss * loss.count, loss.count)
    return loss + output.router_loss


def unwrapped(model: Any) -> tuple[Any, str]:
    """Return the Transformers model inside any PEFT wrapper, and the prefix of its parameter names."""
    if not hasattr(type(model), "get_base_model"):
        return model, ""
    for config in model.peft_config.values():
        has_own_forward = config.peft_type.name in ("XLORA", "POLY", "ADALORA")
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None) or has_own_forward:
            raise NeedsReplay(f"{type(config).__name__} changes the forward pass outside the model's modules.")
    inner = model.get_base_model()
    return inner, next(f"{path}." for path, part in model.named_modules() if part is inner)


class PartList(LayerList):
    def __init__(self, parts: list[Part], stored: PretrainedWeights | None, *arguments: Any) -> None:
        self._parts, self._stored = parts, stored
        super().__init__([part.inner for part in parts], *arguments)
        self.names[0], self.names[-1] = "Front", "Tail"

    def build(self, indices: Iterable[int]) -> list[Layer]:
        built, last = super().build(indices), len(self._parts) - 1
        layers = [replace(each, function=self._parts[each.index], takes_options=each.index == last) for each in built]
        if self._stored is not None:
            self._stored.fill(nn.ModuleList(self.entries[layer.index] for layer in layers))
        return layers

    def loss(self) -> Layer | None:
        layer, given = super().loss(), self.loss_fn
        if layer is None or given is None or given is own_loss:
            return layer
        return replace(layer, function=functools.partial(user_loss, given))

    def spec_of(self, index: int) -> Any:
        own = set(self.entries[index].parameters())
        others = (p for other, entry in enumerate(self.entries) if other != index for p in entry.parameters())
        return self._parts[index] if own.isdisjoint(others) else None

    @contextlib.contextmanager
    def on_device(self, layer: Layer, device: torch.device) -> Iterator[None]:
        try:
            with super().on_device(layer, device):
                yield
        finally:
            if self._stored is not None and layer.index < len(self.entries):
                self._stored.empty(self.entries[layer.index])

    def count_parameters(self) -> list[int]:
        """Count frozen parameters too, since under LoRA they take nearly all of the memory and time."""
        return [sum(parameter.numel() for parameter in entry.parameters()) for entry in self.entries]
