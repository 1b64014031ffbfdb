"""Analyze a model on its example, on all ranks together, and return the `Program` that they agree on."""

import contextlib
import dataclasses
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise.distributed.context import DistributedContext
from stagewise.errors import ConfigError, OutOfMemory
from stagewise.model.casting import is_quantized
from stagewise.model.chunk import DEFAULT_OPTIONS, BlockCall, Layer
from stagewise.splitting.replay.blocks import Named, Switch, find_blocks, inner_blocks, named_blocks, release, size_of
from stagewise.splitting.replay.forward import ForwardPass
from stagewise.splitting.replay.program import Around, BlockInfo, Program
from stagewise.splitting.replay.reach import reach_of, tables_of
from stagewise.splitting.replay.recompute import invoke
from stagewise.splitting.replay.state import PythonState, Snapshot, save_values
from stagewise.splitting.replay.structure import Structure, build_structure, repeated_blocks
from stagewise.splitting.replay.survey import ComputeLoss, Findings, Survey, saving_into
from stagewise.splitting.replay.weights import Weights
from stagewise.splitting.stored import StoredWeights
from stagewise.utils import torch_private
from stagewise.utils.averages import reporting_to
from stagewise.utils.rng import RNG
from stagewise.utils.text import format_bytes, listed
from stagewise.utils.tree import map_tensors

_SMALL_SHARE = 0.25  # of the parameters. Repeated blocks below it are tied between layers, in place of more rounds.
_RANDOM_RUNS = 8  # of an example whose path depends on a random number, as in self-conditioning
_NOTABLE_BYTES = 1 << 26


class Request(NamedTuple):
    model: nn.Module
    compute_loss: ComputeLoss
    example: Any
    blocks: Any  # as the user gave them, or None
    stored: StoredWeights | None
    without_caches: Around | None  # stops the model from filling key-value caches


class Analysis:
    def __init__(self, request: Request, comm: DistributedContext, rng: RNG) -> None:
        self._request, self._model, self._comm, self._rng = request, request.model, comm, rng
        self._switch, self._around = Switch(), list[Around]()
        self._trial_around: list[Around] = []
        self._blocks: Named = {}

    def run(self, find_sharded: Callable[[nn.Module], Collection[nn.Module]]) -> Program:
        """If this fails, the model is left as it was."""
        comm, request = self._comm, self._request
        with comm.propagate_errors("split"):
            self._weights = weights = Weights(self._model, request.stored, comm.device)
            blocks = find_blocks(self._model) if request.blocks is None else named_blocks(self._model, request.blocks)
            _check_not_compiled(self._model, blocks)
        shapes = [(weights.name(number), list(weights[number].shape)) for number in range(len(weights))]
        comm.require_agreement({"the model's tensors": _digest(shapes), "the blocks": _digest(list(blocks))})
        if request.stored is not None:
            request.stored.on_progress = comm.begin  # so that a long download is not reported as a stall
        try:
            with self._rng.fork_rng(), reporting_to(None):
                weights.set_aside()
                # Only the stage that has a quantized layer's scales can run its code, so it is one call too.
                quantized = [part for part in self._model.modules() if any(map(is_quantized, part.parameters(False)))]
                return self._analyze(blocks, [*find_sharded(self._model), *quantized])
        except BaseException:
            weights.put_back()
            self._intercept({})
            raise

    def _analyze(self, blocks: Named, sharded: Collection[nn.Module]) -> Program:
        comm, request, weights = self._comm, self._request, self._weights
        runs, state = self._survey(blocks)
        if request.without_caches and any(run.fills_arguments for run in runs) and not any(r.reads_them for r in runs):
            self._around.append(request.without_caches)
            runs, state = self._survey(blocks)
        while request.blocks is None and (better := self._improved(blocks, runs)) != blocks:
            blocks = better
            runs, state = self._survey(blocks)
        with comm.propagate_errors("split"):
            structure = build_structure(blocks, weights, runs)
            weights.load(structure.constants)
            parts = structure, blocks, sharded, state, self._switch, self._rng, comm.device
            program = Program(self._model, request.compute_loss, weights, *parts)
            program.around += self._around
            for path, block in program.blocks.items():
                block.has_side_effects = any(path in run.with_side_effects for run in runs)
                block.can_recompute = not any(path in run.with_hidden_inputs for run in runs)
            for module in sharded:
                self._switch.intercept_sharded(module)
            self._learn_uses(program)
        for uses in comm.all_gather_json(program.last_uses):
            program.last_uses |= {site: max(layer, program.last_uses.get(site, 0)) for site, layer in uses.items()}
        if comm.rank == 0:
            _warn_of_unused(structure, weights)
        return program

    def _intercept(self, blocks: Named) -> None:
        for block in self._blocks.values():
            release(block)
        for path, block in blocks.items():
            self._switch.intercept(path, block)
        self._blocks = blocks

    def _survey(self, blocks: Named) -> tuple[list[Findings], PythonState]:
        """Return the findings of all ranks, whose examples may differ, and this rank's Python state."""
        self._intercept(blocks)
        with self._comm.propagate_errors("split"), self._reporting_errors():
            try:
                survey = self._survey_once(blocks)
            except RuntimeError as error:
                # The example may be meant for weights that initialize() has yet to cast to half precision.
                if self._trial_around or isinstance(error, torch.OutOfMemoryError):
                    raise
                self._trial_around.append(lambda: torch.autocast(self._comm.device.type, torch.bfloat16))
                try:
                    survey = self._survey_once(blocks)
                except RuntimeError:
                    raise error from None
            own = [survey.findings]
            for number in range(1, _RANDOM_RUNS if survey.findings.starts_with_draw else 1):
                own.append(self._survey_once(blocks, number, survey.state).findings)
        gathered = [run for runs in self._comm.all_gather_json(list(map(dataclasses.asdict, own))) for run in runs]
        return [Findings(**run) for at, run in enumerate(gathered) if run not in gathered[:at]], survey.state

    def _survey_once(self, blocks: Named, stream: int = 0, state: PythonState | None = None) -> Survey:
        survey = Survey(self._model, self._weights, blocks, self._switch, self._comm.begin)
        survey.state = state or survey.state
        with self._trial(*self._around):
            self._rng.start_branch(stream and self._rng.number("example", stream), 0)  # 0 as in `_learn_uses`
            survey.run(self._request.compute_loss, self._example())
        return survey

    def _example(self) -> Any:
        return map_tensors(lambda tensor: tensor.detach().to(self._comm.device), self._request.example)

    @contextlib.contextmanager
    def _trial(self, *around: Around) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if any(map(torch_private.is_compiled_wrapper, self._model.modules())):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for each in (*around, *self._trial_around):
                stack.enter_context(each())
            yield

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except torch.OutOfMemoryError as error:
            raise OutOfMemory(f"The example does not fit the device. Use a smaller micro-batch. {error}") from None
        except Exception as error:
            raise ConfigError(f"compute_loss failed on the example: {type(error).__name__}: {error}") from error

    def _improved(self, blocks: Named, runs: Sequence[Findings]) -> Named:
        """Divide the blocks that are used but never called, and drop small ones that would need more rounds."""
        called = {event for run in runs for event in run.events if isinstance(event, str)}
        used = {event[0] for run in runs for event in run.events if not isinstance(event, str)}
        used.update(number for run in runs for numbers in run.used_inside.values() for number in numbers)
        used.difference_update(*(self._weights.numbers_in(blocks[path]) for path in called))
        repeated = repeated_blocks(runs)
        is_small = sum(size_of(blocks[path]) for path in repeated) <= _SMALL_SHARE * sum(map(size_of, blocks.values()))
        found: Named = {}
        for path, block in blocks.items():
            if path not in called and used & self._weights.numbers_in(block):
                found |= inner_blocks(path, block)
            elif not (is_small and path in repeated):
                found[path] = block
        return found

    def _learn_uses(self, program: Program) -> None:
        """Run the example as one chunk, to see which layers use each activation."""
        model, context = self._model, _ExampleContext(program, self._comm.begin)
        layers = [Layer(index, "", invoke, None) for index in range(program.structure.layers)]
        before = Snapshot([*reach_of(model, program.compute_loss).containers, *tables_of(model)])
        restore_values = save_values(program.state.holders)
        try:
            if not model.training:
                model.train()
            with self._reporting_errors(), self._trial(), torch.enable_grad(), saving_into(lambda: context.saved):
                ForwardPass(program, layers, context, _bare_call, learns=True).run(self._example())
        finally:
            before.restore()
            restore_values()
            self._weights.give_back(range(len(self._weights)))


def _bare_call(layer: Layer, _block: BlockInfo, branch: int) -> BlockCall:
    return BlockCall(layer.index, layer.title, invoke, None, branch=branch)


class _ExampleContext:
    """A `SegmentContext` that keeps only the running layer's weights and saved tensors."""

    options, stream = DEFAULT_OPTIONS, 0

    def __init__(self, program: Program, begin: Callable[[str], None]) -> None:
        self._program, self._begin, self._layer, self._borrowed = program, begin, -1, set[int]()
        self.saved: list[Tensor] = []

    def start(self) -> None:
        pass

    def enter(self, layer: Layer) -> None:
        self.saved.clear()
        if layer.index != self._layer:
            self._begin(f"the example, at layer {layer.index}")
            structure, weights = self._program.structure, self._program.weights
            needed = structure.weights_of(layer.index % structure.slots)
            weights.give_back(self._borrowed - needed)
            weights.borrow(needed - self._borrowed)
            self._layer, self._borrowed = layer.index, needed

    def recomputes(self, layer: Layer) -> bool:
        return False

    def call(self, layer: BlockCall, value: Any, recompute: bool) -> None:
        self._program.rng.start_branch(self.stream, layer.branch)
        layer.function(value)

    def deferring(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


def _check_not_compiled(model: nn.Module, blocks: Named) -> None:
    inside = {part for block in blocks.values() for part in block.modules()}
    for path, part in model.named_modules():
        is_wrapper = torch_private.is_compiled_wrapper(part)
        if (is_wrapper and part not in inside) or (torch_private.is_compiled_in_place(part) and part not in inside):
            raise ConfigError(f"{path or 'The model'!r} is compiled, so it cannot be split. {_COMPILE}")
        if torch_private.is_compiled_in_place(part) and path in blocks:
            raise ConfigError(f"The block {path!r} is compiled in place, so its calls cannot be seen. {_COMPILE}")


_COMPILE = "Split the model first, and call compile() on split's result."


def _digest(value: Any) -> str:
    return f"{len(value)}, with checksum {zlib.crc32(repr(value).encode()):08x}"


def _warn_of_unused(structure: Structure, weights: Weights) -> None:
    if (size := sum(weights[number].nbytes for number in structure.unused)) >= _NOTABLE_BYTES:
        names = listed([weights.name(number) for number in sorted(structure.unused)])
        warnings.warn(
            f"The example does not use {names}, so every stage holds them, {format_bytes(size)} in all. Give an "
            "example that uses them, or remove them from the model.",
            stacklevel=1,
        )
