"""Run a model's own `generate` through the stages."""

import contextlib
import zlib
from typing import Any

import torch

from stagewise.errors import ConfigError
from stagewise.model.casting import is_castable
from stagewise.model.stage import PipelineStage
from stagewise.splitting.spmd import Spmd


def generate(stage: PipelineStage, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    comm, definition, precision = stage.grid.comm, stage.definition, stage.definition.precision
    with comm.propagate_errors("generate"):
        whole = definition.whole_model(stage)
        if not callable(function := getattr(whole.module, "generate", None)):
            raise ConfigError(f"A {type(whole.module).__name__} has no generate(). Use eval_batch for its outputs.")
    spmd, given = Spmd(stage, whole), [*args, *kwargs.values()]
    tensors = [each for each in given if isinstance(each, torch.Tensor)]
    checksum = zlib.crc32(
        b"".join(
            each.detach()
            .cpu()
            .flatten()
            .clone(memory_format=torch.contiguous_format)
            .view(torch.uint8)
            .numpy()
            .tobytes()
            for each in tensors
        )
    )

    def prepared(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        is_cast = precision.weights is not None and is_castable(value) and value.dim() > 1
        return value.to(comm.device, precision.weights if is_cast else value.dtype)

    with contextlib.ExitStack() as stack:
        if stage.grid.world_size > stage.grid.pipe_parallel_size:
            _share_generators(stage, stack)
        if precision.autocast is not None:
            stack.enter_context(torch.autocast(comm.device.type, precision.autocast))
        stack.enter_context(comm.propagate_errors("generate"))
        stack.enter_context(spmd.running("generate"))
        spmd.agree(f"inputs with checksum {checksum:08x}")
        return function(*map(prepared, args), **{name: prepared(value) for name, value in kwargs.items()})


def _share_generators(stage: PipelineStage, stack: contextlib.ExitStack) -> None:
    """Let every pipeline draw the random numbers that rank 0 does."""
    rng, comm = stage.definition.rng, stage.grid.comm
    states = comm.broadcast_json([generator.get_state().tolist() for generator in rng.generators])
    if comm.rank:
        stack.enter_context(rng.fork_rng())
        for generator, state in zip(rng.generators, states, strict=True):
            generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
