"""Find patches of DeepSpeed's internals that stagewise would never call, and refuse them by name."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

from stagewise.compat.unsupported import Unsupported, alternative, is_stand_in, refuse
from stagewise.errors import ConfigError

WAIVED = "STAGEWISE_IGNORE_PATCHES"  # the variable through which the launcher's option reaches the ranks
# The methods that DeepSpeed calls itself when it builds, trains, saves or loads a pipeline.
ENGINE_HOOKS = """
_aggregate_total_loss _allocate_buffer _allocate_or_extend_buffers _allocate_zeros _backward_epilogue _backward_prologue
_bcast_pipe_scalar _bf16_reduce_grads _broadcast_model _build_data_iter _checkpoint_tag_validation
_configure_basic_optimizer _configure_bf16_optimizer _configure_checkpointing _configure_distributed_model
_configure_fp16_optimizer _configure_lr_scheduler _configure_zero_optimizer _do_optimizer_sanity_check _do_sanity_check
_exec_backward_pass _exec_forward_pass _exec_load_micro_batch _exec_optimizer_step _exec_recv_activations
_exec_recv_grads _exec_reduce_grads _exec_reduce_tied_grads _exec_schedule _exec_send_activations _exec_send_grads
_forward_epilogue _forward_prologue _get_all_ckpt_names _get_ckpt_name _get_gradients_for_reduction _get_zero_ckpt_name
_inference_schedule _load_checkpoint _load_zero_checkpoint _next_batch _recv_tensor_meta _reduce_non_expert_gradients
_reduce_outputs _reentrant_activation_checkpointing _report_progress _reserve_pipe_buffers _save_checkpoint
_save_zero_checkpoint _scale_loss_by_gas _scheduler_from_config _send_tensor_meta _take_model_step _train_schedule
_write_monitor allreduce_bucket allreduce_gradients buffered_allreduce_fallback clip_fp32_gradients deepspeed_io
load_module_state_dict module_state_dict
"""
MODULE_HOOKS = """
_build _get_frozen_parameter_names _index_tied_modules _is_checkpointable _precompute_checkpointable_values
_synchronize_tied_weights allreduce_tied_weight_gradients ckpt_layer_path ckpt_layer_path_list
get_tied_weights_and_groups load_state_dir save_state_dict
"""
_ORIGINALS = "_stagewise_originals"
_Class = TypeVar("_Class", bound=type)


def guarded(hooks: str, *uncalled: str) -> Callable[[_Class], _Class]:
    """Give a class each of `hooks` as a method that raises, so that a script can read it in order to patch it.

    `uncalled` names attributes that the class has, but whose replacement would have no effect either.
    """

    def decorate(kind: _Class) -> _Class:
        for name in hooks.split():
            setattr(kind, name, _refusing(f"{kind.__name__}.{name}"))
        setattr(kind, _ORIGINALS, {name: getattr(kind, name) for name in (*hooks.split(), *uncalled)})
        return kind

    return decorate


def _refusing(name: str) -> Callable[..., Any]:
    return lambda *_, **__: refuse(name)


def patches_of(owner: Any) -> Iterator[str]:
    """Yield the replaced names of a guarded class, of a subclass or of an instance."""
    kind = owner if isinstance(owner, type) else type(owner)
    for name, original in getattr(kind, _ORIGINALS, {}).items():
        found = vars(owner).get(name, getattr(kind, name, original))
        if found is not original or (isinstance(found, dict) and found):
            yield f"{kind.__name__}.{name}"


def _patches_of_modules() -> Iterator[str]:
    for module in getattr(sys.modules.get("deepspeed"), "_stagewise_modules", ()):
        own = vars(module)
        # An import of a submodule hides the stand-in of that name, which the script may still hold.
        for name, value in (
            *own.items(),
            *(each for each in own["_stagewise_given"].items() if own.get(each[0]) is not each[1]),
        ):
            if name in own["_stagewise_names"]:
                if name in own["_stagewise_uncalled"] and value is not own["_stagewise_names"][name]:
                    yield f"{module.__name__}.{name}"
            elif not (name.startswith(("__", "_stagewise_")) or isinstance(value, ModuleType)):
                yield from _patches_at(f"{module.__name__}.{name}", value)


def _patches_at(path: str, value: Any) -> Iterator[str]:
    if is_stand_in(value, path):
        for name, member in vars(value).items():
            if not name.startswith("_stagewise_") and name not in (
                "__module__",
                "__dict__",
                "__weakref__",
                "__doc__",
                "__abstractmethods__",
                "_abc_impl",
            ):
                yield from _patches_at(f"{path}.{name}", member)
    elif callable(value) or isinstance(value, Unsupported | property | staticmethod | classmethod):  # not a flag
        yield path


def waived() -> list[str]:
    return os.environ.get(WAIVED, "").replace(",", " ").split()


def check(*owners: Any) -> None:
    """Raise if there is a patch that is not waived, in these objects or in a module under `deepspeed`."""
    found = [*(name for owner in owners for name in patches_of(owner)), *_patches_of_modules()]
    # One class has both of DeepSpeed's names for the engine.
    endings = tuple("." + name.replace("DeepSpeedEngine.", "PipelineEngine.") for name in waived())
    if refused := [name for name in found if not f".{name}".endswith(endings)]:
        advice = " ".join(f"For {name}: {alternative(name).partition('. See')[0]}." for name in refused)
        flag = ",".join(name.rpartition(".")[2] for name in refused)
        raise ConfigError(
            f"The script replaces {', '.join(refused)}, which stagewise would never call. {advice} To train without "
            f"{'these patches' if refused[1:] else 'this patch'}, pass 'stagewise deepspeed --ignore_patches {flag}'."
        )
    warn_of_waived(found)


def warn_of_waived(names: list[str]) -> None:
    if names and os.environ.get("RANK", "0") == "0":
        warnings.warn(f"As --ignore_patches asks, stagewise ignores {', '.join(names)}.", stacklevel=1)
