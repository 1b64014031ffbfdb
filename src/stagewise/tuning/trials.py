"""Measure one layer, by running it through the executor's own code in each way that a plan may ask for."""

import contextlib
import copy
import gc
import statistics
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.averages import reporting_to
from stagewise.model.chunk import Layer
from stagewise.plan.actions import Block, Method
from stagewise.plan.profile import LayerBytes, LayerCost, LayerTimes
from stagewise.runtime.boundary import Inlet, Outlet
from stagewise.runtime.buffers import LayerState, Stateful, record
from stagewise.runtime.passes import Pass, why_unchecked
from stagewise.runtime.runner import Runner
from stagewise.torch_private import storage_address
from stagewise.tuning.meters import MemoryMeter, Pace
from stagewise.values.strides import faithful_copy, is_ordinary
from stagewise.values.tree import Flat, flatten

_CONTAINERS = dict, OrderedDict, defaultdict, Counter, set, list, deque
_TOO_LARGE = 1 << 50
_ENOUGH_SECONDS = 0.03  # a quick layer gets more rounds, until they add up to this
# Operations whose result's shape depends on values, and those by which Python reads values, as `tolist` does.
_DATA_DEPENDENT = frozenset(
    f"aten::{name}"
    for name in ("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "item", "resolve_neg")
)


class Way(NamedTuple):
    method: Method | None = None
    deferring: bool = False


PLAIN, DEFERRING, FULL, CHEAP = Way(), Way(deferring=True), Way(Method.FULL), Way(Method.CHEAP)


def detached(value: Any) -> Flat:
    """With no graph, but each tensor still says whether it needs a gradient."""
    flat = flatten(value)
    return flat._replace(tensors=[tensor.detach().requires_grad_(tensor.requires_grad) for tensor in flat.tensors])


@contextlib.contextmanager
def untouched(layer: Layer) -> Iterator[None]:
    """Whatever runs inside leaves the layer's weights, gradients, buffers and attributes as they were."""
    parameters = list(layer.module.parameters()) if layer.module is not None else []
    # Some forward passes change weights, as Embedding's does with max_norm.
    values = [p.detach().to("cpu", copy=True) if is_ordinary(p) else None for p in parameters]
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        state = LayerState(Stateful.of([layer]))
        with _same_attributes(layer), state.restored(), reporting_to(None), torch.enable_grad():
            yield
    finally:
        for parameter, value, gradient in zip(parameters, values, gradients, strict=True):
            parameter.grad = gradient
            if value is not None:
                parameter.data.copy_(value)


@contextlib.contextmanager
def _same_attributes(layer: Layer) -> Iterator[None]:
    """A layer that notes its first call in a flag, or counts its calls, must not learn of the trials."""
    tables = [vars(part) for part in layer.module.modules()] if layer.module is not None else []
    values = [value for table in tables for value in table.values()]
    containers = [(each, copy.copy(each)) for each in (*tables, *values) if type(each) in _CONTAINERS]
    tensors = [record(value) for value in values if type(value) is Tensor]
    try:
        yield
    finally:
        for container, content in containers:
            container.clear()
            container.extend(content) if isinstance(container, list | deque) else container.update(content)
        for tensor in tensors:
            tensor.restore()


class Trials:
    """`arguments` are the (args, kwargs) of the layer's call."""

    def __init__(self, runner: Runner, layer: Layer, arguments: Flat) -> None:
        self._runner, self._layer, self._arguments = runner, layer, arguments
        self._sizes: dict[str, int] = {}
        self._has_products = False

    def output(self) -> Flat:
        args, kwargs = self._fresh_arguments(Inlet())[0]
        return detached(Pass(self._runner, 0, None).run([self._layer], *args, **kwargs))

    def first_output(self) -> tuple[Flat, int]:
        """With the bytes that the call leaves allocated besides, which no later trial would show."""
        module, memory = self._layer.module, MemoryMeter(self._runner.device)
        buffers = list(module.buffers()) if module is not None else []
        before = set(map(storage_address, filter(is_ordinary, buffers)))
        with memory.running():
            output = self.output()
            memory.lap("call")
        after = filter(is_ordinary, module.buffers() if module is not None else ())
        copied = sum(buffer.nbytes for buffer in after if storage_address(buffer) not in before)
        return output, max(memory.usage["call"].end - _Storages(output.tensors).all - copied, 0)

    def measure(self, recomputing: bool, pace: Pace) -> LayerCost:
        """Its times are in units of the pace."""
        device, copied = self._runner.device, self._copied_buffers()
        can_defer = self._fits(DEFERRING)  # this also warms the kernels up, and leaves gradients to add to
        if not can_defer:
            self._run(PLAIN, lambda name: None)
        can_recompute = why_unchecked([self._layer], Method.FULL, self._arguments) is None
        ways = [PLAIN, *[DEFERRING] * (self._has_products and can_defer)]
        ways += [FULL, CHEAP] * (recomputing and can_recompute)

        memory = MemoryMeter(device)
        with memory.running():
            for way in reversed(ways):
                memory.lap(f"{way} start")
                self._run(way, lambda name, way=way: memory.lap(f"{way} {name}"))  # type: ignore[misc]
        sizes = self._bytes(memory, ways)._replace(copied=copied)
        if not can_defer:
            sizes = sizes._replace(deferring_peak=_TOO_LARGE, weights_peak=_TOO_LARGE)
        if CHEAP in ways and not (sizes.input < sizes.cheap_saved < sizes.saved or self._runner.is_lockstep):
            ways.remove(CHEAP)

        rounds: dict[Way, list[dict[str, float]]] = {way: [] for way in ways}
        spent, first_sample = 0.0, len(pace.samples)
        for done in range(pace.rounds[1]):
            if done >= pace.rounds[0] and (spent > _ENOUGH_SECONDS or self._runner.is_lockstep):
                break
            for way in ways:
                pace.sample()
                watch = pace.stopwatch()
                self._run(way, watch.lap)
                rounds[way].append(watch.seconds)
                spent += sum(watch.seconds.values())
        unit = _typical(pace.samples[first_sample:])
        times = LayerTimes(*(seconds / unit for seconds in self._times(rounds)))
        is_data_dependent = bool(memory.operations & _DATA_DEPENDENT)
        return LayerCost(times, sizes, can_recompute=can_recompute, is_data_dependent=is_data_dependent)

    def _copied_buffers(self) -> int:
        """The bytes of the buffers that share no memory with their snapshot once a forward pass has run."""
        module = self._layer.module
        before = {} if module is None else {name: record(tensor) for name, tensor in module.named_buffers()}
        if module is None or not before:
            return 0
        self.output()
        copies = {name: recorded.copy for name, recorded in before.items()}
        return sum(
            tensor.nbytes
            for name, tensor in module.named_buffers()
            if (kept := copies.get(name)) is not None
            and is_ordinary(tensor)
            and storage_address(kept) != storage_address(tensor)
        )

    def _fits(self, way: Way) -> bool:
        """Whether the device has room for a run. One that runs out rules its way out, and no other."""
        try:
            self._run(way, lambda name: None)
        except torch.OutOfMemoryError:
            if self._runner.is_lockstep:  # other ranks may be waiting in a collective of this layer
                raise
        else:
            return True
        gc.collect()
        return False

    def _fresh_arguments(self, inlet: Inlet) -> tuple[Any, list[Tensor]]:
        originals = self._arguments.tensors
        copies = inlet.admit(list(map(faithful_copy, originals)), [tensor.requires_grad for tensor in originals])
        return self._arguments.build(copies), copies

    def _run(self, way: Way, lap: Callable[[str], None]) -> None:
        layer, inlet = self._layer, Inlet()
        (args, kwargs), copies = self._fresh_arguments(inlet)
        inputs = _Storages(copies)
        blocks = [Block(layer.index, layer.index + 1, way.method)] if way.method else []
        run = Pass(self._runner, 0, None, blocks, way.deferring)
        lap("ready")
        value = run.run([layer], *args, **kwargs)
        lap("forward")
        results = flatten(value).tensors
        outputs = _Storages(results)
        roots = [tensor for tensor in results if tensor.requires_grad]
        outlet = Outlet(roots, lets_go=True)
        forms = [(torch.empty_like(tensor.detach(), device="meta"), tensor.device) for tensor in roots]
        run.end_forward()
        del args, kwargs, copies, value, results, roots
        lap("kept")
        if way == PLAIN:
            self._sizes = {"input": inputs.all, "output": outputs.all}
            self._sizes |= {"saved_input": inputs.alive(), "saved_output": outputs.alive()}
        if way.method:
            run.recompute_last_block()
            return lap("replay")
        outlet.gradients += [_some_gradient(*form) for form in forms]
        lap("seeded")
        run.go_backward((layer,), outlet.propagate)
        inlet.gradients.clear()
        self._has_products |= bool(run.deferred)
        del outlet
        lap("backward")
        run.compute_weight_gradients()
        return lap("weights")

    def _bytes(self, memory: MemoryMeter, ways: Sequence[Way]) -> LayerBytes:
        def usage(way: Way, name: str) -> tuple[int, int]:
            way = way if way in ways else PLAIN
            base, found = memory.usage[f"{way} start"].end, memory.usage[f"{way} {name}"]
            return max(found.peak - base, 0), max(found.end - base, 0)

        return LayerBytes(
            **self._sizes,
            saved=usage(PLAIN, "kept")[1],
            cheap_saved=usage(CHEAP, "kept")[1],
            forward_peak=usage(PLAIN, "forward")[0],
            backward_peak=usage(PLAIN, "backward")[0],
            deferring_peak=usage(DEFERRING, "backward")[0],
            deferred=usage(DEFERRING, "backward")[1],
            weights_peak=usage(DEFERRING, "weights")[0],
        )

    @staticmethod
    def _times(rounds: dict[Way, list[dict[str, float]]]) -> LayerTimes:
        def seconds(way: Way, name: str) -> float:
            return _typical([laps.get(name, laps["forward"]) for laps in rounds.get(way) or rounds[PLAIN]])

        forward, backward = seconds(PLAIN, "forward"), seconds(PLAIN, "backward")
        parts = seconds(DEFERRING, "backward"), seconds(DEFERRING, "weights")
        stretch = max(backward / (sum(parts) or 1.0), 1.0)  # noise must not make a split, or recomputation, a gain
        return LayerTimes(
            forward=forward,
            backward=backward,
            deferring_forward=seconds(DEFERRING, "forward"),
            input_gradient=parts[0] * stretch,
            weight_gradient=parts[1] * stretch,
            full_forward=max(seconds(FULL, "forward"), forward),
            full_replay=seconds(FULL, "replay"),
            cheap_forward=max(seconds(CHEAP, "forward"), forward),
            cheap_replay=seconds(CHEAP, "replay"),
        )


def _some_gradient(like: Tensor, device: torch.device) -> Tensor:
    """Made for each run, since one that was kept would take memory that no plan needs."""
    return torch.full_like(like, max(like.numel(), 1) ** -0.5, device=device)


def _typical(seconds: Sequence[float]) -> float:
    """The lower quartile: a run is only ever slowed by chance, by fresh pages or by another process."""
    return sorted(seconds)[len(seconds) // 4]


class _Storages:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        storages = {tensor.untyped_storage() for tensor in tensors if is_ordinary(tensor)}
        self._watched = [(weakref.ref(storage), storage.nbytes()) for storage in storages]
        self.all = sum(size for _, size in self._watched)

    def alive(self) -> int:
        return sum(size for reference, size in self._watched if reference() is not None)


def backward_call_seconds(device: torch.device, pace: Pace) -> float:
    """What a trial's backward pass takes for a layer that does nothing."""
    seconds = []
    for _ in range(Pace.rounds[1]):
        with torch.enable_grad():
            outlet = Outlet(Inlet().admit([torch.ones(1, device=device)], [True]), lets_go=True)
        outlet.gradients.append(torch.ones(1, device=device))
        watch = pace.stopwatch()
        outlet.propagate()
        watch.lap("backward")
        seconds.append(watch.seconds["backward"])
    return statistics.median(seconds)
