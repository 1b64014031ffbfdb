"""Resolve `import deepspeed` to stagewise, only in processes that `stagewise deepspeed` starts."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from stagewise.compat.unsupported import alternative, stand_in

logger = logging.getLogger(__name__)

# Scripts probe the top level with `hasattr`, so only what DeepSpeed has there exists.
_PACKAGES = """
autotuning checkpoint compile compression constants datastates elasticity env_report git_version_info inference io
linear model_implementations module_inject moe monitor nebula nvme profiling sequence
"""
_TOP_NAMES = """
DeepSpeedConfig DeepSpeedConfigError DeepSpeedDataLoader DeepSpeedHybridEngine DeepSpeedInferenceConfig
DeepSpeedOptimizer DeepSpeedTransformerConfig DeepSpeedTransformerLayer DualPipeVEngine DualPipeVModule InferenceEngine
DeepSpeedOptimizerCallable DeepSpeedSchedulerCallable git_branch git_hash
OnDevice default_inference_config init_inference replace_transformer_layer tp_model_init
"""
# Supported names that stagewise does not look up, so that a replacement would have no effect.
_UNCALLED = frozenset(
    {
        "PipelineEngine",
        "DeepSpeedEngine",
        "partition_balanced",
        "partition_uniform",
        "_CUDA_RNG_STATE_TRACKER",
        "get_cuda_rng_tracker",
    }
)


@contextlib.contextmanager
def import_path() -> Iterator[str]:
    """Yield a PYTHONPATH for the ranks. Unlike an import hook, it also reaches workers and shell scripts."""
    with tempfile.TemporaryDirectory(prefix="stagewise-") as folder:
        Path(folder, "deepspeed.py").write_text(f"from {__name__} import install\n\ninstall()\n")
        shutil.copy(Path(__file__).with_name("startup.py"), Path(folder, "sitecustomize.py"))
        yield os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))


def install() -> None:
    from stagewise.compat.names import NAMES  # only the ranks need these

    own, other = sys.modules["deepspeed"].__file__, importlib.machinery.PathFinder.find_spec("deepspeed")
    if other is not None and other.origin not in (None, own) and os.environ.get("RANK") == "0":
        logger.warning(
            "stagewise: the copy of DeepSpeed in %s is not used, nor are its changes.", Path(other.origin).parent
        )
    finder = _Finder(NAMES)
    sys.meta_path.insert(0, finder)
    for name in sorted(NAMES):  # each parent before its children, since scripts reach them as attributes
        sys.modules[name] = module = importlib.util.module_from_spec(finder.spec_of(name))
        finder.exec_module(module)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names: dict[str, dict[str, Any]]) -> None:
        self._names, self._modules = names, list[ModuleType]()

    def spec_of(self, name: str) -> importlib.machinery.ModuleSpec:
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        top, *parts = name.split(".")
        exists = not parts or parts[0] in _PACKAGES.split() or f"deepspeed.{parts[0]}" in self._names
        return self.spec_of(name) if top == "deepspeed" and exists else None

    def exec_module(self, module: ModuleType) -> None:
        def missing(name: str) -> Any:
            path = f"{module.__name__}.{name}"
            if module.__name__ == "deepspeed" and name in _PACKAGES.split():
                return importlib.import_module(path)
            if name.startswith("__") or (module.__name__ == "deepspeed" and name not in _TOP_NAMES.split()):
                raise AttributeError(f"{path} is a name that stagewise does not offer. {alternative(path)}")
            return vars(module).setdefault(name, given.setdefault(name, stand_in(path)))

        names, given = self._names.get(module.__name__, {}), dict[str, Any]()
        self._modules.append(module)
        vars(module).update(names, __getattr__=missing, _stagewise_given=given)
        vars(module).update(_stagewise_names=names, _stagewise_uncalled=_UNCALLED, _stagewise_modules=self._modules)
