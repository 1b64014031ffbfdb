"""Every use of torch's private API, so that a new torch release needs one file read."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_map_only


def version(tensor: Tensor) -> int:
    """Rises with each write that autograd knows of."""
    return tensor._version


def set_version(tensor: Tensor, value: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (value,))


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The live table, with its empty entries. Writing to it runs no registration hook."""
    return module._buffers


def is_batch_norm(module: nn.Module) -> bool:
    """Torch's own normalisation, whose backward pass in training never reads the running statistics."""
    return type(module).forward in (nn.modules.batchnorm._BatchNorm.forward, nn.SyncBatchNorm.forward)


def lazy_copy(tensor: Tensor) -> Tensor:
    """A copy that takes no memory until either side is written."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # memory that torch does not own, such as a mapped file
        return tensor.clone()


def storage_address(tensor: Tensor) -> int:
    """Unlike `data_ptr`, this does not count as a write to a lazy copy."""
    return torch._C._data_address(tensor)  # type: ignore[attr-defined]


def foreach(name: str) -> Any:
    """The form of an operation that takes lists of tensors."""
    return getattr(torch, f"_foreach_{name}")


def is_whole_backward() -> bool:
    """Inside a backward pass: whether it goes to all leaves, as `.backward()` does and `autograd.grad` does not."""
    return torch.autograd._is_checkpoint_valid()


def saved_tensor_hooks() -> object:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_transforming() -> bool:
    """Inside `torch.func.vmap` or its kin."""
    return torch._C._are_functorch_transforms_active()


class EngineHook(functools.partial[None]):
    """One that copes with being called early, and again."""


def has_gradient_hooks(tensor: Tensor) -> bool:
    afterwards = tensor._post_accumulate_grad_hooks or {}
    return bool(tensor._backward_hooks) or any(type(hook) is not EngineHook for hook in afterwards.values())


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()  # type: ignore[attr-defined]


def allocations_and_labels(profile: Any) -> list[int | str]:
    """A finished profile in order: the bytes of each allocation (negative for a release), and other events' names."""
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return [event.nbytes() if event.name() == "[memory]" else event.name() for event in events]


def has_call_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_other_than_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks)


_CALL_HOOKS = [name for name in vars(nn.Module()) if name.startswith(("_forward_", "_backward_"))]


def call_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [vars(module)[name] for name in _CALL_HOOKS]


def share_call_hooks(source: nn.Module, target: nn.Module) -> None:
    """From now on, a hook that is added to either or removed from either is so for both."""
    vars(target).update({name: vars(source)[name] for name in _CALL_HOOKS})
    target._is_full_backward_hook = source._is_full_backward_hook


def run_forward_hooks(holder: nn.Module, module: nn.Module, kwargs: dict[str, Any], output: Any) -> Any:
    """Those of `holder`, as after the call `module(**kwargs)`."""
    for number, hook in list(holder._forward_hooks.items()):
        result = hook(module, (), *[kwargs] * (number in holder._forward_hooks_with_kwargs), output)
        output = output if result is None else result
    return output


def forward_hooks(module: nn.Module) -> Any:
    """The live table, an `OrderedDict`."""
    return module._forward_hooks


def gradient_hook_tables(tensor: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live tables of `register_hook` and `register_post_accumulate_grad_hook`, made if there are none."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict()
    if tensor._post_accumulate_grad_hooks is None:
        tensor._post_accumulate_grad_hooks = OrderedDict()
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def reconnect_gradient_hooks(tensor: Tensor) -> None:
    """`swap_tensors`, by which a DTensor is moved or cast, leaves a tensor its tables but stops calling them."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether it is a result of `torch.compile(module)`."""
    return "_orig_mod" in module._modules


def compiled_in_place(wrapper: Any) -> nn.Module:
    """The module inside a result of `torch.compile`, compiled as by its own `compile` with the same options."""
    module: nn.Module = wrapper._orig_mod
    module._compiled_call_impl = wrapper.dynamo_ctx(module._call_impl)
    return module


def run_backward(roots: tuple[Any, ...], gradients: tuple[Tensor, ...]) -> None:
    """`torch.autograd.backward` without its checks in Python, which the engine repeats."""
    torch.autograd.graph._engine_run_backward(
        roots, gradients, False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def apply_directly(function: Any, *args: Any) -> Any:
    """`function.apply` without its wrapper for `torch.func`, which takes as long as the call itself."""
    return super(torch.autograd.Function, function).apply(*args)


def awaited(tensor: Tensor) -> Tensor:
    """The plain tensor behind the result of one of DTensor's collectives. It has no graph."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether no other tensor uses this one's memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2


def keep_sharded_draws_local(mesh: Any) -> None:
    """On a GPU, a DTensor's first random draw would broadcast to the whole job, whose other stages never answer."""
    from torch.distributed.tensor import _random  # slow to import

    if mesh.device_type == "cuda" and _random._rng_tracker is None:
        _random._rng_tracker = _random.OffsetBasedRNGTracker(mesh, run_state_sync=False)


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """With each name of a module that is there twice."""
    return module._modules


def transient_buffers(module: nn.Module) -> set[str]:
    """The names of those that a state dict leaves out."""
    return module._non_persistent_buffers_set


def shallow_copy(module: nn.Module) -> nn.Module:
    """With the same tensors, children and hooks, in tables of its own, and not compiled."""
    copy, tables = object.__new__(type(module)), vars(nn.Module())
    vars(copy).update(vars(module))
    vars(copy).pop("_compiled_call_impl", None)  # it would call the original
    vars(copy).update({name: vars(module)[name].copy() for name in tables if isinstance(tables[name], dict | set)})
    return copy


def is_view_or_write(operation: Any) -> tuple[bool, bool]:
    return operation.is_view, operation._schema.is_mutable


def with_leaves(function: Any, value: Any) -> Any:
    """Map the tensors in an operation's arguments or results."""
    return tree_map_only(Tensor, function, value)


@contextlib.contextmanager
def recording_allocations() -> Iterator[list[int]]:
    """Afterwards the list has the bytes of each allocation in order, negative for a release."""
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
    """A DTensor's very shard, of which `to_local` gives an alias."""
    return tensor._local_tensor
