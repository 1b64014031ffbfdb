"""The devices that `stagewise plan` assumes: presets for common GPUs, and the flags that override them."""

import argparse
import math
from dataclasses import dataclass
from typing import NamedTuple

from stagewise.cli.arguments import UsageError
from stagewise.config.section import suggest

_GIB = 2**30
_SUSTAINED = 0.6  # of a GPU's peak arithmetic rate, in a training step
_CONTEXT, _SHARE_OF_FREE = 0.6 * _GIB, 0.9  # as with "memory_budget": "auto"


class Gpu(NamedTuple):
    memory: float  # GiB
    tflops: float  # the peak for dense 16-bit matmuls that accumulate in fp32
    bandwidth: float  # TB/s, of its memory
    link: float  # GB/s, to another GPU
    host_link: float  # GB/s


# GeForce cards reach each other through the host, at half the speed of their PCIe link.
GPUS = {
    "rtx3060": Gpu(12, 25, 0.36, 12, 24),
    "rtx3090": Gpu(24, 71, 0.94, 12, 24),
    "rtx4060ti": Gpu(16, 44, 0.29, 6, 12),
    "rtx4080": Gpu(16, 97, 0.72, 12, 24),
    "rtx4090": Gpu(24, 165, 1.01, 12, 24),
    "rtx5090": Gpu(32, 210, 1.79, 24, 48),
    "t4": Gpu(15, 65, 0.32, 10, 12),
    "l4": Gpu(22.5, 121, 0.3, 20, 24),
    "a10": Gpu(22.5, 125, 0.6, 20, 24),
    "l40s": Gpu(45, 362, 0.86, 20, 24),
    "a100-40": Gpu(40, 312, 1.55, 200, 24),
    "a100-80": Gpu(80, 312, 2.04, 200, 24),
    "h100": Gpu(80, 989, 3.35, 350, 48),
}
_DEFAULT = Gpu(math.inf, 400 / _SUSTAINED, 2.0, 25, 24)


def gpu_names(text: str) -> tuple[str, ...]:
    names = tuple(name.strip().lower().replace(" ", "") for name in text.split(","))
    for name in names:
        if name not in GPUS:
            raise argparse.ArgumentTypeError(f"{name!r} is not a known GPU. {suggest(name, GPUS).rstrip('.')}")
    return names


@dataclass(frozen=True, kw_only=True)
class Devices:
    """Each tuple has one value for all stages, or one for each. The rates are those of the first stage's device."""

    budgets: tuple[int, ...]  # empty if there is no limit
    is_memory_given: bool  # and not from a preset
    speeds: tuple[float, ...]
    host_budget: float
    tflops: float
    bandwidth: float  # TB/s
    link: float  # GB/s
    host_link: float
    stages: int | None  # None if the number is to be found

    @classmethod
    def of(cls, options: argparse.Namespace) -> "Devices":
        gpus = [GPUS[name] for name in options.gpu or ()] or [_DEFAULT]
        presets = tuple(int(_SHARE_OF_FREE * (gpu.memory * _GIB - _CONTEXT)) for gpu in gpus) if options.gpu else ()
        budgets = options.memory or presets
        counts = {len(each) for each in (budgets, gpus) if len(each) > 1} | ({options.stages} - {None})
        if len(counts) > 1:
            raise UsageError("--memory and --gpu take one value, or one for each of the --stages.")
        if not (counts or budgets):
            raise UsageError("Give --stages. Or give --memory or --gpu, to find the number that the model needs.")
        return cls(
            budgets=budgets,
            is_memory_given=bool(options.memory),
            speeds=tuple(gpu.tflops / gpus[0].tflops for gpu in gpus),
            host_budget=options.host_memory or math.inf,
            tflops=options.tflops or round(_SUSTAINED * gpus[0].tflops),
            bandwidth=gpus[0].bandwidth,
            link=options.link or min(gpu.link for gpu in gpus),
            host_link=min(gpu.host_link for gpu in gpus),
            stages=min(counts, default=None),
        )

    def budgets_of(self, stages: int) -> tuple[int, ...]:
        return self.budgets * stages if len(self.budgets) == 1 else self.budgets
