"""Analyze how a model's forward pass uses its blocks, and raise if the model cannot be split.

The forward pass runs twice, with stubs for the blocks and placeholder weights, and with different values each time.
The model can be split if each block receives exactly the previous block's output plus arguments that are equal in
both runs, and if the head uses only the last block's output.
"""

import contextlib
from collections.abc import Iterator, MutableMapping, MutableSequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from stagewise.errors import ConfigError
from stagewise.huggingface import library
from stagewise.splitting.stubs import make_stubbed, placeholder, placeholder_weights, run_stubbed
from stagewise.utils.torch_private import has_call_hooks, version
from stagewise.utils.tree import flatten

_ROWS, _LENGTH = 2, 5
_ROUTERS = "output_router_logits"
_WIDTHS = 0, 1, 2, 3, 4  # lengths of the tuple that a block may return; 0 means a bare tensor


class Structure(NamedTuple):
    blocks: str  # the path of the block list
    depth: int  # the number of blocks that run
    width: int
    embedding: frozenset[str]  # names of the tensors used before the blocks, and of unused ones
    head: frozenset[str]
    shifts: bool  # whether the loss compares each position with the next one's label
    hidden: torch.Size  # the shape of a block's output for 2 rows of 5 tokens


class NeedsReplay(ConfigError):
    """The model is no plain chain of blocks, so only the general splitter can split it."""


class _Unsplittable(Exception):
    pass


def take_hidden(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, tuple[Any, ...] | None, dict[str, Any]]:
    """Return a block's hidden state, other args and kwargs. The args are None if it was passed by keyword."""
    if args:
        return args[0], args[1:], kwargs
    return kwargs["hidden_states"], None, {name: value for name, value in kwargs.items() if name != "hidden_states"}


def as_result(hidden: Tensor, width: int, spare: Any = None) -> Any:
    return (hidden, *[spare] * (width - 1)) if width else hidden


def analyze(model: nn.Module) -> Structure:
    try:
        _check_kind(model)
        library.use_torch_kernels(model)
        problems: list[Exception] = []
        for blocks in _lists_of_blocks(model):
            for width in _WIDTHS:
                try:
                    with torch.random.fork_rng(devices=[]), torch.enable_grad(), one_thread():
                        return _analyze(model, blocks, width)
                except Exception as error:
                    problems.append(error)
        if not problems:
            raise _Unsplittable("it has no list of blocks")
        # Report the error of the attempt that got furthest.
        furthest = max(problems, key=lambda error: len(error.args) if isinstance(error, _Unsplittable) else 0)
        if isinstance(furthest, _Unsplittable):
            raise furthest
        raise _Unsplittable(f"its forward does not run without its blocks ({type(furthest).__name__}: {furthest})")
    except _Unsplittable as error:
        raise NeedsReplay(f"{type(model).__name__} is no plain chain of blocks: {error.args[0]}.") from None


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """The ranks have not divided the cores yet, and in a forked rank OpenMP would wait for its parent's threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def is_causal(model: Any) -> bool:
    return isinstance(model, PreTrainedModel) and not model.config.is_encoder_decoder and model.can_generate()


def _check_kind(model: Any) -> None:
    if not is_causal(model):
        raise _Unsplittable("it is not a causal language model")
    if getattr(model.config.get_text_config(), "layerdrop", 0):
        raise _Unsplittable("it skips blocks at random, unless its config's layerdrop is 0")
    if has_router_loss(model) and "router_logits" not in library.recordable(model):
        raise _Unsplittable(f"its router loss cannot be sent between stages, unless {_ROUTERS} is false")
    if any("forward" in vars(part) for part in model.modules()):
        raise _Unsplittable("a module's forward has been replaced")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise _Unsplittable("its weights are on the meta device")


def has_router_loss(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), _ROUTERS, False))


def _lists_of_blocks(model: nn.Module) -> list[str]:
    """Return the paths of the outermost module lists, the one with the most parameters first."""
    lists = {path: part for path, part in model.named_modules() if isinstance(part, nn.ModuleList) and len(part)}
    outermost = [path for path in lists if not any(path.startswith(f"{other}.") for other in lists)]
    return sorted(outermost, key=lambda path: -sum(parameter.numel() for parameter in lists[path].parameters()))


def _analyze(model: nn.Module, blocks: str, width: int) -> Structure:
    stubbed = make_stubbed(model, blocks, ()).cpu().train()
    ids = torch.arange(_ROWS * _LENGTH).view(_ROWS, -1) % 3 + 1
    first, second = (_DryRun(stubbed, width, value, ids, ids) for value in (0.25, 0.5))
    for number, (one, other) in enumerate(zip(first.arguments, second.arguments, strict=True)):
        if any(_is_shared_state(value) for value in (*(one[0] or ()), *one[1].values())):
            raise _Unsplittable("its blocks share state, such as keys and values, through an argument", "chained")
        pairs = zip(flatten(one).tensors, flatten(other).tensors, strict=True)
        if any(a.requires_grad or not torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs):
            raise _Unsplittable(f"block {number} takes more than the hidden state from the layers before it", "chained")
    allowed = {id(first.hidden), *(id(first.weights[name]) for name in first.used_after)}
    if any(id(leaf) not in allowed for leaf in _leaves(first.output.loss)):
        raise _Unsplittable("its loss takes more than the last hidden state from the layers before it", "chained")

    only_first = torch.where(torch.arange(_LENGTH) == 0, ids, -100)
    shifts = not float(_DryRun(stubbed, width, 0.25, ids, only_first).output.loss.detach()) > 0
    stored = {name for name in model.state_dict() if not name.startswith(f"{blocks}.")}
    head = set(first.used_after)
    for path, part in model.named_modules():
        own = {name for name in stored if name.startswith(f"{path}.")} if has_call_hooks(part) else set()
        if own & first.used_after and not own & first.used_before:
            head |= own  # its hooks did not run, and may use the rest of its weights
    embedding = stored - head | first.used_before
    return Structure(
        blocks, len(first.arguments), width, frozenset(embedding), frozenset(head), shifts, first.hidden.shape
    )


def _is_shared_state(value: Any) -> bool:
    return isinstance(value, Cache) or (isinstance(value, MutableMapping | MutableSequence) and not value)


def _leaves(result: Tensor) -> Iterator[Tensor]:
    pending, seen = [result.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


class _DryRun(TorchFunctionMode):
    """Runs one forward pass and records which weights it uses before and after the blocks."""

    def __init__(self, stubbed: nn.Module, width: int, value: float, ids: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.arguments: list[tuple[Any, dict[str, Any]]] = []
        self.used_before: set[str] = set()
        self.used_after: set[str] = set()
        self.hidden = torch.empty(0)
        self.weights = placeholder_weights(
            stubbed, lambda size, dtype: placeholder(size, dtype, value=value).requires_grad_(dtype.is_floating_point)
        )
        self._names = {id(tensor): name for name, tensor in (*self.weights.items(), *stubbed.named_buffers())}
        self._width, self._value = width, value
        batch: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
        batch |= {_ROUTERS: False} if has_router_loss(stubbed) else {}  # stubs have no routers
        with self:
            self.output = run_stubbed(stubbed, batch, self.weights, self._on_block)
        if not self.arguments:
            raise ValueError("it never calls the blocks")
        if self.output.logits.shape[:2] != ids.shape or all(x is not self.hidden for x in _leaves(self.output.loss)):
            raise ValueError("its loss does not come from the last block")

    def _on_block(self, number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, other_args, other_kwargs = take_hidden(args, kwargs)
        if number != len(self.arguments):
            raise _Unsplittable("it does not run its blocks once each, in order")
        if number and (hidden is not self.hidden or version(hidden) or self.used_after):
            raise _Unsplittable("it modifies the hidden state between its blocks")
        self.arguments.append((other_args, other_kwargs))
        self.hidden, spare = (torch.full_like(hidden, self._value + number).requires_grad_() for _ in range(2))
        return as_result(self.hidden, self._width, spare)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = dict(zip(("input", "weight"), args, strict=False)) | (kwargs or {})
        if func is F.linear and id(named["weight"]) in self._names:  # a matmul would materialize the placeholder weight
            result = named["input"].mean(-1, keepdim=True) * named["weight"][:, 0]
        else:
            result = func(*args, **kwargs or {})
        if flatten(result).tensors:  # ignore calls that only read a dtype or shape
            used = (self._names.get(id(tensor)) for tensor in flatten((args, kwargs)).tensors)
            (self.used_after if self.arguments else self.used_before).update(filter(None, used))
        return result
