"""Find out how a model's forward pass uses its blocks, and refuse one whose parts cannot be run apart.

The pass is run with stubs for blocks and hollow weights, twice, with different values in both. It
can be split if each block gets just what the one before it returned, beside arguments that are the
same both times, and if the end uses nothing but the last block's output.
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
from stagewise.huggingface.views import absent_weights, hollow, make_view, run_view
from stagewise.torch_private import has_call_hooks, version
from stagewise.values.tree import flatten

_ROWS, _LENGTH = 2, 5
_ROUTERS = "output_router_logits"
_WIDTHS = 0, 1, 2, 3, 4  # of the tuple that a block may return; 0 for a bare tensor


class Anatomy(NamedTuple):
    blocks: str  # the path of their list
    depth: int  # how many of them run
    width: int
    front: frozenset[str]  # the tensors of the part before the blocks, and those that nothing uses
    tail: frozenset[str]
    shifts: bool  # whether the loss compares each position with the next one's label


class _Unfit(Exception):
    pass


def take_hidden(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, tuple[Any, ...] | None, dict[str, Any]]:
    """A block's hidden state, and its other arguments. The positional ones are None if it came by keyword."""
    if args:
        return args[0], args[1:], kwargs
    return kwargs["hidden_states"], None, {name: value for name, value in kwargs.items() if name != "hidden_states"}


def as_result(hidden: Tensor, width: int, spare: Any = None) -> Any:
    return (hidden, *[spare] * (width - 1)) if width else hidden


def study(model: nn.Module) -> Anatomy:
    try:
        _check_kind(model)
        library.use_torch_kernels(model)
        problems: list[Exception] = []
        for blocks in _lists_of_blocks(model):
            for width in _WIDTHS:
                try:
                    with torch.random.fork_rng(devices=[]), torch.enable_grad(), _one_thread():
                        return _study(model, blocks, width)
                except Exception as error:
                    problems.append(error)
        if not problems:
            raise _Unfit("it has no list of blocks")
        # The reason that is worth giving is that of the attempt that got furthest.
        furthest = max(problems, key=lambda error: len(error.args) if isinstance(error, _Unfit) else 0)
        if isinstance(furthest, _Unfit):
            raise furthest
        raise _Unfit(f"its forward pass does not run without its blocks ({type(furthest).__name__}: {furthest})")
    except _Unfit as error:
        raise ConfigError(
            f"{type(model).__name__} cannot be split: {error.args[0]}. List its layers in a PipelineModule instead."
        ) from None


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """The ranks have not shared out the cores yet, and in a forked rank OpenMP would wait for its parent's threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _check_kind(model: Any) -> None:
    if not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder or not model.can_generate():
        raise _Unfit("it is no causal language model")
    if getattr(model.config.get_text_config(), "layerdrop", 0):
        raise _Unfit("it skips blocks at random, unless its config's layerdrop is 0")
    if _has_router_loss(model) and "router_logits" not in library.recordable(model):
        raise _Unfit(f"its routers' loss cannot be carried between stages, unless {_ROUTERS} is false")
    if any("forward" in vars(part) for part in model.modules()):
        raise _Unfit("a module's forward has been replaced, as device_map does it")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise _Unfit("its weights are on the meta device, where stagewise.from_pretrained would load them")


def _has_router_loss(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), _ROUTERS, False))


def _lists_of_blocks(model: nn.Module) -> list[str]:
    """The outermost lists, the heaviest first."""
    lists = {path: part for path, part in model.named_modules() if isinstance(part, nn.ModuleList) and len(part)}
    outermost = [path for path in lists if not any(path.startswith(f"{other}.") for other in lists)]
    return sorted(outermost, key=lambda path: -sum(parameter.numel() for parameter in lists[path].parameters()))


def _study(model: nn.Module, blocks: str, width: int) -> Anatomy:
    view, ids = make_view(model, blocks, ()).cpu().train(), torch.arange(_ROWS * _LENGTH).view(_ROWS, -1) % 3 + 1
    first, second = (_Trial(view, width, value, ids, ids) for value in (0.25, 0.5))
    for number, (one, other) in enumerate(zip(first.arguments, second.arguments, strict=True)):
        if any(_is_shared_state(value) for value in (*(one[0] or ()), *one[1].values())):
            raise _Unfit("its blocks share state, such as keys and values, through an argument", "chained")
        pairs = zip(flatten(one).tensors, flatten(other).tensors, strict=True)
        if any(a.requires_grad or not torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs):
            raise _Unfit(f"block {number} takes more than the hidden state from the layers before it", "chained")
    allowed = {id(first.hidden), *(id(first.weights[name]) for name in first.used_after)}
    if any(id(leaf) not in allowed for leaf in _leaves(first.output.loss)):
        raise _Unfit("its loss takes more than the last hidden state from the layers before it", "chained")

    only_first = torch.where(torch.arange(_LENGTH) == 0, ids, -100)
    shifts = not float(_Trial(view, width, 0.25, ids, only_first).output.loss.detach()) > 0
    stored = {name for name in model.state_dict() if not name.startswith(f"{blocks}.")}
    tail = set(first.used_after)
    for path, part in model.named_modules():
        own = {name for name in stored if name.startswith(f"{path}.")} if has_call_hooks(part) else set()
        if own & first.used_after and not own & first.used_before:
            tail |= own  # its hooks did not run, and may use the rest of its weights
    front = stored - tail | first.used_before
    return Anatomy(blocks, len(first.arguments), width, frozenset(front), frozenset(tail), shifts)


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


class _Trial(TorchFunctionMode):
    """One forward pass, and which weights it used before and after the blocks."""

    def __init__(self, view: nn.Module, width: int, value: float, ids: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.arguments: list[tuple[Any, dict[str, Any]]] = []
        self.used_before: set[str] = set()
        self.used_after: set[str] = set()
        self.hidden = torch.empty(0)
        self.weights = absent_weights(
            view, lambda shape, dtype: hollow(shape, dtype, value=value).requires_grad_(dtype.is_floating_point)
        )
        self._names = {id(tensor): name for name, tensor in (*self.weights.items(), *view.named_buffers())}
        self._width, self._value = width, value
        batch: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
        batch |= {_ROUTERS: False} if _has_router_loss(view) else {}  # stubs have no routers
        with self:
            self.output = run_view(view, batch, self.weights, self._on_block)
        if not self.arguments:
            raise ValueError("it never calls them")
        if self.output.logits.shape[:2] != ids.shape or all(x is not self.hidden for x in _leaves(self.output.loss)):
            raise ValueError("its loss does not come from the last block")

    def _on_block(self, number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, other_args, other_kwargs = take_hidden(args, kwargs)
        if number != len(self.arguments):
            raise _Unfit("it does not run its blocks once each, in order")
        if number and (hidden is not self.hidden or version(hidden) or self.used_after):
            raise _Unfit("it works on the hidden state between its blocks")
        self.arguments.append((other_args, other_kwargs))
        self.hidden, spare = (torch.full_like(hidden, self._value + number).requires_grad_() for _ in range(2))
        return as_result(self.hidden, self._width, spare)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = dict(zip(("input", "weight"), args, strict=False)) | (kwargs or {})
        if func is F.linear and id(named["weight"]) in self._names:  # the product would fill the hollow weight in
            result = named["input"].mean(-1, keepdim=True) * named["weight"][:, 0]
        else:
            result = func(*args, **kwargs or {})
        if flatten(result).tensors:  # and not just a dtype or a shape
            used = (self._names.get(id(tensor)) for tensor in flatten((args, kwargs)).tensors)
            (self.used_after if self.arguments else self.used_before).update(filter(None, used))
        return result
