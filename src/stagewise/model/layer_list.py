"""The user's list of layers. Every rank has the whole list, and builds only its own layers."""

import contextlib
import functools
import operator
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stagewise.errors import ConfigError, PipelineError
from stagewise.model.casting import move_module
from stagewise.model.chunk import Layer
from stagewise.model.specs import LayerSpec, TiedLayerSpec
from stagewise.utils.rng import RNG
from stagewise.utils.torch_private import own_buffers
from stagewise.utils.tree import flatten


class LayerList:
    rounds = 1  # the list is this many copies of one sequence, and all copies of a layer must be on one stage

    def __init__(self, layers: Iterable[Any], loss_fn: Any, rng: RNG, seed_fn: Callable[[int], Any] | None) -> None:
        """With `seed_fn`, layers are seeded as with DeepSpeed's `seed_layers`."""
        if not isinstance(layers, Iterable) or isinstance(layers, dict | nn.ModuleDict | str):
            raise ConfigError(f"'layers' is a {type(layers).__name__}, but must be a list or an nn.Sequential.")
        self.entries = list(layers)
        self._rng, self._seed_fn = rng, seed_fn
        for index, entry in enumerate(self.entries):
            _check_entry(index, entry)
        self.names = [_name(entry) for entry in self.entries]
        # Tensors that exist before any spec is built. Each rank has its own copy, in the same order.
        self.given = {id(tensor): tensor for entry in self.entries for tensor in _tensors_in(entry)}
        self.set_loss(loss_fn)
        self._check_given()

    def set_loss(self, loss_fn: Any) -> None:
        if loss_fn is not None and (not callable(loss_fn) or isinstance(loss_fn, type)):
            raise ConfigError(f"loss_fn is {loss_fn!r}, but must be a function or a built module, as in nn.MSELoss().")
        self.loss_fn = loss_fn
        if isinstance(loss_fn, nn.Module):
            self.given |= {id(parameter): parameter for parameter in loss_fn.parameters()}

    def title(self, index: int) -> str:
        return f"layer {index} ({self.names[index]})"

    def origin(self, index: int) -> int:
        """Return the index of the first layer that is the same module as this one."""
        entry = self.entries[index]
        if not isinstance(entry, TiedLayerSpec):
            return index
        return next(earlier for earlier, other in enumerate(self.entries) if _same_module(entry, other))

    def claim(self, indices: Sequence[int], bounds: Sequence[int]) -> None:
        """Note that the model is split at `bounds`, and that this rank's stage is about to be built from `indices`."""

    def build(self, indices: Iterable[int]) -> list[Layer]:
        modules: dict[int, Any] = {}
        tied_weights: dict[tuple[Any, str], nn.Parameter] = {}
        layers = []
        for index in indices:
            entry, origin = self.entries[index], self.origin(index)
            if origin not in modules:
                modules[origin] = self._construct(origin) if isinstance(entry, LayerSpec) else entry
            function = modules[origin]
            module = function if isinstance(function, nn.Module) else None
            if isinstance(entry, TiedLayerSpec):
                for name, weight in self.named_ties(index, function).items():
                    _replace(function, weight, tied_weights.setdefault((entry.key, name), weight), self.title(index))
                function = functools.partial(entry.forward_fn, function) if entry.forward_fn else function
            if module is not None and any(nn.parameter.is_lazy(tensor) for tensor in module.parameters()):
                fix = "Specify its sizes, or run one batch through the model before creating the pipeline."
                raise ConfigError(f"{self.title(index)} is a lazy module with no weights yet. {fix}")
            layers.append(Layer(index, self.title(index), function, module))
        return layers

    def spec_of(self, index: int) -> Any:
        """Return the layer's `LayerSpec`, or None if it has none or may share a tensor with another layer."""
        entry = self.entries[index]
        return entry if type(entry) is LayerSpec and not self.given else None

    def loss(self) -> Layer | None:
        module = self.loss_fn if isinstance(self.loss_fn, nn.Module) else None
        return None if self.loss_fn is None else Layer(len(self.entries), "the loss", self.loss_fn, module)

    @contextlib.contextmanager
    def on_device(self, layer: Layer, device: torch.device) -> Iterator[None]:
        """Move a layer to a device temporarily. On exit its buffers are the same objects as in `given` again."""
        tables = [own_buffers(part) for part in layer.module.modules()] if layer.module is not None else []
        buffers = [dict(table) for table in tables]
        originals = [(weight, weight.data) for weight in layer.parameters()]
        try:
            if layer.module is not None:
                move_module(layer.module, device)
            yield
        finally:
            for table, original in zip(tables, buffers, strict=True):
                table.update(original)
            for weight, data in originals:
                weight.data = data

    def named_ties(self, index: int, module: Any) -> dict[str, nn.Parameter]:
        """Return the weights that a layer shares with different modules of its key. Equal specs share everything."""
        entry = self.entries[index]
        if not isinstance(entry, TiedLayerSpec) or all(
            _same_module(entry, other) for other in self.entries if _same_key(entry, other)
        ):
            return {}
        weights = {}
        for name in entry.tied_weight_attr:
            try:
                weights[name] = operator.attrgetter(name)(module)
            except AttributeError:
                weights[name] = None
            if not isinstance(weights[name], nn.Parameter):
                known = ", ".join(name for name, _ in module.named_parameters())
                raise ConfigError(f"{self.title(index)} has no parameter {name!r} to tie. Use one of: {known}.")
        return weights

    def count_parameters(self) -> list[int]:
        return [self._count(index) for index in range(len(self.entries))]

    def _count(self, index: int) -> int:
        module = self.entries[index]
        if isinstance(module, LayerSpec):
            try:
                with torch.device("meta"):
                    module = self._construct(index)
            except PipelineError:  # the constructor reads tensor values, so build it with real memory
                module = self._construct(index)
        parameters = module.parameters() if isinstance(module, nn.Module) else ()
        return sum(p.numel() for p in parameters if p.requires_grad and not nn.parameter.is_lazy(p))

    def _construct(self, index: int) -> Any:
        with self._rng.fork_rng():
            self._rng.start("build", index)
            if self._seed_fn is not None:
                self._seed_fn(self._rng.seed + index)
            try:
                return self.entries[index].build()
            except Exception as error:
                text = f"building {self.title(index)} failed: {type(error).__name__}: {error}"
                raise PipelineError(text) from error

    def _check_given(self) -> None:
        check_not_aliased(self.given.values())
        for index, entry in enumerate(self.entries):
            owner = getattr(entry, "__self__", None)
            # Not through the owner's own method: it may be the PipelineModule, which has no layers yet.
            weights = nn.Module.named_parameters(owner) if isinstance(owner, nn.Module) else ()
            if any(weight.requires_grad and id(weight) not in self.given for _, weight in weights):
                warnings.warn(
                    f"{self.title(index)} is a method of a module whose weights are in no layer, so they will not "
                    "be trained. Pass a module instead.",
                    stacklevel=2,
                )


def check_not_aliased(tensors: Iterable[Tensor]) -> None:
    owners: dict[tuple[torch.device, int], Tensor] = {}
    for tensor in tensors:
        is_weight = type(tensor) is nn.Parameter and tensor.requires_grad and tensor.layout is torch.strided
        address = tensor.data_ptr() if is_weight and tensor.numel() else 0
        if address and owners.setdefault((tensor.device, address), tensor) is not tensor:
            raise ConfigError(
                f"Two parameters of shape {list(tensor.shape)} share their memory but are not the same object, "
                "so a split would separate them. Tie them with 'a.weight = b.weight', or clone one."
            )


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def _check_entry(index: int, entry: Any) -> None:
    if isinstance(entry, type):
        raise ConfigError(f"Layer {index} is the class {entry.__name__}. Build it, or wrap it in a LayerSpec.")
    if not (isinstance(entry, LayerSpec) or callable(entry)):
        raise ConfigError(f"Layer {index} is a {type(entry).__name__}, but must be a LayerSpec, module or function.")


def _name(entry: Any) -> str:
    if isinstance(entry, nn.Module):
        return type(entry).__name__
    source = entry.typename if isinstance(entry, LayerSpec) else entry
    return getattr(source, "__name__", type(source).__name__)


def _tensors_in(entry: Any) -> Iterator[Tensor]:
    if isinstance(entry, nn.Module):
        yield from entry.parameters()
        yield from entry.buffers()
    elif isinstance(entry, LayerSpec):
        for argument in (*entry.module_args, *entry.module_kwargs.values()):
            flat = flatten(argument)
            yield from flat.tensors
            for other in flat.others:
                yield from _tensors_in(other)


def _same_key(spec: TiedLayerSpec, other: Any) -> bool:
    return isinstance(other, TiedLayerSpec) and other.key == spec.key


def _same_module(spec: TiedLayerSpec, other: Any) -> bool:
    if not _same_key(spec, other) or other.typename is not spec.typename:
        return False
    if other is spec:
        return True
    one, two = (flatten((each.module_args, dict(sorted(each.module_kwargs.items())))) for each in (spec, other))
    return (
        one.structure == two.structure
        and all(map(operator.is_, one.tensors, two.tensors))
        and all(a is b or (a == b) is True for a, b in zip(one.others, two.others, strict=True))
    )


def _replace(module: nn.Module, old: nn.Parameter, new: nn.Parameter, title: str) -> None:
    if old.shape != new.shape:
        raise ConfigError(f"{title} ties a weight of shape {list(old.shape)} to one of shape {list(new.shape)}.")
    for part in module.modules():
        for name, weight in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            if weight is old and old is not new:
                setattr(part, name, new)
