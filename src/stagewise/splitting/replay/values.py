"""Number the activations of a forward pass in the same way on every stage, and log the results of calls.

A tensor is a *weight*, an *activation* or a *constant*. An activation depends on a weight, on a random number or on a
floating-point input. One stage computes it, and later stages see a placeholder unless they need its value. Every stage
computes the constants for itself.
"""

import functools
import json
import math
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.distributed import plain
from stagewise.errors import PipelineError
from stagewise.splitting.replay.absent import is_absent
from stagewise.splitting.stubs import placeholder
from stagewise.utils import torch_private
from stagewise.utils.strides import is_ordinary
from stagewise.utils.tree import Flat, flatten

# Storages are marked, so that views are recognized too, and so are activations of earlier micro-batches.
_MARK = "_stagewise_activation"
_REAL, _PLACEHOLDER = 1, 2
_NOT_USES = "requires_grad", "register_hook", "grad_fn"
_NEW = -1  # a result's origin, which is otherwise an activation's number or, below -1, the position of an argument


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if is_ordinary(tensor) else None


def _mark_of(tensor: Tensor) -> int:
    return _PLACEHOLDER if is_absent(tensor) else getattr(_storage(tensor), _MARK, 0)


def mark_real(tensor: Tensor, mark: int = _REAL) -> None:
    if (storage := _storage(tensor)) is not None:
        setattr(storage, _MARK, mark)


def is_placeholder(tensor: Tensor) -> bool:
    return _mark_of(tensor) == _PLACEHOLDER


class Placeholders:
    """Creates placeholders, each of which is one NaN expanded to a shape."""

    def __init__(self, device: torch.device) -> None:
        self._expanded = functools.lru_cache(256)(functools.partial(_expanded, device))

    def new(self, dtype: str, on_host: bool, shape: Sequence[int]) -> Tensor:
        return self._expanded(dtype, on_host, tuple(shape)).detach()


@torch.inference_mode(False)
def _expanded(device: torch.device, dtype: str, on_host: bool, shape: tuple[int, ...]) -> Tensor:
    kind = getattr(torch, dtype)
    tensor = placeholder(
        torch.Size(shape), kind, "cpu" if on_host else device, math.nan if kind.is_floating_point else 0
    )
    mark_real(tensor, _PLACEHOLDER)
    return tensor


class NotLogged:
    """Stands for a result that only the stage that made the call has, such as the handle of a hook."""

    def __init__(self, name: str | None) -> None:
        self._name = name  # of a grad_fn

    def name(self) -> str | None:
        return self._name

    def register_hook(self, _hook: Any) -> "NotLogged":
        return self

    def remove(self) -> None:
        """The hook is on the other stage."""

    def __getattr__(self, name: str) -> Any:
        raise PipelineError(f"it reads {name!r} of an object that only an earlier stage has, such as a grad_fn")


class Values:
    """The activations of one forward pass. It refers to them weakly, and so knows which the model still holds."""

    def __init__(self, placeholders: Placeholders) -> None:
        self._placeholders = placeholders
        self._references: list[weakref.ref[Tensor]] = []
        self._numbers: dict[int, int] = {}  # by id
        self._constants: dict[int, weakref.ref[Tensor]] = {}  # a cache, since every block gets the same masks
        self.used_earlier: set[int | None] = set()  # by earlier chunks
        self.sites: list[str] = []  # where each was created, which identifies it in other micro-batches too
        self._layer, self._calls = 0, Counter[str]()
        self._views_of_constants: weakref.WeakSet[Any] = weakref.WeakSet()

    def enter(self, layer: int) -> None:
        self._layer, self._calls = layer, Counter()

    def known(self, tensor: Tensor) -> int | None:
        number = self._numbers.get(id(tensor))
        return number if number is not None and self._references[number]() is tensor else None

    def number_of(self, tensor: Tensor) -> int | None:
        """Return an activation's number, or None for a constant. A view that no traced call made is numbered now."""
        if (number := self.known(tensor)) is not None:
            return number
        if (reference := self._constants.get(id(tensor))) is not None and reference() is tensor:
            return None
        if tensor.grad_fn is not None or _mark_of(tensor):
            return self._add(tensor, self._site("view"))
        self._constants[id(tensor)] = weakref.ref(tensor)
        return None

    def alive(self) -> Iterator[tuple[int, Tensor]]:
        tensors = (reference() for reference in self._references)
        return ((number, tensor) for number, tensor in enumerate(tensors) if tensor is not None)

    def _site(self, name: str) -> str:
        self._calls[name] += 1
        return f"{name} {self._calls[name]} in layer {self._layer}"

    def _add(self, tensor: Tensor, site: str) -> int:
        self._numbers[id(tensor)] = number = len(self._references)
        self._references.append(weakref.ref(tensor))
        self.sites.append(site)
        return number

    def record(
        self, name: str, result: Any, arguments: Sequence[Tensor], others: Sequence[Tensor], written: Collection[int]
    ) -> str:
        """Number a call's results, and return their description.

        `others` are the arguments that are not activations. `written` has the positions of the constants that the call
        has modified, which are activations from now on.
        """
        site = self._site(name)
        self._adopt([arguments[position] for position in written], site, _REAL)
        flat, items = Flat(0, [result], []) if type(result) is Tensor else flatten(result), []
        for index, tensor in enumerate(flat.tensors):
            origin = self.known(tensor)
            if origin is None and any(tensor is other for other in others):
                origin = -2 - next(position for position, other in enumerate(arguments) if tensor is other)
            elif origin is None:
                origin, storage = _NEW, _storage(tensor)
                self._add(tensor, f"{site}.{index}")
                base = next((other for other in others if _storage(other) is storage), None)
                if base is None:
                    mark_real(tensor)
                elif storage is not None and not isinstance(base, torch.nn.Parameter):
                    self._views_of_constants.add(storage)
            shape = () if tensor.is_nested else tensor.shape
            items.append((origin, str(tensor.dtype)[6:], tensor.is_cpu, shape))
        if not flat.others:
            return _encode(flat.structure, tuple(items), (), tuple(written))
        try:
            leaves = [plain.encode(other) for other in flat.others]
        except plain.NotPlain:
            is_node = isinstance(result, torch.autograd.graph.Node)
            return json.dumps([None, [], {"name": result.name() if is_node else None}, list(written)])
        return _encode.__wrapped__(flat.structure, items, leaves, list(written))

    def is_view_of_constant(self, tensor: Tensor) -> bool:
        return bool(self._views_of_constants) and _storage(tensor) in self._views_of_constants

    def _adopt(self, constants: list[Tensor], site: str, mark: int) -> None:
        for index, tensor in enumerate(constants):
            for depth, each in enumerate((tensor, torch_private.base_of(tensor))):
                if each is not None and self.known(each) is None:
                    self._add(each, f"{site}.written {index} {depth}")
            mark_real(tensor, mark)
            self._constants.clear()

    def replay(self, name: str, text: str, arguments: Sequence[Tensor]) -> Any:
        """Return the result that `record` described, with placeholders for its tensors."""
        site, (structure, items, leaves, written) = self._site(name), _decode(text)
        if name not in _NOT_USES:
            self.used_earlier.update(map(self.known, arguments))
        if written:
            self._adopt([arguments[position] for position in written], site, _PLACEHOLDER)
        if isinstance(leaves, dict):
            return NotLogged(leaves["name"])
        tensors = []
        for index, (origin, dtype, on_host, shape) in enumerate(items):
            tensor = arguments[-2 - origin] if origin < _NEW else None if origin == _NEW else self._references[origin]()
            if tensor is None:
                tensor = self._placeholders.new(dtype, on_host, shape)
                if origin == _NEW:
                    self._add(tensor, f"{site}.{index}")
                else:
                    self._numbers[id(tensor)], self._references[origin] = origin, weakref.ref(tensor)
            elif origin >= 0 and list(tensor.shape) != shape:  # changed in place
                torch_private.swap_contents(tensor, self._placeholders.new(dtype, on_host, shape))
            tensors.append(tensor)
        if structure == 0:
            return tensors[0]
        return Flat(structure, tensors, [plain.decode(leaf) for leaf in leaves]).build()

    def receive(self, received: dict[int, Tensor], on_missing: Callable[[Tensor, str], None]) -> None:
        """Turn each placeholder that the model holds into the tensor that was received for it."""
        for number, tensor in self.alive():
            if not is_placeholder(tensor) or is_absent(tensor):
                continue
            if (value := received.get(number)) is None:
                on_missing(tensor, self.sites[number])
            else:
                mark_real(value)
                torch_private.swap_contents(tensor, value if value.grad_fn is not None else _alias(value))


def _alias(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


@functools.lru_cache(1024)
def _encode(structure: Any, *rest: Any) -> str:
    return json.dumps([plain.encode_structure(structure), *rest], separators=(",", ":"))


@functools.lru_cache(1024)
def _decode(text: str) -> tuple[Any, ...]:
    structure, *rest = json.loads(text)
    return plain.decode_structure(structure), *rest
