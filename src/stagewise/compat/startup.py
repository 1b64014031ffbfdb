"""Runs as `sitecustomize` in the ranks, so that a copy of DeepSpeed beside a script cannot train in stagewise's place.

This imports nothing slow, since every Python process that a rank starts runs it too.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_FOLDER = os.path.dirname(__file__)


class _Finder:
    @staticmethod
    def find_spec(name: str, _path: Any = None, _target: Any = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.PathFinder.find_spec(name, [_FOLDER]) if name == "deepspeed" else None


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder)
    later = sys.path[sys.path.index(_FOLDER) + 1 :]
    if (hidden := importlib.machinery.PathFinder.find_spec(__name__, later)) and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
