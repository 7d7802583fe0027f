"""The build's options, as far as CMake's configure step. scripts/check_dist.py runs whole builds.

Every test also runs with the CMake that OLDEST_CMAKE names, which .ci/run installs.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
OLDEST = re.search(r'cmake.version = ">=(.*)"', PROJECT)[1]
NVCC = shutil.which(os.environ.get("CUDACXX") or "nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


@pytest.fixture(scope="module", params=["current", "oldest"])
def cmake(request):
    if request.param == "current":
        return shutil.which("cmake") or pytest.skip("needs CMake")
    program = os.environ.get("OLDEST_CMAKE") or pytest.skip("needs OLDEST_CMAKE")
    assert f"version {OLDEST}." in subprocess.check_output([program, "--version"], text=True)
    return program


@pytest.fixture(scope="module")
def configure(cmake, tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")

    def configure(*definitions, **variables):
        command = [cmake, "-S", ROOT, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("DYNQUANT_")}
        environment |= {"DYNQUANT_BUILD_CPU": "OFF", "CUDACXX": str(folder / "absent"), **variables}
        result = subprocess.run([*command, "-UDYNQUANT_*", *definitions], env=environment, capture_output=True)
        return result.returncode == 0, " ".join((result.stdout + result.stderr).decode().split())

    return configure


def test_a_missing_toolkit_is_an_error_only_when_cuda_is_required(configure):
    succeeded, output = configure()
    assert succeeded
    assert "building no CUDA module" in output
    for succeeded, output in (configure(DYNQUANT_REQUIRE_CUDA="1"), configure("-DDYNQUANT_REQUIRE_CUDA=ON")):
        assert not succeeded
        assert "set CUDACXX" in output
    assert configure("-DDYNQUANT_REQUIRE_CUDA=OFF", DYNQUANT_REQUIRE_CUDA="1")[0]


def test_a_misspelt_switch_is_refused(configure):
    succeeded, output = configure(DYNQUANT_BUILD_CUDA="of")
    assert not succeeded
    assert "must be ON or OFF" in output


def test_every_place_declares_the_same_oldest_cmake():
    files = ("pyproject.toml", "CMakeLists.txt", "dynquant_hf/cli/install_cuda.py")
    for text in ((ROOT / name).read_text(encoding="utf-8") for name in files):
        assert set(re.findall(r"(?:cmake>=|cmake_minimum_required\(VERSION )([\d.]+)", text)) == {OLDEST}


@pytest.mark.skipif(not NVCC, reason="needs nvcc")
def test_both_modules_configure_with_a_real_toolkit_and_an_inherited_list(configure):
    switches = {"DYNQUANT_BUILD_CPU": "ON", "DYNQUANT_REQUIRE_CUDA": "ON"}
    succeeded, output = configure(CUDACXX=NVCC, TORCH_CUDA_ARCH_LIST="6.1;Hopper+PTX", **switches)
    assert succeeded, output
    assert "CUDA architectures sm_90a;compute_90" in output


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
@pytest.mark.parametrize(
    ("own", "inherited", "gpus", "expected"),
    [
        ("", "", "", "sm_80;compute_80"),
        ("", "", "8.6 9.0 8.6 6.1", "sm_86;sm_90a"),
        ("", "", "12.0", "sm_80;compute_80"),
        ("", "7.5 9.0a;8.9+PTX", "", "sm_75;sm_90a;sm_89;compute_89"),
        ("", "7.0 7.5 8.0", "9.0", "sm_75;sm_80;sm_90a"),
        ("", "Ampere;Ada", "", "sm_80;sm_86;sm_89"),
        ("", "Pascal;Volta;Turing+PTX", "", "sm_75;compute_75"),
        ("", "8.6 12.0f", "", "sm_86;sm_80;compute_80"),
        ("", '"8.6 8.9"', "", "sm_86;sm_89"),
        ("", "All", "8.9", "sm_89"),
        ("", "6.1 [N/A] OFF release \\", "", "sm_80;compute_80"),
        ("", " ; ", "", "sm_80;compute_80"),
        ("sm_80,75-virtual", "7.5", "8.6", "sm_80;compute_75"),
        ("release", "", "", "sm_75;sm_80;sm_86;sm_89;sm_90a;compute_90"),
        ("80;70", "", "", 'architecture "70" in DYNQUANT_CUDA_ARCHS'),
        ("ampere", "", "", 'architecture "ampere" in DYNQUANT_CUDA_ARCHS'),
    ],
)
def test_the_choice_of_architectures(cmake, tmp_path, own, inherited, gpus, expected):
    for name, output in {"nvcc": "sm_70 sm_75 sm_80 sm_86 sm_89 sm_90", "nvidia-smi": gpus}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {output}\n")
        (tmp_path / name).chmod(0o755)
    script = f'cmake_minimum_required(VERSION {OLDEST})\ninclude("{ROOT}/csrc/cuda/architectures.cmake")\n'
    (tmp_path / "run.cmake").write_text(script)
    command = [cmake, f"-DCMAKE_CUDA_COMPILER={tmp_path / 'nvcc'}", "-P", tmp_path / "run.cmake"]
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    environment = {"DYNQUANT_CUDA_ARCHS": own, "TORCH_CUDA_ARCH_LIST": inherited, "PATH": path}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if expected.startswith("sm_"):
        assert (result.returncode, result.stdout.split()[-1]) == (0, expected), result.stderr
    else:
        assert result.returncode != 0
        assert expected in " ".join(result.stderr.split())


def test_the_release_wheel_is_built_for_cuda_12_drivers():
    """12.8 is the first to know sm_100 and sm_120, and its machine code runs under every CUDA 12 driver."""
    assert "cuda-minimal-build-12-8" in PROJECT
    assert 'CUDACXX = "/usr/local/cuda-12.8/bin/nvcc"' in PROJECT
