"""Reject a model that can be split but would train incorrectly on this command's rows."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from stagewise.config.section import suggest
from stagewise.errors import ConfigError
from stagewise.huggingface.probes import keeps_rows_apart
from stagewise.huggingface.structure import NeedsReplay, analyze
from stagewise.model.rows import IGNORED_LABEL
from stagewise.profiling.counting import Counting

_POSITIONS = 0, 1, 2, 0, 1  # of two packed examples


def require_suitable(model: Any, stages: int, pack: bool, lora: Any) -> None:
    """Raise ConfigError if the model is unsuitable. `model` has placeholder weights and may be modified.

    `lora` is the config of a new adapter, or None.
    """
    structure, name = None, type(model).__name__
    with contextlib.suppress(NeedsReplay):  # the general splitter takes it
        structure = analyze(model)
    if not (_shifts_labels(model) if structure is None else structure.shifts):
        raise ConfigError(f"{name} expects shifted labels. Train it with your own script.")
    if {part.is_causal for part in model.modules() if hasattr(part, "is_causal")} == {False}:
        raise ConfigError(f"This {name} lets a token see later ones. Set is_decoder in its config, or use another.")
    if structure is not None and stages > structure.depth + 2:
        raise ConfigError(f"The model has {structure.depth + 2} layers, too few for {stages} stages.")
    if pack and structure is None:
        raise ConfigError(f"{name} is not known to keep packed examples apart. Leave --pack out.")
    if pack and structure is not None and not keeps_rows_apart(model, structure):
        raise ConfigError(f"{name} cannot keep packed examples apart. Leave --pack out.")
    if lora:
        import peft

        paths = [f".{path}" for path, _ in model.named_modules()]
        for target in () if isinstance(lora.target_modules, str) else lora.target_modules:
            if not any(path.endswith(f".{target}") for path in paths):  # PEFT is content if one name matches
                known = {path.rpartition(".")[2] for path, part in model.named_modules() if not list(part.children())}
                raise ConfigError(
                    f"--lora-targets has {target!r}, which is no module of {name}. {suggest(target, sorted(known))}"
                )
        try:
            peft.get_peft_model(model, lora)
        except ValueError as error:
            fix = "Omit --lora, or choose the layers with --lora-targets"
            raise ConfigError(f"PEFT cannot adapt all of {name}'s linear layers. {fix}. Cause: {error}") from None


class _Labels(TorchFunctionMode):
    """Counts the labels that reach a cross entropy."""

    count = 0

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.cross_entropy:
            self.count += int((args[1] != IGNORED_LABEL).sum())
        return func(*args, **kwargs or {})


def _shifts_labels(model: Any) -> bool:
    """Return whether the loss ignores the first label, which no token predicts. Counting skips the arithmetic."""
    ids = torch.tensor([_POSITIONS]) + 1
    only_first = ids.masked_fill(torch.arange(len(_POSITIONS)) > 0, IGNORED_LABEL)
    with torch.no_grad(), Counting(1, 1), _Labels() as labels:
        model(input_ids=ids, labels=only_first, use_cache=False)
    return not labels.count
