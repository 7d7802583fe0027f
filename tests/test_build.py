"""The build's options, as far as CMake's configure step. scripts/check_dist.py runs whole builds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")

    def configure(*definitions, **variables):
        command = ["cmake", "-S", Path(__file__).parents[1], "-B", folder, f"-DPython_EXECUTABLE={sys.executable}"]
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


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_an_unsupported_architecture_is_refused_by_name(configure):
    succeeded, output = configure(CUDACXX=shutil.which("nvcc"), TORCH_CUDA_ARCH_LIST="6.1;8.6")
    assert not succeeded
    assert '"6.1" in TORCH_CUDA_ARCH_LIST' in output
