"""Load a saved plan, and validate everything in it."""

import json
import os
from pathlib import Path
from typing import Any

from stagewise.errors import ConfigError
from stagewise.plan.actions import OFFLOADABLE, Action, Block, Kind, Method
from stagewise.plan.checks import check
from stagewise.plan.layout import PLACEMENTS, Layout
from stagewise.plan.plan import FORMAT, Plan, Prediction

MAX_BYTES = 256 * 2**20
_FORMAT_1_KEEP = "addmm", "convolution", "mm"  # its selective blocks kept all matmuls and convolutions


def plan_from_data(data: dict[str, Any]) -> Plan:
    def block(start: int, stop: int, method: str, keep: Any = None) -> Block:
        if keep is None:  # format 1
            keep = _FORMAT_1_KEEP if method == Method.CHEAP else ()
        if not (isinstance(keep, list | tuple) and all(isinstance(key, str) for key in keep)):
            raise ValueError(f"{keep!r} is not a list of operators")
        return Block(_count(start), _count(stop), Method(method), tuple(keep))

    def action(kind: str, chunk: int, number: int, blocks: list[Any]) -> Action:
        return Action(Kind(kind), _count(chunk), _count(number), tuple(block(*each) for each in blocks))

    if data["placement"] not in PLACEMENTS:
        raise ValueError(f"{data['placement']!r} is not a valid placement")
    layout = Layout(_count(data["stages"]), data["placement"], _count(data["chunks_per_stage"]))
    programs = tuple(tuple(action(*entry) for entry in program) for program in data["programs"])
    prediction = None
    if found := data["prediction"]:
        busy, peaks = tuple(map(float, found["busy_seconds"])), tuple(map(_count, found["peak_bytes"]))
        on_host = tuple(map(_count, found.get("host_bytes", ())))
        if len(busy) == len(peaks) == len(on_host or peaks) == layout.stages:
            prediction = Prediction(float(found["seconds"]), busy, peaks, on_host)
    bounds = tuple(map(_count, data["bounds"]))
    count, bundle, slices = (_count(data[key]) for key in ("micro_batches", "bundle", "slices"))
    # Files from earlier releases do not have these keys.
    shapes = tuple(tuple(tuple(map(_count, shape)) for shape in each) for each in data.get("shapes", ()))
    measured = shapes, _count(data.get("batch_bytes", 0)), bool(data.get("is_data_dependent"))
    if not set(offload := tuple(data.get("offload", ()))) <= set(OFFLOADABLE):
        raise ValueError(f"{list(offload)!r} is not a list of things to offload")
    return Plan(layout, bounds, str(data["schedule"]), count, programs, prediction, bundle, slices, *measured, offload)


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a non-negative integer")
    return value


def load_plan(path: str | os.PathLike[str]) -> Plan:
    fix = "Write a new one with engine.plan.save(path)."
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        data = json.loads(Path(path).read_bytes())
        if not isinstance(data, dict) or "stagewise_plan" not in data:
            raise ValueError("it is not a plan file")
        if data["stagewise_plan"] not in range(1, FORMAT + 1):
            raise ValueError(f"it has format {data['stagewise_plan']!r}, and this release reads formats 1 to {FORMAT}")
        plan = plan_from_data(data)
        check(plan.programs, plan.layout, plan.bounds, plan.micro_batches, plan.bundle, plan.offload)
    except OSError as error:
        raise ConfigError(f"'pipeline.plan' is {os.fspath(path)!r}, which cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ConfigError(f"The plan in {os.fspath(path)!r} cannot be used: {cause}. {fix}") from None
    return plan
