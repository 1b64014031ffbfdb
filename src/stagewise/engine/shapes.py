"""Track the micro-batch shapes for which the plan is known to fit the memory budget."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from stagewise.plan.plan import Shapes
from stagewise.utils.tree import Flat, Node, flatten


def shapes_of(inputs: Flat, labels: Any) -> Shapes:
    """A tensor that appears twice is listed twice, since another micro-batch may have two different tensors there."""
    flats = inputs, flatten(labels)
    return tuple(tuple(flat.tensors[index].shape) for flat in flats for index in _indices(flat.structure))


def _indices(node: Node) -> Iterator[int]:
    if isinstance(node, int):
        yield node
    elif node is not None:
        for item in (*node.items, *(item for _, item in node.attributes)):
            yield from _indices(item)


class KnownShapes:
    def __init__(self, known: Sequence[Shapes] = ()) -> None:
        self.known = list(known)

    def largest_unknown(self, batches: Sequence[Shapes]) -> int | None:
        """Compare each dimension, not the size: one long row costs attention more than two short ones."""
        unknown = [index for index, shapes in enumerate(batches) if not any(_within(shapes, k) for k in self.known)]
        return max(unknown, key=lambda index: _elements(batches[index]), default=None)

    def growth(self, shapes: Shapes) -> float:
        """How many times as large a micro-batch is as the largest known one."""
        return _elements(shapes) / max(*map(_elements, self.known), 1) if self.known else 1.0


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _within(shapes: Shapes, known: Shapes) -> bool:
    return shapes == known or (
        len(shapes) <= len(known)
        and all(len(a) == len(b) and all(map(int.__le__, a, b)) for a, b in zip(shapes, known, strict=False))
    )
