"""Run a parameter's gradient hooks on the DTensor that replaced it.

The hooks were written for the full weight, so they receive the full gradient, as they would in one process.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.utils import torch_private


class HookRelay:
    """Holds the old parameter's hook dicts, so it sees hooks added later, but does not keep its memory alive."""

    def __init__(self, old: Tensor, new: Tensor) -> None:
        self.before, self.after = torch_private.gradient_hook_tables(old)
        self._new: Any = new
        self._is_registered = False

    def connect(self) -> None:
        torch_private.reconnect_gradient_hooks(self._new)
        if (self.before or self.after) and self._new.requires_grad and not self._is_registered:
            self._is_registered = True
            self._new.register_hook(self._on_gradient)
            self._new.register_post_accumulate_grad_hook(self._on_accumulated)

    def _on_gradient(self, gradient: Any) -> Tensor | None:
        from torch.distributed.tensor import distribute_tensor  # slow to import

        if not self.before:
            return None
        full = torch_private.awaited(gradient.full_tensor())
        for hook in list(self.before.values()):
            result = hook(full)
            full = full if result is None else result
        return distribute_tensor(full, self._new.device_mesh, self._new.placements, src_data_rank=None)

    def _on_accumulated(self, parameter: Tensor) -> None:
        for hook in list(self.after.values()):
            hook(parameter)


def connect(relays: Sequence[HookRelay], *_: Any) -> None:
    """Connect the relays. This is a forward pre-hook, since hooks may be added and parameters moved at any time."""
    for relay in relays:
        if not torch.compiler.is_compiling():
            relay.connect()
        elif relay.before or relay.after:
            torch.compiler.disable(relay.connect)()
