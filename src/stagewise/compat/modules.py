"""Resolve `import deepspeed` to stagewise, only in processes that `stagewise deepspeed` starts."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def import_path() -> Iterator[str]:
    """Yield a PYTHONPATH for the ranks. Unlike an import hook, it also reaches workers and shell scripts."""
    with tempfile.TemporaryDirectory(prefix="stagewise-") as folder:
        Path(folder, "deepspeed.py").write_text(f"from {__name__} import install\n\ninstall()\n")
        yield os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))


def install() -> None:
    from stagewise.compat.names import NAMES  # only the ranks need these

    finder = _Finder(NAMES)
    sys.meta_path.insert(0, finder)
    for name in sorted(NAMES):  # each parent before its children, since scripts reach them as attributes
        sys.modules[name] = module = importlib.util.module_from_spec(finder.spec_of(name))
        finder.exec_module(module)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)


def _unsupported(name: str) -> str:
    return f"{name} is a DeepSpeed name that stagewise does not offer. See 'Moving from DeepSpeed' in its manual."


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names: dict[str, dict[str, Any]]) -> None:
        self._names = names

    def spec_of(self, name: str) -> importlib.machinery.ModuleSpec:
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name in self._names:
            return self.spec_of(name)
        if name.startswith("deepspeed."):
            raise ImportError(_unsupported(name))  # `from ... import` would replace a ModuleNotFoundError's message
        return None

    def exec_module(self, module: ModuleType) -> None:
        def missing(name: str) -> Any:
            raise AttributeError(_unsupported(f"{module.__name__}.{name}"))

        vars(module).update(self._names[module.__name__], __getattr__=missing)
