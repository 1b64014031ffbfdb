"""Execute a list of actions. Every schedule uses this executor and differs only in its list."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from stagewise.data.fetcher import MicroBatch
from stagewise.distributed.p2p import HEADER_BYTES, P2P
from stagewise.distributed.serialization import CannotSend
from stagewise.errors import PipelineError
from stagewise.model.chunk import Segment, StepOptions, title_of
from stagewise.model.stage import PipelineStage
from stagewise.plan.actions import RECEIVES, SENDS, TRANSFERS, Action, Kind, Message, Program, message_of, with_kind
from stagewise.plan.costs import BACKLOG
from stagewise.plan.layout import Layout
from stagewise.runtime.boundary import GraphInputs, GraphOutputs, propagate
from stagewise.runtime.buffers import BufferHistory, BufferValues, BufferWatch
from stagewise.runtime.context import ChunkContext
from stagewise.runtime.offloading.activations import SavedActivations
from stagewise.runtime.offloading.offloader import Offloader
from stagewise.runtime.runner import PassState, Runner
from stagewise.runtime.side_effects import SideOutputs, WeightWrites
from stagewise.utils.averages import MeanAccumulator, reporting_to
from stagewise.utils.strides import strided_copy, to_device
from stagewise.utils.torch_private import awaited, is_profiling, version
from stagewise.utils.tree import flatten


@dataclass
class Step:
    """The inputs and callbacks of one training or evaluation step."""

    key: tuple[int | str, ...]  # identifies the step's RNG streams
    training: bool  # if false, nothing is saved for a backward pass
    options: StepOptions
    metrics: dict[str, MeanAccumulator]
    batches: Sequence[MicroBatch]  # the micro-batches that this rank loaded, if any
    has_own_labels: bool  # the labels are in `batches` and are not sent between stages
    # Takes the last chunk's output and a function that computes the loss. Returns the tensor to backpropagate from and
    # its gradient.
    conclude: Callable[[Any, Callable[[], Any]], tuple[Tensor, Tensor] | None]
    # Entered around a chunk's last backward action in the step.
    completing: Callable[[int], contextlib.AbstractContextManager[None]] | None = None
    # Entered around each backward pass, with the autograd nodes at which it starts.
    around_backward: Callable[[list[Any]], contextlib.AbstractContextManager[None]] | None = None


@dataclass(slots=True)
class _MicroBatchState:
    """The state of a micro-batch from its forward pass until its last backward action."""

    context: ChunkContext
    graph_inputs: GraphInputs = field(default_factory=GraphInputs)
    graph_outputs: GraphOutputs | None = None
    loss: tuple[GradientEdge, Tensor] | None = None  # not the loss itself, which may be a view of a large buffer
    buffers: BufferValues | None = None

    def roots(self) -> list[Any]:
        if self.graph_outputs is not None:
            return [edge.node for edge in self.graph_outputs.edges]
        return [self.loss[0].node] if self.loss else []


class _PreparedProgram(NamedTuple):
    """A program together with everything that can be computed before it runs."""

    program: Program
    actions: list[tuple[Action, Message | None, int]]  # each action with its message and peer stage, if any
    sources: Counter[int]
    deferring: set[tuple[int, int]]
    final: set[tuple[Any, ...]]  # the kind, chunk and micro-batch of each chunk's last backward action
    overlapping: set[int]  # chunks that run or recompute a forward pass while a backward pass is pending
    offloading: set[tuple[int, int]]  # the passes whose activations are offloaded
    has_transfers: bool

    @classmethod
    def of(cls, program: Program, layout: Layout) -> "_PreparedProgram":
        actions: list[tuple[Action, Message | None, int]] = []
        for action in program:
            message = message_of(action) if action.kind in SENDS | RECEIVES else None
            peer = layout.stage_of[message.source if action.kind in RECEIVES else message.target] if message else -1
            actions.append((action, message, peer))
        sources = Counter(peer for action, _, peer in actions if action.kind in RECEIVES)
        last = max((action.micro_batch for action in program), default=0)
        deferring, chunks = with_kind(program, Kind.WEIGHTS), range(layout.chunks)
        final = {(Kind.WEIGHTS if (chunk, last) in deferring else Kind.BACKWARD, chunk, last) for chunk in chunks}
        in_flight, overlapping = Counter[int](), set()
        for kind, chunk, _, blocks in program:
            in_flight[chunk] += (kind is Kind.FORWARD) - (kind is Kind.BACKWARD)
            if blocks or in_flight[chunk] > 1:
                overlapping.add(chunk)
        offloading = with_kind(program, Kind.OFFLOAD_ACTIVATIONS)
        has_transfers = any(action.kind in TRANSFERS for action in program)
        return cls(program, actions, sources, deferring, final, overlapping, offloading, has_transfers)


def _dense(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.to_dense() if gradient.is_sparse else awaited(gradient)


class Executor:
    """Runs the actions of one pipeline stage."""

    def __init__(self, stage: PipelineStage, runner: Runner) -> None:
        layout, chunks, loss = stage.layout, stage.chunks, stage.loss
        self.p2p = P2P(stage.grid)
        self._grid, self._layout, self._chunks, self._loss, self._runner = stage.grid, layout, chunks, loss, runner
        self._state: PassState | None = None  # the state of the running action
        runner.check_layers(stage.module)
        self._last = layout.chunks - 1
        self._layers = {index: tuple(chunk.layers) for index, chunk in chunks.items()}
        if loss and self._last in chunks:
            self._layers[self._last] += (loss,)
        self._prepared = [_PreparedProgram.of((), layout)] * 2  # the latest evaluation and training programs
        self._in_flight: dict[tuple[int, int], _MicroBatchState] = {}
        self._histories: dict[int, BufferHistory] = {}
        self._is_profiled = False
        self._stage = stage
        self._generators: list[Any] | None = None
        self._weight_writes: dict[int, WeightWrites] = {}

    @functools.cached_property
    def _offloader(self) -> Offloader:
        return Offloader(self._stage, self._layers)

    def watch_buffers(self) -> BufferWatch:
        """Snapshot the buffers before a training step. Generators are searched for after each checking step."""
        watch = BufferWatch(self._stage, None if self._runner.is_checking else self._generators)
        self._generators = watch.generators
        return watch

    def run(self, program: Program, step: Step, bundle: int = 1, backlog: int | None = BACKLOG) -> None:
        """Run `program` for one step. `backlog` limits the messages that no reply has acknowledged yet."""
        is_training = step.training
        if self._prepared[is_training].program is not program:
            self._prepared[is_training] = _PreparedProgram.of(program, self._layout)
        prepared = self._prepared[is_training]
        self._runner.start_step(is_training)
        self._is_profiled = is_profiling()
        if is_training:
            self._histories = {chunk: BufferHistory(layers) for chunk, layers in self._layers.items()}
        self.p2p.expect(prepared.sources, bundle)
        try:
            with self._offloader.running() if prepared.has_transfers else contextlib.nullcontext():
                self._run_actions(prepared, step, backlog)
                self.p2p.finish()
            for chunk in list(self._weight_writes):
                self._check_weights(chunk)
            self._runner.end_step()
        finally:
            self._in_flight.clear()
            self._histories, self._weight_writes = {}, {}

    def _run_actions(self, prepared: _PreparedProgram, step: Step, backlog: int | None) -> None:
        begin, p2p = self._grid.comm.begin, self.p2p
        for action, message, peer in prepared.actions:
            begin(action)
            if message is None:
                p2p.post_receives()
                if prepared.has_transfers:
                    if action.kind in TRANSFERS:
                        self._transfer(action)
                        continue
                    self._offloader.make_ready(action)
                if step.completing and action[:3] in prepared.final:
                    with step.completing(action.chunk):
                        self._compute(action, step)
                else:
                    self._compute(action, step)
            elif action.kind in RECEIVES:
                p2p.receive(message, peer)
            else:
                p2p.send(message, peer, backlog)

    def _transfer(self, action: Action) -> None:
        if action.kind is Kind.FREE_WEIGHTS:
            self._check_weights(action.chunk)
        self._offloader.transfer(action)

    def _check_weights(self, chunk: int) -> None:
        if (writes := self._weight_writes.pop(chunk, None)) is not None:
            self._runner.expect(writes.unchanged(), writes.problem)

    def _compute(self, action: Action, step: Step) -> None:
        pending = self._in_flight.get((action.chunk, action.micro_batch))
        self._state = pending.context.state if pending else None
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
        may_lose = layers and chunk != self._last and not isinstance(layers[0], Segment)
        side_outputs = SideOutputs(layers, runner.loss_fn) if may_lose else None
        with reporting_to(step.metrics):
            if action[1:3] in self._prepared[step.training].offloading:
                with (saved := self._offloader.collect(action)).saving():
                    self._forward(action, step, saved)
            else:
                self._forward(action, step)
        if side_outputs is not None and (problem := side_outputs.problem()):
            runner.warn_once(problem)
        if layers and chunk in self._prepared[True].overlapping:
            self._weight_writes[chunk] = WeightWrites(layers, runner.device)

    def _forward(self, action: Action, step: Step, saved: SavedActivations | None = None) -> None:
        _, chunk, index, blocks = action
        graph_inputs, deferring = GraphInputs(), self._prepared[step.training].deferring
        aliased: list[tuple[Tensor, int]] = []
        if chunk == 0:
            inputs, labels = step.batches[index].inputs, step.batches[index].labels
            moved = [tensor.detach() if tensor.requires_grad else tensor for tensor in inputs.tensors]
            if self._runner.device.type != "cpu":
                moved = [to_device(tensor, self._runner.device) for tensor in moved]
            value = inputs.build(graph_inputs.attach(moved, [tensor.requires_grad for tensor in inputs.tensors]))
            del moved
        else:
            flat, metadata = self.p2p.take(Message(chunk - 1, index, False))
            value, labels = flat.build(graph_inputs.attach(flat.tensors, metadata.requires_grad))
            aliased = [(flat.tensors[at], version(flat.tensors[at])) for at in metadata.aliased]
            del flat
        if step.has_own_labels:
            labels = step.batches[index].labels if chunk == self._last else None

        position = index * self._grid.data_parallel_size + self._grid.data_parallel_id
        self._state = state = PassState(self._runner.rng.number(*step.key, position), step.options)
        context = ChunkContext(self._runner, state, labels, blocks, (chunk, index) in deferring, saved)
        pending, history = _MicroBatchState(context, graph_inputs), self._histories.get(chunk)
        if history:
            history.before_forward()
        value = self._chunks[chunk](value, context)
        if aliased and any(version(tensor) != before for tensor, before in aliased):
            state.layers = ()
            raise PipelineError(
                "it modifies in place a tensor that shared its memory with another on the previous stage, and the "
                "other tensor no longer sees the change. Use an out-of-place operation, or split the model elsewhere"
            )
        if chunk == self._last:
            loss = self._loss
            root = step.conclude(value, lambda: context.run([loss], value, context.labels) if loss else value)
            pending.loss = root and (get_gradient_edge(root[0]), root[1])
        else:
            pending.graph_outputs = self._send_output(Message(chunk, index, False), value, labels)
        context.end_forward()
        if history:
            pending.buffers = history.after_forward()
            self._in_flight[chunk, index] = pending

    def _send_output(self, message: Message, value: Any, labels: Any) -> GraphOutputs:
        flat = flatten((value, labels), to_send=True)
        try:
            self.p2p.put(message, flat)
        except CannotSend as error:
            name, fix = "its output", "Return dense tensors and plain values, or split the model elsewhere"
            if error.path.startswith("[1]"):
                name, fix = "labels", 'Use tensors and plain values, or set "pipeline": {"labels": "last_stage"}'
            problem = f"{name}{error.path[3:]} is {error.what}, which cannot be sent to the next stage"
            raise PipelineError(f"{problem}. {fix}") from None
        outputs = [tensor for tensor in flat.tensors if tensor.requires_grad]
        return GraphOutputs(outputs, frees_gradients=sum(tensor.nbytes for tensor in outputs) > HEADER_BYTES)

    def _backward(self, action: Action, step: Step) -> None:
        _, chunk, index, _ = action
        pending = self._in_flight.pop((chunk, index))
        start: Callable[[], None]
        if pending.graph_outputs is not None:
            pending.graph_outputs.gradients += self._take_gradients(Message(chunk, index, True))
            start = pending.graph_outputs.propagate
        else:
            loss = pending.loss or ()
            start = functools.partial(propagate, loss[:1], loss[1:])
        around = step.around_backward(pending.roots()) if step.around_backward else contextlib.nullcontext()
        with around, self._histories[chunk].as_of(pending.buffers):
            pending.context.backward(self._layers[chunk], start)
        if pending.context.deferred is not None:
            self._in_flight[chunk, index] = _MicroBatchState(pending.context, buffers=pending.buffers)
        if chunk > 0:
            dense = map(_dense, pending.graph_inputs.gradients)
            self.p2p.put(Message(chunk - 1, index, True), flatten(tuple(dense)))

    def _take_gradients(self, message: Message) -> Sequence[Tensor | None]:
        """Receive gradients, and copy them if there are several.

        A message is one allocation, so the last gradient in use would otherwise keep all the others alive.
        """
        flat = self.p2p.take(message)[0]
        return flat.build(list(map(strided_copy, flat.tensors)) if flat.tensors[1:] else flat.tensors)

    def _recompute(self, action: Action, _step: Step) -> None:
        self._in_flight[action.chunk, action.micro_batch].context.recompute_last_block()

    def _weights(self, action: Action, _step: Step) -> None:
        pending = self._in_flight.pop((action.chunk, action.micro_batch))
        with self._histories[action.chunk].as_of(pending.buffers):
            pending.context.compute_weight_gradients()

    # Plain functions, because bound methods stored on the instance would form a reference cycle.
    _HANDLERS: ClassVar[dict[Kind, Callable[["Executor", Action, Step], None]]] = {
        Kind.FORWARD: _forward_and_check,
        Kind.RECOMPUTE: _recompute,
        Kind.BACKWARD: _backward,
        Kind.WEIGHTS: _weights,
    }
