"""Map saved parameter groups and LR scheduler state to stages that now hold different parameters.

A group is matched by its members. Each stage may have its own list of groups, and a scheduler's per-group lists
follow that list.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from stagewise.checkpointer.rank_state import fingerprint
from stagewise.errors import CheckpointError

Origin = tuple[int, int]  # a saved stage, and the index of a group in it


def find_origins(
    members: Mapping[str, int], count: int, saved: Mapping[str, Sequence[int]], stages: Sequence[Mapping[str, Any]]
) -> list[Origin | None]:
    """Return the saved group for each of the ``count`` groups. One with no saved member is matched by index."""
    origins: list[Origin | None] = [None] * count
    checksums = [[fingerprint(group, "a group") for group in stage["groups"]] for stage in stages]
    first: dict[int, str] = {}
    for name, number in members.items():
        if name in saved:
            (stage, index), (other_stage, other_index) = saved[name], saved[first.setdefault(number, name)]
            if checksums[stage][index] != checksums[other_stage][other_index]:
                raise CheckpointError(
                    f"{name!r} and {first[number]!r} are in one parameter group, but were saved in groups with "
                    "different settings. Form the groups as before, or pass load_optimizer_states=False."
                )
            origins[number] = other_stage, other_index
    alike = next((stage for stage, groups in enumerate(checksums) if len(groups) == count), None)
    return [origin or (None if alike is None else (alike, number)) for number, origin in enumerate(origins)]


def regrouped(stages: Sequence[Mapping[str, Any]], origins: Sequence[Origin | None], present: Any) -> Any:
    """Return the saved scheduler state, with its per-group lists reordered to follow the new groups.

    A list is per-group if it has one item for each group both in the checkpoint and in ``present``, the current state.
    """
    known = [origin or next(filter(None, origins), (0, 0)) for origin in origins]
    base = known[0][0] if known else 0

    def follow(values: Mapping[int, Any], now: Any) -> Any:
        value = values[base]
        if type(value) is dict:
            return {key: follow(_inside(values, key), (now or {}).get(key)) for key in value}
        if type(value) is not list:
            return value
        if value and type(value[0]) is dict and "last_epoch" in value[0]:  # chained or sequential schedulers
            return [follow(_inside(values, i), dict(enumerate(now or ())).get(i)) for i in range(len(value))]
        was_by_group = all(len(values[stage]) == len(stages[stage]["groups"]) for stage in values)
        if was_by_group and (not now or len(now) == len(known)):
            return [values[stage][number] for stage, number in known]
        return value

    return follow({stage: stages[stage]["schedule"] for stage in {base, *(stage for stage, _ in known)}}, present)


def _inside(values: Mapping[int, Any], key: Any) -> dict[int, Any]:
    return {stage: value[key] for stage, value in values.items()}
