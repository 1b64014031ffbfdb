"""Keep what a block needs in order to run again exactly as it first ran."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagewise import torch_private
from stagewise.averages import reporting_to
from stagewise.errors import PipelineError
from stagewise.runtime.boundary import Inlet
from stagewise.runtime.buffers import LayerState, Stateful
from stagewise.values.strides import faithful_copy, is_ordinary, overlapping
from stagewise.values.tree import Flat

# Copies that are still true to their originals, which stay alive here so that their ids stay theirs.
SharedCopies = dict[int, tuple[Tensor, int, Tensor]]


class Scene:
    """The state around a block: its buffers and autocast. Random streams need none, since each layer seeds its own."""

    def __init__(self, parts: Stateful) -> None:
        self._state = LayerState(parts) if any(parts) else None
        self._autocast = _autocast_state()

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(reporting_to(None))
            if self._state is not None:
                stack.enter_context(self._state.restored())
            for state, present in zip(self._autocast, _autocast_state(), strict=True):
                if state != present:
                    stack.enter_context(torch.autocast(*state))
            yield


def _autocast_state() -> list[tuple[str, torch.dtype, bool]]:
    return [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in ("cpu", "cuda")]


class KeptInputs:
    """A block's inputs as they were before it ran.

    Whether a block writes into an input is known only afterwards, so each is copied first. The copy
    is let go if the block left the input alone and did not hand it on to layers that might not.
    """

    def __init__(self, inputs: Flat, shared: SharedCopies) -> None:
        self._requires_grad = [tensor.requires_grad for tensor in inputs.tensors]
        self._versions = [torch_private.version(tensor) for tensor in inputs.tensors]
        self._written = [False] * len(inputs.tensors)
        copies = []
        for tensor, version in zip(inputs.tensors, self._versions, strict=True):
            known = shared.get(id(tensor))
            copies.append(known[2] if known and known[1] == version else faithful_copy(tensor))
        others = [other.copy() if isinstance(other, np.ndarray | bytearray) else other for other in inputs.others]
        self._flat = Flat(inputs.structure, copies, others)

    def settle(self, inputs: Flat, outputs: Flat, shared: SharedCopies) -> None:
        handed_on = {_memory(tensor) for tensor in outputs.tensors}
        kept = self._flat.tensors
        shared.clear()
        for index, tensor in enumerate(inputs.tensors):
            if torch_private.version(tensor) != self._versions[index]:
                self._written[index] = True
            elif _memory(tensor) in handed_on:
                shared[id(tensor)] = tensor, self._versions[index], kept[index]  # a mask needs one copy for all blocks
            elif tensor.grad_fn is not None:  # any other may be a buffer, which later micro-batches change
                kept[index] = tensor.detach()
        self._versions = [torch_private.version(tensor) for tensor in kept]

    def has_written_through_alias(self, inputs: Flat) -> bool:
        """Separate copies could not repeat such a write."""
        return any(self._written) and any(self._written[index] for index in overlapping(inputs.tensors))

    def again(self, inlet: Inlet) -> Any:
        """The inputs in fresh containers, as the start of a new graph."""
        if [torch_private.version(tensor) for tensor in self._flat.tensors] != self._versions:
            raise PipelineError("an input of this block was changed in place after the block ran, by other code")
        tensors = [
            faithful_copy(tensor) if written else tensor
            for tensor, written in zip(self._flat.tensors, self._written, strict=True)
        ]
        return self._flat.build(inlet.admit(tensors, self._requires_grad))


def _memory(tensor: Tensor) -> int | None:
    return torch_private.storage_address(tensor) if is_ordinary(tensor) else None


class Replay:
    def __init__(self, call: Callable[[Any], Any], inputs: KeptInputs, scene: Scene, witness: "Witness | None") -> None:
        self._call, self.inputs, self._scene, self.witness = call, inputs, scene, witness

    def __call__(self, inlet: Inlet) -> Any:
        with self._scene.revisited():
            return self._call(self.inputs.again(inlet))


class Witness:
    """Notices a block whose second pass computes other values, as one does that keeps a counter in Python."""

    def __init__(self, complain: Callable[[], None]) -> None:
        self._complain = complain
        self._first: list[Tensor] = []

    def record(self, tensors: Iterable[Tensor]) -> None:
        self._first = _fingerprints(tensors)

    def compare(self, tensors: Iterable[Tensor]) -> None:
        for first, second in zip(self._first, _fingerprints(tensors), strict=False):
            tolerance = 1e-6 if first.is_cpu else 1e-2  # a GPU's kernels need not repeat themselves
            if not torch.allclose(first, second, rtol=tolerance, atol=0.0, equal_nan=True):
                return self._complain()
        return None


def _fingerprints(tensors: Iterable[Tensor]) -> list[Tensor]:
    telling = (tensor for tensor in tensors if is_ordinary(tensor) and tensor.is_floating_point())
    return [torch.linalg.vector_norm(tensor.detach(), 1) for tensor in telling]
