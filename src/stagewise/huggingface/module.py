"""A Transformers or PEFT model as a pipeline: its front, each of its blocks, and its tail."""

import contextlib
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from stagewise import torch_private
from stagewise.averages import Mean
from stagewise.config import Precision
from stagewise.errors import ConfigError
from stagewise.huggingface import library
from stagewise.huggingface.anatomy import study
from stagewise.huggingface.batches import Batch, read_batch
from stagewise.huggingface.companions import Source, sources_of
from stagewise.huggingface.layers import Block, Director, Front, Part, Scored, Tail
from stagewise.huggingface.original import OuterHooks, SplitModule
from stagewise.huggingface.saving import Gather, save_pretrained
from stagewise.huggingface.sharding import styles_of
from stagewise.huggingface.views import make_view, without_weights
from stagewise.huggingface.weights import StoredWeights
from stagewise.model.blueprint import Blueprint
from stagewise.model.catalog import Key
from stagewise.model.chunk import Layer
from stagewise.text import listed


class LanguageModel(SplitModule):
    _averages_outputs = False  # a mean of different rows' logits is of no use

    def __init__(self, model: Any, weights: StoredWeights | None, num_stages: int | None, **arguments: Any) -> None:
        inner, root = _unwrapped(model)
        outer_hooks = [OuterHooks(each) for each in _callers(model, inner)]
        for hooks in outer_hooks:
            hooks.require_only_forward_hooks()
        _unwrap_compiled(inner)
        if getattr(inner, "is_activation_checkpointing", False):  # the engine's own needs no input gradient
            inner.activation_checkpointing_disable()
            arguments.setdefault("activation_checkpoint_interval", 1)
        library.use_torch_kernels(inner)
        anatomy = study(inner)
        library.prepare_to_record(inner)
        director = Director(inner, anatomy, outer_hooks)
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
            _sources=weights.sources if weights is not None else sources_of(inner),
            _known_inputs=library.known_inputs(inner),
            _paths=[root, *(f"{root}{anatomy.blocks}.{name}." for name, _ in blocks), root],
            _longest_row=_longest_row(inner.config.get_text_config()),
        )
        arguments["loss_fn"] = arguments.get("loss_fn") or _own_loss
        super().__init__(model, parts, num_stages, **arguments)
        self.config, director.has_own_loss = inner.config, self._ends_in_loss()
        self.training = inner.training  # Transformers loads in evaluation mode, which train_batch then leaves

    _director: Director
    _stored: StoredWeights | None
    _skeleton: Any
    _sources: list[Source]
    _known_inputs: set[str]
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
        batch = read_batch(item, self._longest_row, self._ends_in_loss())
        self._warn_of_unread_keys(batch)
        # The labels are never None, which would send the last stage to an iterator of its own.
        if self._ends_in_loss():
            return batch, ()
        return batch._replace(labels={}), batch.labels.get("labels", ())

    def _warn_of_unread_keys(self, batch: Batch) -> None:
        unread = set(batch.inputs)
        if not self._ends_in_loss() and batch.labels.get("shift_labels") is not batch.labels.get("labels"):
            unread |= batch.labels.keys() - {"labels"}
        if unread := unread - self._known_inputs:
            self._known_inputs |= unread
            warnings.warn(
                f"The micro-batch has {listed(sorted(unread))}, which neither the model nor the loss takes. To leave "
                "tokens out of the loss, set their labels to -100. A loss_fn of your own gets whatever is under "
                "'labels', which may be a dict.",
                stacklevel=1,
            )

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
        return (1, 8, 64) if can_slice and not any(self._director.outer_hooks) else (1,)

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

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Take the whole model's names for the two ends as well. torch cannot match a child whose name has dots."""
        for index in self._layers.keys() & {0, len(self._paths) - 1}:
            for name in self._state_of(self._layers[index]).keys() & {key.removeprefix(prefix) for key in state}:
                own = f"{prefix}{self._prefix(index)}.{name.removeprefix(self._paths[index])}"
                state.setdefault(own, state.pop(prefix + name))
        children = tuple(f"{prefix}{name}." for name in torch_private.own_children(self))
        others = {key: value for key, value in state.items() if not key.startswith(children)}
        super()._load_from_state_dict(others, prefix, *arguments)

    def _save_pretrained(self, folder: str | os.PathLike[str], gather: Gather) -> None:
        if (inner := self._director.outer_hooks[0].module()) is not None:  # the script may have set another
            _unwrapped(self._skeleton)[0].generation_config = inner.generation_config
        save_pretrained(self, self._skeleton, self._sources, folder, gather)


def _own_loss(scored: Scored, _labels: object) -> Mean:
    if scored.loss is None:
        raise ValueError("the micro-batch has no 'labels'. To learn every token, give it its 'input_ids' as those")
    return scored.loss


def _given_loss(loss_fn: Callable[[Any, Any], Any], scored: Scored, labels: Any) -> Any:
    loss = loss_fn(scored.logits, labels)
    if scored.router_loss is None:
        return loss
    if isinstance(loss, Mean):
        return Mean(loss.total + scored.router_loss * loss.count, loss.count)
    return loss + scored.router_loss


def _callers(model: Any, inner: nn.Module) -> list[nn.Module]:
    """The modules that a call of the model goes through, from the inside out."""
    if model is inner:
        return [inner]
    return [inner, model] if type(model).__name__ == "PeftModel" else [inner, model.base_model, model]


def _unwrap_compiled(module: nn.Module) -> None:
    """`torch.compile`'s wrapper would hide a module's class from Transformers, and change its weights' names."""
    children = torch_private.own_children(module)
    for name, child in children.items():
        if child is not None and torch_private.is_compiled_wrapper(child):
            wrapper, child = child, torch_private.compiled_in_place(child)
            if torch_private.has_call_hooks(wrapper):
                raise ConfigError(f"The compiled {type(child).__name__} has hooks. Register them before compiling it.")
            torch_private.share_call_hooks(child, wrapper)
            children[name] = child
        if child is not None:
            _unwrap_compiled(child)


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
        return dataclasses.replace(layer, function=functools.partial(_given_loss, given))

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
