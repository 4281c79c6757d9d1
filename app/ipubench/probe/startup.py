"""Start the probe in a script's interpreter. A link to this file is on PYTHONPATH as `sitecustomize`.

Nothing more is imported until the script itself imports torch, so what it sets up before that still takes effect.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

VARIABLE = "IPUBENCH_PROBE"
"""Holds the `Settings` of settings.py, as JSON."""
PACKAGE = "_ipubench_probe"
_WATCHED = ("torch", "poptorch", "ipubench.loader")


class _AfterImport:
    """Tells the probe when a watched module has been imported."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _WATCHED or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.has_location and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    importlib.import_module(f"{PACKAGE}.session").attach(module, os.environ.get(VARIABLE))

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _run_shadowed_sitecustomize() -> None:
    spec = PathFinder.find_spec(__name__, sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _run_shadowed_sitecustomize()
    sys.meta_path.insert(0, _AfterImport())
