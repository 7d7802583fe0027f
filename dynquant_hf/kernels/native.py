"""Finds and loads the compiled modules.

They are installed in a package of their own, `dynquant_hf_native`, so that a source checkout in the working
directory cannot hide them.
"""

import importlib.machinery
import importlib.util
import os
from functools import cache
from pathlib import Path
from types import ModuleType

ABI = 1  # csrc/include/abi.h
PATH_VARIABLE = "DYNQUANT_NATIVE_PATH"


def search_path() -> list[Path]:
    """The folders that may hold a compiled module, in order of preference."""
    folders = [entry for entry in os.environ.get(PATH_VARIABLE, "").split(os.pathsep) if entry]
    if spec := importlib.util.find_spec("dynquant_hf_native"):
        folders += spec.submodule_search_locations or []
    return [Path(folder) for folder in folders]


@cache
def load(name: str) -> ModuleType | str:
    """The module `_cpu` or `_cuda`, or the reason why none can be used."""
    problems = []
    for folder in search_path():
        for suffix in importlib.machinery.EXTENSION_SUFFIXES:
            if (path := folder / f"{name}{suffix}").is_file():
                loader = importlib.machinery.ExtensionFileLoader(name, str(path))
                try:
                    module = loader.create_module(importlib.machinery.ModuleSpec(name, loader, origin=str(path)))
                except ImportError as error:
                    problems.append(f"{path} does not load ({error})")
                    continue
                if module.ABI == ABI:
                    return module
                problems.append(f"{path} was built for ABI {module.ABI}, but this version needs ABI {ABI}")
    return "; ".join(problems) or f"the compiled module {name} is not installed"
