"""Remember for which micro-batches the budget is known to hold."""

import math
from collections.abc import Sequence
from typing import Any

from stagewise.values.tree import flatten

Shapes = list[tuple[int, ...]]


def shapes_of(value: Any) -> Shapes:
    return [tuple(tensor.shape) for tensor in flatten(value).tensors]


class KnownShapes:
    def __init__(self) -> None:
        self._known: list[Shapes] = []

    def add(self, shapes: Shapes) -> None:
        self._known.append(shapes)

    def largest_unknown(self, batches: Sequence[Shapes]) -> int | None:
        """Equal size is not enough: one long row costs attention more than two short ones."""
        unknown = [index for index, shapes in enumerate(batches) if not any(_within(shapes, k) for k in self._known)]
        return max(unknown, key=lambda index: sum(map(math.prod, batches[index])), default=None)


def _within(shapes: Shapes, known: Shapes) -> bool:
    return shapes == known or (
        len(shapes) <= len(known)
        and all(len(a) == len(b) and all(map(int.__le__, a, b)) for a, b in zip(shapes, known, strict=False))
    )
