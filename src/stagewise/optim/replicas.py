"""PendingSum gradients over data-parallel replicas, starting each bucket as soon as its last gradient is complete.

Buckets start in a fixed order, whichever gradients a replica has: it sends zeros for a missing gradient, and the
replicas agree afterwards on which exist. A gradient that is accumulated again after its bucket was sent is reduced at
the end, so an early start can cost time but never changes the result.
"""

import bisect
import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor

from stagewise.distributed.shards import is_distributed
from stagewise.model.parameter_index import Key
from stagewise.optim.buckets import PendingSum
from stagewise.optim.replica_group import Form, Gradients, ReplicaGroup, in_form
from stagewise.utils.torch_private import EngineHook


def take_gradients(parameters: Mapping[Key, Any]) -> Gradients:
    """Remove each parameter's gradient, and return the gradients as plain tensors."""
    gradients = {}
    for key, parameter in parameters.items():
        gradient, parameter.grad = parameter.grad, None
        if gradient is not None and parameter.grad_dtype is None:  # it was being summed without a cast
            parameter.grad_dtype = gradient.dtype
        if gradient is not None and is_distributed(gradient):
            gradient = gradient.redistribute(placements=parameter.placements).to_local()
        if gradient is not None:
            gradients[key] = gradient
    return gradients


class ReplicaSums:
    def __init__(self, group: ReplicaGroup, bounds: list[int], receiver: Callable[[Key], int | None]) -> None:
        self._group, self._bounds, self._receiver = group, bounds, receiver
        self._early: dict[Key, Tensor] = {}
        self._buckets: list[list[Key]] = []
        self.reset()

    def reset(self) -> None:
        self._waiting = deque(self._buckets)
        self._complete: set[Key] = set()
        self._forms: dict[Key, Form] = {}
        self._started: list[PendingSum] = []

    def expect(self, parameters: dict[Key, Tensor]) -> None:
        """Set the parameters, in model order, whose reduction may start early. All replicas must pass the same."""
        if list(parameters) != list(reversed(self._early)):
            self._buckets = self._group.buckets(dict(reversed(parameters.items())), self._receiver)
        self._early = dict(reversed(parameters.items()))
        self.reset()

    @contextlib.contextmanager
    def completing(self, chunk: int) -> Iterator[None]:
        """Wrap a chunk's last backward work. Not earlier work, since the hooks also fire for deferred gradients."""
        own = [key for key in self._early if bisect.bisect_right(self._bounds, key.layer) == chunk]
        with contextlib.ExitStack() as hooks:
            for key in own:
                if self._early[key].requires_grad:
                    hook = EngineHook(self._note_complete, [key])
                    hooks.enter_context(self._early[key].register_post_accumulate_grad_hook(hook))
            yield
        self._note_complete(own)

    def _note_complete(self, keys: Collection[Key], _parameter: Tensor | None = None) -> None:
        self._complete.update(keys)
        while self._waiting and self._complete.issuperset(self._waiting[0]):
            bucket = self._waiting.popleft()
            gradients = take_gradients({key: self._early[key] for key in bucket})
            self._forms |= {key: Form.of(gradient) for key, gradient in gradients.items()}
            self._started.append(self._group.start(bucket, self._early, gradients, self._receiver(bucket[0])))

    def finish(self, parameters: Mapping[Key, Tensor], late: Gradients) -> Gradients:
        """Return the sums that this rank receives. ``late`` holds the gradients that no bucket has taken."""
        if not parameters:
            return {}
        own = {key: [self._forms.get(key, Form.ABSENT), Form.of(late.get(key))] for key in parameters}
        forms = self._group.agree(parameters, own)
        rest = {key: parameter for key, parameter in parameters.items() if forms[key][1]}
        buckets = self._group.buckets(rest, self._receiver)
        self._started += [self._group.start(keys, rest, late, self._receiver(keys[0])) for keys in buckets]
        sums: Gradients = {}
        for each in self._started:
            for key, total in each.result().items():
                sums[key] = sums[key].add_(total) if key in sums else total
        self.reset()
        return {key: in_form(sums[key], max(forms[key])) for key in parameters if key in sums and max(forms[key])}
