"""Work out whose each piece of a DeepSpeed checkpoint's optimizer state is.

Under ZeRO or bf16 the state is flat, and comes with names. Otherwise each stage numbers its
parameters from 0, and the cuts are not stored. They are then found by search: a cut fits if the
stage's parameters, in DeepSpeed's order, have the counts and shapes that its file has.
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

_MEND = "Pass load_optimizer_states=False to go on without it."
_Uses = Sequence[tuple[TensorRef, TensorInfo]]
_Choice = tuple[tuple[Key, ...], ...]  # for each stage, the parameter behind each of its numbers


class Found(NamedTuple):
    stage: int
    group: int
    slots: dict[str, Any]
    master: Lazy | None = None


def from_flat(stage: int, shards: Sequence[Mapping[str, Any]], parameter_index: ParameterIndex) -> dict[Key, Found]:
    """`shards` are one stage's, from each of its replicas."""
    uses = [(use, entry) for entry in parameter_index.parameters for use in entry.uses]
    entries = {name: entry for use, entry in uses for name in (f"{use.layer}.{use.name}", use.alias)}
    if not all(isinstance(each["base_optimizer_state"], dict) and "param_slice_mappings" in each for each in shards):
        raise CheckpointError(f"Its optimizer state is in an older or elastic layout. {_MEND}")
    found = {}
    for group in range(len(shards[0]["param_slice_mappings"])):
        states = [_state_of(shard["base_optimizer_state"], group) for shard in shards]
        places = [shard["param_slice_mappings"][group] for shard in shards]
        for name in dict.fromkeys(name for own in places for name in own):
            if (entry := entries.get(name)) is None:
                raise CheckpointError(f"It has optimizer state for {name!r}, which the model lacks. {_MEND}")
            joined = functools.partial(_joined, name, entry, places)
            slots = {
                slot: joined([state[slot] for state in states]) if isinstance(value, Tensor) and value.dim() else value
                for slot, value in states[0].items()
            }
            master = joined([shard["single_partition_of_fp32_groups"][group] for shard in shards])
            found[entry.key] = Found(stage, group, slots, master)
    return found


def _state_of(saved: Mapping[str, Any], group: int) -> dict[str, Any]:
    numbers = saved["param_groups"][group]["params"]
    if len(numbers) > 1:
        raise CheckpointError(f"Its optimizer state is neither flat nor plain. {_MEND}")
    return saved["state"].get(numbers[0], {}) if numbers else {}


def _joined(name: str, entry: TensorInfo, places: Sequence[Mapping[str, Any]], flats: Sequence[Tensor]) -> Lazy:
    pairs = [(flat, own[name]) for flat, own in zip(flats, places, strict=True) if name in own]
    parts = [flat.detach()[place.start : place.start + place.numel] for flat, place in pairs]
    if sum(map(len, parts)) != torch.Size(entry.whole_shape).numel():
        raise CheckpointError(f"Its optimizer state for {name!r} does not have that parameter's size. {_MEND}")
    return Lazy(parts[0].dtype, entry.whole_shape, lambda: torch.cat(parts).view(entry.whole_shape))


def from_numbers(
    stages: Sequence[Mapping[str, Any]], parameter_index: ParameterIndex, layers: int, groups: Mapping[Key, int]
) -> list[dict[Key, Found]]:
    """`groups` are this job's, which are taken to be formed as the saved job's were."""
    if any("state" not in saved for saved in stages):
        raise CheckpointError(f"Its optimizer state is in the layout of fp16 without ZeRO, which is not read. {_MEND}")
    # A script may have given its optimizer the frozen parameters too, or only the others.
    rules: list[Callable[[TensorInfo], bool]] = [
        lambda entry: entry.key in groups,
        lambda entry: entry.key in groups and entry.first.trains,
        lambda entry: True,
    ]
    uses = [parameter_index.uses_by(layer) for layer in range(layers)]
    searches = (_Search(stages, [[pair for pair in own if rule(pair[1])] for own in uses], groups) for rule in rules)
    choices = {choice for search in searches for choice in search.from_layer(0, 0)}
    readings = [[_read(stage, stages[stage], keys) for stage, keys in enumerate(choice)] for choice in choices]
    if not readings:
        raise CheckpointError(f"No cut of this model, with these parameter groups, fits its optimizer state. {_MEND}")
    if len({_meaning(reading) for reading in readings}) > 1:
        raise CheckpointError(f"Its optimizer state is ambiguous: it fits this model in more than one way. {_MEND}")
    return readings[0]


def _meaning(reading: list[dict[Key, Found]]) -> frozenset[tuple[Key, int]]:
    """Which saved state each parameter gets, where the first stage that holds it speaks for a tied one."""
    chosen = {key: found for own in reversed(reading) for key, found in own.items()}
    return frozenset((key, id(found.slots)) for key, found in chosen.items() if found.slots)


def _read(stage: int, saved: Mapping[str, Any], keys: Sequence[Key]) -> dict[Key, Found]:
    numbers = [(group, number) for group, own in enumerate(saved["param_groups"]) for number in own["params"]]
    pairs = zip(keys, numbers, strict=True)
    return {key: Found(stage, group, saved["state"].get(number, {})) for key, (group, number) in pairs}


def in_deepspeeds_order(uses: _Uses) -> list[TensorInfo]:
    """A stage's parameters, from its uses in model order: those of tied modules first."""
    return list({entry.key: entry for _, entry in sorted(uses, key=lambda pair: pair[0].alias is None)}.values())


class _Search:
    def __init__(self, stages: Sequence[Mapping[str, Any]], uses: list[_Uses], groups: Mapping[Key, int]) -> None:
        """``uses`` lists, for each layer, the uses of the parameters that the optimizer is assumed to hold."""
        self._stages, self._uses, self._layers, self._groups = stages, uses, len(uses), groups
        self.from_layer = functools.cache(self._from_layer)

    def _from_layer(self, stage: int, start: int) -> list[_Choice]:
        """At most two ways to give the layers from `start` on to the stages from this one on."""
        if stage == len(self._stages):
            return [()] if start == self._layers else []
        saved, choices = self._stages[stage], set[_Choice]()
        wanted = [group["params"] for group in saved["param_groups"] if group["params"]]
        for stop in range(start, self._layers + 1):
            entries = in_deepspeeds_order([pair for own in self._uses[start:stop] for pair in own])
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
    return all(shape == entry.whole_shape for shape in shapes)
