"""Choose which results of a block to keep, by the time that they save for each byte.

The costs are estimated from operation counts, not measured, so that every rank and every run makes the same choices.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from stagewise.profiling.counting import moved_bytes, operations_of
from stagewise.runtime.activations.tape import Operation, Value

MAX_SELECTIONS = 4
_MAX_STEPS = 12
_OPERATIONS_PER_BYTE = {"cpu": 12}  # a device's arithmetic rate over its memory bandwidth
_GPU_OPERATIONS_PER_BYTE = 150
_ATTENTION_SLOWDOWN = 1.5  # compared with a matmul
_BLOCKS_IN_FLIGHT = 4  # a kept byte is held by about this many passes at once, and a byte of the peak by one

Keep = tuple[str, ...]


def work_of(device: torch.device, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
    arithmetic = operations_of(func, args, kwargs, result) * (_ATTENTION_SLOWDOWN if "attention" in func.name() else 1)
    rate = _OPERATIONS_PER_BYTE.get(device.type, _GPU_OPERATIONS_PER_BYTE)
    return arithmetic + rate * moved_bytes(func, args, kwargs, result)


class _Cost(NamedTuple):
    work: float
    memory: float


def _simulate(saved: Sequence[Value], keep: Collection[str]) -> _Cost:
    """Follow the backward pass, which needs the saved values in reverse order."""
    order: list[Value] = []  # each use of a value, by the backward pass or by a recomputation
    done: set[Operation] = set()
    for wanted in reversed(saved):
        pending = [(wanted, False)]
        while pending:
            value, is_ready = pending.pop()
            operation = value.operation
            if is_ready or operation is None or operation.key in keep or operation in done:
                order += [value, *(view.value for view in operation.inputs)] if is_ready and operation else [value]
            else:
                done.add(operation)
                pending += [(value, True), *((view.value, False) for view in operation.inputs)]
    last = {value: position for position, value in enumerate(order) if value.operation is not None}
    live = {value for value in last if value.operation not in done}
    kept = level = peak = sum(value.nbytes for value in live)
    for position, value in enumerate(order):
        if value in last and value not in live:
            live.add(value)
            peak = max(peak, level := level + value.nbytes)
        level -= value.nbytes * (last.get(value) == position)
    return _Cost(sum(operation.work for operation in done), kept + (peak - kept) / _BLOCKS_IN_FLIGHT)


def _keys(saved: Sequence[Value]) -> list[str]:
    pending, seen = list(saved), set[Operation]()
    while pending:
        if (operation := pending.pop().operation) is not None and operation not in seen:
            seen.add(operation)
            pending += [view.value for view in operation.inputs]
    return sorted({operation.key for operation in seen})


def choose_selections(saved: Sequence[Value]) -> list[Keep]:
    """Return sets of operators to keep, the smallest first. `saved` comes from a tape that kept nothing."""
    keys, keep = _keys(saved), list[str]()
    steps = [(tuple(keep), cost := _simulate(saved, keep))]
    total, everything = cost.work, _simulate(saved, keys).memory
    while len(keep) < _MAX_STEPS and cost.work > 0.02 * total:
        options = [(key, _simulate(saved, [*keep, key])) for key in keys if key not in keep]
        useful = [(key, other) for key, other in options if other.work < cost.work - 0.005 * total]
        if not useful:
            break
        key, cost = max(useful, key=lambda pair: (cost.work - pair[1].work) / max(pair[1].memory - cost.memory, 1))
        keep.append(key)
        steps.append((tuple(sorted(keep)), cost))
    # Planning can mix two selections over layers and micro-batches, so only the lower convex hull is of use.
    points = [(keep, cost) for keep, cost in steps[1:] if cost.memory < 0.9 * everything]
    while len(points) > MAX_SELECTIONS:
        costs = [cost for _, cost in points]
        del points[min(range(1, len(points) - 1), key=lambda at: _gain(*costs[at - 1 : at + 2]))]
    return [keep for keep, _ in points]


def _gain(before: _Cost, middle: _Cost, after: _Cost) -> float:
    """Return how much less work `middle` takes than a mix of its neighbours with the same memory."""
    share = (middle.memory - before.memory) / ((after.memory - before.memory) or 1)
    return before.work + share * (after.work - before.work) - middle.work
