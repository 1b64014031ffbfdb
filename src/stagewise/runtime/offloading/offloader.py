"""Execute one stage's offload, free and fetch actions."""

import contextlib
from collections.abc import Iterator, Mapping

from stagewise.model.chunk import Layer
from stagewise.model.stage import PipelineStage
from stagewise.plan.actions import Action, Kind
from stagewise.runtime.offloading.activations import SavedActivations
from stagewise.runtime.offloading.link import HostLink
from stagewise.runtime.offloading.weights import HostWeights


class Offloader:
    def __init__(self, stage: PipelineStage, chunks: Mapping[int, tuple[Layer, ...]]) -> None:
        self._chunks, self._link = chunks, HostLink(stage.grid.comm.device)
        self.weights = HostWeights(stage, self._link)
        self._saved: dict[tuple[int, int], SavedActivations] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.weights.running():
            try:
                yield
            except BaseException:
                self._link.abandon()
                raise
            finally:
                self._saved.clear()

    def collect(self, action: Action) -> SavedActivations:
        """Return the collection for a forward pass whose activations will be offloaded."""
        return self._saved.setdefault(action[1:3], SavedActivations(self._link.device))

    def make_ready(self, action: Action) -> None:
        """Make a computation wait for its tensors."""
        is_backward = action.kind is not Kind.FORWARD
        self.weights.make_ready(self._chunks[action.chunk], with_gradients=is_backward)
        if is_backward and (saved := self._saved.pop(action[1:3], None)) is not None:
            saved.make_ready()

    def transfer(self, action: Action) -> None:
        layers = self._chunks[action.chunk]
        match action.kind:
            case Kind.OFFLOAD_ACTIVATIONS:
                self._saved[action[1:3]].offload(self._link)
            case Kind.FREE_ACTIVATIONS:
                self._saved[action[1:3]].free()
            case Kind.FETCH_ACTIVATIONS:
                self._saved[action[1:3]].fetch(self._link)
            case Kind.OFFLOAD_GRADIENTS:
                self.weights.offload_gradients(layers)
            case Kind.FREE_GRADIENTS:
                self.weights.free_gradients(layers)
            case Kind.FETCH_GRADIENTS:
                self.weights.fetch_gradients(layers)
            case Kind.FREE_WEIGHTS:
                self.weights.free(layers)
            case Kind.FETCH_WEIGHTS:
                self.weights.fetch(layers)
