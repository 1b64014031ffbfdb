"""Every use of torch's private API, so that only this file needs review for a new torch release."""

import contextlib
import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_map_only

_Function = TypeVar("_Function", bound=Callable[..., Any])


def version(tensor: Tensor) -> int:
    """Return the version counter, which autograd increments on each in-place operation."""
    return tensor._version


def set_version(tensor: Tensor, value: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (value,))


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's buffer dict itself, including None entries. Writing to it runs no registration hook."""
    return module._buffers


def is_batch_norm(module: nn.Module) -> bool:
    """Return whether it is torch's batch norm, whose backward pass in training never reads the running statistics."""
    return type(module).forward in (nn.modules.batchnorm._BatchNorm.forward, nn.SyncBatchNorm.forward)


# A write to the last reference to copy-on-write memory fails an assertion in torch if the device allocator's context
# is not the data pointer, as on the simulated GPU. So one copy lives as long as its original.
_LATEST_LAZY_COPIES: WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = WeakKeyDictionary()


def lazy_copy(tensor: Tensor) -> Tensor:
    """Return a copy-on-write clone, which takes no memory until either tensor is modified."""
    try:
        copy = torch._lazy_clone(tensor)
    except RuntimeError:  # memory that torch does not own, such as a mapped file
        return tensor.clone()
    if not tensor.is_cpu:
        _LATEST_LAZY_COPIES[tensor.untyped_storage()] = copy.untyped_storage()
    return copy


def storage_address(tensor: Tensor) -> int:
    """Return the storage's address. Unlike `data_ptr`, this does not materialize a copy-on-write clone."""
    return torch._C._data_address(tensor)  # type: ignore[attr-defined]


def foreach(name: str) -> Any:
    """Return the variant of an operation that takes lists of tensors."""
    return getattr(torch, f"_foreach_{name}")


def is_whole_backward() -> bool:
    """Return whether the running backward pass reaches all leaves, as with `.backward()` but not `autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()


def saved_tensor_hooks() -> object:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_transforming() -> bool:
    """Return whether a `torch.func` transform, such as `vmap`, is active."""
    return torch._C._are_functorch_transforms_active()


class EngineHook(functools.partial[None]):
    """A gradient hook of the engine's own, which tolerates early and repeated calls."""


def has_gradient_hooks(tensor: Tensor) -> bool:
    afterwards = tensor._post_accumulate_grad_hooks or {}
    return bool(tensor._backward_hooks) or any(type(hook) is not EngineHook for hook in afterwards.values())


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()  # type: ignore[attr-defined]


def allocations_and_labels(profile: Any) -> list[int | str]:
    """Return a profile's events in order: each allocation's bytes (negative for a free), and other events' names."""
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return [event.nbytes() if event.name() == "[memory]" else event.name() for event in events]


def has_call_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks) or has_other_than_forward_hooks(module)


def has_other_than_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks)


_CALL_HOOKS = [name for name in vars(nn.Module()) if name.startswith(("_forward_", "_backward_"))]


def call_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [vars(module)[name] for name in _CALL_HOOKS]


def share_call_hooks(source: nn.Module, target: nn.Module) -> None:
    """Make two modules share their hook dicts, so that adding or removing a hook affects both."""
    vars(target).update({name: vars(source)[name] for name in _CALL_HOOKS})
    target._is_full_backward_hook = source._is_full_backward_hook


def run_forward_hooks(holder: nn.Module, module: nn.Module, kwargs: dict[str, Any], output: Any) -> Any:
    """Run the forward hooks of `holder` as if `module(**kwargs)` had returned `output`."""
    for number, hook in list(holder._forward_hooks.items()):
        result = hook(module, (), *[kwargs] * (number in holder._forward_hooks_with_kwargs), output)
        output = output if result is None else result
    return output


def forward_hooks(module: nn.Module) -> Any:
    """Return the module's `OrderedDict` of forward hooks itself."""
    return module._forward_hooks


def gradient_hook_tables(tensor: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the dicts behind `register_hook` and `register_post_accumulate_grad_hook`, creating them if needed."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict()
    if tensor._post_accumulate_grad_hooks is None:
        tensor._post_accumulate_grad_hooks = OrderedDict()
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def reconnect_gradient_hooks(tensor: Tensor) -> None:
    """Reactivate hooks after `swap_tensors`, which moves or casts a DTensor. It keeps them but stops calling them."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Return whether it is a result of `torch.compile(module)`."""
    return "_orig_mod" in module._modules


def compiled_in_place(wrapper: Any) -> nn.Module:
    """Unwrap a result of `torch.compile`, and compile the module in place with the same options."""
    module: nn.Module = wrapper._orig_mod
    module._compiled_call_impl = wrapper.dynamo_ctx(module._call_impl)
    return module


def run_backward(roots: tuple[Any, ...], gradients: tuple[Tensor, ...]) -> None:
    """Call `torch.autograd.backward` without its Python checks, which the autograd engine repeats."""
    torch.autograd.graph._engine_run_backward(
        roots, gradients, False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def apply_directly(function: Any, *args: Any) -> Any:
    """Call `function.apply` without its `torch.func` wrapper, which takes as long as the call itself."""
    return super(torch.autograd.Function, function).apply(*args)


def awaited(tensor: Tensor) -> Tensor:
    """Wait for the result of a DTensor collective, and return the plain tensor, which has no graph."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def is_sole_owner(tensor: Tensor) -> bool:
    """Return whether no other tensor uses this one's storage."""
    return tensors_using(tensor.untyped_storage()) <= 1


def keep_sharded_draws_local(mesh: Any) -> None:
    """Stop DTensor's first random operation on a GPU from broadcasting to all ranks. Other stages would not join."""
    from torch.distributed.tensor import _random  # slow to import

    if mesh.device_type == "cuda" and _random._rng_tracker is None:
        _random._rng_tracker = _random.OffsetBasedRNGTracker(mesh, run_state_sync=False)


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the module's dict of children itself. A child that is registered twice appears under both names."""
    return module._modules


def transient_buffers(module: nn.Module) -> set[str]:
    """Return the names of the non-persistent buffers."""
    return module._non_persistent_buffers_set


def shallow_copy(module: nn.Module) -> nn.Module:
    """Return an uncompiled copy that has the same tensors, children and hooks, in new dicts."""
    copy, tables = object.__new__(type(module)), vars(nn.Module())
    vars(copy).update(vars(module))
    vars(copy).pop("_compiled_call_impl", None)  # it would call the original
    vars(copy).update({name: vars(module)[name].copy() for name in tables if isinstance(tables[name], dict | set)})
    return copy


def is_view_or_write(operation: Any) -> tuple[bool, bool]:
    return operation.is_view, operation._schema.is_mutable


def with_leaves(function: Any, value: Any) -> Any:
    """Apply a function to the tensors in an operation's arguments or results."""
    return tree_map_only(Tensor, function, value)


@contextlib.contextmanager
def recording_allocations() -> Iterator[list[int]]:
    """On exit, the yielded list has the bytes of each allocation in order, negative for a free."""
    # The legacy profiler starts in microseconds, and does not disturb a scheduled torch.profiler that is waiting.
    autograd: Any = torch.autograd
    api, sizes = torch._C._profiler, list[int]()
    config = api.ProfilerConfig(api.ProfilerState.CPU, False, True, False, False, False, api._ExperimentalConfig())
    autograd._enable_profiler_legacy(config)
    autograd._enable_record_function(False)
    try:
        yield sizes
    finally:
        autograd._enable_record_function(True)
        threads = autograd._disable_profiler_legacy()
    sizes += [event.cpu_memory_usage() for event in max(threads, key=len, default=[])]


def local_tensor(tensor: Any) -> Tensor:
    """Return a DTensor's shard object itself. `to_local` returns an alias of it."""
    return tensor._local_tensor


def is_function_mode_enabled() -> bool:
    return torch._C._is_torch_function_mode_enabled()


def has_function_mode(mode: Any) -> bool:
    return mode in torch.overrides._get_current_function_mode_stack()


def without_function_mode(mode: Any) -> contextlib.AbstractContextManager[Any]:
    """Remove a `TorchFunctionMode` temporarily, unless another was entered after it."""
    is_innermost = torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if is_innermost else contextlib.nullcontext()


def without_function_modes() -> Any:
    """Disable `__torch_function__`, of modes and of subclasses."""
    return torch._C.DisableTorchFunction()


def without_subclasses() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


def swap_contents(one: Tensor, other: Tensor) -> None:
    """Exchange the data and the autograd history of two tensor objects, even if a graph or a weak reference has one."""
    torch._C._swap_tensor_impl(one, other)


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def is_in_autograd_function() -> bool:
    """Return whether the `forward` of a `torch.autograd.Function` is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_checkpoint() -> bool:
    """Return whether the caller is directly inside a non-reentrant `torch.utils.checkpoint`."""
    hooks: Any = saved_tensor_hooks()
    return bool(hooks) and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_pre_hooks, module._forward_hooks


def share_buffers(source: nn.Module, target: nn.Module) -> None:
    """Make two modules share their dict of buffers, so that replacing a buffer affects both."""
    vars(target).update(_buffers=source._buffers, _non_persistent_buffers_set=source._non_persistent_buffers_set)


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None and not isinstance(module._compiled_call_impl, types.MethodType)


def wrap_call(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Make a call of the module call `wrapper(module, call, *args, **kwargs)`, where `call` also runs the hooks."""

    def wrapped(own: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return wrapper(own, own._call_impl, *args, **kwargs)

    module._compiled_call_impl = types.MethodType(wrapped, module)


@contextlib.contextmanager
def wrapping_call(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Apply `wrap_call` inside a `with` block."""
    before = module._compiled_call_impl
    wrap_call(module, wrapper)
    try:
        yield
    finally:
        module._compiled_call_impl = before


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks)


def written_arguments(operation: Any, everything: bool = False) -> tuple[tuple[int, str], ...]:
    """Return the position and name of each argument that an operator's schema marks as modified, or of all."""
    arguments = operation._schema.arguments if hasattr(operation, "_schema") else ()
    is_written = (everything or (each.alias_info is not None and each.alias_info.is_write) for each in arguments)
    return tuple((position, arguments[position].name) for position, flag in enumerate(is_written) if flag)


def is_without_memory(tensor: Tensor) -> bool:
    """Return whether a tensor that looks ordinary has no storage, as inside `vmap`."""
    return tensor._is_zerotensor() or not torch._C._has_storage(tensor)


def flatten_subclass(tensor: Any) -> tuple[dict[str, Tensor], Callable[[dict[str, Tensor]], Tensor]] | None:
    """Return the inner tensors of a wrapper such as a DTensor, and a function that wraps others in the same way."""
    if not hasattr(tensor, "__tensor_flatten__") or isinstance(tensor, AsyncCollectiveTensor):
        return None
    kind, (names, context), form = type(tensor), tensor.__tensor_flatten__(), (tensor.shape, tensor.stride())
    parts = {name: getattr(tensor, name) for name in names}
    others = {name: part for name, part in parts.items() if not isinstance(part, Tensor)}
    tensors = {name: part for name, part in parts.items() if name not in others}
    return tensors, lambda inner: kind.__tensor_unflatten__(inner | others, context, *form)


def without_autocast() -> Any:
    return torch._C._DisableAutocast()


def never_compiled(function: _Function) -> _Function:
    """Keep `torch.compile` out of a function and all that it calls. Unlike `torch.compiler.disable`, this is free."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def can_swap_memory() -> bool:
    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_memory(one: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages, one of which is empty. Their tensors and views follow."""
    one._swap_data_ptr_(other)  # type: ignore[attr-defined]


def tensors_using(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata) - 1  # the Python object counts too
