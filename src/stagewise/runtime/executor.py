"""Run any list of actions. Schedules differ only in their lists."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from stagewise.data.fetcher import MicroBatch
from stagewise.distributed.p2p import HEADER_BYTES, P2P
from stagewise.distributed.serialization import CannotSend
from stagewise.errors import PipelineError
from stagewise.model.chunk import StepOptions, title_of
from stagewise.model.stage import PipelineStage
from stagewise.plan.actions import RECEIVES, SENDS, Action, Kind, Message, Program, message_of, with_kind
from stagewise.plan.layout import Layout
from stagewise.runtime.boundary import GraphInputs, GraphOutputs, propagate
from stagewise.runtime.buffers import BufferHistory, BufferValues
from stagewise.runtime.context import ChunkContext
from stagewise.runtime.runner import PassState, Runner
from stagewise.runtime.side_effects import SideOutputs, WeightWrites
from stagewise.utils.averages import MeanAccumulator, reporting_to
from stagewise.utils.strides import faithful_copy, to_device
from stagewise.utils.torch_private import awaited, is_profiling, version
from stagewise.utils.tree import flatten

_EVALUATION_BACKLOG = 2  # no gradient comes back to say that a message was taken, so the sender waits instead


@dataclass
class Step:
    key: tuple[int | str, ...]  # of its random streams
    training: bool  # otherwise nothing is kept for a backward pass
    options: StepOptions
    metrics: dict[str, MeanAccumulator]
    batches: Sequence[MicroBatch]  # as this rank read them, if it reads
    has_own_labels: bool  # the labels are in `batches`, and do not travel
    # Given the last chunk's output and a way to compute the loss; returns what to back-propagate, and its gradient.
    conclude: Callable[[Any, Callable[[], Any]], tuple[Tensor, Tensor] | None]
    # Entered for a chunk's very last backward work.
    completing: Callable[[int], contextlib.AbstractContextManager[None]] | None = None
    # Entered for each backward pass, given the nodes at which it starts.
    around_backward: Callable[[list[Any]], contextlib.AbstractContextManager[None]] | None = None


@dataclass(slots=True)
class _MicroBatchState:
    """A micro-batch between its forward and the last of its backward work."""

    context: ChunkContext
    graph_inputs: GraphInputs = field(default_factory=GraphInputs)
    graph_outputs: GraphOutputs | None = None
    loss: tuple[Tensor, Tensor] | None = None
    buffers: BufferValues | None = None

    def roots(self) -> list[Any]:
        if self.graph_outputs is not None:
            return [edge.node for edge in self.graph_outputs.edges]
        return [self.loss[0].grad_fn] if self.loss else []


class _PreparedProgram(NamedTuple):
    """A program with all that can be worked out before it runs."""

    program: Program
    actions: list[tuple[Action, Message | None, int]]  # with its message and the stage at the other end, if it has one
    sources: Counter[int]
    deferring: set[tuple[int, int]]
    last_micro_batch: int
    overlapping: set[int]  # the chunks that run a forward pass, or one again, while a backward pass is due

    @classmethod
    def of(cls, program: Program, layout: Layout) -> "_PreparedProgram":
        actions: list[tuple[Action, Message | None, int]] = []
        for action in program:
            message = message_of(action) if action.kind in SENDS | RECEIVES else None
            peer = layout.stage_of[message.source if action.kind in RECEIVES else message.target] if message else -1
            actions.append((action, message, peer))
        sources = Counter(peer for action, _, peer in actions if action.kind in RECEIVES)
        last = max((action.micro_batch for action in program), default=0)
        in_flight, overlapping = Counter[int](), set()
        for kind, chunk, _, blocks in program:
            in_flight[chunk] += (kind is Kind.FORWARD) - (kind is Kind.BACKWARD)
            if blocks or in_flight[chunk] > 1:
                overlapping.add(chunk)
        return cls(program, actions, sources, with_kind(program, Kind.WEIGHTS), last, overlapping)


def _dense(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.to_dense() if gradient.is_sparse else awaited(gradient)


class Executor:
    def __init__(self, stage: PipelineStage, runner: Runner) -> None:
        layout, chunks, loss = stage.layout, stage.chunks, stage.loss
        self.p2p = P2P(stage.grid)
        self._grid, self._layout, self._chunks, self._loss, self._runner = stage.grid, layout, chunks, loss, runner
        self._state: PassState | None = None  # of the action that is running
        runner.check_layers(stage.module)
        self._last = layout.chunks - 1
        self._layers = {index: tuple(chunk.layers) for index, chunk in chunks.items()}
        if loss and self._last in chunks:
            self._layers[self._last] += (loss,)
        self._prepared = [_PreparedProgram.of((), layout)] * 2  # the last evaluation's and the last step's
        self._in_flight: dict[tuple[int, int], _MicroBatchState] = {}
        self._deferring: set[tuple[int, int]] = set()
        self._histories: dict[int, BufferHistory] = {}
        self._is_profiled = False
        self._weight_writes: list[WeightWrites] = []

    def run(self, program: Program, step: Step, bundle: int = 1) -> None:
        begin, p2p, is_training = self._grid.comm.begin, self.p2p, step.training
        if self._prepared[is_training].program is not program:
            self._prepared[is_training] = _PreparedProgram.of(program, self._layout)
        prepared = self._prepared[is_training]
        self._runner.start_step(is_training)
        self._deferring, self._is_profiled = prepared.deferring, is_profiling()
        if is_training:
            self._histories = {chunk: BufferHistory(layers) for chunk, layers in self._layers.items()}
        p2p.expect(prepared.sources, bundle)
        try:
            for action, message, peer in prepared.actions:
                begin(action)
                if message is None:
                    p2p.catch_up()
                    if step.completing and action.micro_batch == prepared.last_micro_batch:
                        self._complete(action, step, step.completing)
                    else:
                        self._compute(action, step)
                elif action.kind in RECEIVES:
                    p2p.receive(message, peer)
                else:
                    p2p.send(message, peer, None if is_training else _EVALUATION_BACKLOG)
            p2p.finish()
            for writes in self._weight_writes:
                self._runner.expect(writes.unchanged(), writes.problem)
            self._runner.end_step()
        finally:
            self._in_flight.clear()
            self._histories, self._weight_writes = {}, []

    def _complete(self, action: Action, step: Step, completing: Callable[[int], Any]) -> None:
        final = Kind.WEIGHTS if (action.chunk, action.micro_batch) in self._deferring else Kind.BACKWARD
        with completing(action.chunk) if action.kind is final else contextlib.nullcontext():
            self._compute(action, step)

    def _compute(self, action: Action, step: Step) -> None:
        micro_batch = self._in_flight.get((action.chunk, action.micro_batch))
        self._state = micro_batch.context.state if micro_batch else None
        if self._state is not None:
            self._state.layers = ()
        try:
            if self._is_profiled:
                with torch.profiler.record_function(f"stagewise: {action}"):
                    self._HANDLERS[action.kind](self, action, step)
            else:
                self._HANDLERS[action.kind](self, action, step)
        except Exception as error:
            comm = self._grid.comm
            where = title_of((self._state and self._state.layers) or self._chunks[action.chunk].layers)
            what = str(error) if isinstance(error, PipelineError) else f"{type(error).__name__}: {error}"
            raise PipelineError(
                f"{comm.names[comm.rank]}: {where} failed in the {action.kind} pass of micro-batch "
                f"{action.micro_batch}: {what}"
            ) from error

    def _forward_and_check(self, action: Action, step: Step) -> None:
        """Run a forward pass. In a checking step, also look for side effects of the first micro-batch."""
        runner, chunk, layers = self._runner, action.chunk, []
        if runner.is_checking and self._histories and action.micro_batch == 0:
            layers = [layer for layer in self._layers[chunk] if not runner.properties((layer,)).is_builtin]
        side_outputs = SideOutputs(layers, runner.loss_fn) if layers and chunk != self._last else None
        with reporting_to(step.metrics):
            self._forward(action, step)
        if side_outputs is not None and (problem := side_outputs.problem()):
            runner.warn_once(problem)
        if layers and chunk in self._prepared[True].overlapping:
            self._weight_writes.append(WeightWrites(layers, runner.device))

    def _forward(self, action: Action, step: Step) -> None:
        _, chunk, index, blocks = action
        graph_inputs = GraphInputs()
        aliased: list[tuple[Tensor, int]] = []
        if chunk == 0:
            inputs, labels = step.batches[index].inputs, step.batches[index].labels
            moved = [tensor.detach() if tensor.requires_grad else tensor for tensor in inputs.tensors]
            if self._runner.device.type != "cpu":
                moved = [to_device(tensor, self._runner.device) for tensor in moved]
            value = inputs.build(graph_inputs.admit(moved, [tensor.requires_grad for tensor in inputs.tensors]))
            del moved
        else:
            flat, metadata = self.p2p.take(Message(chunk - 1, index, False))
            value, labels = flat.build(graph_inputs.admit(flat.tensors, metadata.requires_grad))
            aliased = [(flat.tensors[at], version(flat.tensors[at])) for at in metadata.aliased]
            del flat
        if step.has_own_labels:
            labels = step.batches[index].labels if chunk == self._last else None

        place = index * self._grid.data_parallel_size + self._grid.data_parallel_id
        self._state = state = PassState(self._runner.rng.number(*step.key, place), step.options)
        context = ChunkContext(self._runner, state, labels, blocks, (chunk, index) in self._deferring)
        micro_batch, history = _MicroBatchState(context, graph_inputs), self._histories.get(chunk)
        if history:
            history.before_forward()
        value = self._chunks[chunk](value, context)
        if aliased and any(version(tensor) != before for tensor, before in aliased):
            state.layers = ()
            raise PipelineError(
                "it writes into a tensor that shared its memory with another before the cut, and the other no longer "
                "sees the write. Write out of place, or cut the model elsewhere"
            )
        if chunk == self._last:
            loss = self._loss
            micro_batch.loss = step.conclude(
                value, lambda: context.run([loss], value, context.labels) if loss else value
            )
        else:
            micro_batch.graph_outputs = self._send_output(Message(chunk, index, False), value, labels)
        context.end_forward()
        if history:
            micro_batch.buffers = history.after_forward()
            self._in_flight[chunk, index] = micro_batch

    def _send_output(self, message: Message, value: Any, labels: Any) -> GraphOutputs:
        flat = flatten((value, labels), to_send=True)
        try:
            self.p2p.put(message, flat)
        except CannotSend as error:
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
        return GraphOutputs(outputs, lets_go=sum(tensor.nbytes for tensor in outputs) > HEADER_BYTES)

    def _backward(self, action: Action, step: Step) -> None:
        _, chunk, index, _ = action
        micro_batch = self._in_flight.pop((chunk, index))
        start: Callable[[], None]
        if micro_batch.graph_outputs is not None:
            micro_batch.graph_outputs.gradients += self._take_gradients(Message(chunk, index, True))
            start = micro_batch.graph_outputs.propagate
        else:
            loss = micro_batch.loss or ()
            start = functools.partial(propagate, loss[:1], loss[1:])
        around = step.around_backward(micro_batch.roots()) if step.around_backward else contextlib.nullcontext()
        with around, self._histories[chunk].as_of(micro_batch.buffers):
            micro_batch.context.go_backward(self._layers[chunk], start)
        if micro_batch.context.deferred is not None:
            self._in_flight[chunk, index] = _MicroBatchState(micro_batch.context, buffers=micro_batch.buffers)
        if chunk > 0:
            dense = map(_dense, micro_batch.graph_inputs.gradients)
            self.p2p.put(Message(chunk - 1, index, True), flatten(tuple(dense)))

    def _take_gradients(self, message: Message) -> Sequence[Tensor | None]:
        """A message is one allocation, so the last of several gradients to be used would keep all the others."""
        flat = self.p2p.take(message)[0]
        return flat.build(list(map(faithful_copy, flat.tensors)) if flat.tensors[1:] else flat.tensors)

    def _recompute(self, action: Action, _step: Step) -> None:
        self._in_flight[action.chunk, action.micro_batch].run.recompute_last_block()

    def _weights(self, action: Action, _step: Step) -> None:
        micro_batch = self._in_flight.pop((action.chunk, action.micro_batch))
        with self._histories[action.chunk].as_of(micro_batch.buffers):
            micro_batch.context.compute_weight_gradients()

    # Plain functions, because bound methods stored on the instance would form a reference cycle.
    _HANDLERS: ClassVar[dict[Kind, Callable[["Executor", Action, Step], None]]] = {
        Kind.FORWARD: _forward_and_check,
        Kind.RECOMPUTE: _recompute,
        Kind.BACKWARD: _backward,
        Kind.WEIGHTS: _weights,
    }
