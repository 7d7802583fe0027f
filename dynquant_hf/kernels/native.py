"""Finds and loads the compiled modules.

They are installed in a package of their own, `dynquant_hf_native`, so that a source checkout in the working
directory cannot hide them.
"""

import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import json
import os
import platform
import shlex
from functools import cache
from pathlib import Path
from types import ModuleType

ABI = 5  # csrc/include/abi.h
PATH_VARIABLE = "DYNQUANT_NATIVE_PATH"


def sources() -> Path:
    """The folder with CMakeLists.txt and csrc/: the copy in the package, or else the checkout around it."""
    package = Path(__file__).parents[1]
    return shipped if (shipped := package / "_source").is_dir() else package.parent


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "dynquant-hf"


def built_folder(prefix: Path) -> Path:
    """Where `dynquant install-cuda` puts the module. The name follows the sources, so an upgrade cannot load it."""
    digest = hashlib.sha256()
    for folder in ("include", "cuda"):
        for path in sorted((sources() / "csrc" / folder).rglob("*.*")):
            digest.update(path.read_bytes())
    return prefix / "modules" / f"{platform.machine()}-{digest.hexdigest()[:16]}"


def search_path() -> list[Path]:
    """The folders that may hold a compiled module, in order of preference."""
    folders = [Path(entry) for entry in os.environ.get(PATH_VARIABLE, "").split(os.pathsep) if entry]
    if os.path.isdir(user_cache()):
        folders.append(built_folder(user_cache()))
    if spec := importlib.util.find_spec("dynquant_hf_native"):
        folders += map(Path, spec.submodule_search_locations or [])
    return folders


def open_module(name: str, path: Path) -> ModuleType | str:
    """The module in one file, or why it cannot be used."""
    loader = importlib.machinery.ExtensionFileLoader(name, str(path))
    try:
        module = loader.create_module(importlib.machinery.ModuleSpec(name, loader, origin=str(path)))
    except ImportError as error:
        return f"{path} does not load ({error})"
    if (abi := getattr(module, "ABI", None)) != ABI:
        return f"{path} was built for ABI {abi}, but this version needs ABI {ABI}"
    module.__file__ = str(path)
    return module


@cache
def load(name: str) -> ModuleType | str:
    """The module `_cpu` or `_cuda`, or the reason why none can be used."""
    problems = []
    for folder in search_path():
        for suffix in importlib.machinery.EXTENSION_SUFFIXES:
            if os.path.isfile(path := folder / f"{name}{suffix}"):
                if isinstance(found := open_module(name, path), ModuleType):
                    return found
                problems.append(found)
    cause = "; ".join(problems) or f"the compiled module {name} is not installed"
    # The cure for the CUDA module depends on the GPU, so its backend adds that.
    return f"{cause}; run `{_reinstall_command()}`" if name == "_cpu" else cause


def _reinstall_command() -> str:
    """The same install again, from wherever it came, leaving torch alone."""
    origin = str(sources())
    for distribution in importlib.metadata.distributions(name="dynquant-hf"):
        direct = json.loads(distribution.read_text("direct_url.json") or "{}")
        origin = direct.get("url", f"dynquant-hf=={distribution.version}")
        if vcs := direct.get("vcs_info"):
            origin = f"{vcs['vcs']}+{origin}@{vcs['commit_id']}"
    return f"pip install --force-reinstall --no-deps --no-cache-dir {shlex.quote(origin)}"
