"""Detect optimizers that use statistics across tensors, such as Prodigy's learning rate or a global norm.

Each rank's optimizer sees only that rank's parameters, so such an optimizer gives different results on every split.
A copy of it trains a few small tensors twice. All gradients but one part's differ between the two runs, and that
part must end up the same.
"""

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.utils.rng import RNG

_STEPS, _SIZE = 8, 8
_Maker = Callable[[Any, list[Tensor]], Any]


def dependence_on_split(optimizer: Any, rng: RNG, device: torch.device, has_shards: bool) -> str | None:
    """Return a warning message if the optimizer's results may depend on the split."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch.optim."):  # these are per-tensor, and some need sparse gradients
        return None
    problem, rows = None, _SIZE // 2 if has_shards else _SIZE
    for make in (_copied, _rebuilt):
        try:
            with warnings.catch_warnings(), rng.fork_rng():
                warnings.simplefilter("ignore")
                usual, other = (_trained(make, optimizer, rng, device, flag, rows) for flag in (False, True))
        except Exception as error:
            problem = problem or f"{type(error).__name__}: {error}"
            continue
        if torch.equal(usual[:rows].nan_to_num(), other[:rows].nan_to_num()):
            return None
        return (
            f"{kind.__name__} uses a statistic over {'whole tensors or ' * has_shards}all its parameters, but each "
            "rank's optimizer has only a part of the model. So the run differs from one process's, and depends on the "
            "split. Use an optimizer such as AdamW, with 'gradient_clipping' for a global norm."
        )
    return (
        f"A copy of {kind.__name__} could not be tested ({problem}). If it uses a statistic over all its "
        "parameters, the run depends on the split, since each rank's optimizer has only a part of the model."
    )


def _trained(make: _Maker, optimizer: Any, rng: RNG, device: torch.device, perturb: bool, rows: int) -> Tensor:
    """Train three matrices and return the middle one, whose first ``rows`` rows never get perturbed gradients."""
    rng.start("probe")
    start, gradients = torch.randn(2, 3, _SIZE, _SIZE, dtype=torch.float32, device="cpu")
    weights: list[Tensor] = [nn.Parameter((0.01 * each).to(device)) for each in start]
    probe = make(optimizer, weights)
    for group in probe.param_groups:
        if group.get("lr") == 0:  # as at the start of a warm-up
            group["lr"] = 0.01
    if callable(getattr(probe, "train", None)):
        probe.train()
    for step in range(_STEPS):
        # Large enough to trigger any clipping. The sign alternates to affect distance-based learning rates.
        factors = torch.full_like(gradients, (-1.0) ** step * 1e3 if perturb else 1.0)
        factors[1, :rows] = 1.0
        for weight, gradient in zip(weights, 0.01 * gradients * factors, strict=True):
            weight.grad = gradient.to(device, copy=True)
        probe.step()
    return weights[1].detach()


def _settings(optimizer: Any) -> dict[str, Any]:
    group = next((group for group in optimizer.param_groups if group["params"]), optimizer.param_groups[0])
    return copy.deepcopy({key: value for key, value in group.items() if key not in ("params", "param_names")})


def _copied(optimizer: Any, weights: list[Tensor]) -> Any:
    """Copy the optimizer with its attributes and any optimizers that it wraps, but without state or hooks."""
    groups = [_settings(optimizer) | {"params": list(weights)}]
    memo: dict[int, Any] = {id(each): weights[0] for group in optimizer.param_groups for each in group["params"]}

    def clone(original: Any) -> Any:
        memo[id(original)] = made = object.__new__(type(original))
        memo[id(original.param_groups)] = groups
        memo.setdefault(id(getattr(original, "state", groups)), defaultdict(dict))
        for value in vars(original).values():
            if isinstance(value, nn.Module):
                memo[id(value)] = nn.ParameterList(weights)
            elif hasattr(value, "param_groups") and id(value) not in memo:
                clone(value)
        for name, value in vars(original).items():
            if name != "step":  # a scheduler's wrapper, which would step the original
                is_hooks = name.endswith("_hooks") and isinstance(value, dict)
                vars(made)[name] = type(value)() if is_hooks else copy.deepcopy(value, memo)
        return made

    return clone(optimizer)


def _rebuilt(optimizer: Any, weights: list[Tensor]) -> Any:
    """Construct a new optimizer, for classes that create their state in the constructor."""
    accepted, known = inspect.signature(type(optimizer)).parameters, vars(optimizer) | _settings(optimizer)
    plain = {key: value for key, value in known.items() if not hasattr(value, "param_groups")}
    return type(optimizer)(weights, **{key: plain[key] for key in list(accepted)[1:] if key in plain})
