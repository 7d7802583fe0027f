"""`dynquant install-cuda`. Tools go into a folder of their own, so the user's packages are never touched."""

import ctypes
import hashlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
import torch

from dynquant_hf.checkpoint.staging import staged
from dynquant_hf.cli.compilers import find_compilers
from dynquant_hf.cli.outcome import Outcome
from dynquant_hf.kernels import native

_MODULE = "_cuda.abi3.so"
_BUILD_TOOLS = ("cmake>=3.26", "ninja")
# NVIDIA's wheels for CUDA 12 hold ptxas but no nvcc.
_FIRST_WHEELS = (13, 0)
_OLDEST_COMPILER = (12, 2)  # csrc/toolkit.cmake
_BYTES_PER_JOB = 2 * 10**9


@dataclass(frozen=True)
class BuildPlan:
    driver: str | None
    #: The newest CUDA to download; None with a local `nvcc`.
    cuda: str | None
    nvcc: str | None
    architectures: list[str]
    requirements: list[str]
    prefix: str
    tools: str
    sources: str
    module: str
    #: Where the loader looks: the module itself, or a link to it.
    link: str


def run(
    prefix: Path | None, cuda: str | None, architectures: list[str] | None, nvcc: Path | None, dump: bool
) -> Outcome:
    plan = plan_build(prefix, cuda, architectures, nvcc)
    if dump:
        return Outcome(asdict(plan), None)
    _check_host()
    for folder in (plan.prefix, native.user_cache()):
        os.makedirs(folder, exist_ok=True)
    # Until the final renames everything happens here, so a failure or an interruption leaves the previous state.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=plan.prefix) as name:
        scratch, tools = Path(name), Path(plan.tools)
        if not tools.is_dir():
            tools = scratch / "tools"
            _download(plan.requirements, tools, scratch)
        built = _build(plan, tools, scratch)
        module = native.open_module("_cuda", built)
        if isinstance(module, str):
            raise RuntimeError(f"The new module was not installed: {module}.")
        if not os.path.isdir(plan.tools):
            _move(tools, plan.tools)
        _move(built, plan.module)
    if plan.link != plan.module:
        with staged(Path(plan.link)) as link:
            link.symlink_to(plan.module)
    stamp = json.loads(module.BUILD)
    text = f"Built {plan.module} for {', '.join(stamp['architectures'])} with CUDA {stamp['cuda']}."
    return Outcome({**asdict(plan), "build": stamp}, f"{text}\nRun `dynquant doctor` to test it.")


def plan_build(prefix: Path | None, cuda: str | None, architectures: list[str] | None, nvcc: Path | None) -> BuildPlan:
    if sys.platform != "linux":
        raise RuntimeError("install-cuda works on Linux only; elsewhere, install a CUDA toolkit and then dynquant-hf.")
    if cuda and nvcc:
        raise ValueError("Give --cuda to download a compiler or --nvcc to use your own, not both.")
    driver, requirements = _driver_version(), list(_BUILD_TOOLS)
    version = None if nvcc else _choose_version(cuda, driver)
    if version and version < _FIRST_WHEELS:
        nvcc, version = _local_compiler(version), None
    if version:
        # A driver may be newer than any wheel, so without --cuda its version is only a ceiling.
        lowest = _dotted(version if cuda else _FIRST_WHEELS)
        requirements.append(f"cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]>={lowest},<{version[0]}.{version[1] + 1}")
    cache = native.user_cache().resolve()
    prefix = cache if prefix is None else prefix.expanduser().resolve()
    key = hashlib.sha256(f"{sysconfig.get_platform()} {requirements}".encode()).hexdigest()[:8]
    return BuildPlan(
        driver=_dotted(driver) if driver else None,
        cuda=_dotted(version) if version else None,
        nvcc=str(nvcc.absolute()) if nvcc else None,
        architectures=_choose_architectures(architectures),
        requirements=requirements,
        prefix=str(prefix),
        tools=str(prefix / "tools" / key),
        sources=str(native.sources()),
        module=str(native.built_folder(prefix) / _MODULE),
        link=str(native.built_folder(cache) / _MODULE),
    )


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports."""
    number = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def _choose_version(cuda: str | None, driver: tuple[int, int] | None) -> tuple[int, int]:
    version = driver
    if cuda is not None:
        if not (found := re.fullmatch(r"(\d+)(?:\.(\d+))?", cuda)):
            raise ValueError(f"--cuda {cuda} is not a version such as 13.0.")
        version = int(found[1]), int(found[2] or 0)
    if version is None:
        raise RuntimeError("No NVIDIA driver was found. To build for another machine, give --cuda and --arch.")
    if driver and version[0] > driver[0]:
        raise ValueError(f"--cuda {cuda} would not run: the driver supports CUDA {_dotted(driver)} at most.")
    return version


def _local_compiler(version: tuple[int, int]) -> Path:
    """Machine code runs under any driver of its major version, but PTX needs a driver as new as its compiler."""
    if version[0] < _OLDEST_COMPILER[0]:
        raise RuntimeError(f"The kernels need CUDA 12 (driver 525) or 13, not {_dotted(version)}. Update the driver.")
    found = find_compilers()
    suitable = [path for path, own in found.items() if own >= _OLDEST_COMPILER and own[0] == version[0]]
    if suitable:
        return min(suitable, key=lambda path: (found[path] > version, abs(found[path][1] - version[1])))
    others = "".join(f" {path} is from CUDA {_dotted(own)}." for path, own in found.items())
    raise RuntimeError(
        f"CUDA {_dotted(version)} needs an nvcc from {_dotted(_OLDEST_COMPILER)} to 12.9, which NVIDIA's wheels do not "
        f"include, and none was found.{others} Run `conda install -c conda-forge cuda-nvcc "
        f"cuda-version={_dotted(max(version, _OLDEST_COMPILER))}` and then this command again, or name a compiler with "
        "--nvcc, or update the driver to 580. Until then the Triton backend runs, which needs no nvcc."
    )


def _choose_architectures(given: list[str] | None) -> list[str]:
    """Only the spelling is checked here. The build refuses those that its compiler does not know."""
    chosen = " ".join(given or ()).replace(",", " ").replace(";", " ").split()
    for entry in chosen:
        if chosen != ["release"] and not re.fullmatch(r"(sm_)?\d{1,2}\.?\d[af]?(\+PTX|-virtual)?", entry):
            raise ValueError(f"--arch {entry} is not a compute capability such as 86 or 9.0+PTX, nor `release` alone.")
    if not chosen and torch.version.cuda and torch.cuda.is_available():
        chosen = ["{}{}".format(*torch.cuda.get_device_capability(i)) for i in range(torch.cuda.device_count())]
    if not chosen:
        raise RuntimeError(f"torch {torch.__version__} sees no NVIDIA GPU. To build for another machine, give --arch.")
    return list(dict.fromkeys(chosen))


def _check_host() -> None:
    if not os.environ.get("CXX") and not shutil.which("g++"):
        raise RuntimeError("nvcc needs a C++ compiler. Install g++, as with `apt install g++`, or set CXX.")
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise RuntimeError("Python's headers are missing. Install them, as with `apt install python3-dev`.")


def _download(requirements: list[str], tools: Path, scratch: Path) -> None:
    if importlib.util.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install", "--no-user", "--no-warn-conflicts"]
    elif uv := shutil.which("uv"):
        installer = [uv, "pip", "install", "--python", sys.executable]
    else:
        raise RuntimeError("Downloading the compiler needs pip or uv; run `python -m ensurepip`.")
    command = [*installer, "--quiet", "--only-binary", ":all:", "--target", str(tools), *requirements]
    _step(f"Downloading {', '.join(requirements)}", command, scratch)


def _build(plan: BuildPlan, tools: Path, scratch: Path) -> Path:
    nvcc = plan.nvcc or next(tools.glob("nvidia/*/bin/nvcc"), None)
    if nvcc is None:
        raise RuntimeError(f"{plan.requirements[-1]} gave no nvcc; delete {plan.tools} or give another --cuda.")
    cmake, build = str(tools / "cmake/data/bin/cmake"), scratch / "build"
    definitions = {
        "CMAKE_MAKE_PROGRAM": tools / "bin/ninja",
        "CMAKE_CUDA_COMPILER": nvcc,
        "Python_EXECUTABLE": sys.executable,
        "DYNQUANT_BUILD_CPU": "OFF",
        "DYNQUANT_BUILD_CUDA": "ON",
        "DYNQUANT_REQUIRE_CUDA": "ON",
        "DYNQUANT_CUDA_ARCHS": " ".join(plan.architectures),
    }
    configure = [cmake, "-S", plan.sources, "-B", str(build), "-G", "Ninja", "--log-level=WARNING"]
    _step("Configuring", [*configure, *(f"-D{name}={value}" for name, value in definitions.items())], scratch)
    jobs = max(1, min(len(os.sched_getaffinity(0)), psutil.virtual_memory().available // _BYTES_PER_JOB))
    parallel = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(jobs)
    _step("Compiling, which takes minutes", [cmake, "--build", str(build), "--parallel", parallel], scratch)
    return next(build.rglob(_MODULE))


def _step(title: str, command: list[str], scratch: Path) -> None:
    print(f"{title} ...", flush=True)
    # In a process group of its own, so that an interruption can stop every compiler before their folder is removed.
    environment = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen(command, stdout=2, env=environment, start_new_session=True) as process:
        try:
            process.wait()
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()
            raise
    if process.returncode:
        raise RuntimeError(f"{title.split()[0].rstrip(',')} failed, for the reason above. Nothing was changed.")


def _move(source: Path, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    os.replace(source, target)
