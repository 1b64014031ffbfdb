"""Run the hooks of a parameter on the DTensor that has taken its place.

They were written for the whole weight, so they get the whole gradient, as in one process.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.utils import torch_private


class HookRelay:
    """It holds the old parameter's tables of hooks, so it sees later changes, but not that parameter's memory."""

    def __init__(self, old: Tensor, new: Tensor) -> None:
        self.before, self.after = torch_private.gradient_hook_tables(old)
        self._new: Any = new
        self._is_registered = False

    def connect(self) -> None:
        torch_private.reconnect_gradient_hooks(self._new)
        if (self.before or self.after) and self._new.requires_grad and not self._is_registered:
            self._is_registered = True
            self._new.register_hook(self._on_gradient)
            self._new.register_post_accumulate_grad_hook(self._on_sum)

    def _on_gradient(self, gradient: Any) -> Tensor | None:
        from torch.distributed.tensor import distribute_tensor  # slow to import

        if not self.before:
            return None
        whole = torch_private.awaited(gradient.full_tensor())
        for hook in list(self.before.values()):
            result = hook(whole)
            whole = whole if result is None else result
        return distribute_tensor(whole, self._new.device_mesh, self._new.placements, src_data_rank=None)

    def _on_sum(self, parameter: Tensor) -> None:
        for hook in list(self.after.values()):
            hook(parameter)


def connect(relays: Sequence[HookRelay], *_: Any) -> None:
    """A forward pre-hook, since hooks may be added, and a parameter moved or cast, at any time."""
    for relay in relays:
        if not torch.compiler.is_compiling():
            relay.connect()
        elif relay.before or relay.after:
            torch.compiler.disable(relay.connect)()
