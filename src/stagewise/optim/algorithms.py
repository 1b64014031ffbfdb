"""Optimizers that DeepSpeed provides and torch does not, with DeepSpeed's arguments and defaults."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from stagewise.errors import ConfigError

Group = dict[str, Any]
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315  # the polynomial that drives singular values towards 1
_ADAMW_NAMES = "embed", "lm_head"


class FusedAdam(torch.optim.Adam):
    """torch's Adam with the signature of DeepSpeed's ``FusedAdam``."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if not bias_correction:
            raise ConfigError("FusedAdam's bias_correction is false, which stagewise does not support. Remove it.")
        super().__init__(_nonempty(params), lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=adam_w_mode)


def _nonempty(params: Iterable[Any]) -> list[Any]:
    return list(params) or [{"params": []}]


class _PerTensorOptimizer(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, weight.grad.to_dense(), self.state[weight], group)
        return loss

    def _update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        raise NotImplementedError


def _slot(state: dict[str, Any], name: str, weight: Tensor) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(weight)
    return state[name]


def _moments(gradient: Tensor, state: dict[str, Any], group: Group) -> tuple[Tensor, Tensor, float, float]:
    """Update Adam's two moments with this gradient. Return them and their bias corrections."""
    first, second = group["betas"]
    state["step"] = step = int(state.get("step", 0)) + 1
    mean = _slot(state, "exp_avg", gradient).lerp_(gradient, 1 - first)
    square = _slot(state, "exp_avg_sq", gradient).mul_(second).addcmul_(gradient, gradient, value=1 - second)
    return mean, square, 1 - first**step, 1 - second**step


class DeepSpeedCPUAdam(FusedAdam):
    """The same, with the signature of ``DeepSpeedCPUAdam``. The config's ``offload_optimizer`` moves its state."""

    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        if not fp32_optimizer_states:
            raise ConfigError(
                "DeepSpeedCPUAdam's fp32_optimizer_states is false, but stagewise always updates in fp32."
            )
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)


class Lion(_PerTensorOptimizer):
    """Lion, which steps by the sign of the momentum."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(_nonempty(params), {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        mean = _slot(state, "exp_avg", weight)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(mean.lerp(gradient, 1 - group["betas"][0]).sign_(), alpha=group["lr"])
        mean.lerp_(gradient, 1 - group["betas"][1])


class Lamb(_PerTensorOptimizer):
    """LAMB, which scales each tensor's Adam update by a clamped ratio of weight norm to update norm."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "max_coeff": max_coeff}
        defaults |= {"min_coeff": min_coeff, "bias_correction": bias_correction, "eps_inside_sqrt": eps_inside_sqrt}
        super().__init__(_nonempty(params), defaults)

    def _update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        mean, square, first, second = _moments(gradient, state, group)
        denominator = (square + group["eps"]).sqrt_() if group["eps_inside_sqrt"] else square.sqrt().add_(group["eps"])
        update = (mean / denominator).add_(weight, alpha=group["weight_decay"])
        weight_norm, update_norm = weight.norm(), update.norm()
        ratio = (weight_norm / update_norm).clamp(group["min_coeff"], group["max_coeff"])
        trust = torch.where(weight_norm * update_norm > 0, ratio, 1.0)
        correction = math.sqrt(second) / first if group["bias_correction"] else 1
        weight.sub_(update.mul_(trust), alpha=group["lr"] * correction)


class Muon(_PerTensorOptimizer):
    """Update matrices with orthogonalized momentum, and other parameters with AdamW.

    Each parameter group is split into two groups, one for each algorithm.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        muon_lr: float | None = None,
        adam_lr: float | None = None,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-10,
        ns_method: str = "gram",
        names: Mapping[Tensor, str] | None = None,
    ) -> None:
        if ns_method not in ("gram", "standard"):
            raise ValueError(f"ns_method is {ns_method!r}, but must be 'gram' or 'standard'")

        def is_matrix(weight: Tensor) -> bool:
            return weight.dim() > 1 and not any(word in (names or {}).get(weight, "").lower() for word in _ADAMW_NAMES)

        given = _nonempty(params)
        groups = []
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            members = list(group["params"])
            for kind, lrs in ((True, (muon_lr, lr, 0.02)), (False, (adam_lr, lr, 3e-4))):
                own = {"params": [weight for weight in members if is_matrix(weight) == kind], "use_muon": kind}
                groups.append({"lr": next(value for value in lrs if value is not None)} | group | own)
        defaults = {"momentum": momentum, "weight_decay": weight_decay, "betas": betas, "eps": eps}
        super().__init__(groups, defaults | {"ns_method": ns_method})

    def _update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        if not group["use_muon"]:
            mean, square, first, second = _moments(gradient, state, group)
            weight.addcdiv_(mean, (square / second).sqrt_().add_(group["eps"]), value=-group["lr"] / first)
            return
        momentum = _slot(state, "momentum_buffer", weight).lerp_(gradient, 1 - group["momentum"])
        nesterov = gradient.lerp(momentum, group["momentum"])
        matrix = nesterov.flatten(1) if nesterov.dim() == 4 else nesterov
        uses_bf16 = group["ns_method"] == "standard" or not weight.is_cpu
        update = _orthogonalized(matrix.bfloat16() if uses_bf16 else matrix).reshape(weight.shape)
        weight.sub_(update, alpha=group["lr"] * math.sqrt(max(matrix.shape[-2] / matrix.shape[-1], 1)))


def _orthogonalized(matrix: Tensor) -> Tensor:
    if matrix.shape[-2] > matrix.shape[-1]:
        return _orthogonalized(matrix.mT).mT
    matrix = matrix / (torch.linalg.matrix_norm(matrix, keepdim=True) + 1e-7)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(5):
        gram = matrix @ matrix.mT
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix
