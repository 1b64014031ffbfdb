"""A Transformers or PEFT model as a pipeline: its front, each of its blocks, and its tail."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from stagewise.averages import Mean
from stagewise.config import Precision
from stagewise.errors import ConfigError
from stagewise.huggingface import library
from stagewise.huggingface.anatomy import study
from stagewise.huggingface.batches import read_batch
from stagewise.huggingface.layers import Block, Director, Front, Part, Scored, Tail
from stagewise.huggingface.saving import Gather, save_pretrained
from stagewise.huggingface.sharding import styles_of
from stagewise.huggingface.views import make_view, without_weights
from stagewise.huggingface.weights import StoredWeights
from stagewise.model.blueprint import Blueprint
from stagewise.model.catalog import Key
from stagewise.model.chunk import Layer
from stagewise.model.module import PipelineModule


class LanguageModel(PipelineModule):
    def __init__(self, model: Any, weights: StoredWeights | None, num_stages: int | None, **arguments: Any) -> None:
        inner, root = _unwrapped(model)
        if getattr(inner, "is_activation_checkpointing", False):  # the engine's own needs no input gradient
            inner.activation_checkpointing_disable()
            arguments.setdefault("activation_checkpoint_interval", 1)
        library.use_torch_kernels(inner)
        anatomy = study(inner)
        library.prepare_to_record(inner)
        director = Director(inner, anatomy)
        blocks = list(inner.get_submodule(anatomy.blocks).named_children())
        if len(blocks) != anatomy.depth:
            raise ConfigError(
                f"{type(inner).__name__} cannot be split: it runs {anatomy.depth} of its blocks, not all."
            )
        parts = [
            Front(make_view(inner, anatomy.blocks, anatomy.front), director),
            *(Block(block, director, number) for number, (_, block) in enumerate(blocks)),
            Tail(make_view(inner, anatomy.blocks, anatomy.tail), director),
        ]
        topology = arguments.get("topology")
        if topology is not None and topology.get_dim("model") > 1 and arguments.get("tensor_parallel") is None:
            arguments["tensor_parallel"] = styles_of(inner, anatomy.blocks, topology.get_dim("model"))
        # Past nn.Module, which is not set up yet, and would make the skeleton a part of every stage.
        vars(self).update(
            _director=director,
            _stored=weights,
            _skeleton=without_weights(model),
            _paths=[root, *(f"{root}{anatomy.blocks}.{name}." for name, _ in blocks), root],
            _longest_row=_longest_row(inner.config.get_text_config()),
        )
        arguments["loss_fn"] = arguments.get("loss_fn") or _own_loss
        super().__init__(parts, num_stages, **arguments)
        self.config, director.has_own_loss = inner.config, self._ends_in_loss()
        self.training = inner.training  # Transformers loads in evaluation mode, which train_batch then leaves

    _director: Director
    _stored: StoredWeights | None
    _skeleton: Any
    _paths: list[str]
    _longest_row: float

    def _draw_up(self, layers: Iterable[Any], *arguments: Any) -> Blueprint:
        stored, self._stored = self._stored, None
        if stored is not None:
            stored.on_progress = self._grid.cluster.begin  # a long download is no stall
        return _Parts(list(layers), stored, *arguments)

    def _set_precision(self, precision: Precision) -> None:
        super()._set_precision(precision)
        self._director.dtype, self._director.has_own_loss = precision.weights, self._ends_in_loss()

    def _split_item(self, item: Any) -> tuple[Any, Any]:
        batch = read_batch(item, self._longest_row)
        # Never None, which would send the last stage to an iterator of its own.
        return batch, batch.labels.get("labels", ()) if self.loss_fn is not _own_loss else ()

    @contextlib.contextmanager
    def _showing_outputs(self) -> Iterator[Any]:
        before, self._director.wants_logits = self._director.wants_logits, True
        try:
            yield lambda scored: scored.logits if isinstance(scored, Scored) else scored
        finally:
            self._director.wants_logits = before

    def _ends_in_loss(self) -> bool:
        return self.loss_fn is _own_loss

    def _loss_slices(self) -> tuple[int, ...]:
        can_slice = self._ends_in_loss() and self._skeleton.get_output_embeddings() is not None
        return (1, 8, 64) if can_slice else (1,)

    def _least_loss_bytes(self, inputs: Any, slices: int) -> int:
        """The backward pass of a cross entropy holds its result and two gradients, all in fp32."""
        if not self._loss_slices()[1:]:
            return 0
        logits = inputs.inputs["input_ids"].numel() * self.config.get_text_config().vocab_size
        return 3 * 4 * logits // slices

    def _slice_loss(self, slices: int) -> None:
        self._director.slices = slices

    def _prefix(self, index: int) -> str:
        ends = {0: "front", len(self._paths) - 1: "tail", len(self._paths): "loss_fn"}
        return ends.get(index) or self._paths[index].removesuffix(".")

    def _name_of(self, key: Key) -> str:
        return self._paths[key.layer] + key.name if key.layer < len(self._paths) else super()._name_of(key)

    def _save_pretrained(self, folder: str | os.PathLike[str], gather: Gather) -> None:
        save_pretrained(self, self._skeleton, folder, gather)


def _own_loss(scored: Scored, _labels: object) -> Mean:
    if scored.loss is None:
        raise ValueError("the micro-batch has no 'labels'. To learn every token, give it its 'input_ids' as those")
    return scored.loss


def _unwrapped(model: Any) -> tuple[Any, str]:
    """The Transformers model, with any adapters in it, and what its names start with."""
    if not hasattr(type(model), "get_base_model"):
        return model, ""
    for config in model.peft_config.values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None) or _has_own_pass(config):
            raise ConfigError(
                f"These {type(config).__name__} adapters change the forward pass outside the model's modules, so the "
                "model cannot be split. Use LoRA, or another kind that only replaces modules."
            )
    inner = model.get_base_model()
    return inner, next(f"{path}." for path, part in model.named_modules() if part is inner)


def _has_own_pass(config: Any) -> bool:
    return config.peft_type.name in ("XLORA", "POLY", "ADALORA")


def _longest_row(config: Any) -> float:
    is_dynamic = "'dynamic'" in str(getattr(config, "rope_parameters", None))
    return config.max_position_embeddings if is_dynamic else math.inf


class _Parts(Blueprint):
    def __init__(self, parts: list[Part], stored: StoredWeights | None, *arguments: Any) -> None:
        self._parts, self._stored = parts, stored
        super().__init__([part.inner for part in parts], *arguments)
        self.names[0], self.names[-1] = "Front", "Tail"

    def build(self, indices: Iterable[int]) -> list[Layer]:
        layers = [dataclasses.replace(layer, function=self._parts[layer.index]) for layer in super().build(indices)]
        if self._stored is not None:
            self._stored.fill(nn.ModuleList(self.entries[layer.index] for layer in layers))
        return layers

    def loss(self) -> Layer | None:
        layer, given = super().loss(), self.loss_fn
        if layer is None or given is None or given is _own_loss:
            return layer
        return dataclasses.replace(layer, function=lambda scored, labels: given(scored.logits, labels))

    def recipe(self, index: int) -> Any:
        own = set(self.entries[index].parameters())
        others = (p for other, entry in enumerate(self.entries) if other != index for p in entry.parameters())
        return self._parts[index] if own.isdisjoint(others) else None

    @contextlib.contextmanager
    def lent(self, layer: Layer, device: torch.device) -> Iterator[None]:
        try:
            with super().lent(layer, device):
                yield
        finally:
            if self._stored is not None and layer.index < len(self.entries):
                self._stored.empty(self.entries[layer.index])

    def count_parameters(self) -> list[int]:
        """Frozen ones too: under LoRA they are nearly all of the memory and the time."""
        return [sum(parameter.numel() for parameter in entry.parameters()) for entry in self.entries]
