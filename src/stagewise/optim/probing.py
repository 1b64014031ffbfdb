"""Find out whether an optimizer looks beyond the tensor that it updates, as Prodigy's rate or a global norm does.

Each rank's optimizer sees only that rank's parameters, so such an optimizer learns something else on every split.
A copy of it steps a few small tensors twice, with other gradients for all but one part, which must end the same.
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
    """A warning's text, if one is due."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch.optim."):  # these treat each tensor alone, and some need sparse gradients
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
        f"A copy of {kind.__name__} could not be tried out ({problem}). If it uses a statistic over all its "
        "parameters, the run depends on the split, since each rank's optimizer has only a part of the model."
    )


def _trained(make: _Maker, optimizer: Any, rng: RNG, device: torch.device, disturbs: bool, rows: int) -> Tensor:
    """The middle one of three matrices, the gradient of whose first `rows` is never disturbed."""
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
        # Large enough for any clipping, and of changing sign for a rate that grows with the distance covered.
        factors = torch.full_like(gradients, (-1.0) ** step * 1e3 if disturbs else 1.0)
        factors[1, :rows] = 1.0
        for weight, gradient in zip(weights, 0.01 * gradients * factors, strict=True):
            weight.grad = gradient.to(device, copy=True)
        probe.step()
    return weights[1].detach()


def _settings(optimizer: Any) -> dict[str, Any]:
    group = next((group for group in optimizer.param_groups if group["params"]), optimizer.param_groups[0])
    return copy.deepcopy({key: value for key, value in group.items() if key not in ("params", "param_names")})


def _copied(optimizer: Any, weights: list[Tensor]) -> Any:
    """With its attributes and any optimizers that it wraps, but with no state, and no hooks to disturb the script."""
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
    """For one that makes its state in its constructor."""
    accepted, known = inspect.signature(type(optimizer)).parameters, vars(optimizer) | _settings(optimizer)
    plain = {key: value for key, value in known.items() if not hasattr(value, "param_groups")}
    return type(optimizer)(weights, **{key: plain[key] for key in list(accepted)[1:] if key in plain})
