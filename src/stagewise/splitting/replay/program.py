"""What the forward passes of one split model share, and what they learn about it."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.errors import PipelineError
from stagewise.splitting.replay.blocks import Named, Switch, release
from stagewise.splitting.replay.reach import reach_of
from stagewise.splitting.replay.state import PythonState, Snapshot, save_values
from stagewise.splitting.replay.structure import Structure
from stagewise.splitting.replay.survey import ComputeLoss
from stagewise.splitting.replay.values import Placeholders, mark_real
from stagewise.splitting.replay.weights import Weights
from stagewise.utils import torch_private
from stagewise.utils.rng import RNG

Around = Callable[[], contextlib.AbstractContextManager[Any]]


class BlockInfo:
    def __init__(self, module: nn.Module, sharded: Collection[nn.Module]) -> None:
        self.module = module
        self.attributes = [vars(part) for part in module.modules()]
        self.containers = reach_of(module).containers
        hidden = {inner for part in module.modules() if part in sharded for inner in part.modules()}
        inner = [part for part in module.modules() if part is not module and part not in hidden]
        self.hook_tables = [table for part in inner for table in torch_private.forward_hook_tables(part)]
        self.has_side_effects = False  # then later stages replay its calls one by one
        self.can_recompute = True
        self.compiled: Callable[..., Any] | None = None


class Program:
    """The sender of an activation cannot know which branches later stages will take, so it goes by what it has seen.

    If a stage then needs an activation that was not sent, it continues with zeros and records a *miss*. The ranks
    exchange their misses when the step ends, and repeat it.
    """

    def __init__(
        self,
        model: nn.Module,
        compute_loss: ComputeLoss,
        weights: Weights,
        structure: Structure,
        blocks: Named,
        sharded: Collection[nn.Module],
        state: PythonState,
        switch: Switch,
        rng: RNG,
        device: torch.device,
    ) -> None:
        self.model, self.compute_loss, self.weights, self.structure = model, compute_loss, weights, structure
        self.state, self.switch, self.rng, self.device = state, switch, rng, device
        self.blocks = {path: BlockInfo(block, sharded) for path, block in blocks.items()}
        self.placeholders = Placeholders(device)
        self.buffers = [(places, number) for number, places in enumerate(weights.places) if places[0].is_buffer]
        self.around: list[Around] = []  # entered around each forward pass
        self.last_uses: dict[str, int] = {}  # the last layer that is known to use each activation, by its site
        self.last_chunk_stop = structure.layers  # of this rank
        self.is_trial = False  # passes leave no trace, as in profiling
        self.trial_calls: list[str] = []  # of the latest such pass
        self.misses = Misses()
        self._step_start, self._restore_values = Snapshot(()), save_values(())

    def __deepcopy__(self, _memo: Any) -> "Program":
        return self

    def give_up(self) -> None:
        """Return the model to the user, if no stage has been built from it."""
        self.weights.put_back()
        for block in self.blocks.values():
            release(block.module)

    def start_step(self) -> None:
        self.misses.clear()
        self._step_start, self._restore_values = self.state.snapshot(), save_values(self.state.holders)

    def learn(self, reports: Sequence[Any]) -> list[str]:
        """Apply all ranks' misses and undo the step's Python side effects. Return what was learned."""
        learned = []
        for uses, paths in reports:
            for site, layer in uses.items():
                if layer > self.last_uses.get(site, layer):
                    self.last_uses[site] = layer
                    learned.append(f"layer {layer} needs the result of {site.partition('.')[0]}")
            for path in paths:
                if not self.blocks[path].has_side_effects:
                    self.blocks[path].has_side_effects = True
                    self.state.watch_lists(self.blocks[path].containers)
                    learned.append(f"{path!r} has side effects")
        self._step_start.restore()
        self._restore_values()
        return learned


class Misses:
    def __init__(self) -> None:
        self.uses: dict[str, int] = {}
        self.side_effects: list[str] = []
        self.layer: int | None = None  # that is running

    def clear(self) -> None:
        self.uses.clear()
        self.side_effects.clear()

    def on_use(self, site: str, last_layer: int, tensor: Tensor) -> None:
        if self.layer is None and not torch_private.is_in_backward():
            raise PipelineError(
                f"This tensor is the result of {site.partition('.')[0]}, which another stage computed. To log it, "
                "call stagewise.report in compute_loss."
            )
        self.uses[site] = max(self.uses.get(site, 0), last_layer if self.layer is None else self.layer)
        with torch_private.without_function_modes():
            zeros = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            mark_real(zeros)
            torch_private.swap_contents(tensor, zeros)
