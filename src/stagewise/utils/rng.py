"""Random streams keyed by where a draw happens in the model and the data, never by which rank makes it."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch

_GOLDEN = 0x9E3779B97F4A7C15  # an odd step that moves all bits, so that neighbouring branches are unrelated
_64_BITS = 2**64 - 1


class RNG:
    """Drives torch's generators, and Python's and NumPy's too, since a layer may draw from any of them."""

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
        """Start one of the streams under a key's `number`. This runs for every layer call, so it must be quick."""
        number = (number + branch * _GOLDEN) & _64_BITS
        for generator in self.generators:
            # This also makes cuDNN rebuild its RNN dropout state, without which a recomputed RNN draws other masks.
            generator.manual_seed(number)
        if not torch_only:
            # Other bits for each: these generators share one algorithm, and equal seeds would give equal draws.
            random.seed(number)
            np.random.seed(number >> 32)

    @contextlib.contextmanager
    def fork_rng(self) -> Iterator[None]:
        """Leave every generator as it was found."""
        states = [generator.get_state() for generator in self.generators]
        python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
        try:
            yield
        finally:
            for generator, state in zip(self.generators, states, strict=True):
                generator.set_state(state)
            random.setstate(python_state)
            np.random.set_state(numpy_state)
