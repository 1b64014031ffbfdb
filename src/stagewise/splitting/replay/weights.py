"""A model's parameters and buffers. Each is a placeholder, except while this rank needs its value."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stagewise.config import Precision
from stagewise.errors import ConfigError, PipelineError
from stagewise.model.casting import is_castable
from stagewise.model.layer_list import check_not_aliased
from stagewise.model.names import uncompiled
from stagewise.splitting.replay.absent import is_absent, make_absent
from stagewise.splitting.stored import StoredWeights, make_empty
from stagewise.utils import torch_private
from stagewise.utils.strides import is_ordinary
from stagewise.utils.torch_private import own_buffers, own_children, own_parameters


class Place(NamedTuple):
    """One name of a tensor."""

    path: str  # of its module
    module: nn.Module
    name: str
    is_buffer: bool

    @property
    def table(self) -> dict[str, Tensor]:
        return own_buffers(self.module) if self.is_buffer else own_parameters(self.module)  # type: ignore[return-value]

    @property
    def is_persistent(self) -> bool:
        return self.name not in torch_private.transient_buffers(self.module)

    def __str__(self) -> str:
        return uncompiled(f"{self.path}.{self.name}").lstrip(".")


class Weights:
    """Numbers the tensors in the model's order. A number stays valid when sharding or a module replaces its tensor."""

    def __init__(self, model: nn.Module, stored: StoredWeights | None, device: torch.device) -> None:
        self._model, self._stored, self._device = model, stored or StoredWeights(), device
        places: dict[int, list[Place]] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            tables: list[Mapping[str, Tensor | None]] = [own_parameters(module), own_buffers(module)]
            for is_buffer, table in enumerate(tables):
                for name, tensor in table.items():
                    if tensor is not None:
                        places.setdefault(id(tensor), []).append(Place(path, module, name, bool(is_buffer)))
        self.places = list(places.values())
        self._lookup = [(first.table, first.name, number) for number, (first, *_) in enumerate(self.places)]
        self._own: dict[nn.Module, list[int]] = {}
        self._within: dict[nn.Module, set[int]] = {}
        for number, own in enumerate(self.places):
            for place in own:
                self._own.setdefault(place.module, []).append(number)
        self._values: dict[int, Tensor] = {}  # of the placeholders whose values are in memory
        self._empty: set[int] = set()
        self._check()

    def __getitem__(self, number: int) -> Tensor:
        table, name, _ = self._lookup[number]
        return table[name]

    def __len__(self) -> int:
        return len(self.places)

    def name(self, number: int) -> str:
        return str(self.places[number][0])

    def numbers(self, without: Collection[int] = ()) -> dict[int, int]:
        """Return the number of each tensor by its id. The ids stay valid until the next call."""
        self._numbered = [table.get(name) for table, name, _ in self._lookup]  # a module may replace a buffer
        return {id(tensor): number for number, tensor in enumerate(self._numbered) if number not in without}

    def numbers_in(self, module: nn.Module) -> set[int]:
        if module not in self._within:
            self._within[module] = {number for part in module.modules() for number in self._own.get(part, ())}
        return set(self._within[module])

    def buffers_beside(self, number: int) -> list[int]:
        """Return the buffers of the modules that have this buffer."""
        others = (other for place in self.places[number] for other in self._own[place.module])
        return [other for other in others if self.places[other][0].is_buffer]

    def _check(self) -> None:
        for number in range(len(self)):
            tensor, name = self[number], self.name(number)
            if is_absent(tensor):
                raise ConfigError("This model has been split already, and lacks other stages' weights. Build it again.")
            if nn.parameter.is_lazy(tensor):
                raise ConfigError(f"{name!r} belongs to a lazy module. Run one batch through the model before split.")
            if tensor.is_meta:
                fix = "Pass weights= to read it from files" if self.places[number][0].is_persistent else _NOT_SAVED
                raise ConfigError(f"{name!r} is on the meta device. {fix}.")
        check_not_aliased(self._model.parameters())

    def set_aside(self) -> None:
        """Replace every tensor by a placeholder on the device, so that the model's code sees one device only."""
        for number in range(len(self)):
            if is_ordinary((tensor := self[number]).data):
                if tensor not in self._stored:
                    self._values[number] = tensor.data
                self._empty.add(number)
        self.give_back(range(len(self)))

    def put_back(self) -> None:
        """Undo `set_aside`."""
        for number, value in self._values.items():
            self[number].data = value

    @torch.inference_mode(False)
    def borrow(self, numbers: Iterable[int]) -> None:
        """Give tensors temporary values for a trial run. Those that are in files are made up, and not read."""
        for number in self._empty.intersection(numbers):
            tensor = self[number]
            if number in self._values:
                tensor.data = self._values[number].to(self._device, tensor.dtype, copy=True)
            else:
                tensor.data = self._stored.made_up(tensor, self._device)

    @torch.inference_mode(False)
    def give_back(self, numbers: Iterable[int]) -> None:
        for number in self._empty.intersection(numbers):
            self[number].grad = None
            self._stored.unload(self[number], self._device)

    def load(self, numbers: Iterable[int], moves: bool = True) -> None:
        """Give tensors their real values for good. Unless it `moves` them, they stay where the values are."""
        # The largest first, so that the temporary copy of a cast is made while little else is in memory.
        for number in sorted(self._empty.intersection(numbers), key=lambda number: -self[number].numel()):
            tensor = self[number]
            value = self._values.pop(number) if number in self._values else self._stored.read(tensor)
            tensor.data = value.to(self._device if moves else value.device, tensor.dtype)
            self._empty.remove(number)
            del value

    def release_rest(self, is_between_passes: Callable[[], bool]) -> None:
        """Free the tensors that are not loaded. Any use of them is an error, except a write by the script."""
        self._values.clear()
        self._stored = StoredWeights()
        for number in self._empty:
            make_absent(self[number], functools.partial(_refuse, self.name(number)), is_between_passes)

    def set_precision(self, precision: Precision, constants: Iterable[int]) -> None:
        """Cast what no layer casts: placeholders, whose dtype the model's code may read, and constants."""
        with torch_private.without_subclasses():
            for number in self._empty if precision.weights is not None else ():
                if isinstance(tensor := self[number], nn.Parameter) and is_castable(tensor):
                    make_empty(tensor, self._device, precision.weights)
        for number in constants if precision.buffers is not None else ():
            if is_castable(tensor := self[number]):
                tensor.data = tensor.data.to(precision.buffers)

    def holder(self, numbers: Collection[int], allowed: set[int]) -> nn.Module:
        """Return a module that has these tensors, under their names in the model.

        It contains the model's own modules wherever all of their tensors are `allowed`.
        """
        root = nn.Module()
        for place in (place for number in sorted(numbers) for place in self.places[number]):
            holder, original = root, self._model
            for name in place.path.split(".") if place.path else ():
                original = own_children(original)[name]  # type: ignore[assignment]
                if name not in own_children(holder):
                    own_children(holder)[name] = original if self.numbers_in(original) <= allowed else nn.Module()
                if (holder := own_children(holder)[name]) is original:  # type: ignore[assignment]
                    break
            else:
                if place.is_buffer:  # a module may replace its buffers
                    torch_private.share_buffers(original, holder)
                else:
                    own_parameters(holder)[place.name] = own_parameters(original)[place.name]
        return root


_NOT_SAVED = "It is a buffer that files do not hold, so create it with device='cpu'"


def _refuse(name: str, _tensor: Tensor) -> None:
    raise PipelineError(
        f"{name!r} is held by another stage. For the whole model's weights, call engine.full_state_dict() or "
        "engine.save_pretrained(folder) on all ranks, and load them into a new model. If compute_loss uses it on this "
        "stage, give split an example that does so too"
    )
