"""Run any list of actions. Schedules differ only in their lists."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.averages import Tally, reporting_to
from stagewise.cluster.grid import PipelineParallelGrid
from stagewise.data.feed import MicroBatch
from stagewise.errors import PipelineError
from stagewise.model.chunk import Chunk, Layer, title_of
from stagewise.plan.actions import RECEIVES, Action, Kind, Message, Program, message_of, with_kind
from stagewise.plan.layout import Layout
from stagewise.runtime.boundary import Inlet, Outlet, propagate
from stagewise.runtime.buffers import BufferHistory, BufferValues
from stagewise.runtime.passes import Pass
from stagewise.runtime.runner import Runner
from stagewise.runtime.side_effects import SideOutputs, WeightWrites
from stagewise.runtime.wire import HEADER_BYTES, Wire
from stagewise.torch_private import awaited, is_profiling, version
from stagewise.values.parcel import CannotCross
from stagewise.values.strides import faithful_copy, to_device
from stagewise.values.tree import flatten

_EVALUATION_BACKLOG = 2  # no gradient comes back to say that a message was taken, so the sender waits instead


@dataclass
class Step:
    key: tuple[int | str, ...]  # of its random streams
    metrics: dict[str, Tally]
    batches: Sequence[MicroBatch]  # as this rank read them, if it reads
    has_own_labels: bool  # the labels are in `batches`, and do not travel
    # Given the last chunk's output and a way to compute the loss; returns what to back-propagate, and its gradient.
    conclude: Callable[[Any, Callable[[], Any]], tuple[Tensor, Tensor] | None]
    # Entered for a chunk's very last backward work.
    completing: Callable[[int], contextlib.AbstractContextManager[None]] | None = None
    # Entered for each backward pass, given the nodes at which it starts.
    around_backward: Callable[[list[Any]], contextlib.AbstractContextManager[None]] | None = None


@dataclass(slots=True)
class _Flight:
    """A micro-batch between its forward and the last of its backward work."""

    run: Pass
    inlet: Inlet = field(default_factory=Inlet)
    outlet: Outlet | None = None
    loss: tuple[Tensor, Tensor] | None = None
    buffers: BufferValues | None = None

    def roots(self) -> list[Any]:
        if self.outlet is not None:
            return [edge.node for edge in self.outlet.edges]
        return [self.loss[0].grad_fn] if self.loss else []


class _Script(NamedTuple):
    """A program with all that can be worked out before it runs."""

    program: Program
    lines: list[tuple[Action, Message | None, int]]  # with its message and the stage at the other end, if it has one
    sources: Counter[int]
    deferring: set[tuple[int, int]]
    last_micro_batch: int
    overlapping: set[int]  # the chunks that run a forward pass, or one again, while a backward pass is due

    @classmethod
    def of(cls, program: Program, layout: Layout) -> "_Script":
        lines: list[tuple[Action, Message | None, int]] = []
        for action in program:
            if action.kind in _COMPUTATIONS:
                lines.append((action, None, -1))
            else:
                message = message_of(action)
                lines.append(
                    (action, message, layout.stage_of[message.source if action.kind in RECEIVES else message.target])
                )
        sources = Counter(peer for action, _, peer in lines if action.kind in RECEIVES)
        last = max((action.micro_batch for action in program), default=0)
        in_flight, overlapping = Counter[int](), set()
        for kind, chunk, _, blocks in program:
            in_flight[chunk] += (kind is Kind.FORWARD) - (kind is Kind.BACKWARD)
            if blocks or in_flight[chunk] > 1:
                overlapping.add(chunk)
        return cls(program, lines, sources, with_kind(program, Kind.WEIGHTS), last, overlapping)


class Executor:
    def __init__(
        self,
        grid: PipelineParallelGrid,
        layout: Layout,
        chunks: Mapping[int, Chunk],
        loss: Layer | None,
        runner: Runner,
    ) -> None:
        self.wire = Wire(grid)
        self._grid, self._layout, self._chunks, self._loss, self._runner = grid, layout, chunks, loss, runner
        self._last = layout.chunks - 1
        self._layers = {
            index: (*chunk.layers, *([loss] if loss and index == self._last else [])) for index, chunk in chunks.items()
        }
        self._scripts = [_Script.of((), layout)] * 2  # the last evaluation's and the last step's
        self._flights: dict[tuple[int, int], _Flight] = {}
        self._deferring: set[tuple[int, int]] = set()
        self._histories: dict[int, BufferHistory] = {}
        self._is_profiled = False
        self._weight_writes: list[WeightWrites] = []

    def run(self, program: Program, step: Step, bundle: int = 1) -> None:
        """Without gradient mode this is an evaluation, and nothing is kept for a backward pass."""
        begin, wire, is_training = self._grid.cluster.begin, self.wire, torch.is_grad_enabled()
        if self._scripts[is_training].program is not program:
            self._scripts[is_training] = _Script.of(program, self._layout)
        script = self._scripts[is_training]
        self._runner.start_step()
        self._deferring, self._is_profiled = script.deferring, is_profiling()
        if is_training:
            self._histories = {chunk: BufferHistory(layers) for chunk, layers in self._layers.items()}
        wire.expect(script.sources, bundle)
        try:
            for action, message, peer in script.lines:
                begin(action)
                if message is None:
                    wire.catch_up()
                    if step.completing and action.micro_batch == script.last_micro_batch:
                        self._complete(action, step, step.completing)
                    else:
                        self._compute(action, step)
                elif action.kind in RECEIVES:
                    wire.receive(message, peer)
                else:
                    wire.send(message, peer, None if is_training else _EVALUATION_BACKLOG)
            wire.finish()
            for writes in self._weight_writes:
                self._runner.expect(writes.unchanged(), writes.problem)
            self._runner.end_step()
        finally:
            self._flights.clear()
            self._histories, self._weight_writes = {}, []

    def _complete(self, action: Action, step: Step, completing: Callable[[int], Any]) -> None:
        final = Kind.WEIGHTS if (action.chunk, action.micro_batch) in self._deferring else Kind.BACKWARD
        with completing(action.chunk) if action.kind is final else contextlib.nullcontext():
            self._compute(action, step)

    def _compute(self, action: Action, step: Step) -> None:
        runner = self._runner
        runner.layers, runner.in_forward = (), False
        try:
            if self._is_profiled:
                with torch.profiler.record_function(f"stagewise: {action}"):
                    _COMPUTATIONS[action.kind](self, action, step)
            else:
                _COMPUTATIONS[action.kind](self, action, step)
        except Exception as error:
            cluster = self._grid.cluster
            where = title_of(runner.layers or self._chunks[action.chunk].layers)
            what = str(error) if isinstance(error, PipelineError) else f"{type(error).__name__}: {error}"
            raise PipelineError(
                f"{cluster.names[cluster.rank]}: {where} failed in the {action.kind} pass of micro-batch "
                f"{action.micro_batch}: {what}"
            ) from error

    def _forward_and_report(self, action: Action, step: Step) -> None:
        self._runner.in_forward = True
        with reporting_to(step.metrics):
            if self._runner.is_checking and self._histories and action.micro_batch == 0:
                self._forward_and_check(action, step)
            else:
                self._forward(action, step)

    def _forward_and_check(self, action: Action, step: Step) -> None:
        runner, chunk = self._runner, action.chunk
        layers = [layer for layer in self._layers[chunk] if not runner.traits((layer,)).is_torchs]
        side_outputs = SideOutputs(layers, runner.loss_fn) if layers and chunk != self._last else None
        self._forward(action, step)
        if side_outputs is not None and (problem := side_outputs.problem()):
            runner.warn_once(problem)
        if layers and chunk in self._scripts[True].overlapping:
            self._weight_writes.append(WeightWrites(layers, runner.device))

    def _forward(self, action: Action, step: Step) -> None:
        _, chunk, number, blocks = action
        inlet = Inlet()
        aliased: list[tuple[Tensor, int]] = []
        if chunk == 0:
            inputs, labels = step.batches[number].inputs, step.batches[number].labels
            moved = [tensor.detach() if tensor.requires_grad else tensor for tensor in inputs.tensors]
            if self._runner.device.type != "cpu":
                moved = [to_device(tensor, self._runner.device) for tensor in moved]
            value = inputs.build(inlet.admit(moved, [tensor.requires_grad for tensor in inputs.tensors]))
            del moved
        else:
            flat, manifest = self.wire.take(Message(chunk - 1, number, False))
            value, labels = flat.build(inlet.admit(flat.tensors, manifest.requires_grad))
            aliased = [(flat.tensors[index], version(flat.tensors[index])) for index in manifest.aliased]
            del flat
        if step.has_own_labels:
            labels = step.batches[number].labels if chunk == self._last else None

        place = number * self._grid.data_parallel_size + self._grid.data_parallel_id
        flight = _Flight(
            Pass(
                self._runner,
                self._runner.streams.number(*step.key, place),
                labels,
                blocks,
                (chunk, number) in self._deferring,
            ),
            inlet,
        )
        history = self._histories.get(chunk)
        if history:
            history.before_forward()
        value = self._chunks[chunk](value, flight.run)
        if aliased and any(version(tensor) != before for tensor, before in aliased):
            self._runner.layers = ()
            raise PipelineError(
                "it writes into a tensor that shared its memory with another before the cut, and the other no longer "
                "sees the write. Write out of place, or cut the model elsewhere"
            )
        if chunk == self._last:
            loss = self._loss
            flight.loss = step.conclude(
                value, lambda: flight.run.run([loss], value, flight.run.labels) if loss else value
            )
        else:
            flight.outlet = self._hand_on(Message(chunk, number, False), value, labels)
        flight.run.end_forward()
        if history:
            flight.buffers = history.after_forward()
            self._flights[chunk, number] = flight

    def _hand_on(self, message: Message, value: Any, labels: Any) -> Outlet:
        flat = flatten((value, labels), to_send=True)
        try:
            self.wire.put(message, flat)
        except CannotCross as error:
            if error.path.startswith("[1]"):
                raise PipelineError(
                    f"labels{error.path[3:]} is {error.what}, which cannot cross to the next stage. Use tensors and "
                    'plain values, or set "labels": "last_stage" in the config\'s "pipeline" section'
                ) from None
            raise PipelineError(
                f"its output{error.path[3:]} is {error.what}, which cannot cross to the next stage. Return dense "
                "tensors and plain values, or cut the model elsewhere"
            ) from None
        outputs = [tensor for tensor in flat.tensors if tensor.requires_grad]
        return Outlet(outputs, lets_go=sum(tensor.nbytes for tensor in outputs) > HEADER_BYTES)

    def _backward(self, action: Action, step: Step) -> None:
        _, chunk, number, _ = action
        flight = self._flights.pop((chunk, number))
        start: Callable[[], None]
        if flight.outlet is not None:
            flight.outlet.gradients += self._take_gradients(Message(chunk, number, True))
            start = flight.outlet.propagate
        else:
            loss = flight.loss or ()
            start = functools.partial(propagate, loss[:1], loss[1:])
        around = step.around_backward(flight.roots()) if step.around_backward else contextlib.nullcontext()
        with around, self._histories[chunk].as_of(flight.buffers):
            flight.run.go_backward(self._layers[chunk], start)
        if flight.run.deferred is not None:
            self._flights[chunk, number] = _Flight(flight.run, buffers=flight.buffers)
        if chunk > 0:
            dense = (
                None if gradient is None else gradient.to_dense() if gradient.is_sparse else awaited(gradient)
                for gradient in flight.inlet.gradients
            )
            self.wire.put(Message(chunk - 1, number, True), flatten(tuple(dense)))

    def _take_gradients(self, message: Message) -> Sequence[Tensor | None]:
        """A message is one allocation, so the last of several gradients to be used would keep all the others."""
        flat = self.wire.take(message)[0]
        return flat.build(list(map(faithful_copy, flat.tensors)) if flat.tensors[1:] else flat.tensors)

    def _recompute(self, action: Action, _step: Step) -> None:
        self._flights[action.chunk, action.micro_batch].run.recompute_last_block()

    def _weights(self, action: Action, _step: Step) -> None:
        flight = self._flights.pop((action.chunk, action.micro_batch))
        with self._histories[action.chunk].as_of(flight.buffers):
            flight.run.compute_weight_gradients()


_COMPUTATIONS = {
    Kind.FORWARD: Executor._forward_and_report,
    Kind.RECOMPUTE: Executor._recompute,
    Kind.BACKWARD: Executor._backward,
    Kind.WEIGHTS: Executor._weights,
}
