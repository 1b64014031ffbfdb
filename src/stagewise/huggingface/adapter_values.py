"""Compute the initial values of adapters that start from the model's weights, when a rank loads their layer."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import peft
import torch
from torch import Tensor, nn

from stagewise.errors import ConfigError
from stagewise.huggingface.weights import PretrainedWeights


def is_decomposition(method: object) -> bool:
    """Return whether this `init_lora_weights` moves a low-rank part of each weight into its adapter."""
    return isinstance(method, str) and (method.startswith("pissa") or method.lower() == "olora")


def defer_initial_values(adapted: Any, config: Any, weights: PretrainedWeights) -> None:
    adapter, decomposes = adapted.active_adapter, is_decomposition(config.init_lora_weights)
    for path, layer in adapted.named_modules():
        if not isinstance(layer, peft.tuners.lora.LoraLayer) or adapter not in layer.lora_A:
            continue
        if isinstance(layer.lora_A[adapter], nn.Linear) and layer.get_base_layer().weight in weights:
            own = _Adapter(path, layer, adapter, weights)
            if decomposes:
                own.decompose(config)
            if adapter in layer.lora_magnitude_vector:
                weights.add(layer.lora_magnitude_vector[adapter].weight, f"the magnitude of {path}", own.magnitude)
        elif decomposes:
            raise ConfigError(
                f"{config.init_lora_weights} needs a linear layer with stored weights, which {path!r} is not. Leave it "
                "out of target_modules."
            )


class _Adapter:
    def __init__(self, path: str, layer: Any, adapter: str, weights: PretrainedWeights) -> None:
        self._path, self._weights, self._base = path, weights, layer.get_base_layer().weight
        self._rank, self._alpha, self._scaling = layer.r[adapter], layer.lora_alpha[adapter], layer.scaling[adapter]
        self._matrices = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        self._quantized = weights.quantized.get(self._base)
        self._is_transposed = bool(layer.fan_in_fan_out) and self._quantized is None

    def _oriented(self, values: Tensor) -> Tensor:
        return values.t() if self._is_transposed else values

    def decompose(self, config: Any) -> None:
        """The part that the adapter takes over is subtracted from the weight before that is quantized."""
        weights, method = self._weights, config.init_lora_weights
        if self._quantized is not None and (self._base not in weights.unquantized or not method.startswith("pissa")):
            raise ConfigError(f"{method} cannot start from quantized weights. Use PiSSA, with unquantized files.")
        stored, dtype = weights.getter(self._base), self._base.dtype
        read = weights.unquantized.get(self._base) or (lambda: self._oriented(stored().to(dtype)))
        factors = functools.cache(functools.partial(self._factors, read, config))

        def residual() -> Tensor:
            (down, up), values = factors(), read()
            rest = (values.float() - self._scaling * up @ down).to(values.dtype)
            return self._oriented(rest) if self._quantized is None else self._quantized.encode(rest)

        weights.add(self._base, f"{self._path}.weight", residual)
        for position, matrix in enumerate(self._matrices):
            weights.add(matrix, f"the adapter of {self._path}", lambda at=position: factors()[at].clone())  # type: ignore[misc]

    def _factors(self, read: Callable[[], Tensor], config: Any) -> tuple[Tensor, Tensor]:
        """Let PEFT initialize an adapter for a copy of the weight, with the same random numbers on every rank."""
        values = read()
        model: Any = nn.ModuleDict({"layer": nn.Linear(values.shape[1], values.shape[0], bias=False, device="meta")})
        model["layer"].weight = nn.Parameter(values.to(torch.float32, copy=True))
        settings = {"init_lora_weights": config.init_lora_weights, "use_rslora": config.use_rslora}
        alone = peft.LoraConfig(r=self._rank, lora_alpha=self._alpha, target_modules=["layer"], **settings)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(self._path.encode()))
            layer = peft.inject_adapter_in_model(alone, model)["layer"]
        return layer.lora_A["default"].weight.detach(), layer.lora_B["default"].weight.detach()

    def magnitude(self) -> Tensor:
        """Return DoRA's initial value: the norm of each output's weights, adapter included."""
        weights = self._weights
        down, up = (weights.read(each) if each in weights else each.detach().cpu() for each in self._matrices)
        data = weights.read(self._base)
        values = self._oriented(data) if self._quantized is None else self._quantized.decode(data)
        return torch.linalg.norm(values + self._scaling * (up @ down), dim=1)
