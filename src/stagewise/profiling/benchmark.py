"""Benchmark one layer by running it through the executor's own code, in each mode that a plan may use."""

import contextlib
import functools
import gc
import statistics
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.distributed.shards import is_distributed, local
from stagewise.model.chunk import Layer, Segment, StepOptions
from stagewise.plan.actions import Block, Method
from stagewise.plan.profile import LayerBytes, LayerCost, LayerTimes, RecomputeCost, RecomputeCosts
from stagewise.profiling.meters import Calibration, MemoryMeter, Usage
from stagewise.profiling.selection import MAX_SELECTIONS, Keep, choose_selections, work_of
from stagewise.runtime.activations.policies import why_not_checkpointed
from stagewise.runtime.activations.tape import Tape
from stagewise.runtime.boundary import GraphInputs, GraphOutputs
from stagewise.runtime.buffers import record
from stagewise.runtime.context import ChunkContext
from stagewise.runtime.offloading.activations import SavedActivations
from stagewise.runtime.runner import PassState, Runner
from stagewise.utils.strides import is_ordinary, strided_copy
from stagewise.utils.torch_private import storage_address
from stagewise.utils.tree import Flat, flatten

_TOO_LARGE = 1 << 50
_ENOUGH_SECONDS = 0.03  # a fast layer is timed for more rounds, until they add up to this
# Operations whose result's shape depends on values, and those by which Python reads values, as `tolist` does.
_DATA_DEPENDENT = frozenset(
    f"aten::{name}"
    for name in ("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "item", "resolve_neg")
)


class Mode(NamedTuple):
    method: Method | None = None
    deferring: bool = False
    keep: Keep = ()
    offloading: bool = False


_Rounds = dict[Mode, list[dict[str, float]]]  # the seconds of each phase, for each timed run
PLAIN, DEFERRING = Mode(), Mode(deferring=True)
FULL = Mode(Method.FULL)  # the reentrant methods are assumed to cost as much


def detached(value: Any) -> Flat:
    """Flatten a value and detach its tensors, keeping their `requires_grad` flags."""
    flat = flatten(value)
    return flat._replace(tensors=[tensor.detach().requires_grad_(tensor.requires_grad) for tensor in flat.tensors])


def as_inputs(flat: Flat, copy: Callable[[Tensor], Tensor], graph_inputs: GraphInputs) -> tuple[Any, list[Tensor]]:
    """Rebuild a value from copies of its tensors, and return both. No copy is a leaf, so in-place writes work."""
    copies = graph_inputs.attach(list(map(copy, flat.tensors)), [tensor.requires_grad for tensor in flat.tensors])
    return flat.build(copies), copies


class LayerBenchmark:
    """Runs and measures one layer. `arguments` is the flattened (args, kwargs) of its call."""

    def __init__(self, runner: Runner, layer: Layer, arguments: Flat, options: StepOptions, is_lockstep: bool) -> None:
        self._runner, self._layer, self._arguments = runner, layer, arguments
        self._options, self._is_lockstep = options, is_lockstep
        self._cached = 0
        self._sizes: dict[Mode, dict[str, int]] = {}
        self._has_deferred_work, self._has_shards = False, any(map(is_distributed, layer.parameters()))

    def output(self) -> Flat:
        args, kwargs = as_inputs(self._arguments, strided_copy, GraphInputs())[0]
        context = ChunkContext(self._runner, PassState(0, self._options), None)
        return detached(context.run([self._layer], *args, **kwargs))

    def first_output(self) -> tuple[Flat, int]:
        """Return the output and the other bytes that the call leaves allocated, which later calls would not show."""
        module, memory = self._layer.module, MemoryMeter(self._runner.device)
        buffers = list(module.buffers()) if module is not None else []
        before = set(map(storage_address, filter(is_ordinary, buffers)))
        with memory.running():
            output = self.output()
            memory.end_phase("call")
        after = filter(is_ordinary, module.buffers() if module is not None else ())
        copied = sum(buffer.nbytes for buffer in after if storage_address(buffer) not in before)
        return output, max(memory.usage["call"].end - _Storages(output.tensors).all - copied, 0)

    def measure(
        self, recomputing: bool, calibration: Calibration, known: Sequence[Keep] | None = None, offloading: bool = False
    ) -> LayerCost:
        """Return the layer's cost, with times in units of the calibration workload.

        `known` has the selections of an earlier profile, which this one will be combined with.
        """
        device, copied = self._runner.device, self._copied_buffers()
        can_defer = self._fits(DEFERRING)  # this also warms up the kernels, and creates gradients to accumulate into
        if not can_defer:
            self._run(PLAIN, lambda name: None)
        layer = self._layer
        can_recompute = layer.can_recompute and why_not_checkpointed([layer], Method.FULL, self._arguments) is None
        modes = [PLAIN, *[DEFERRING] * (self._has_deferred_work and can_defer)]
        if recomputing and can_recompute:
            selections = self._selections() if known is None else list(known)
            # Shards of unequal size may choose differently, but must run the layer equally often.
            selections += [()] * (MAX_SELECTIONS - len(selections)) * self._has_shards
            modes += [FULL, *(Mode(Method.CHEAP, keep=keep) for keep in selections)]

        memory = MemoryMeter(device)
        offloaded = [mode._replace(offloading=True) for mode in modes if offloading and not mode.deferring]
        with memory.running():
            for mode in (*reversed(modes), *offloaded):
                memory.end_phase(f"{mode} start")
                self._run(mode, lambda name, mode=mode: memory.end_phase(f"{mode} {name}"))  # type: ignore[misc]
        usage = functools.partial(_usage, memory, modes + offloaded)
        unmovable = max((usage(mode, "offloaded").end for mode in offloaded), default=0)
        sizes = self._bytes(usage, copied)._replace(unmovable=unmovable, cached=self._cached)
        if not can_defer:
            sizes = sizes._replace(deferring_peak=_TOO_LARGE, weights_peak=_TOO_LARGE)
        selective = [mode for mode in modes if mode.method is Method.CHEAP and mode.keep]
        saved = {mode: self._recompute_bytes(usage, mode) for mode in (FULL, *selective)}

        rounds: _Rounds = {mode: [] for mode in modes}
        spent, first_sample = 0.0, len(calibration.samples)
        for done in range(calibration.rounds[1]):
            if done >= calibration.rounds[0] and (spent > _ENOUGH_SECONDS or self._is_lockstep):
                break
            for mode in modes:
                calibration.sample()
                watch = calibration.stopwatch()
                self._run(mode, watch.end_phase, is_timed=True)
                rounds[mode].append(watch.seconds)
                spent += sum(watch.seconds.values())
        unit = _typical(calibration.samples[first_sample:])
        times, recompute = _times(rounds, unit, saved)
        is_data_dependent = bool(memory.operations & _DATA_DEPENDENT)
        return LayerCost(times, sizes, recompute, True, can_recompute, is_data_dependent, isinstance(layer, Segment))

    def _selections(self) -> list[Keep]:
        """Return the sets of operators worth keeping, or none if a tape cannot repeat the layer exactly."""
        tapes: list[Tape] = []
        flags: list[bool] = []

        def study(tape: Tape) -> None:
            tape.work = functools.partial(work_of, self._runner.device)
            tape.check = functools.partial(_comparison, flags.append)
            tapes.append(tape)

        (args, kwargs), _ = as_inputs(self._arguments, strided_copy, GraphInputs())
        block = Block(self._layer.index, self._layer.index + 1, Method.CHEAP)
        context = ChunkContext(self._runner, PassState(0, self._options), None, [block])
        context.study_tapes(study)
        try:
            with _refusing_compiled_code():
                output = context.run([self._layer], *args, **kwargs)
            selections = choose_selections([value for tape in tapes for value in tape.saved_values()])
            for tape in tapes:
                tape.recompute(checking=True)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the layer ran without a tape, so it calls something that refuses one, such as a compiler
            return []
        del output
        return selections if all(flags) else []

    def _recompute_bytes(self, usage: Callable[[Mode, str], Usage], mode: Mode) -> RecomputeCost:
        if mode == FULL:
            return RecomputeCost(saved=usage(mode, "kept").end)
        sizes, peaks = self._sizes[mode], (usage(mode, "forward").peak, usage(mode, "backward").peak)
        return RecomputeCost(
            0, 0, usage(mode, "kept").end, sizes["saved_input"], sizes["saved_output"], *peaks, mode.keep
        )

    def _copied_buffers(self) -> int:
        """Return the bytes of the buffers that share no memory with their snapshot once a forward pass has run."""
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

    def _fits(self, mode: Mode) -> bool:
        """Return whether a run fits on the device. Running out of memory rules out only this mode."""
        try:
            self._run(mode, lambda name: None)
        except torch.OutOfMemoryError:
            if self._is_lockstep:  # other ranks may be waiting in a collective of this layer
                raise
        else:
            return True
        gc.collect()
        return False

    def _run(self, mode: Mode, end_phase: Callable[[str], None], is_timed: bool = False) -> None:
        layer, graph_inputs = self._layer, GraphInputs()
        (args, kwargs), copies = as_inputs(self._arguments, strided_copy, graph_inputs)
        inputs = _Storages(copies)
        blocks = [Block(layer.index, layer.index + 1, mode.method, mode.keep)] if mode.method else []
        saved = SavedActivations(self._runner.device) if mode.offloading else None
        context = ChunkContext(self._runner, PassState(0, self._options), None, blocks, mode.deferring, saved)
        context.on_start = functools.partial(end_phase, "ready")  # a chunk replays once, and not once for each layer
        end_phase("ready")
        with saved.saving() if saved else contextlib.nullcontext():
            value = context.run([layer], *args, **kwargs)
        end_phase("forward")
        results = flatten(value).tensors
        outputs = _Storages(results)
        roots = [tensor for tensor in results if tensor.requires_grad]
        graph_outputs = GraphOutputs(roots, frees_gradients=True)
        forms = [(torch.empty_like(tensor.detach(), device="meta"), tensor.device) for tensor in roots]
        context.end_forward()
        del args, kwargs, copies, value, results, roots
        end_phase("kept")
        if saved is not None:
            module = layer.module or torch.nn.Module()
            state = (local(each).data for each in (*module.parameters(), *module.buffers()))
            shared = saved.discard() - {each.untyped_storage() for each in state if is_ordinary(each)}
            self._cached = max(self._cached, sum(each.nbytes() for each in shared))
            return end_phase("offloaded")
        self._sizes[mode] = {"input": inputs.all, "output": outputs.all}
        self._sizes[mode] |= {"saved_input": inputs.alive(), "saved_output": outputs.alive()}
        if mode.method is Method.FULL or (mode.method and is_timed):
            context.recompute_last_block()
            return end_phase("replay")
        graph_outputs.gradients += [_dummy_gradient(*form) for form in forms]
        end_phase("seeded")
        context.backward((layer,), graph_outputs.propagate)
        graph_inputs.gradients.clear()
        self._has_deferred_work |= bool(context.deferred)
        del graph_outputs
        end_phase("backward")
        context.compute_weight_gradients()
        return end_phase("weights")

    def _bytes(self, usage: Callable[[Mode, str], Usage], copied: int) -> LayerBytes:
        return LayerBytes(
            **self._sizes[PLAIN],
            saved=usage(PLAIN, "kept").end,
            forward_peak=usage(PLAIN, "forward").peak,
            backward_peak=usage(PLAIN, "backward").peak,
            deferring_peak=usage(DEFERRING, "backward").peak,
            deferred=usage(DEFERRING, "backward").end,
            weights_peak=usage(DEFERRING, "weights").peak,
            copied=copied,
        )


def _comparison(report: Callable[[bool], None], tensor: Tensor) -> Callable[[Tensor], None]:
    """Compare the elements, since a kernel that bypasses torch may rotate a tensor in place and keep its norm."""
    first, tolerance = tensor.detach().to("cpu", copy=True), 1e-6 if tensor.is_cpu else 1e-2

    def compare(second: Tensor) -> None:
        wide = (each.detach().to("cpu", torch.promote_types(first.dtype, torch.float32)) for each in (first, second))
        one, other = (each.nan_to_num(0, 0, 0) for each in wide)
        report(bool((one - other).norm() <= tolerance * one.norm()))

    return compare


class _NewMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _refusing_compiled_code() -> Iterator[None]:
    """Make a compiled function raise, as a tape cannot see its kernels. None was compiled for the new mode."""
    with contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it is slow
            stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            stack.enter_context(_NewMode())
        yield


def _usage(memory: MemoryMeter, modes: Sequence[Mode], mode: Mode, phase: str) -> Usage:
    """Return a phase's memory above the start of its run. A mode that was not run gets the plain mode's."""
    mode = mode if mode in modes else PLAIN
    base, found = memory.usage[f"{mode} start"].end, memory.usage[f"{mode} {phase}"]
    return Usage(max(found.peak - base, 0), max(found.end - base, 0))


def _times(rounds: _Rounds, unit: float, saved: dict[Mode, RecomputeCost]) -> tuple[LayerTimes, RecomputeCosts]:
    def seconds(mode: Mode, phase: str) -> float:
        return _typical([each.get(phase, each["forward"]) for each in rounds.get(mode) or rounds[PLAIN]]) / unit

    def timed(mode: Mode) -> tuple[Method, RecomputeCost]:
        cost = saved[mode]._replace(forward=max(seconds(mode, "forward"), forward), replay=seconds(mode, "replay"))
        return mode.method or Method.FULL, cost

    forward, backward = seconds(PLAIN, "forward"), seconds(PLAIN, "backward")
    inputs, weights = seconds(DEFERRING, "backward"), seconds(DEFERRING, "weights")
    # Noise must not make a split backward pass, or recomputation, look faster than the plain pass.
    scale = max(backward / (inputs + weights or 1.0), 1.0)
    times = LayerTimes(forward, backward, seconds(DEFERRING, "forward"), inputs * scale, weights * scale)
    return times, tuple(map(timed, saved))


def _dummy_gradient(like: Tensor, device: torch.device) -> Tensor:
    """Create a gradient for one run. Keeping it between runs would take memory that no plan needs."""
    return torch.full_like(like, max(like.numel(), 1) ** -0.5, device=device)


def _typical(seconds: Sequence[float]) -> float:
    """Return the lower quartile, since noise from page faults or other processes only ever slows a run."""
    return sorted(seconds)[len(seconds) // 4]


class _Storages:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        storages = {tensor.untyped_storage() for tensor in tensors if is_ordinary(tensor)}
        self._watched = [(weakref.ref(storage), storage.nbytes()) for storage in storages]
        self.all = sum(size for _, size in self._watched)

    def alive(self) -> int:
        return sum(size for reference, size in self._watched if reference() is not None)


def backward_call_seconds(device: torch.device, calibration: Calibration) -> float:
    """Return the fixed cost of a benchmark's backward pass, measured on an empty graph."""
    seconds = []
    for _ in range(Calibration.rounds[1]):
        with torch.enable_grad():
            graph_outputs = GraphOutputs(
                GraphInputs().attach([torch.ones(1, device=device)], [True]), frees_gradients=True
            )
        graph_outputs.gradients.append(torch.ones(1, device=device))
        watch = calibration.stopwatch()
        graph_outputs.propagate()
        watch.end_phase("backward")
        seconds.append(watch.seconds["backward"])
    return statistics.median(seconds)
