"""Any module as a pipeline."""

import types
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import nn

from stagewise.errors import ConfigError
from stagewise.model.definition import ModelDefinition
from stagewise.model.layer_list import LayerList
from stagewise.model.module import PipelineModule
from stagewise.model.sharding import Sharder
from stagewise.model.stage import PipelineStage
from stagewise.splitting.replay.analysis import Analysis, Request
from stagewise.splitting.replay.definition import ReplayDefinition, loss_of, read_batch
from stagewise.splitting.replay.layers import SegmentList
from stagewise.splitting.replay.program import Program
from stagewise.utils import torch_private
from stagewise.utils.rng import RNG

_NOT_USED = {
    "loss_fn": "Compute the loss in compute_loss(model, batch) instead",
    "activation_checkpoint_func": "Leave it out: a block's side effects need stagewise's own checkpointing",
}


class ReplayModule(PipelineModule):
    _MORE_LAYERS = "name more and smaller modules in blocks="
    _program: Program

    def __init__(self, request: Request, fields: dict[str, Any], num_stages: int | None, **arguments: Any) -> None:
        """`fields` are those of the `ReplayDefinition` that depend on the model's library."""
        for name, fix in _NOT_USED.items():
            if arguments.pop(name, None) is not None:
                raise ConfigError(f"{name} cannot be used to split a {type(request.model).__name__}. {fix}.")
        if request.example is None:
            raise ConfigError(
                f"To split a {type(request.model).__name__}, pass example=, which is one micro-batch, and "
                "compute_loss=, a function of the model and a micro-batch that returns the loss."
            )
        if not callable(request.compute_loss):
            raise ConfigError(
                f"compute_loss is {request.compute_loss!r:.60}, but must be a function of (model, batch)."
            )
        try:
            request = request._replace(example=read_batch(request.example))
        except TypeError as error:
            raise ConfigError(f"The example cannot be used: {error}.") from None
        vars(self).update(_request=request, _fields=fields)
        try:
            super().__init__((), num_stages, loss_fn=loss_of, example=request.example, **arguments)
        except BaseException:
            if "_program" in vars(self):
                self._program.give_up()
            raise
        self.training = request.model.training

    def _prepare(self, rng: RNG, sharder: Sharder) -> None:
        sharder.matches_suffixes = True
        self._program = Analysis(vars(self).pop("_request"), self._grid.comm, rng).run(sharder.sharded_modules)

    def _list_layers(self, layers: Iterable[Any], *arguments: Any) -> LayerList:
        return SegmentList(self._program, *arguments)

    def _define(self, **fields: Any) -> ModelDefinition:
        return ReplayDefinition(program=self._program, **vars(self).pop("_fields"), **fields)

    def _adopt(self, stage: PipelineStage, layer_list: Any) -> None:
        """Register the stage's weights under their names in the model."""
        self.forward_funcs = [layer.function for layer in stage.layers.values() if layer is not stage.loss]
        vars(self).update(pipeline_stage=stage, parts=stage.bounds)
        holder = layer_list.holder([index for index in stage.layers if index < stage.bounds[-1]])
        torch_private.own_children(self).update(torch_private.own_children(holder))
        torch_private.own_parameters(self).update(torch_private.own_parameters(holder))
        torch_private.share_buffers(holder, self)

    def train(self, mode: bool = True) -> Self:
        self._program.model.train(mode)
        self.training = mode
        return self

    def all_modules(self) -> Iterator[nn.Module]:
        yield self
        yield from self._program.model.modules()

    def compile(self, *args: Any, **kwargs: Any) -> None:
        self._placed()
        for block in self._program.blocks.values():
            block.compiled = torch.compile(types.MethodType(type(block.module).forward, block.module), *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss_fn" and value is not loss_of:
            raise ConfigError(f"This model has no loss_fn. {_NOT_USED[name]}.")
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "config" and "_program" in vars(self) and hasattr(self._program.model, name):
            return self._program.model.config
        return super().__getattr__(name)
