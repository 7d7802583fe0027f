"""Finds the CUDA compilers on this machine, in the places where csrc/toolkit.cmake looks."""

import os
import re
import shutil
import subprocess
from glob import glob
from pathlib import Path

_HOMES = ("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT", "CONDA_PREFIX")
_SYSTEM = ("/usr/local/cuda", "/opt/cuda", "/usr/local/cuda-*")


def find_compilers() -> dict[Path, tuple[int, int]]:
    """Each `nvcc` that runs, with its CUDA version. Those that the environment names come first."""
    named = [os.environ.get("CUDACXX", ""), *(f"{home}/bin/nvcc" for home in map(os.environ.get, _HOMES) if home)]
    on_path = [os.path.join(folder, "nvcc") for folder in os.get_exec_path() if folder]
    system = [path for pattern in _SYSTEM for path in sorted(glob(f"{pattern}/bin/nvcc"))]
    found = {}
    for path in dict.fromkeys(filter(None, map(shutil.which, named + on_path + system))):
        banner = subprocess.run([path, "--version"], capture_output=True).stdout
        if release := re.search(rb"release (\d+)\.(\d+)", banner):
            found[Path(path)] = int(release[1]), int(release[2])
    return found
