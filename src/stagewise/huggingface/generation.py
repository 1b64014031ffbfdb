"""Present a split model as a whole one, on which `generate` and other code without gradients can run."""

from typing import Any

import torch
from torch import nn

from stagewise.huggingface.preparing import models_in
from stagewise.model.casting import is_castable
from stagewise.model.stage import PipelineStage
from stagewise.splitting.replay.program import Program
from stagewise.splitting.spmd import WholeModel
from stagewise.splitting.stubs import placeholder, without_weights
from stagewise.utils.torch_private import own_buffers, own_children, own_parameters, transient_buffers


def of_program(program: Program) -> WholeModel:
    """For the general splitter, which leaves the model itself in place."""
    owners = program.structure.owners
    layers = {str(place): set(owners[number]) for number in owners for place in program.weights.places[number]}
    if not models_in(program.model, "transformers"):
        return WholeModel(program.model, layers, _attributes, list)
    from stagewise.huggingface.library import collector

    return WholeModel(program.model, layers, _caches, collector)


def of_language_model(stage: PipelineStage, skeleton: Any, structure: Any, dtype: torch.dtype | None) -> WholeModel:
    """For a chain of blocks: a copy of the skeleton, into which this stage's layers are put."""
    from stagewise.huggingface.library import collector

    model, device, last = without_weights(skeleton), stage.grid.comm.device, structure.depth + 1
    for part in model.modules():
        for each in part.parameters(recurse=False):
            each.data = placeholder(each.shape, dtype if dtype and is_castable(each) else each.dtype, device)
        for name, buffer in own_buffers(part).items():
            if buffer is not None:
                is_constant = name in transient_buffers(part)
                own_buffers(part)[name] = (
                    buffer.to(device) if is_constant else placeholder(buffer.shape, buffer.dtype, device)
                )
    layers: dict[str, set[int]] = {}
    stored = model.state_dict(keep_vars=True).keys()
    for index, names in ((0, structure.embedding), (last, structure.head)):
        for name in names & stored:
            layers.setdefault(name, set()).add(index)
        if index in stage.layers:
            _put_in(model, stage.layers[index].module, "", names & stored)
    blocks = own_children(model.get_submodule(structure.blocks))
    for index, name in enumerate(blocks, 1):
        layers |= {key: {index} for key in stored if key.startswith(f"{structure.blocks}.{name}.")}
        if index in stage.layers:
            blocks[name] = stage.layers[index].module
    return WholeModel(model.eval(), layers, _caches, collector)


def _put_in(target: Any, source: Any, prefix: str, names: set[str]) -> None:
    """Share the named tensors of a stubbed model, and the modules that have no others."""
    for table in (own_parameters, own_buffers):
        table(target).update({name: each for name, each in table(source).items() if prefix + name in names})  # type: ignore[misc]
    for name, child in target.named_children():
        held = child.state_dict(prefix=f"{prefix}{name}.", keep_vars=True).keys()
        if held and held <= names:
            own_children(target)[name] = own_children(source)[name]
        elif held & names:
            _put_in(child, own_children(source)[name], f"{prefix}{name}.", names)


def _caches(_module: nn.Module, arguments: list[Any]) -> list[Any]:
    from transformers import Cache

    return [each for each in arguments if isinstance(each, Cache)]


def _attributes(module: nn.Module, _arguments: list[Any]) -> list[Any]:
    """A hand-written model usually keeps its cache in its modules."""
    return [vars(part) for part in module.modules()]
