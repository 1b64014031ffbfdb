"""Estimate a quantized model's profile from that of the unquantized one, since counting cannot see those kernels."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor, nn

from stagewise.plan.profile import LayerCost, Profile

_SCALES_PER_4_BITS = (1 + 4 / 256) / 64  # bytes: one for each block of 64 weights, and those are quantized again


def quantized_weights(layer: nn.Module, head: nn.Module | None) -> list[Tensor]:
    linear = (part for part in layer.modules() if type(part) is nn.Linear or type(part).__name__ == "Conv1D")
    weights = (getattr(part, "weight", None) for part in linear)
    skipped = getattr(head, "weight", None)
    return [each for each in weights if each is not None and not each.requires_grad and each is not skipped]


def quantized(profile: Profile, weights: Sequence[Sequence[Tensor]], bits: str, seconds_per_byte: float) -> Profile:
    """Each matmul first expands its weight into a temporary. `weights` lists those of each layer."""

    def changed(cost: LayerCost, own: Sequence[Tensor]) -> LayerCost:
        if not own:
            return cost
        count, dense = sum(each.numel() for each in own), sum(each.nbytes for each in own)
        packed, scales = (count // 2, int(count * _SCALES_PER_4_BITS)) if bits == "4bit" else (0, count)
        temporary, seconds = max(each.nbytes for each in own), (dense + packed + scales) * seconds_per_byte
        peaks = {
            name: getattr(cost.bytes, name) + temporary for name in ("forward_peak", "backward_peak", "deferring_peak")
        }
        sizes = cost.bytes._replace(
            weights=cost.bytes.weights - dense + packed + scales,
            frozen_weights=cost.bytes.frozen_weights - dense + packed,
            **peaks,
        )
        slower = ("forward", "backward", "deferring_forward", "input_gradient")
        times = cost.times._replace(**{name: getattr(cost.times, name) + seconds for name in slower})
        # A tape cannot repeat these kernels, so only whole blocks are recomputed.
        recompute = tuple(
            (method, each._replace(forward=each.forward + seconds, replay=each.replay + seconds))
            for method, each in cost.recompute
            if not each.keep
        )
        return cost._replace(times=times, bytes=sizes, recompute=recompute)

    return dataclasses.replace(profile, layers=tuple(map(changed, profile.layers, weights)))
