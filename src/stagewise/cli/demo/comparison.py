"""Compare the demo's two runs, and show the result."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from stagewise.utils.text import counted, format_bytes, format_table

_LOSS_ROWS = 6


@dataclass(frozen=True)
class Run:
    losses: list[float]
    weights: Mapping[str, Tensor]
    activation_bytes: int


def show(reentrant: Run, non_reentrant: Run) -> int:
    """Print the comparison, and return the exit code: 0 only if the weights are identical."""
    runs, steps = (reentrant, non_reentrant), len(reentrant.losses)
    shown = sorted({round(row * (steps - 1) / (_LOSS_ROWS - 1)) for row in range(_LOSS_ROWS)})
    rows = [["use_reentrant", "true", "false"]]
    rows += [[f"loss at step {step + 1}", *(f"{run.losses[step]:.4f}" for run in runs)] for step in shown]
    rows.append(["stage 0 activations", *(format_bytes(run.activation_bytes) for run in runs)])
    print(f"\n{format_table(rows)}\n")

    share = non_reentrant.activation_bytes / reentrant.activation_bytes
    print(f"With use_reentrant: false, stage 0 holds {share:.0%} as much after a forward pass (live tensor bytes).")
    names = sorted({*reentrant.weights, *non_reentrant.weights})
    if differing := [name for name in names if not _same_bits(*(run.weights.get(name) for run in runs))]:
        print(f"The weights DIFFER in {len(differing)} of {counted(len(names), 'tensor')}, such as {differing[0]}.")
        return 1
    values = sum(weight.numel() for weight in reentrant.weights.values())
    print(f"The weights are identical, bit for bit: {counted(values, 'value')} in {counted(len(names), 'tensor')}.")
    return 0


def _same_bits(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return False
    return torch.equal(one.flatten().view(torch.uint8), other.flatten().view(torch.uint8))
