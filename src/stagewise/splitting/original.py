"""Support for the original model, which a script may keep using after it calls `split`.

The model shares its layers with the pipeline, but each rank updates only its own stage, and the model's `forward`
is never called. The pipeline must therefore run the model's hooks, and the model must not save or use stale
weights.
"""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from stagewise.distributed.shards import local
from stagewise.errors import ConfigError
from stagewise.model.module import PipelineModule
from stagewise.model.stage import PipelineStage
from stagewise.plan.plan import Plan
from stagewise.utils import torch_private


class OuterHooks:
    """The hooks of a module that encloses the layers, including later ones. Keeps none of its weights alive."""

    def __init__(self, module: nn.Module) -> None:
        self.name, self.module = type(module).__name__, weakref.ref(module)
        self._holder = nn.Module()
        torch_private.share_call_hooks(module, self._holder)

    def __bool__(self) -> bool:
        return torch_private.has_call_hooks(self._holder)

    def require_only_forward_hooks(self) -> None:
        if torch_private.has_other_than_forward_hooks(self._holder):
            raise ConfigError(
                f"The {self.name} has a forward pre-hook or a backward hook, which no single stage can run. Register "
                "it on a submodule, or change the micro-batches in the collate function."
            )

    def run(self, fallback: nn.Module, inputs: dict[str, Any], output: Any) -> Any:
        """Run the forward hooks. `fallback` sets the training mode, and replaces the module if that was freed."""
        if not self:
            return output
        self.require_only_forward_hooks()
        module = self.module()
        module = fallback if module is None else module
        module.training = fallback.training
        return torch_private.run_forward_hooks(self._holder, module, inputs, output)


class SplitModule(PipelineModule):
    """A pipeline made of the layers of an existing model."""

    def __init__(self, model: nn.Module, layers: Any, num_stages: int | None, **arguments: Any) -> None:
        super().__init__(layers, num_stages, **arguments)
        self._originals, self._updates = [weakref.ref(part) for part in model.modules()], _UpdateCounter()

    def finalize_stage(self, plan: Plan | None) -> PipelineStage:
        stage = super().finalize_stage(plan)
        originals, self._originals = [part for each in self._originals if (part := each()) is not None], []
        if not originals or self.num_stages == self._grid.slice_parallel_size == 1:
            return stage
        self._updates.watch(self.parameters())
        held = {*self.modules(), *self.parameters()}
        for part in originals:
            if part not in held and list(part.parameters()):
                guard = _StaleWeightGuard(self._updates)
                part.register_state_dict_pre_hook(guard.before_save)
                part.register_load_state_dict_pre_hook(guard.before_load)
                part.register_load_state_dict_post_hook(guard.after_load)
                # A module with children may share its hooks with the pipeline's copy of it.
                if not list(part.children()) and held.isdisjoint(part.parameters()):
                    part.register_forward_pre_hook(guard.before_forward)
        return stage

    def mark_updated(self) -> None:
        self._updates.count += 1

    def forward(self, value: Any) -> Any:
        self._updates.count += self.training  # counted on frozen stages too
        return super().forward(value)


class _UpdateCounter:
    """Counts how often other ranks may have changed their weights.

    Besides training steps, it counts each change in a sample of this rank's weights, such as from loading a
    checkpoint or swapping in averaged weights.
    """

    def __init__(self) -> None:
        self.count = 0
        self._watched: list[Tensor] = []
        self._seen = self._sample()
        self._loads = 0  # loads in progress into the original model, which also write this stage's weights

    def watch(self, parameters: Iterable[Tensor]) -> None:
        dense = [each for each in parameters if each.is_floating_point() and not each.is_sparse]
        self._watched = sorted(dense, key=lambda each: each.requires_grad)[-8:]
        self._seen = self._sample()

    def current(self) -> int:
        if not self._loads and (sample := self._sample()) != self._seen:
            self.count, self._seen = self.count + 1, sample
        return self.count

    def begin_load(self) -> None:
        self.current()
        self._loads += 1

    def end_load(self) -> None:
        self._loads -= 1
        if not self._loads:
            self._seen = self._sample()

    def _sample(self) -> str:
        """Return the sample as text, in which NaN equals NaN."""
        return str([local(each).flatten()[-16:].tolist() for each in self._watched])


class _StaleWeightGuard:
    """Raises if a module is used while this rank's copy is stale, unless the script has loaded new weights."""

    def __init__(self, updates: _UpdateCounter | None = None) -> None:
        self._updates = updates or _UpdateCounter()
        self._current_at = self._updates.count

    def before_save(self, *_: Any) -> None:
        if self._current_at != self._updates.current():
            raise ConfigError(
                "This model was split, so each rank has updated only its own stage's weights, and the others are "
                "stale. Call engine.save_pretrained(folder) or engine.full_state_dict() on all ranks. To use the "
                "original model again, load that state dict into it."
            )

    def before_forward(self, module: nn.Module, _args: Any) -> None:
        if any(parameter.requires_grad for parameter in module.parameters()):
            self.before_save()

    def before_load(self, module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        self._updates.begin_load()
        if all(prefix + name in state for name, each in module.named_parameters() if each.requires_grad):
            self._current_at = self._updates.count

    def after_load(self, *_: Any) -> None:
        self._updates.end_load()

    def __reduce__(self) -> tuple[Any, ...]:
        """Support `torch.save(model)` and `deepcopy`. A copy is not part of the pipeline."""
        self.before_save()
        return _StaleWeightGuard, ()
