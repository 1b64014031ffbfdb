"""Save what a block needs to repeat its forward pass exactly."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagewise.errors import PipelineError
from stagewise.runtime.boundary import GraphInputs
from stagewise.runtime.buffers import LayerState, Stateful
from stagewise.utils import torch_private
from stagewise.utils.strides import is_ordinary, overlapping, strided_copy, to_device
from stagewise.utils.tree import Flat

# Copies that still equal their originals, by the original's id. Each entry keeps its original alive so that the id is
# not reused.
SharedCopies = dict[int, tuple[Tensor, int, Tensor]]
BlockFn = Callable[[Any], Any]  # runs a block on its input


class ForwardState:
    """The buffers and autocast state of a forward pass. RNG state is not needed, since each layer is reseeded."""

    def __init__(self, parts: Stateful) -> None:
        self._state = LayerState(parts) if any(parts) else None
        self._autocast = _autocast_state()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` in the recorded state, with gradients enabled."""
        present = _autocast_state()
        with torch.enable_grad():
            if self._state is None and self._autocast == present:
                return function(*args)
            with contextlib.ExitStack() as stack:
                if self._state is not None:
                    stack.enter_context(self._state.restored())
                for kind, dtype, now in zip(_DEVICES, self._autocast, present, strict=True):
                    if dtype != now:
                        stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
                return function(*args)


_DEVICES = "cpu", "cuda"


def _autocast_state() -> list[torch.dtype | None]:
    return [torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in _DEVICES]


class SavedInputs:
    """A block's inputs as they were before it ran.

    Whether a block modifies an input in place is known only afterwards, so the inputs of a block that might are
    copied first. A copy is dropped if the block neither modified the input nor returned it to later layers, which
    might modify it.
    """

    def __init__(self, inputs: Flat, shared: SharedCopies, may_write: bool) -> None:
        self._structure = inputs.structure
        self._others = [other.copy() if isinstance(other, np.ndarray | bytearray) else other for other in inputs.others]
        self._requires_grad = [tensor.requires_grad for tensor in inputs.tensors]
        self._versions = list(map(torch_private.version, inputs.tensors))
        self._written: list[int] = []
        self._tensors = [_copy(tensor, shared) for tensor in inputs.tensors] if may_write else list(inputs.tensors)

    def finalize(self, inputs: Flat, outputs: Flat, shared: SharedCopies) -> bool:
        """Drop unneeded copies, and return whether the block can be recomputed.

        It cannot if it wrote through an alias, because copies do not share memory.
        """
        returned, kept, still_shared = list(map(_memory, outputs.tensors)), self._tensors, {}
        for index, tensor in enumerate(inputs.tensors):
            if torch_private.version(tensor) != self._versions[index]:
                self._written.append(index)
                continue
            is_returned = _memory(tensor) in returned
            # A tensor without a graph may be a buffer, which later micro-batches modify.
            if tensor.grad_fn is not None and not is_returned:
                kept[index] = tensor
            elif kept[index] is tensor:
                kept[index] = _copy(tensor, shared)
            if is_returned or tensor.grad_fn is None:  # all blocks then share one copy of a mask
                still_shared[id(tensor)] = tensor, self._versions[index], kept[index]
        shared.clear()
        shared |= still_shared
        self._versions = list(map(torch_private.version, kept))
        return not self._written or overlapping(inputs.tensors).isdisjoint(self._written)

    def replace_tensors(self, alias: Callable[[Tensor], Tensor]) -> None:
        self._tensors = [alias(tensor) if is_ordinary(tensor) else tensor for tensor in self._tensors]

    def restore(self, graph_inputs: GraphInputs | None) -> Any:
        """Return the inputs in new containers. Their gradients, if they are needed, go to `graph_inputs`."""
        tensors = self._tensors
        if list(map(torch_private.version, tensors)) != self._versions:
            raise PipelineError("an input of this block was modified in place by other code after the block ran")
        requires_grad = [tensor.requires_grad for tensor in tensors]
        if graph_inputs is not None or self._written or requires_grad != self._requires_grad:
            fresh = [strided_copy(each) if at in self._written else each.detach() for at, each in enumerate(tensors)]
            tensors = (graph_inputs or GraphInputs()).attach(fresh, self._requires_grad)
        return Flat(self._structure, tensors, self._others).build()


def _copy(tensor: Tensor, shared: SharedCopies) -> Tensor:
    known = shared.get(id(tensor))
    return known[2] if known and known[1] == torch_private.version(tensor) else strided_copy(tensor)


def _memory(tensor: Tensor) -> int | None:
    return torch_private.storage_address(tensor) if is_ordinary(tensor) else None


class Replay(NamedTuple):
    """Repeats the forward pass of a block."""

    call: BlockFn
    inputs: SavedInputs
    forward_state: ForwardState
    check: "DeterminismCheck | None"

    def __call__(self, graph_inputs: GraphInputs | None = None) -> Any:
        return self.forward_state.run(lambda: self.call(self.inputs.restore(graph_inputs)))


class DeterminismCheck:
    """Detects a block that computes different values when recomputed, such as one with a Python counter."""

    def __init__(self, report: Callable[[Tensor], None]) -> None:
        """`report` receives whether the passes agree, as a tensor, to avoid a device synchronization."""
        self._report = report
        self._first: list[Tensor] = []

    def of_one(self, tensor: Tensor) -> Callable[[Tensor], None]:
        """Return a function that checks the recomputation of this tensor."""
        check = DeterminismCheck(self._report)
        check.record([tensor])
        return lambda recomputed: check.compare([recomputed])

    def record(self, tensors: Iterable[Tensor]) -> None:
        self._first = _fingerprints(tensors)

    def compare(self, tensors: Iterable[Tensor]) -> None:
        if pairs := list(zip(self._first, _fingerprints(tensors), strict=False)):
            device = pairs[0][0].device
            first, second = (torch.stack([to_device(x, device) for x in each]) for each in zip(*pairs, strict=True))
            tolerance = 1e-6 if first.is_cpu else 1e-2  # GPU kernels may be nondeterministic
            self._report(torch.isclose(first, second.to(first.dtype), tolerance, 0.0, equal_nan=True).all())


def _fingerprints(tensors: Iterable[Tensor]) -> list[Tensor]:
    floats = (tensor for tensor in tensors if is_ordinary(tensor) and tensor.is_floating_point())
    return [torch.linalg.vector_norm(tensor.detach(), 1) for tensor in floats]
