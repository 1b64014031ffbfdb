"""Choose the blocks, which are the modules that a model is split between, and intercept their calls."""

import fnmatch
import functools
import statistics
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from torch import nn

from stagewise.config.section import suggest
from stagewise.errors import ConfigError, PipelineError
from stagewise.utils import torch_private

_LISTS = nn.ModuleList, nn.Sequential
_INNER = "_stagewise_inner_forward"

Named = dict[str, nn.Module]  # by path in the model


def size_of(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def find_blocks(model: nn.Module) -> Named:
    """Return the children of the outermost module lists, or the model's own children if those lists hold little."""
    listed = _unique(_in_lists(model, ""))
    if 2 * sum(map(size_of, listed.values())) >= size_of(model) or len(listed) > 1:
        return listed
    return _unique(_children(model, ""))


def inner_blocks(path: str, module: nn.Module) -> Named:
    """Return the blocks that replace a module that is never called as a whole."""
    return _unique(_children(module, f"{path}."))


def _in_lists(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, _LISTS):
        yield from _children(module, prefix)
    elif not torch_private.is_compiled_wrapper(module):
        for name, child in module.named_children():
            yield from _in_lists(child, f"{prefix}{name}.")


def _children(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the children with weights. One that cannot be called, or is much larger than the rest, is divided."""
    sizes = {name: size for name, child in module.named_children() if (size := size_of(child))}
    for name, size in sizes.items():
        child = module.get_submodule(name)
        if type(child).forward is nn.Module.forward:
            yield from _children(child, f"{prefix}{name}.")
            continue
        inner = dict(_in_lists(child, f"{prefix}{name}."))
        is_outsized = len(sizes) == 1 or size > 2 * statistics.median(sizes.values())
        if is_outsized and len(inner) > 1 and 2 * sum(map(size_of, inner.values())) > size:
            yield from inner.items()
        else:
            yield prefix + name, child


def _unique(pairs: Iterator[tuple[str, nn.Module]]) -> Named:
    paths: dict[nn.Module, str] = {}
    for path, module in pairs:
        paths.setdefault(module, path)
    return {path: module for module, path in paths.items()}


def named_blocks(model: nn.Module, wanted: Any) -> Named:
    """Resolve the `blocks` argument: modules, paths, and patterns of paths. A list of modules stands for its items."""
    if isinstance(wanted, str) or not isinstance(wanted, Sequence | nn.ModuleList) or not len(wanted):
        raise ConfigError(f"blocks is {wanted!r}, but must be a list of module names, such as ['encoder.layers.*'].")
    parts, found = dict(model.named_modules(remove_duplicate=False)), set[str]()
    del parts[""]
    for item in wanted:
        paths = [
            path for path, part in parts.items() if part is item or (isinstance(item, str) and _matches(path, item))
        ]
        if not paths:
            hint = suggest(item, list(parts)[:200]) if isinstance(item, str) else ""
            raise ConfigError(f"blocks has {item!r:.80}, which is no submodule of {type(model).__name__}. {hint}")
        for path in paths:
            is_list = type(parts[path]).forward is nn.Module.forward
            found |= inner_blocks(path, parts[path]).keys() if is_list else {path}
    for path in found:
        if outer := next((other for other in found if path.startswith(f"{other}.")), None):
            raise ConfigError(f"blocks has both {outer!r} and {path!r}, which is inside it. Keep one of them.")
    return _unique((path, part) for path, part in parts.items() if path in found)


def _matches(path: str, pattern: str) -> bool:
    names, patterns = path.split("."), pattern.split(".")
    return len(names) == len(patterns) and all(map(fnmatch.fnmatchcase, names, patterns))


class Handler(Protocol):
    def call_block(self, path: str, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any: ...

    def call_sharded(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any: ...


class Switch:
    """Sends the calls of blocks to the running forward pass. The model holds it, so it holds nothing else."""

    __slots__ = ("handler", "is_recomputing")  # so that it is not taken for the model's own Python state

    def __init__(self) -> None:
        self.handler: Handler | None = None
        self.is_recomputing = False

    def is_idle(self) -> bool:
        return self.handler is None and not self.is_recomputing

    def __deepcopy__(self, _memo: Any) -> "Switch":
        return Switch()

    def intercept(self, path: str, block: nn.Module) -> None:
        """Replace `forward`, not `__call__`, so that the block's hooks run on every stage."""
        release(block)
        inner = vars(block).get("forward")

        @functools.wraps(type(block).forward)
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            call = inner or types.MethodType(type(module).forward, module)
            if self.handler is not None and module is block:
                return self.handler.call_block(path, call, args, kwargs)
            if module is block and not self.is_recomputing and torch_private.is_in_backward():
                raise PipelineError(
                    f"the model's own checkpoint recomputes {path!r} together with other code, which a split may "
                    "separate from it. Checkpoint each block by itself, or set activation_checkpoint_interval instead"
                )
            return call(*args, **kwargs)

        vars(forward)[_INNER] = inner
        vars(block)["forward"] = types.MethodType(forward, block)

    def intercept_sharded(self, module: nn.Module) -> None:
        """Make a module one call, with its hooks. Only the stage that holds it has the hooks that shard it."""
        torch_private.wrap_call(module, self._call_sharded)

    def _call_sharded(self, module: nn.Module, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs) if self.handler is None else self.handler.call_sharded(module, call, args, kwargs)


def release(block: nn.Module) -> None:
    """Undo `Switch.intercept`."""
    inner = getattr(vars(block).get("forward"), _INNER, release)
    if inner is None:
        del vars(block)["forward"]
    elif inner is not release:
        vars(block)["forward"] = inner
