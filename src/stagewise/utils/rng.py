"""Seed the random number generators by position in the model and the data, so results do not depend on the rank."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch

_GOLDEN = 0x9E3779B97F4A7C15  # an odd increment that changes all bits, so adjacent branches are unrelated
_64_BITS = 2**64 - 1


class RNG:
    """Seeds the generators of torch, Python and NumPy, since a layer may use any of them."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed = seed
        self.generators = [torch.default_generator]
        if device.type != "cpu":
            backend = torch.get_device_module(device)  # torch.accelerator does not give the generators
            backend.init()
            self.generators.append(backend.default_generators[device.index])

    def number(self, *key: int | str) -> int:
        # Hashed, because the CPU generator reads only the low 32 bits of a seed.
        return int.from_bytes(hashlib.blake2b(repr((self.seed, key)).encode(), digest_size=8).digest())

    def start(self, *key: int | str) -> None:
        self.start_branch(self.number(*key), 0)

    def start_branch(self, number: int, branch: int, *, torch_only: bool = False) -> None:
        """Seed with one branch of a key's `number`. This runs for every layer call, so it must be fast."""
        number = (number + branch * _GOLDEN) & _64_BITS
        for generator in self.generators:
            # This also makes cuDNN rebuild its RNN dropout state, without which a recomputed RNN draws other masks.
            generator.manual_seed(number)
        if not torch_only:
            # Use different bits for each: they share one algorithm, so equal seeds would give equal values.
            random.seed(number)
            np.random.seed(number >> 32)

    @contextlib.contextmanager
    def fork_rng(self) -> Iterator[None]:
        """Restore the state of every generator on exit."""
        states = [generator.get_state() for generator in self.generators]
        python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
        try:
            yield
        finally:
            for generator, state in zip(self.generators, states, strict=True):
                generator.set_state(state)
            random.setstate(python_state)
            np.random.set_state(numpy_state)
