"""The `ModelDefinition` of a model that is split by replay."""

import contextlib
import copy
import logging
import os
from collections import UserDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stagewise.config import Precision
from stagewise.distributed import plain
from stagewise.errors import PipelineError
from stagewise.model.casting import is_castable
from stagewise.model.definition import ModelDefinition
from stagewise.model.parameter_index import Key
from stagewise.splitting.replay.forward import Result
from stagewise.splitting.replay.program import Program
from stagewise.utils.tree import flatten, map_tensors

logger = logging.getLogger(__name__)

Gather = Callable[[Collection[str]], Any]
Save = Callable[[Any, str | os.PathLike[str], Gather], None]  # takes the stage, a folder and a `Gather`


def default_loss(model: Any, batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        raise TypeError(f"without compute_loss, a micro-batch must be a dict, but is a {type(batch).__name__}")
    output = model(**batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise TypeError("the model's output has no loss. Add the labels to the micro-batch, or pass compute_loss")
    return loss


def loss_of(result: Result, _labels: object) -> Any:
    return result.loss


def read_batch(item: Any) -> Any:
    """Return a micro-batch that every stage can rebuild."""
    if isinstance(item, UserDict) and getattr(item, "_encodings", None) is not None:
        item = copy.copy(item)
        vars(item)["_encodings"] = None  # the tokenizer's own objects, which a model does not read
    flat = flatten(item)
    for leaf in flat.others:
        if not plain.is_plain(leaf):
            raise TypeError(
                f"batch{flat.path(leaf)} is a {type(leaf).__name__}, which cannot be sent to other stages. Keep only "
                "tensors and plain values in a micro-batch"
            )
    return item


@dataclass(eq=False, kw_only=True)
class ReplayDefinition(ModelDefinition):
    averages_outputs = checkpoints_by_interval = False

    program: Program
    save: Save
    as_whole: Callable[[Program], Any]

    def __post_init__(self) -> None:
        self._autocast = _Autocast(self.program.device.type)
        self.program.around.append(self._autocast)

    def set_precision(self, precision: Precision) -> None:
        super().set_precision(precision)
        self.program.weights.set_precision(precision, self.program.structure.constants)
        self._autocast.dtype = precision.autocast

    def parse_batch(self, item: Any) -> tuple[Any, Any]:
        """Under half precision, cast images and features by default, but not vectors such as diffusion timesteps."""
        batch, dtype, everything = read_batch(item), self.precision.weights, self.precision.auto_cast

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if is_castable(tensor) and (everything or tensor.dim() > 1) else tensor

        return batch if dtype is None or everything is False else map_tensors(cast, batch), ()

    def visible_output(self, output: Any) -> Any:
        return output.loss if output.output is None else output.output

    def fqn(self, key: Key) -> str:
        return key.name

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        self.program.is_trial = True
        try:
            yield
        finally:
            self.program.is_trial = False

    def start_step(self) -> None:
        self.program.start_step()

    def must_repeat(self) -> bool:
        comm, misses = self.grid.comm, self.program.misses
        if not comm.all_reduce(torch.tensor([len(misses.uses) + len(misses.side_effects)], device="cpu")):
            return False
        reports = comm.all_gather_json([misses.uses, misses.side_effects])
        if not (learned := self.program.learn(reports)):
            site = next(site for uses, _ in reports for site in uses).partition(".")[0]
            text = (
                f"A stage uses the result of {site}, which earlier stages cannot send, since they no longer hold it. "
                "If the model keeps it from one micro-batch to the next, store it in a buffer."
            )
            raise comm.mark_collective(PipelineError(text))
        if comm.rank == 0:
            logger.info("stagewise: repeating the step, since unlike in the example, %s", learned[0])
        return True

    def whole_model(self, stage: Any) -> Any:
        return self.as_whole(self.program)

    def save_pretrained(self, stage: Any, folder: str | os.PathLike[str], gather: Gather) -> None:
        self.save(stage, folder, gather)


class _Autocast:
    """It covers the whole forward pass, so that the model's own `autocast(enabled=False)` regions have their effect."""

    def __init__(self, device: str) -> None:
        self._device = device
        self.dtype: torch.dtype | None = None

    def __call__(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.dtype is None else torch.autocast(self._device, self.dtype)
