"""The program that each rank of `stagewise verify` runs: one step in the pipeline, and one in a plain loop."""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stagewise.cli.targets import Target, call_target, token_example
from stagewise.cli.verify.layers import LayerCheck
from stagewise.cli.verify.model import ModelCheck
from stagewise.cli.verify.trace import Location, Trace, differences
from stagewise.config import load_settings
from stagewise.distributed.init import init_distributed
from stagewise.engine.initialize import build_engine
from stagewise.engine.planning import Planner
from stagewise.errors import ConfigError, PipelineError
from stagewise.model.chunk import DEFAULT_OPTIONS, Layer
from stagewise.model.module import PipelineModule
from stagewise.plan.actions import Action, Kind, Program, with_kind
from stagewise.profiling.profiler import Example, Profiler
from stagewise.splitting.replay.definition import ReplayDefinition
from stagewise.utils.text import counted
from stagewise.utils.tree import flatten, map_tensors


def _micro_batches(example: Any, count: int) -> list[Any]:
    """Return copies of the example with rotated rows, so that a layer that confuses two is detected."""
    example = token_example(2, 16) if example is None else example
    rows = {len(tensor) for tensor in flatten(example).tensors if tensor.dim()}

    def rotated(shift: int, tensor: Tensor) -> Tensor:
        return tensor.roll(shift, 0) if len(rows) == 1 and tensor.dim() else tensor.clone()

    return [map_tensors(functools.partial(rotated, shift), example) for shift in range(count)]


def _always_deferring(program: Program) -> Iterator[Action]:
    """Defer the remaining weight gradients too. A zero-bubble schedule defers none on the first stage."""
    deferring = with_kind(program, Kind.WEIGHTS)
    for action in program:
        yield action
        if action.kind is Kind.BACKWARD and action[1:3] not in deferring:
            yield action._replace(kind=Kind.WEIGHTS)


def _run_pipeline(module: PipelineModule, check: LayerCheck | ModelCheck, batches: Sequence[Any]) -> Trace:
    trace, count, definition = Trace(), len(batches), module.pipeline_definition
    module.checkpointable_layers = definition.layer_names  # a budget may have any layer recomputed
    config = {"train_batch_size": count, "gradient_accumulation_steps": count, "gradient_clipping": 0}
    schedule = "zb-h1" if definition.rounds == 1 else "interleaved"
    pipeline = {"pipeline": {"activation_checkpoint_interval": 1, "use_reentrant": False, "schedule": schedule}}
    settings = load_settings(config | pipeline, 1)
    stage, planner = module.finalize_stage(None), Planner(module, settings)
    optimizer = torch.optim.SGD([{"params": list(module.parameters())}], 0)
    numbers = {definition.rng.number(0, number): number for number in range(count)}

    def watcher(layer: Layer, rng_number: int, value: Any) -> None:
        check.watch(trace, layer, numbers[rng_number], value)

    plan = planner.compute(count)
    plan = dataclasses.replace(plan, programs=tuple(tuple(_always_deferring(each)) for each in plan.programs))
    engine = build_engine(module, settings, planner, plan, optimizer, watcher=watcher)
    # Profiling, as under a budget, must leave no trace.
    with stage.grid.comm.call("profiling"):
        Profiler(definition, stage, DEFAULT_OPTIONS, recomputing=True).run(Example.of(definition, batches[0], True))
    index = stage.parameter_index
    own = [entry for entry in (*index.parameters, *index.buffers) if entry.first.stage == stage.id]
    optimizer.register_step_pre_hook(lambda *_: trace.weights({entry.key: stage.tensor(entry) for entry in own}))
    engine.train_batch(iter(batches))
    if engine.skipped_steps:
        raise ConfigError("The gradient is not finite, so nothing can be compared. Give an example that trains.")
    return trace


def _require_values(target: Target) -> None:
    modules = [target.model] if isinstance(target.model, nn.Module) else []
    if any(tensor.is_meta for each in modules for tensor in itertools.chain(each.parameters(), each.buffers())):
        raise ConfigError(
            "The model is on the meta device, but verify trains it. Return a small one with real weights."
        )


def verify(text: str) -> tuple[bool, str]:
    init_distributed()
    stages, target = dist.get_world_size(), call_target(text)
    _require_values(target)
    module = target.pipeline(stages, partition_method="uniform")
    definition, batches = module.pipeline_definition, _micro_batches(target.example, 2 * stages + 2)
    check = ModelCheck(definition) if isinstance(definition, ReplayDefinition) else LayerCheck(stages)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*computed other values when it was recomputed")
        got = _run_pipeline(module, check, batches)
    index, comm = module.finalize_stage(None).parameter_index, module.mpu().comm
    keys = [entry.key for entry in (*index.parameters, *index.buffers)]
    want = check.run_plain_loop(call_target(text), batches, keys)
    gathered = comm.all_gather_json(list(differences(got, want)))
    found = [(Location(*location), how) for own in gathered for location, how in own]
    if not found:
        what = f"{counted(len(definition.layer_names), 'layer')} on {counted(stages, 'stage')}"
        result = f"a plain loop's outputs, gradients and buffers over {len(batches)} micro-batches"
        return True, f"Sound: {what}, with recomputation and deferred weight gradients, give {result}."
    location, how = min(found)
    culprit = f"{check.title(location.layer)} is the first to differ from a plain loop"
    return False, f"Unsound: {culprit}. Its {location.what} differs {how}.\n{check.ADVICE}"


def _leave(path: Path, text: str) -> None:
    """Write a file whole, unless another rank has done so. The first error is the cause of the others."""
    own = path.with_suffix(f".{os.getpid()}")
    own.write_text(text, encoding="utf-8", errors="backslashreplace")
    with contextlib.suppress(FileExistsError):
        os.link(own, path)


def main(text: str, error_file: Path, report_file: Path) -> int:
    """Leave the outcome in a file, which the launcher prints once."""
    try:
        is_sound, report = verify(text)
    except (ConfigError, PipelineError) as error:
        _leave(error_file, f"stagewise: {error}")
    except SystemExit as error:
        _leave(error_file, f"stagewise: {text} called sys.exit({error.code!r}).")
    except Exception:
        _leave(error_file, traceback.format_exc().rstrip())
    else:
        _leave(report_file, report)
        return int(not is_sound)
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], *map(Path, sys.argv[2:])))
