"""Connect the general splitter with weight files, and with the library that a model comes from, if it has one."""

import copy
import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from stagewise.checkpointer.folders import exporting
from stagewise.checkpointer.weight_files import STEMS, attach, open_weights
from stagewise.errors import ConfigError
from stagewise.huggingface.generation import of_program
from stagewise.huggingface.preparing import base_of, is_model_of, models_in, row_format_of, without_caches
from stagewise.model.sharding import Sharder
from stagewise.model.stage import PipelineStage
from stagewise.splitting.replay.analysis import Request
from stagewise.splitting.replay.definition import Gather, Save, default_loss
from stagewise.splitting.replay.module import ReplayModule
from stagewise.splitting.stored import StoredWeights, leave_meta
from stagewise.splitting.stubs import placeholder, without_weights
from stagewise.utils.rng import RNG
from stagewise.utils.torch_private import own_buffers, own_children, transient_buffers

if TYPE_CHECKING:
    from stagewise.huggingface.weights import PretrainedWeights

Folder = str | os.PathLike[str]


class WithAuxiliaries(nn.ModuleDict):
    """A `model`, and others that only its loss uses, such as a frozen reference. `save_pretrained` saves the first."""


class GeneralModel(ReplayModule):
    """`pretrained` comes from `from_pretrained`, and `weights` is the argument of `split`."""

    def __init__(
        self,
        model: nn.Module,
        pretrained: "PretrainedWeights | None",
        num_stages: int | None,
        *,
        example: Any = None,
        compute_loss: Any = None,
        blocks: Any = None,
        weights: Folder | None = None,
        **arguments: Any,
    ) -> None:
        topology = arguments.get("topology")
        has_shards = topology is not None and topology.get_dim("model") > 1
        if has_shards and arguments.get("tensor_parallel") is None and models_in(model, "transformers"):
            raise ConfigError(
                f"The topology has a model axis, but a {type(model).__name__} is not sharded by default. Pass "
                'tensor_parallel=, such as {"q_proj": "colwise", ...}.'
            )
        stored = pretrained if weights is None else StoredWeights()
        loss = default_loss if compute_loss is None else compute_loss
        request = Request(model, loss, example, blocks, stored, without_caches(model))
        vars(self)["_files"] = None if weights is None else (model, stored, weights)
        super().__init__(request, {"save": _saver(model, pretrained), "as_whole": of_program}, num_stages, **arguments)
        self.pipeline_definition.rows = row_format_of(model)

    def _prepare(self, rng: RNG, sharder: Sharder) -> None:
        with self._grid.comm.propagate_errors("split"):  # one host may lack the files
            if (files := vars(self).pop("_files")) is not None:
                _attach(*files)
        super()._prepare(rng, sharder)


def _attach(model: nn.Module, stored: StoredWeights, weights: Folder) -> None:
    found = open_weights(weights)
    if is_model_of("transformers", model):
        from stagewise.huggingface.loading import as_in_model

        found = as_in_model(model, found)
    attach(model, stored, found, os.fspath(weights))
    for part in models_in(model, "transformers"):
        _rebuild_buffers(part)


def _rebuild_buffers(model: nn.Module) -> None:
    """Compute the buffers that files do not hold, such as rotary tables. The splitter refuses any that remain."""
    from stagewise.huggingface.library import initial_values

    buffers = [own_buffers(part).get(name) for part in model.modules() for name in transient_buffers(part)]
    if unset := [buffer for buffer in buffers if buffer is not None and buffer.is_meta]:
        leave_meta(model, values := initial_values(model, unset))
        for buffer, value in values.items():
            buffer.data = value


def _saver(model: Any, pretrained: "PretrainedWeights | None") -> Save:
    if isinstance(model, WithAuxiliaries):
        return functools.partial(_save_part, _saver(model["model"], pretrained), "model.")
    if is_model_of("transformers", model) or is_model_of("peft", model):
        return _transformers_saver(model, pretrained)
    if is_model_of("diffusers", model):
        return _diffusers_saver(model)

    def save(stage: PipelineStage, folder: Folder, _gather: Gather) -> None:
        with exporting(stage, folder) as export:
            export.write_weights()

    return save


def _save_part(save: Save, prefix: str, stage: Any, folder: Folder, gather: Gather) -> None:
    part = copy.copy(stage)
    part.fqn = lambda key: stage.fqn(key).removeprefix(prefix)
    part.state_of = lambda layer: _within(stage.state_of(layer), prefix)
    save(part, folder, lambda names: _within(gather([prefix + name for name in names]) or {}, prefix))


def _within(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def _transformers_saver(model: Any, pretrained: "PretrainedWeights | None") -> Save:
    from stagewise.huggingface.companions import sources_of
    from stagewise.huggingface.library import tied_names
    from stagewise.huggingface.saving import save_pretrained

    skeleton, base = _skeleton_of(model), base_of(model)
    own_sources = sources_of(base) if is_model_of("transformers", base) else []
    sources, omitted = own_sources if pretrained is None else pretrained.sources, tied_names(base)

    def save(stage: PipelineStage, folder: Folder, gather: Gather) -> None:
        # The script may have replaced the first, and reading weights= sets the second.
        for name in vars(base).keys() & {"generation_config", "_weight_conversions"}:
            vars(base_of(skeleton))[name] = vars(base)[name]
        save_pretrained(stage, skeleton, sources, folder, gather, omitted)

    return save


def _diffusers_saver(model: Any) -> Save:
    skeleton = _skeleton_of(model)

    def save(stage: PipelineStage, folder: Folder, gather: Gather) -> None:
        with exporting(stage, folder) as export:
            if not (adapters := list(getattr(skeleton, "peft_config", ()))):
                export.write_weights(STEMS[1], omitted=())  # diffusers does not tie weights when it loads them
                export.on_first(lambda: model.save_config(export.staging))
                return
            tensors = skeleton.state_dict(keep_vars=True)
            state = gather([name for name in tensors if not set(adapters).isdisjoint(name.split("."))])
            for name, value in (state or {}).items():
                tensors[name].data = value
            for name in adapters:  # the same layout as PEFT's
                path = export.staging / ("" if len(adapters) == 1 or name == "default" else name)
                export.on_first(functools.partial(skeleton.save_lora_adapter, path, name))

    return save


def _skeleton_of(model: nn.Module) -> Any:
    """Return a copy that shares no tensor with the model, since the tensors of other stages will raise on use."""

    def detach(clone: nn.Module, original: nn.Module) -> nn.Module:
        for name, buffer in own_buffers(original).items():
            if buffer is not None:
                own_buffers(clone)[name] = placeholder(buffer.shape, buffer.dtype)
        children: dict[str, Any] = own_children(clone)
        for name, child in own_children(original).items():
            if child is not None:
                children[name] = detach(without_weights(child) if children[name] is child else children[name], child)
        return clone

    return detach(without_weights(model), model)
