"""The random number generators that a layer may own: torch's, NumPy's and Python's."""

import random
from typing import Any

import numpy as np
import torch

GENERATORS = frozenset({torch.Generator, np.random.Generator, np.random.RandomState, random.Random})


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
