"""A Transformers or PEFT model as a pipeline: an embedding layer, one layer per block, and a head layer."""

import math
from collections.abc import Iterable
from typing import Any

from torch import nn

from stagewise.errors import ConfigError
from stagewise.huggingface import library
from stagewise.huggingface.companions import sources_of
from stagewise.huggingface.definition import LanguageModelDefinition, PartList, own_loss, unwrapped
from stagewise.huggingface.layers import Block, Embedding, Head, SplitContext
from stagewise.huggingface.preparing import row_format_of
from stagewise.huggingface.probes import (
    counts_positions_from_zero,
    keeps_rows_apart,
    loss_is_per_token,
    takes_packed_mask,
)
from stagewise.huggingface.sharding import styles_of
from stagewise.huggingface.structure import NeedsReplay, analyze
from stagewise.huggingface.weights import PretrainedWeights
from stagewise.model.definition import ModelDefinition
from stagewise.model.layer_list import LayerList
from stagewise.model.parameter_index import Key
from stagewise.splitting.original import OuterHooks, SplitModule
from stagewise.splitting.stubs import make_stubbed, without_weights
from stagewise.utils import torch_private


class LanguageModel(SplitModule):
    def __init__(self, model: Any, weights: PretrainedWeights | None, num_stages: int | None, **arguments: Any) -> None:
        inner, root = unwrapped(model)
        outer_hooks = [OuterHooks(each) for each in _callers(model, inner)]
        if any(map(torch_private.has_other_than_forward_hooks, _callers(model, inner))):
            raise NeedsReplay(f"{type(inner).__name__} has a forward pre-hook or a backward hook.")
        _unwrap_compiled(inner)
        structure = analyze(inner)
        library.prepare_to_record(inner)
        context = SplitContext(inner, structure, outer_hooks)
        context.is_per_token, packs = loss_is_per_token(inner, structure), keeps_rows_apart(inner, structure)
        blocks = list(inner.get_submodule(structure.blocks).named_children())
        if len(blocks) != structure.depth:
            raise NeedsReplay(f"{type(inner).__name__} runs only {structure.depth} of its blocks.")
        parts = [
            Embedding(make_stubbed(inner, structure.blocks, structure.embedding), context),
            *(Block(block, context, number) for number, (_, block) in enumerate(blocks)),
            Head(make_stubbed(inner, structure.blocks, structure.head), context),
        ]
        topology = arguments.get("topology")
        if topology is not None and topology.get_dim("model") > 1 and arguments.get("tensor_parallel") is None:
            arguments["tensor_parallel"] = styles_of(inner, structure.blocks, topology.get_dim("model"))
        # Bypass nn.Module, which is not initialized yet and would register the skeleton on every stage.
        vars(self)["_stored"] = weights
        vars(self)["_fields"] = {
            "context": context,
            "skeleton": without_weights(model),
            "sources": weights.sources if weights is not None else sources_of(inner),
            "known_inputs": library.known_inputs(inner),
            "paths": [root, *(f"{root}{structure.blocks}.{name}." for name, _ in blocks), root],
            "rows": row_format_of(inner)._replace(
                packs=packs and counts_positions_from_zero(inner, structure), shifts=structure.shifts
            ),
            "takes_packed_mask": packs and takes_packed_mask(inner, structure),
            "longest_row": longest_row(inner.config.get_text_config()),
        }
        arguments["loss_fn"] = arguments.get("loss_fn") or own_loss
        super().__init__(model, parts, num_stages, **arguments)
        self.config, context.has_own_loss = inner.config, self.pipeline_definition.ends_in_loss()
        self.training = inner.training  # Transformers loads in eval mode; train_batch switches to training

    def _list_layers(self, layers: Iterable[Any], *arguments: Any) -> LayerList:
        if (stored := vars(self).pop("_stored")) is not None:
            stored.on_progress = self._grid.comm.begin  # so that a long download is not reported as a stall
        return PartList(list(layers), stored, *arguments)

    def _define(self, **fields: Any) -> ModelDefinition:
        return LanguageModelDefinition(**vars(self).pop("_fields"), **fields)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Also accept the original model's names for the embedding and head layers.

        torch cannot match a child whose name contains dots.
        """
        stage = self._placed()
        for index in stage.layers.keys() & {0, stage.bounds[-1] - 1}:
            for name in stage.state_of(stage.layers[index]).keys() & {key.removeprefix(prefix) for key in state}:
                own = f"{prefix}{stage.definition.prefix(index)}.{name.removeprefix(stage.fqn(Key(index, '')))}"
                state.setdefault(own, state.pop(prefix + name))
        children = tuple(f"{prefix}{name}." for name in torch_private.own_children(self))
        others = {key: value for key, value in state.items() if not key.startswith(children)}
        super()._load_from_state_dict(others, prefix, *arguments)


def _callers(model: Any, inner: nn.Module) -> list[nn.Module]:
    """Return the modules that a call of the model passes through, innermost first."""
    if model is inner:
        return [inner]
    return [inner, model] if type(model).__name__ == "PeftModel" else [inner, model.base_model, model]


def _unwrap_compiled(module: nn.Module) -> None:
    """Remove `torch.compile` wrappers, which hide a module's class from Transformers and rename its weights."""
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


def longest_row(config: Any) -> float:
    is_dynamic = "'dynamic'" in str(getattr(config, "rope_parameters", None))
    return config.max_position_embeddings if is_dynamic else math.inf
