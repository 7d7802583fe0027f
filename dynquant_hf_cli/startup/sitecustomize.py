"""Runs at the start of every Python under `dynquant run`, whatever its version and whatever it has installed.

It imports `dynquant_hf` once the program has imported transformers' quantizers, so other programs never wait for torch.
"""

from __future__ import annotations

import importlib
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_TRIGGER = "transformers.quantizers.auto"
# `dynquant_hf` imports these, so it cannot be imported while a module of theirs is half run.
_PACKAGES = ("transformers", "peft", "accelerate", "dynquant_hf")


class Watcher:
    """An import hook that finds nothing itself, but notices when the modules of `_PACKAGES` have finished running."""

    def __init__(self) -> None:
        self.running: list[ModuleType] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _PACKAGES or self not in sys.meta_path:
            return None
        later = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._run(execute, module)
        return spec

    def _run(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        self.running.append(module)
        try:
            execute(module)
        finally:
            self.running.remove(module)
        if not self.running and _TRIGGER in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            try:
                importlib.import_module("dynquant_hf")
            except Exception as error:  # this Python may be of another environment, and have other work to do
                print(f"dynquant run: {sys.executable} cannot import dynquant_hf: {error!r}", file=sys.stderr)


def run_hidden_sitecustomize() -> None:
    """Python runs only the first module of this name, and the user or the system may have one."""
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Watcher())
    run_hidden_sitecustomize()
