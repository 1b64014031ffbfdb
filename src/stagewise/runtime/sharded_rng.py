"""Under tensor parallelism, give each shard its own random numbers for sharded tensors.

Tensor-parallel ranks share a layer's RNG stream, which dropout on a replicated tensor requires. To tell sharded
tensors from replicated ones, this module tracks them through the layer: a tensor computed from a sharded weight is
sharded until a collective replicates it again.
"""

import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from stagewise.utils.rng import RNG
from stagewise.utils.strides import is_ordinary
from stagewise.utils.torch_private import TorchDispatchMode

_MAKES_EQUAL = re.compile(r"c10d.*::_?(all_?reduce|all_?gather|broadcast)")


class ShardedRNG(TorchDispatchMode):
    """Tracks the sharded tensors of one layer call."""

    supports_higher_order_operators = True

    def __init__(self, rng: RNG, key: tuple[int, ...], shards: Iterable[Tensor], on_draw: Callable[[], None]) -> None:
        super().__init__()
        self._rng, self._key, self._on_draw, self._count = rng, key, on_draw, 0
        self._seed = rng.generators[-1].initial_seed()
        self._sharded = weakref.WeakSet(_storages(list(shards)))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise a compiled layer would run eagerly

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # DTensor dispatches first, and its local operators come back here
        kwargs = kwargs or {}
        if not any(storage in self._sharded for storage in _storages((args, list(kwargs.values())))):
            return func(*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        result = self._draw(func, args, kwargs) if is_random else func(*args, **kwargs)
        if _MAKES_EQUAL.search(func.name()):
            self._sharded.difference_update(_storages(result))
        else:
            self._sharded.update(_storages(result))
        return result

    def _draw(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run a random operator without advancing the shared stream, which uneven shards would desynchronize."""
        generators = self._rng.generators
        if generators[-1].initial_seed() != self._seed:  # the layer has chosen a stream, as with an RNG tracker
            return func(*args, **kwargs)
        shared = [generator.get_state() for generator in generators]
        self._rng.start_branch(self._rng.number(*self._key), self._count, torch_only=True)
        unused = generators[-1].get_state()
        try:
            return func(*args, **kwargs)
        finally:
            # Attention is tagged as random even without dropout.
            if not torch.equal(unused, generators[-1].get_state()):
                self._count += 1
                self._on_draw()
            for generator, state in zip(generators, shared, strict=True):
                generator.set_state(state)


def _storages(value: Any) -> Iterator[torch.UntypedStorage]:
    if isinstance(value, Tensor) and is_ordinary(value):
        yield value.untyped_storage()
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _storages(item)
