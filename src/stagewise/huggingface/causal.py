"""Split a causal language model. One that is no plain chain of blocks is replayed, with the same batches and loss."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from stagewise.errors import ConfigError
from stagewise.huggingface import library
from stagewise.huggingface.batches import is_text, read_batch, token_mean, warn_of_unread_keys
from stagewise.huggingface.definition import own_loss, user_loss
from stagewise.huggingface.general import GeneralModel
from stagewise.huggingface.layers import LossOutput, router_loss
from stagewise.huggingface.module import LanguageModel, longest_row
from stagewise.huggingface.preparing import base_of
from stagewise.huggingface.structure import NeedsReplay, is_causal
from stagewise.huggingface.weights import PretrainedWeights
from stagewise.model.definition import ModelDefinition
from stagewise.model.module import PipelineModule
from stagewise.model.rows import IGNORED_LABEL
from stagewise.model.sharding import Sharder
from stagewise.splitting.replay import definition as replay
from stagewise.utils.rng import RNG

logger = logging.getLogger(__name__)

_MADE_UP = "_stagewise_made_up"  # marks an example whose labels a custom loss cannot be expected to accept
_ROWS, _LENGTH = 2, 8


def is_language_model(model: nn.Module, example: Any, loss_fn: Any) -> bool:
    base = base_of(model)
    return is_causal(base) and (loss_fn is not None or is_text(example, library.known_inputs(base)))


def split_language_model(
    model: nn.Module, pretrained: PretrainedWeights | None, num_stages: int | None, **arguments: Any
) -> PipelineModule:
    if not arguments.keys() & {"blocks", "weights"}:
        try:
            return LanguageModel(model, pretrained, num_stages, **arguments)
        except NeedsReplay as reason:  # raised before the ranks communicate
            logger.debug("stagewise: using the general splitter. %s", reason)
    return ReplayedLanguageModel(model, pretrained, num_stages, **arguments)


class ReplayedLanguageModel(GeneralModel):
    def __init__(
        self,
        model: nn.Module,
        pretrained: PretrainedWeights | None,
        num_stages: int | None,
        *,
        example: Any = None,
        loss_fn: Any = None,
        **arguments: Any,
    ) -> None:
        if isinstance(loss_fn, nn.Module) and any(each.requires_grad for each in loss_fn.parameters()):
            raise ConfigError(
                f"With this {type(model).__name__}, the parameters of loss_fn would not be trained. Put both in an "
                "nn.ModuleDict, and split that with compute_loss=."
            )
        longest, known = longest_row(base_of(model).config.get_text_config()), library.known_inputs(model)

        def read(item: Any) -> dict[str, Any]:
            batch = read_batch(item, longest, loss_fn is None)
            warn_of_unread_keys(batch, known, loss_fn is None)
            return batch.inputs | batch.labels

        try:
            trial = _made_up_example() if example is None else read(example)
        except TypeError as error:
            raise ConfigError(f"The example cannot be used: {error}.") from None
        if loss_fn is None:  # with every token labelled, the trial shows which ones the loss counts
            trial = {name: value for name, value in trial.items() if name not in ("shift_labels", _MADE_UP)}
            trial["labels"] = trial["input_ids"].clone()
        vars(self).update(_read=read, _given=(example, loss_fn))
        super().__init__(model, pretrained, num_stages, example=trial, compute_loss=_Loss(loss_fn), **arguments)

    def _prepare(self, rng: RNG, sharder: Sharder) -> None:
        example, loss_fn = vars(self)["_given"]
        if isinstance(loss_fn, nn.Module):
            loss_fn.to(self._grid.comm.device)
        try:
            super()._prepare(rng, sharder)
        except ConfigError as error:
            if example is None and "the example" in str(error):
                error.args = (f"{error} The example was made up of tokens. Pass one of your own as example=.",)
            raise

    def _define(self, **fields: Any) -> ModelDefinition:
        fields["example"], loss_fn = vars(self).pop("_given")  # the planner must not profile a made-up example
        fields |= {"loss_fn": own_loss} if loss_fn is None else {}  # it reports missing labels
        return _Definition(program=self._program, read=vars(self).pop("_read"), **vars(self).pop("_fields"), **fields)


@dataclass(eq=False, kw_only=True)
class _Definition(replay.ReplayDefinition):
    read: Callable[[Any], dict[str, Any]]

    def parse_batch(self, item: Any) -> tuple[Any, Any]:
        return replay.read_batch(self.read(item)), ()

    def visible_output(self, output: Any) -> Any:
        return getattr(found := super().visible_output(output), "logits", found)


def _made_up_example() -> dict[str, Any]:
    ids = torch.arange(_ROWS * _LENGTH, device="cpu").view(_ROWS, -1) % 3 + 1
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), _MADE_UP: True}


class _Loss:
    """The `compute_loss` of a language model."""

    __slots__ = ("_loss_fn", "_shifts")  # the splitter undoes what a trial run writes to an attribute dict

    def __init__(self, loss_fn: Any) -> None:
        self._loss_fn = loss_fn
        self._shifts: bool | None = None

    def __call__(self, model: Any, batch: dict[str, Any]) -> Any:
        inputs: dict[str, Any] = batch | {"use_cache": False, "return_dict": True}
        labels: dict[str, Any] = {name: inputs.pop(name) for name in ("labels", "shift_labels") if name in inputs}
        if self._loss_fn is not None:
            is_made_up, output = inputs.pop(_MADE_UP, False), model(**inputs)
            routers = router_loss(base_of(model), output, getattr(output, "router_logits", None))
            loss_fn = (lambda logits, _: logits.sum()) if is_made_up else self._loss_fn
            return user_loss(loss_fn, LossOutput(None, output.logits, routers), labels.get("labels", ()))
        if self._shifts is None:
            with _Targets() as targets:
                loss = model(**inputs, **labels).loss
            # A model that takes shifted labels counts the first token, and so does one behind a learned prompt.
            self._shifts = labels["labels"].numel() not in targets.counts
        else:
            loss = model(**inputs, **labels).loss
        return token_mean(loss, labels, self._shifts) if labels else None


class _Targets(TorchFunctionMode):
    """Records the number of labels in each cross entropy."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: list[int] = []

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.cross_entropy:
            self.counts.append(int(torch.count_nonzero(args[1] != IGNORED_LABEL)))
        return func(*args, **kwargs or {})
