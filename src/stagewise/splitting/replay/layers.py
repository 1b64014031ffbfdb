"""Present a `Program` to the engine as a list of layers."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from stagewise.errors import ConfigError, PipelineError
from stagewise.model.chunk import BlockCall, Layer, Segment, SegmentContext
from stagewise.model.layer_list import LayerList
from stagewise.model.names import uncompiled
from stagewise.model.sharding import forget_replacement
from stagewise.splitting.replay.blocks import release
from stagewise.splitting.replay.forward import ForwardPass
from stagewise.splitting.replay.program import BlockInfo, Program
from stagewise.splitting.replay.reach import tables_of
from stagewise.splitting.replay.recompute import invoke
from stagewise.splitting.replay.state import Snapshot
from stagewise.utils import torch_private
from stagewise.utils.text import listed


class _Chunks:
    """The function of every segment."""

    __slots__ = ("_calls", "_program")

    def __init__(self, program: Program) -> None:
        self._program, self._calls = program, dict[int, BlockCall]()

    def __call__(self, value: Any, layers: Sequence[Layer] = (), context: SegmentContext | None = None) -> Any:
        if context is None:
            raise PipelineError("A stage of a split model cannot be called by itself. Use engine.eval_batch().")
        return ForwardPass(self._program, layers, context, self._call_layer).run(value)

    def _call_layer(self, layer: Layer, block: BlockInfo, branch: int) -> BlockCall:
        if branch not in self._calls:
            self._calls[branch] = BlockCall(layer.index, layer.title, invoke, block.module, branch=branch)
        return self._calls[branch]


class SegmentList(LayerList):
    """Each entry holds one layer's weights, under their names in the model."""

    def __init__(self, program: Program, *arguments: Any) -> None:
        self._program, self._function, structure = program, _Chunks(program), program.structure
        self._weights = [structure.weights_of(index) for index in range(structure.layers)]
        self._paths = dict(enumerate(structure.blocks, 1))
        self._is_placed = False
        self._before_trial = Snapshot(())
        super().__init__([self.holder([index]) for index in range(structure.layers)], *arguments)
        blocks = (type(program.blocks[path].module).__name__ for path in structure.blocks)
        self.names, self.rounds = ["Front", *blocks, "Tail"] * structure.rounds, structure.rounds
        self._check_state()

    def holder(self, indices: Iterable[int]) -> nn.Module:
        """Return a module with the weights of these layers."""
        numbers, program = set[int]().union(*(self._weights[index] for index in indices)), self._program
        return program.weights.holder(numbers, numbers | program.structure.constants)

    def _check_state(self) -> None:
        with torch_private.without_subclasses():
            held = {uncompiled(name) for entry in self.entries for name in entry.state_dict(keep_vars=True)}
            whole = set(map(uncompiled, self._program.model.state_dict(keep_vars=True)))
        if whole != held:
            raise ConfigError(
                f"The model's state_dict differs from that of its layers in {listed(sorted(whole ^ held))}, which a "
                "checkpoint would lose. Keep that state in a buffer, or in a module that has weights of its own."
            )

    def _block(self, index: int) -> BlockInfo | None:
        path = self._paths.get(index % self._program.structure.slots)
        return None if path is None else self._program.blocks[path]

    def title(self, index: int) -> str:
        slot = index % self._program.structure.slots
        return f"layer {index} ({self._paths.get(slot) or ('after' if slot else 'before') + ' the blocks'})"

    def claim(self, indices: Sequence[int], bounds: Sequence[int]) -> None:
        program = self._program
        self._check_writes(bounds)
        self._is_placed = True
        program.weights.load((number for index in indices for number in self._weights[index]), moves=False)
        program.weights.release_rest(program.switch.is_idle)
        program.last_chunk_stop = indices[-1] + 1

    def _check_writes(self, bounds: Sequence[int]) -> None:
        """Chunks take micro-batches in another order than one process does, so only one may use what it modifies."""
        structure, users = self._program.structure, dict[int, list[int]]()
        for layer, number in sorted(structure.used):
            if number in structure.written:
                users.setdefault(number, []).append(layer)
        for number, layers in users.items():
            first, last = layers[0], layers[-1]
            if any(first < bound <= last for bound in bounds):
                raise ConfigError(
                    f"The forward pass modifies {self._program.weights.name(number)!r}, and uses it in both "
                    f"{self.title(first)} and {self.title(last)}, which would see the changes in another order than "
                    "one process does. Modify it between steps. For batch norm in a module that runs twice, join the "
                    "inputs into one batch."
                )

    def build(self, indices: Iterable[int]) -> list[Layer]:
        layers: list[Layer] = []
        for index in indices:
            if not self._is_placed:
                self._before_trial = Snapshot(tables_of(self.entries[index]))
                self._program.weights.borrow(self._weights[index])
            block = self._block(index)
            can_recompute = bool(block and block.can_recompute)
            parts = index, self.title(index), self._function, self.entries[index]
            layers.append(Segment(*parts, can_recompute=can_recompute, describe=_describer(self._program, block)))
        return layers

    def spec_of(self, index: int) -> Any:
        return None

    @contextlib.contextmanager
    def on_device(self, layer: Layer, device: torch.device) -> Iterator[None]:
        try:
            yield
        finally:
            self._before_trial.restore()  # the layer may have been sharded
            for parameter in layer.parameters():
                forget_replacement(parameter)
            self._program.weights.give_back(self._weights[layer.index] if layer.index < len(self._weights) else ())

    def count_parameters(self) -> list[int]:
        """Count frozen parameters too, since they take memory and time."""
        weights, unused = self._program.weights, self._program.structure.unused
        return [sum(weights[number].numel() for number in own - unused) for own in self._weights]


def _describer(program: Program, block: BlockInfo | None) -> Any:
    def describe() -> Any:
        bare = None if block is None else torch_private.shallow_copy(block.module)
        if bare is not None:
            release(bare)
        return bare, program.trial_calls

    return describe
