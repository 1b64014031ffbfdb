"""Selective recomputation: record a block's operators, and recompute each saved tensor when it is first needed.

The tape is a graph of storages. A saved tensor refers to the operator that wrote its storage, which refers to its own
inputs, back to a storage that is kept. Reference counts do the rest: whatever no saved tensor depends on is freed and
never recomputed, and a recomputed storage lives only until its last use.

It sees operators below autograd, autocast and DTensor, so it repeats the very kernels that ran, and no Python code.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.distributed.shards import local
from stagewise.errors import PipelineError
from stagewise.runtime.offloading.activations import SavedActivations
from stagewise.utils import torch_private
from stagewise.utils.strides import is_ordinary

_STATISTICS = slice(3, 5)  # the arguments that batch norm modifies, though its schema does not say so


class Value:
    """The content of a storage between two writes. It has a `storage`, an `operation` that recomputes it, or both."""

    __slots__ = ("__weakref__", "guard", "is_saved", "is_used", "nbytes", "operation", "storage")

    def __init__(self, storage: Any, operation: "Operation | None", keeps: bool) -> None:
        self.storage: Any = storage if keeps else None
        self.operation, self.nbytes = operation, storage.nbytes()
        self.guard: tuple[Tensor, int] | None = None  # a tensor that other code could modify, and its version
        self.is_saved = self.is_used = False


class View(NamedTuple):
    value: Value
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def on(self, storage: Any) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


class Operation:
    __slots__ = ("arguments", "func", "inputs", "key", "keywords", "outputs", "rng", "work", "written")

    def __init__(self, func: Any, key: str, inputs: list[View], arguments: list[Any], keywords: list[str]) -> None:
        self.func, self.key, self.inputs, self.keywords = func, key, inputs, keywords
        self.arguments = arguments  # the positional ones, and the values of the keywords
        self.written: list[Value] = []
        self.outputs: list[weakref.ref[Value] | None] = []  # one for each result, then one for each of `written`
        self.rng: tuple[torch.Generator, Tensor] | None = None
        self.work = 0.0

    def run(self) -> None:
        copies = {value: value.storage.clone() for value in self.written}
        args, values = _map(lambda view: view.on(copies.get(view.value, view.value.storage)), self.arguments)
        kwargs = dict(zip(self.keywords, values, strict=True))
        if "batch_norm" in self.key:
            args[_STATISTICS] = [each.clone() if isinstance(each, Tensor) else each for each in args[_STATISTICS]]
        if self.rng is None:
            result = self.func(*args, **kwargs)
        else:
            generator, present = self.rng[0], self.rng[0].get_state()
            generator.set_state(self.rng[1])
            result = self.func(*args, **kwargs)
            generator.set_state(present)
        storages = *(tensor.untyped_storage() for tensor in _tensors((result,))), *copies.values()
        for reference, storage in zip(self.outputs, storages, strict=True):
            if reference is not None and (value := reference()) is not None and value.storage is None:
                value.storage, value.operation = storage, None


def _materialize(wanted: Value) -> None:
    """Iterative, since an unrolled loop can be deeper than Python's stack."""
    pending = [wanted]
    while pending:
        if (operation := pending[-1].operation) is None or pending[-1].storage is not None:
            _check_unmodified(pending.pop())
        elif missing := [view.value for view in operation.inputs if view.value.storage is None]:
            pending += missing
            del missing
        else:
            for view in operation.inputs:
                _check_unmodified(view.value)
            operation.run()


def _check_unmodified(value: Value) -> None:
    if value.guard is not None and torch_private.version(value.guard[0]) != value.guard[1]:
        raise PipelineError("a tensor needed for gradient computation was modified by an in-place operation")


class _Saved:
    """What the graph stores in place of a saved tensor. `parts` is a view, a tensor, or the parts of a subclass."""

    __slots__ = ("__weakref__", "check", "parts", "tape")

    def __init__(self, tape: "Tape", parts: Any, check: Callable[[Tensor], None] | None) -> None:
        self.tape, self.parts, self.check = tape, parts, check

    def unpack(self) -> Tensor:
        tensor = self.tape.unrecorded(_rebuild, self.parts)
        if self.check is not None:
            self.tape.unrecorded(self.check, tensor)
        return tensor


def _unpack(saved: _Saved | Tensor) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved.unpack()


class _Subclass(NamedTuple):
    parts: dict[str, Any]
    build: Callable[[dict[str, Tensor]], Tensor]


def _rebuild(parts: Any) -> Tensor:
    if isinstance(parts, View):
        _materialize(parts.value) if parts.value.storage is None else _check_unmodified(parts.value)
        return parts.on(parts.value.storage)
    if isinstance(parts, _Subclass):
        return parts.build({name: _rebuild(part) for name, part in parts.parts.items()})
    return parts


def _views_in(parts: Any) -> Iterator[View]:
    if isinstance(parts, View):
        yield parts
    elif isinstance(parts, _Subclass):
        for part in parts.parts.values():
            yield from _views_in(part)


class _Schema(NamedTuple):
    name: str
    is_view: bool
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that it modifies
    is_random: bool
    can_repeat: bool


@functools.cache
def _schema_of(func: Any) -> _Schema:
    tags, (namespace, _, name) = getattr(func, "tags", ()), func.name().partition("::")
    name, written = name.partition(".")[0], torch_private.written_arguments(func, everything=namespace == "c10d")
    is_view = getattr(func, "is_view", False) or (torch.Tag.inplace_view in tags and not name.startswith("resize"))
    # Other libraries' operators may communicate, a value-dependent shape synchronizes, and cuDNN's RNNs keep state.
    can_repeat = namespace == "aten" and torch.Tag.dynamic_output_shape not in tags
    can_repeat &= "rnn" not in name and not name.startswith("resize")
    return _Schema(name, is_view, written, torch.Tag.nondeterministic_seeded in tags, can_repeat)


class Tape(torch_private.TorchDispatchMode):
    """Records one call of a block.

    An operator's key is its name and the number of the latest parameter that was used, as in `"addmm@3"`, which does
    not depend on the input's shape. The results of the operators whose key or name is in `keep` are not recomputed.
    """

    supports_higher_order_operators = True

    def __init__(self, keep: Collection[str], parameters: Iterable[Tensor], generators: list[torch.Generator]) -> None:
        super().__init__()
        self.check: Callable[[Tensor], Callable[[Tensor], None]] | None = None  # returns a check of a recomputed value
        self.work: Callable[[Any, Any, Any, Any], float] | None = None  # estimates a call's cost
        self._keep, self._generators = keep, generators
        shards = (shard for shard in map(local, parameters) if is_ordinary(shard))
        self._parameters = {shard.untyped_storage(): number for number, shard in enumerate(shards)}
        self._latest = -1
        self._values: weakref.WeakKeyDictionary[Any, Value] = weakref.WeakKeyDictionary()
        self._modified: weakref.WeakSet[Any] = weakref.WeakSet()  # storages that the block did not create, but wrote
        self._saved: list[weakref.ref[_Saved]] = []
        self._is_paused = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper would slow every operator; `never_compiled` does its job

    def recording(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Return the hooks for the forward pass, which must also run under this mode. Call `finish` afterwards."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def unrecorded(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function whose operators are not recorded, cast or intercepted."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            with torch_private.without_autocast(), torch_private.without_function_modes():
                return function(*args)
        finally:
            self._is_paused = was_paused

    def saved_values(self) -> list[Value]:
        """Return the values that the graph needs, in the order in which they were saved."""
        return [view.value for each in self._saved if (saved := each()) for view in _views_in(saved.parts)]

    def recompute(self, checking: bool = False) -> None:
        for value in self.saved_values():
            self.unrecorded(_materialize, value)
        for reference in self._saved if checking else ():
            if (saved := reference()) is not None:
                saved.unpack()

    def finish(self, outputs: Iterable[Tensor], offloaded: SavedActivations | None = None) -> None:
        """Later layers hold the outputs, so keeping those is free. But they may modify them."""
        for tensor in filter(_is_plain, map(local, outputs)):
            if (value := self._values.get(storage := tensor.untyped_storage())) is None:
                continue
            if value.is_saved:
                value.storage, value.guard = storage, (tensor, torch_private.version(tensor))
            elif value.operation is not None:
                value.storage = None
            elif value.is_used and (value.guard is None or value.guard[0].requires_grad):
                value.storage, value.guard = storage.clone(), None
        alias = Tensor.detach if offloaded is None else offloaded.alias
        for value in self._values.values():
            if value.storage is not None:
                value.operation = None
                if offloaded is not None:
                    offloaded.add_storage(value.storage)
            if value.guard is not None:  # a tensor that its own graph has saved would never be freed
                value.guard = alias(value.guard[0]), value.guard[1]
        self._values.clear()
        self._parameters.clear()

    def _pack(self, tensor: Tensor) -> _Saved | Tensor:
        return tensor if type(tensor) is torch.nn.Parameter else self.unrecorded(self._save, tensor)

    def _save(self, tensor: Tensor) -> _Saved | Tensor:
        if _is_plain(tensor) and tensor.untyped_storage() in self._parameters:
            return tensor
        parts = self._parts_of(tensor)
        is_checked = self.check and tensor.grad_fn is not None and type(parts) is View and parts.value.storage is None
        saved = _Saved(self, parts, self.check(tensor) if self.check and is_checked else None)
        self._saved.append(weakref.ref(saved))
        return saved

    def _parts_of(self, tensor: Tensor) -> Any:
        if _is_plain(tensor):
            view = self._view(tensor, reads=True)
            view.value.is_saved = True
            return view
        if tensor.grad_fn is not None and (flat := torch_private.flatten_subclass(tensor)) is not None:
            return _Subclass({name: self._parts_of(part) for name, part in flat[0].items()}, flat[1])
        return tensor if tensor.grad_fn is None else tensor.detach()

    def _view(self, tensor: Tensor, reads: bool) -> View:
        storage = tensor.untyped_storage()
        if (value := self._values.get(storage)) is None:
            value = self._values[storage] = Value(storage, None, keeps=True)
            if storage in self._modified:  # such as a counter, which the next micro-batch modifies again
                value.storage = storage.clone()
            elif not tensor.is_inference():
                value.guard = tensor, torch_private.version(tensor)
        elif reads and value.operation is not None and "empty" in value.operation.key:
            value.storage, value.operation = storage, None  # a kernel that bypasses torch has filled it
        value.is_used |= reads
        return View(value, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    @torch_private.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # DTensor dispatches first, and its local operators come back here
        kwargs, schema = kwargs or {}, _schema_of(func)
        if self._is_paused or schema.is_view:
            return func(*args, **kwargs)
        with torch_private.without_function_modes():
            return self._record(func, schema, args, kwargs)

    def _record(self, func: Any, schema: _Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = list(_tensors((*args, *kwargs.values())))
        storages = [tensor.untyped_storage() for tensor in tensors if is_ordinary(tensor)]
        self._latest = next((self._parameters[each] for each in storages if each in self._parameters), self._latest)
        written, before = [], []
        if schema.written:
            targets = _tensors([args[at] if at < len(args) else kwargs.get(name) for at, name in schema.written])
            written = list({tensor.untyped_storage(): None for tensor in targets if is_ordinary(tensor)})
            before = [self._values.get(storage) for storage in written]
        operation = None
        if schema.can_repeat and all(map(_is_plain, tensors)) and all(each and each.operation for each in before):
            operation = self._operation(func, schema, args, kwargs, written)
        for storage, value in zip(written, before, strict=True):
            self._overwrite(storage, value)

        result = func(*args, **kwargs)
        results = list(_tensors((result,)))
        if operation is not None and not all(map(is_ordinary, results)):
            operation = None
        keeps = operation is None or operation.key in self._keep or schema.name in self._keep
        fresh: list[Any] = [each.untyped_storage() if is_ordinary(each) else None for each in results]
        fresh = [None if any(each is other for other in storages) else each for each in fresh]
        outputs: list[weakref.ref[Value] | None] = []
        for storage in (*fresh, *(written if operation is not None else ())):
            if storage is not None:
                self._values[storage] = made = Value(storage, operation, keeps)
            outputs.append(None if storage is None else weakref.ref(made))
        if operation is not None:
            operation.outputs, operation.written = outputs, before  # type: ignore[assignment]
            operation.work = self.work(func, args, kwargs, result) if self.work else 0.0
        return result

    def _operation(
        self, func: Any, schema: _Schema, args: Any, kwargs: dict[str, Any], written: list[Any]
    ) -> Operation:
        views: list[View] = []

        def view_of(tensor: Tensor) -> View:
            views.append(self._view(tensor, reads=not written or tensor.untyped_storage() not in written))
            return views[-1]

        arguments = [_map(view_of, args, Tensor), _map(view_of, kwargs.values(), Tensor)]
        operation = Operation(func, f"{schema.name}@{self._latest}", views, arguments, list(kwargs))
        if schema.is_random:
            device = kwargs.get("device") or next((each.device for each in _tensors(args)), torch.device("cpu"))
            generator = kwargs.get("generator") or self._generators[0 if device.type == "cpu" else -1]
            operation.rng = generator, generator.get_state()
        return operation

    def _overwrite(self, storage: Any, value: Value | None) -> None:
        """Preserve a storage's content, if it is needed and cannot be recomputed, before an operator modifies it."""
        self._values.pop(storage, None)
        if value is not None and value.operation is not None:
            value.storage = None
            return
        self._modified.add(storage)
        if value is not None and value.is_used and value.storage is storage:
            value.storage, value.guard = storage.clone(), None


def _is_plain(tensor: Tensor) -> bool:
    return is_ordinary(tensor) and not (tensor.is_conj() or tensor.is_neg() or torch_private.is_without_memory(tensor))


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def _map(function: Callable[[Any], Any], values: Any, kind: type = View) -> list[Any]:
    """Apply a function to the arguments of this kind, including those in lists."""
    return [
        function(each)
        if isinstance(each, kind)
        else _map(function, each, kind)
        if type(each) in (list, tuple)
        else each
        for each in values
    ]
