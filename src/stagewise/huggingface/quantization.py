"""Give a model the quantized layers of bitsandbytes, whose weights are quantized or read one at a time."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import bitsandbytes as bnb
import torch
from bitsandbytes.nn.modules import Int8Params, Linear4bit, Linear8bitLt, Params4bit
from torch import Tensor, nn

from stagewise.errors import ConfigError
from stagewise.huggingface import library
from stagewise.splitting.stored import leave_meta
from stagewise.splitting.stubs import placeholder

Getter = Callable[[], Tensor]


def quantize_layers(model: Any, config: Any, dtype: torch.dtype) -> dict[Tensor, "QuantizedWeight"]:
    """Replace the layers that Transformers would, and return their weights. `config` is None for quantized files."""
    config, is_stored = library.use_quantized_layers(model, config)
    if config.llm_int8_has_fp16_weight and config.load_in_8bit:
        raise ConfigError("llm_int8_has_fp16_weight keeps the weights in 16 bits, which saves no memory. Turn it off.")
    kinds = {Linear4bit: _FourBits, Linear8bitLt: _EightBits}
    layers = [part for part in model.modules() if type(part) in kinds]
    made_up: dict[Any, Any] = {}
    weights = [kinds[type(layer)](layer, dtype, is_stored, made_up) for layer in layers]
    leave_meta(model, [layer.bias for layer in layers if layer.bias is not None], lambda _: dtype)
    return {each.weight: each for each in weights}


class QuantizedWeight:
    """The weight of one layer. Until it is read, its data is a placeholder and it has no scales."""

    def __init__(self, layer: Any, dtype: torch.dtype, is_stored: bool, made_up: dict[Any, Any]) -> None:
        """With `is_stored`, the files are quantized. The layers share `made_up`."""
        self._layer, self._dtype, self.is_stored, self._made_up = layer, dtype, is_stored, made_up
        self._shape = layer.out_features, layer.in_features
        self.is_transposed = layer.source_cls is not nn.Linear  # GPT-2's Conv1D
        self.weight = layer.weight = self._empty()

    def read(self, name: str, getters: Mapping[str, Getter]) -> Tensor:
        """Return the data of the weight with this name in the files, and give the weight its scales."""
        if not self.is_stored:
            return self.encode(self.unquantized(name, getters))
        try:
            self._set_scales(self._stored_scales(name, getters))
        except (KeyError, ValueError) as error:
            raise ConfigError(f"The config says that {name!r} is quantized, but its scales are missing.") from error
        return getters[name]()

    def unquantized(self, name: str, getters: Mapping[str, Getter]) -> Tensor:
        """Return the values in files that are not quantized, as outputs × inputs."""
        values = getters[name]().to(self._dtype)
        if tuple((values := values.t() if self.is_transposed else values).shape) != self._shape:
            raise ConfigError(f"{name!r} has shape {[*values.shape]}, but the config needs {[*self._shape]}.")
        return values

    def encode(self, values: Tensor) -> Tensor:
        # A GPU is far faster. The result returns to the host, since the plan may keep it there.
        device = torch.device("cuda" if torch.version.cuda and torch.cuda.is_available() else "cpu")
        data, scales = self._quantized(values.contiguous().to(device))
        self._set_scales(_moved(scales, "cpu"))
        return data.cpu()

    def made_up(self, device: torch.device) -> Tensor:
        if (key := (self._shape, device)) not in self._made_up:
            values = torch.full(self._shape, 1 / self._shape[1], dtype=self._dtype)
            values[:, 0] *= 1 + torch.arange(len(values)) % 2  # equal scales cannot be quantized again
            data, scales = self._quantized(values)
            self._made_up[key] = data.to(device), _moved(scales, device)
        data, scales = self._made_up[key]
        self._set_scales(scales, data)
        return data

    def clear(self) -> None:
        self._set_scales(None)
        self._made_up.clear()

    def decode(self, data: Tensor) -> Tensor:
        """Return the values that `data` stands for, with the weight's present scales."""
        raise NotImplementedError

    def _empty(self) -> nn.Parameter:
        raise NotImplementedError

    def _quantized(self, values: Tensor) -> tuple[Tensor, Any]:
        raise NotImplementedError

    def _stored_scales(self, name: str, getters: Mapping[str, Getter]) -> Any:
        raise NotImplementedError

    def _set_scales(self, scales: Any, data: Tensor | None = None) -> None:
        raise NotImplementedError


class _FourBits(QuantizedWeight):
    def decode(self, data: Tensor) -> Tensor:
        return bnb.functional.dequantize_4bit(data, self._layer.quant_state)

    def _empty(self) -> nn.Parameter:
        settings = vars(self._layer.weight) | {"bnb_quantized": True}
        storage = settings["quant_storage"]
        self._quantize: Any = functools.partial(
            bnb.functional.quantize_4bit,
            **{key: settings[key] for key in ("blocksize", "compress_statistics", "quant_type", "quant_storage")},
        )
        # On a CPU, evaluation would otherwise repack the weight for a kernel that cannot train.
        self._layer.support_avx512bf16_for_cpu = False
        shape = torch.Size([math.ceil(math.prod(self._shape) / (2 * storage.itemsize)), 1])
        return Params4bit(placeholder(shape, storage), requires_grad=False, **settings)

    def _quantized(self, values: Tensor) -> tuple[Tensor, Any]:
        return self._quantize(values)

    def _stored_scales(self, name: str, getters: Mapping[str, Getter]) -> Any:
        parts = {key.removeprefix(f"{name}."): get() for key, get in getters.items() if key.startswith(f"{name}.")}
        return bnb.functional.QuantState.from_dict(parts, torch.device("cpu"))

    def _set_scales(self, scales: Any, data: Tensor | None = None) -> None:
        vars(self.weight)["quant_state"] = self._layer.quant_state = scales


class _EightBits(QuantizedWeight):
    def decode(self, data: Tensor) -> Tensor:
        return bnb.functional.int8_vectorwise_dequant(data, vars(self.weight)["SCB"]).to(self._dtype)

    def _empty(self) -> nn.Parameter:
        return Int8Params(placeholder(torch.Size(self._shape), torch.int8), requires_grad=False)

    def _quantized(self, values: Tensor) -> tuple[Tensor, Any]:
        return bnb.functional.int8_vectorwise_quant(values.to(torch.float16))[:2]

    def _stored_scales(self, name: str, getters: Mapping[str, Getter]) -> Any:
        return getters[f"{name.removesuffix('weight')}SCB"]().float()

    def _set_scales(self, scales: Any, data: Tensor | None = None) -> None:
        vars(self.weight).update(CB=data, SCB=scales)
        self._layer.state.CB = self._layer.state.SCB = None


def _moved(scales: Any, device: Any) -> Any:
    moved = scales.to(device)  # a QuantState moves in place
    return scales if moved is None else moved
