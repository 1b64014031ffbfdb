"""The memory that each stage has, and what it may offload. All ranks make every call."""

import dataclasses

import torch

from stagewise.config import Settings
from stagewise.errors import ConfigError
from stagewise.model.module import PipelineModule
from stagewise.plan.actions import OFFLOADABLE
from stagewise.profiling.machines import free_bytes, open_communicators
from stagewise.utils import torch_private

_SHARE_OF_FREE, _SHARE_OF_HOST = 0.9, 0.8


def with_implied_budget(settings: Settings, device: torch.device) -> Settings:
    """The planner offloads what does not fit, so it needs a budget. By default, that is the device's memory."""
    pipeline = settings.pipeline
    if device.type == "cpu" or not pipeline.offload or pipeline.memory_budget is not None or pipeline.plan is not None:
        return settings
    return dataclasses.replace(settings, pipeline=dataclasses.replace(pipeline, memory_budget="auto"))


class MemoryLimits:
    def __init__(self, module: PipelineModule, settings: Settings) -> None:
        self._module, self._comm, pipeline = module, module.mpu().comm, settings.pipeline
        comm, stages, given = self._comm, module.num_stages, pipeline.memory_budget
        is_gpu = comm.device.type != "cpu"
        # What offloading could do here. A sharded weight's values cannot be moved through `.data`.
        self.possible = tuple(
            kind
            for kind in OFFLOADABLE * is_gpu
            if kind == "optimizer" or torch_private.can_swap_memory()
            if kind != "weights" or module.mpu().slice_parallel_size == 1
        )
        self.may_offload = tuple(kind for kind in self.possible if kind in pipeline.offload)
        self.required = tuple(kind for kind in self.possible if kind in settings.required_offload)
        with comm.propagate_errors("initialize"):
            if isinstance(given, tuple) and len(given) != stages:
                raise ConfigError(
                    f"'pipeline.memory_budget' lists {len(given)} budgets, but there are {stages} stages."
                )
            if is_gpu and pipeline.offload != OFFLOADABLE and (lacking := set(pipeline.offload) - set(self.possible)):
                needs = "a model without tensor parallelism" if torch_private.can_swap_memory() else "torch 2.13"
                raise ConfigError(f"'pipeline.offload' names {min(lacking)!r}, which needs {needs}. Leave it out.")
        each = given if isinstance(given, tuple) else () if given is None else (given,) * stages
        if "auto" in each and comm.backend == "nccl":
            open_communicators(module.mpu())
        free = self.free_memory() if "auto" in each else ()
        self.budgets = tuple(free[stage] if budget == "auto" else budget for stage, budget in enumerate(each))
        self.host_budget = pipeline.host_memory_budget if pipeline.host_memory_budget != "auto" else 0
        if is_gpu and not self.host_budget:
            available = free_bytes(torch.device("cpu"), comm.ranks_on_host, 0)
            self.host_budget = int(_SHARE_OF_HOST * min(comm.all_gather_json(available)))

    def free_memory(self) -> tuple[int, ...]:
        """Return what each stage can use: the least of its ranks' devices."""
        comm, module = self._comm, self._module
        held = sum(parameter.nbytes for parameter in module.parameters()) if module.pipeline_stage else 0
        free = comm.all_gather_json(free_bytes(comm.device, comm.sharers, held))
        stages = module.mpu().rank_groups("data", "model")
        return tuple(int(_SHARE_OF_FREE * min(free[rank] for rank in ranks)) for ranks in stages)
