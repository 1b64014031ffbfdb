"""`deepspeed.checkpointing`: its `checkpoint`, and the tracker of random number streams that differ between shards."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from stagewise import checkpointing
from stagewise.compat.accelerator import get_accelerator
from stagewise.errors import ConfigError

_SHARDS_STREAM = "model-parallel-rng"
_SHARDS_OFFSET = 2718  # DeepSpeed's and Megatron's, so that the same seed gives the same weights


class CudaRNGStatesTracker:
    """Named states of the device's generator.

    A recomputed layer must draw the same numbers again. It gets the same state of the CPU's generator, so within a step
    one draw from that generator identifies each `fork`, under any kind of checkpointing.
    """

    _forks: ClassVar[dict[tuple[Any, ...], Tensor] | None] = None  # the state at the start of each, within a step

    def __init__(self) -> None:
        self.mpu: Any = None
        self.reset()

    def reset(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        return dict(self.states_)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self.states_ = states

    def add(self, name: str, seed: int) -> None:
        if seed in self.seeds_ or name in self.states_:
            raise ConfigError(f"The RNG tracker already has the name {name!r} or the seed {seed}. Call reset() first.")
        self.seeds_.add(seed)
        self.states_[name] = torch.Generator(get_accelerator().current_device_name()).manual_seed(seed).get_state()

    @contextlib.contextmanager
    def fork(self, name: str = _SHARDS_STREAM) -> Iterator[None]:
        if name not in self.states_:
            raise ConfigError(f"The RNG tracker has no state {name!r}. Call model_parallel_cuda_manual_seed first.")
        start, is_repeated = self.states_[name], False
        if self._forks is not None:
            key = self, name, int(torch.randint(2**62, (), device="cpu"))
            is_repeated, start = key in self._forks, self._forks.setdefault(key, start)
        device = get_accelerator()
        outer = device.get_rng_state()
        device.set_rng_state(start)
        try:
            yield
        finally:
            if not is_repeated:
                self.states_[name] = device.get_rng_state()
            device.set_rng_state(outer)

    @classmethod
    @contextlib.contextmanager
    def replaying(cls) -> Iterator[None]:
        """Around a training step."""
        cls._forks = {}
        try:
            yield
        finally:
            cls._forks = None

    def repeatable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Outside a step, return a function whose later calls start from the present states, and leave none."""
        if self._forks is not None or not self.states_:
            return function
        first, calls = self.get_states(), list[None]()

        def call(*args: Any, **kwargs: Any) -> Any:
            calls.append(None)
            if len(calls) == 1:
                return function(*args, **kwargs)
            present, self.states_ = self.states_, dict(first)
            try:
                return function(*args, **kwargs)
            finally:
                self.states_ = present

        call.__self__ = getattr(function, "__self__", function)  # type: ignore[attr-defined]  # whose buffers are kept
        return call


TRACKER = CudaRNGStatesTracker()  # DeepSpeed's API is a global


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As in DeepSpeed, a sequence of results becomes a tuple, or its only item."""
    result = checkpointing.checkpoint(TRACKER.repeatable(function), *args, **kwargs)
    return result if type(result) not in (tuple, list) else result[0] if len(result) == 1 else tuple(result)


def configure(mpu_: Any = None, *_: Any, **__: Any) -> None:
    """The other options choose where inputs are stored, which does not affect results."""
    TRACKER.mpu = TRACKER.mpu if mpu_ is None else mpu_


def _shard_seed(seed: int) -> int:
    names = "get_tensor_model_parallel_rank", "get_slice_parallel_rank", "get_model_parallel_rank"
    return (
        seed + _SHARDS_OFFSET + next((getattr(TRACKER.mpu, name)() for name in names if hasattr(TRACKER.mpu, name)), 0)
    )


def model_parallel_cuda_manual_seed(seed: int) -> None:
    TRACKER.reset()
    get_accelerator().manual_seed(seed)
    TRACKER.add(_SHARDS_STREAM, _shard_seed(seed))


def model_parallel_reconfigure_tp_seed(seed: int) -> None:
    with TRACKER.fork():
        get_accelerator().manual_seed(_shard_seed(seed))


def detach_variable(inputs: tuple[Any, ...], device: Any = None) -> tuple[Any, ...]:
    return tuple(
        each.to(device).detach().requires_grad_(each.requires_grad) if isinstance(each, Tensor) else each
        for each in inputs
    )


NAMES: dict[str, Any] = {
    "checkpoint": checkpoint,
    "non_reentrant_checkpoint": checkpoint,
    "configure": configure,
    "is_configured": checkpointing.is_configured,
    "reset": checkpointing.reset,
    "detach_variable": detach_variable,
    "CudaRNGStatesTracker": CudaRNGStatesTracker,
    "get_cuda_rng_tracker": lambda: TRACKER,
    "model_parallel_cuda_manual_seed": model_parallel_cuda_manual_seed,
    "model_parallel_reconfigure_tp_seed": model_parallel_reconfigure_tp_seed,
    "_CUDA_RNG_STATE_TRACKER": TRACKER,
    "_MODEL_PARALLEL_RNG_TRACKER_NAME": _SHARDS_STREAM,
    "_set_cuda_rng_state": lambda new_state, device=-1: get_accelerator().set_rng_state(
        new_state, None if device == -1 else device
    ),
}
