"""DeepSpeed's accelerator API. It uses CUDA if a GPU is available, and the CPU otherwise."""

from collections.abc import Callable
from typing import Any

import torch

_COUNTERS = "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"
_TENSORS = "BFloat16", "Byte", "Double", "Float", "Half", "Int", "Long"
_CUDA_ONLY_CALLS = "synchronize", "empty_cache", "reset_peak_memory_stats", "reset_max_memory_allocated"


class Accelerator:
    def __init__(self) -> None:
        self._is_gpu = torch.cuda.is_available()

    def is_available(self) -> bool:
        return True

    def device_name(self, device_index: int | None = None) -> str:
        return "cpu" if not self._is_gpu else "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device(self) -> int | str:
        return torch.cuda.current_device() if self._is_gpu else "cpu"

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device() if self._is_gpu else None)

    def set_device(self, device_index: int) -> None:
        if self._is_gpu:
            torch.cuda.set_device(device_index)

    def device_count(self) -> int:
        return torch.cuda.device_count() if self._is_gpu else 1

    def communication_backend_name(self) -> str:
        return "nccl" if self._is_gpu else "gloo"

    def is_bf16_supported(self) -> bool:
        return not self._is_gpu or torch.cuda.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def manual_seed(self, seed: int) -> None:
        (torch.cuda.manual_seed if self._is_gpu else torch.manual_seed)(seed)

    def manual_seed_all(self, seed: int) -> None:
        (torch.cuda.manual_seed_all if self._is_gpu else torch.manual_seed)(seed)

    def default_generator(self, device_index: int | None = None) -> torch.Generator:
        if not self._is_gpu:
            return torch.default_generator
        torch.cuda.init()
        device = torch.device("cuda", device_index) if isinstance(device_index, int) else device_index
        index = None if device is None else torch.device(device).index
        return torch.cuda.default_generators[torch.cuda.current_device() if index is None else index]

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        return self.default_generator(device_index).get_state()

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        self.default_generator(device_index).set_state(new_state)

    def initial_seed(self) -> int:
        return self.default_generator().initial_seed()

    def lazy_call(self, callback: Callable[[], Any]) -> None:
        callback()

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda == self._is_gpu

    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 1) -> torch.Tensor:
        return tensor.pin_memory() if self._is_gpu else tensor

    def __getattr__(self, name: str) -> Any:
        if name.removesuffix("Tensor") in _TENSORS:
            return lambda *arguments: getattr(torch, name)(*arguments).to(self.current_device_name())
        if name not in (*_COUNTERS, *_CUDA_ONLY_CALLS):
            raise AttributeError(f"get_accelerator().{name} is a DeepSpeed name that stagewise does not offer.")
        return getattr(torch.cuda, name) if self._is_gpu else lambda *_: 0 if name in _COUNTERS else None


def get_accelerator() -> Accelerator:
    return Accelerator()
