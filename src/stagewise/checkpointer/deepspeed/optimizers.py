"""Match a DeepSpeed checkpoint's optimizer state to the model's parameters.

With ZeRO or bf16, the state is flattened and includes parameter names. Otherwise each stage numbers its parameters
from 0, and the split points are not stored. A search then finds them: a split matches if each stage's parameters, in
DeepSpeed's order, have the counts and shapes found in that stage's file.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.checkpointer.tensor_files import Lazy
from stagewise.errors import CheckpointError
from stagewise.model.parameter_index import Key, ParameterIndex, TensorInfo, TensorRef

_FIX = "Pass load_optimizer_states=False to continue without it."
_Uses = Sequence[tuple[TensorRef, TensorInfo]]
_Choice = tuple[tuple[Key, ...], ...]  # for each stage, the parameter at each index


class ParamState(NamedTuple):
    stage: int
    group: int
    slots: dict[str, Any]
    master: Lazy | None = None


def from_flat(stage: int, shards: Sequence[dict[str, Any]], parameter_index: ParameterIndex) -> dict[Key, ParamState]:
    """Read one stage's flattened state. ``shards`` has one item for each data-parallel replica."""
    uses = [(use, entry) for entry in parameter_index.parameters for use in entry.uses]
    entries = {name: entry for use, entry in uses for name in (f"{use.layer}.{use.name}", use.alias)}
    if not all(isinstance(each["base_optimizer_state"], dict) and "param_slice_mappings" in each for each in shards):
        raise CheckpointError(f"The optimizer state uses an unsupported older or elastic layout. {_FIX}")
    found = {}
    for group in range(len(shards[0]["param_slice_mappings"])):
        states = [_state_of(shard["base_optimizer_state"], group) for shard in shards]
        places = [shard["param_slice_mappings"][group] for shard in shards]
        for name in dict.fromkeys(name for own in places for name in own):
            if (entry := entries.get(name)) is None:
                raise CheckpointError(f"There is optimizer state for {name!r}, which is not in the model. {_FIX}")
            joined = functools.partial(_joined, name, entry, places)
            slots = {
                slot: joined([state[slot] for state in states]) if isinstance(value, Tensor) and value.dim() else value
                for slot, value in states[0].items()
            }
            master = joined([shard["single_partition_of_fp32_groups"][group] for shard in shards])
            found[entry.key] = ParamState(stage, group, slots, master)
    return found


def _state_of(saved: Mapping[str, Any], group: int) -> dict[str, Any]:
    numbers = saved["param_groups"][group]["params"]
    if len(numbers) > 1:
        raise CheckpointError(f"The optimizer state is neither flattened nor per-parameter. {_FIX}")
    return saved["state"].get(numbers[0], {}) if numbers else {}


def _joined(name: str, entry: TensorInfo, places: Sequence[Mapping[str, Any]], flats: Sequence[Tensor]) -> Lazy:
    pairs = [(flat, own[name]) for flat, own in zip(flats, places, strict=True) if name in own]
    parts = [flat.detach()[place.start : place.start + place.numel] for flat, place in pairs]
    if sum(map(len, parts)) != torch.Size(entry.full_shape).numel():
        raise CheckpointError(f"The optimizer state for {name!r} does not have that parameter's size. {_FIX}")
    return Lazy(parts[0].dtype, entry.full_shape, lambda: torch.cat(parts).view(entry.full_shape))


def from_numbers(
    stages: Sequence[Mapping[str, Any]], parameter_index: ParameterIndex, layers: int, groups: Mapping[Key, int]
) -> list[dict[Key, ParamState]]:
    """Read state that is keyed by index. The saved job is assumed to have had this job's parameter ``groups``."""
    if any("state" not in saved for saved in stages):
        raise CheckpointError(f"Optimizer state saved with fp16 and without ZeRO is not supported. {_FIX}")
    # A script may have passed all parameters to its optimizer, or only the trainable ones.
    rules: list[Callable[[TensorInfo], bool]] = [
        lambda entry: entry.key in groups,
        lambda entry: entry.key in groups and entry.first.trains,
        lambda entry: True,
    ]
    uses = [parameter_index.uses_by(layer) for layer in range(layers)]
    searches = (_Search(stages, [[pair for pair in own if rule(pair[1])] for own in uses], groups) for rule in rules)
    choices = {choice for search in searches for choice in search.from_layer(0, 0)}
    candidates = [[_read(stage, stages[stage], keys) for stage, keys in enumerate(choice)] for choice in choices]
    if not candidates:
        raise CheckpointError(f"No split of this model and its parameter groups matches the optimizer state. {_FIX}")
    if len({_assignment(candidate) for candidate in candidates}) > 1:
        raise CheckpointError(f"The optimizer state is ambiguous: it fits this model in more than one way. {_FIX}")
    return candidates[0]


def _assignment(candidate: list[dict[Key, ParamState]]) -> frozenset[tuple[Key, int]]:
    """Return which saved state each parameter gets. A tied parameter gets that of the first stage that holds it."""
    chosen = {key: found for own in reversed(candidate) for key, found in own.items()}
    return frozenset((key, id(found.slots)) for key, found in chosen.items() if found.slots)


def _read(stage: int, saved: Mapping[str, Any], keys: Sequence[Key]) -> dict[Key, ParamState]:
    numbers = [(group, number) for group, own in enumerate(saved["param_groups"]) for number in own["params"]]
    pairs = zip(keys, numbers, strict=True)
    return {key: ParamState(stage, group, saved["state"].get(number, {})) for key, (group, number) in pairs}


def in_deepspeed_order(uses: _Uses) -> list[TensorInfo]:
    """Order a stage's parameters as DeepSpeed does: those of tied modules first, then in model order."""
    return list({entry.key: entry for _, entry in sorted(uses, key=lambda pair: pair[0].alias is None)}.values())


class _Search:
    def __init__(self, stages: Sequence[Mapping[str, Any]], uses: list[_Uses], groups: Mapping[Key, int]) -> None:
        """``uses`` lists, for each layer, the uses of the parameters that the optimizer is assumed to hold."""
        self._stages, self._uses, self._layers, self._groups = stages, uses, len(uses), groups
        self.from_layer = functools.cache(self._from_layer)

    def _from_layer(self, stage: int, start: int) -> list[_Choice]:
        """Return at most two ways to assign the layers from ``start`` onwards to the stages from ``stage`` onwards."""
        if stage == len(self._stages):
            return [()] if start == self._layers else []
        saved, choices = self._stages[stage], set[_Choice]()
        wanted = [group["params"] for group in saved["param_groups"] if group["params"]]
        for stop in range(start, self._layers + 1):
            entries = in_deepspeed_order([pair for own in self._uses[start:stop] for pair in own])
            if len(entries) > sum(map(len, wanted)):
                break
            numbers = [self._groups.get(entry.key, 0) for entry in entries]
            members = [[e for e, own in zip(entries, numbers, strict=True) if own == n] for n in sorted(set(numbers))]
            if list(map(len, members)) == list(map(len, wanted)):
                pairs = list(zip(itertools.chain(*members), itertools.chain(*wanted), strict=True))
                if all(_fits(entry, saved["state"].get(number, {})) for entry, number in pairs):
                    keys = tuple(entry.key for entry, _ in pairs)
                    choices.update((keys, *rest) for rest in self.from_layer(stage + 1, stop))
        return sorted(choices)[:2]


def _fits(entry: TensorInfo, slots: Mapping[str, Any]) -> bool:
    shapes = [list(value.shape) for value in slots.values() if isinstance(value, Tensor) and value.dim()]
    return all(shape == entry.full_shape for shape in shapes)
