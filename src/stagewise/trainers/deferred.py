"""Record a step's calls of `compute_loss`, so that the pipeline can run them together.

The trainer's own `training_step` runs for each micro-batch as usual. It gets a stand-in for the loss, which notes how
the loss is scaled before the backward pass.
"""

import contextlib
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode

from stagewise.errors import ConfigError
from stagewise.splitting.replay.calls import classify
from stagewise.utils.torch_private import version
from stagewise.utils.tree import flatten

_ADAPTER, _UNSET = "model.active_adapter", (None, None)
_FIX = "A pipeline runs a step's micro-batches together, after training_step. Move that code into compute_loss."


class DeferredLoss:
    def __init__(self, recorder: "Recorder", call: dict[str, Any], weight: float = 1.0) -> None:
        self.recorder, self.call, self.weight = recorder, call, weight

    def __mul__(self, factor: Any) -> "DeferredLoss":
        if not isinstance(factor, Real):
            self.recorder.refuse(f"scales the loss by a {type(factor).__name__}")
        return DeferredLoss(self.recorder, self.call, self.weight * float(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "DeferredLoss":
        return self * (1 / divisor)

    def detach(self) -> "DeferredLoss":
        return self

    mean = detach

    def _refuse(self, *_: Any) -> NoReturn:
        self.recorder.refuse("uses the value of the loss")

    __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = __pow__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse
    __float__ = __bool__ = __iter__ = __getitem__ = __format__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.recorder.refuse(f"uses loss.{name}")

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), _kwargs: Any = None) -> NoReturn:
        raise ConfigError(f"The trainer's training_step calls {func.__name__}() on the loss. {_FIX}")


class Recorder:
    def __init__(self, trainer: Any) -> None:
        self.batches: list[dict[str, Any]] = []  # the arguments of each call, and the weight of its loss
        self.is_active = False
        self._trainer = trainer
        self._unused: list[dict[str, Any]] = []
        self._seen: list[dict[str, Any]] = []  # the trainer's attributes at each call

    def refuse(self, what: str) -> NoReturn:
        raise ConfigError(f"{type(self._trainer).__name__}.training_step {what}. {_FIX}")

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Around one call of `training_step`."""
        attributes, count = vars(self._trainer), len(self.batches)
        own: Callable[..., Any] | None = attributes.get("compute_loss")
        attributes["compute_loss"], self.is_active, self._unused = self._defer, True, []
        try:
            with _NoGradients(self):
                yield
        finally:
            self.is_active = False
            attributes.update(compute_loss=own) if own else attributes.pop("compute_loss")
        if self._unused or len(self.batches) == count:
            self.refuse("does not pass each result of compute_loss to accelerator.backward")

    def _defer(self, model: Any, *args: Any, **kwargs: Any) -> DeferredLoss:
        if model is not self._trainer.model:
            self.refuse("passes compute_loss another model")
        call = flatten({"args": args, "kwargs": kwargs}).build()  # the caller may change the containers later
        self._unused.append(call)
        self._seen.append(self._attributes())
        return DeferredLoss(self, call)

    def backward(self, loss: Any) -> None:
        if not isinstance(loss, DeferredLoss):
            self.refuse("calls accelerator.backward on something other than the result of compute_loss")
        self._unused = [call for call in self._unused if call is not loss.call]
        self.batches.append(loss.call | {"weight": loss.weight, "index": len(self.batches)})

    def take(self, read_by_loss: frozenset[str]) -> list[dict[str, Any]]:
        """Return the step's micro-batches. The pipeline averages their losses, whereas the trainer adds them."""
        batches, seen, now = self.batches, self._seen, self._attributes()
        self.clear()
        for name in sorted(read_by_loss - {"compute_loss"} | {_ADAPTER}):
            if any(each.get(name, _UNSET)[1] != now.get(name, _UNSET)[1] for each in seen):
                self.refuse(f"changes self.{name}, which compute_loss uses")
        return [batch | {"weight": batch["weight"] * len(batches)} for batch in batches]

    def clear(self) -> None:
        self.batches, self._seen = [], []

    def _attributes(self) -> dict[str, Any]:
        """Return each value, which keeps its id valid, with what tells it from another."""
        values = vars(self._trainer) | {_ADAPTER: str(vars(self._trainer.model).get("active_adapter"))}
        return {
            name: (
                each,
                repr(each) if isinstance(each, Real | str) else (id(each), type(each) is Tensor and version(each)),
            )
            for name, each in values.items()
        }


class _NoGradients(TorchFunctionMode):
    """They do not exist yet, so code that looks for them would silently do nothing."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if classify(func)[0] == "grad":
            self._recorder.refuse("uses gradients, which exist only from the callback on_pre_optimizer_step on")
        return func(*args, **kwargs or {})
