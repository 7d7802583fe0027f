"""The plan and the handling of files. The download and the compiler are stood in for: a real run takes minutes."""

import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

from dynquant_hf.cli import compilers, install_cuda
from dynquant_hf.kernels import native

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the command is for Linux")
ELSEWHERE = ("install-cuda", "--cuda", "13.0", "--arch", "86")


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """No driver or nvcc, an empty cache, and a build that writes its architectures into the module's file."""

    def build(plan, tools, scratch):
        (module := scratch / "_cuda.abi3.so").write_text(" ".join(plan.architectures))
        return module

    def open_module(name, path):
        module = ModuleType(name)
        module.BUILD = json.dumps({"cuda": "13.0", "architectures": path.read_text().split()})
        return module

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(native.PATH_VARIABLE, raising=False)
    monkeypatch.setattr(install_cuda, "_driver_version", lambda: None)
    for name in ("CUDACXX", *compilers._HOMES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(compilers, "_SYSTEM", (f"{tmp_path}/cuda-*",))
    monkeypatch.setattr(install_cuda, "_check_host", lambda: None)
    monkeypatch.setattr(install_cuda, "_download", lambda requirements, tools, scratch: tools.mkdir())
    monkeypatch.setattr(install_cuda, "_build", build)
    monkeypatch.setattr(native, "open_module", open_module)


def loaded():
    return json.loads(native.load.__wrapped__("_cuda").BUILD)["architectures"]


def test_dump_follows_the_driver_and_changes_nothing(dynquant, tmp_path, monkeypatch):
    monkeypatch.setattr(install_cuda, "_driver_version", lambda: (13, 1))
    plan = json.loads(dynquant("install-cuda", "--dump", "--arch", "8.6,90+PTX", "--prefix", tmp_path / "p").stdout)
    assert (plan["cuda"], plan["architectures"]) == ("13.1", ["8.6", "90+PTX"])
    assert plan["requirements"][-1].endswith(">=13.0,<13.2")
    assert not any("torch" in requirement for requirement in plan["requirements"])
    assert Path(plan["sources"], "csrc/cuda/CMakeLists.txt").is_file()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("driver", "options", "message"),
    [
        (None, ["--arch", "86"], "No NVIDIA driver"),
        ((12, 4), ["--arch", "86"], "--nvcc"),
        ((11, 8), ["--arch", "86"], "Update the driver"),
        ((12, 4), ["--arch", "86", "--cuda", "13.0"], "12.4 at most"),
        (None, ["--arch", "86", "--cuda", "latest"], "not a version"),
        (None, ["--arch", "ampere", "--cuda", "13.0"], "--arch ampere"),
    ],
)
def test_refusals(dynquant, tmp_path, monkeypatch, driver, options, message):
    monkeypatch.setattr(install_cuda, "_driver_version", lambda: driver)
    assert message in dynquant.error("install-cuda", *options)
    assert not os.listdir(tmp_path)


def toolkit(home, version):
    (home / "bin").mkdir(parents=True)
    (nvcc := home / "bin/nvcc").write_text(f"#!/bin/sh\necho Cuda compilation tools, release {version}\n")
    nvcc.chmod(0o755)
    return str(nvcc)


@pytest.mark.parametrize(("driver", "chosen"), [((12, 9), "12.8"), ((12, 6), "12.4"), ((12, 2), "12.4")])
def test_a_cuda_12_driver_gets_the_nearest_local_compiler(dynquant, tmp_path, monkeypatch, driver, chosen):
    monkeypatch.setattr(install_cuda, "_driver_version", lambda: driver)
    paths = {each: toolkit(tmp_path / f"cuda-{each}", each) for each in ("11.8", "12.0", "12.4", "12.8", "13.0")}
    plan = dynquant.json("install-cuda", "--arch", "75")
    assert (plan["nvcc"], plan["cuda"]) == (paths[chosen], None)
    assert not any("cuda" in requirement for requirement in plan["requirements"])
    assert loaded() == ["75"]


@pytest.mark.parametrize(("variable", "part"), [("CONDA_PREFIX", ""), ("PATH", "bin"), ("CUDACXX", "bin/nvcc")])
def test_the_advice_for_a_cuda_12_driver_works(dynquant, tmp_path, monkeypatch, variable, part):
    monkeypatch.setattr(install_cuda, "_driver_version", lambda: (12, 0))
    too_new = toolkit(tmp_path / "cuda-13.0", "13.0")
    message = dynquant.error("install-cuda", "--arch", "75")
    assert f"{too_new} is from CUDA 13.0" in message
    nvcc = toolkit(tmp_path / "conda", re.search(r"cuda-version=([\d.]+)", message)[1])
    monkeypatch.setenv(variable, str(tmp_path / "conda" / part))
    assert dynquant.json("install-cuda", "--arch", "75")["nvcc"] == nvcc


def test_a_machine_with_no_driver_builds_with_either_compiler_but_not_both(dynquant, tmp_path):
    own = ("--nvcc", toolkit(tmp_path / "own", "12.4"))
    assert "give --cuda and --arch" in dynquant.error("install-cuda")
    assert "--nvcc to use your own, not both" in dynquant.error(*ELSEWHERE, *own)
    assert dynquant.json(*ELSEWHERE)["cuda"] == "13.0" and loaded() == ["86"]
    assert dynquant.json("install-cuda", "--arch", "75", *own)["nvcc"] == own[1] and loaded() == ["75"]


def test_the_loader_finds_the_latest_build_in_any_prefix(dynquant, tmp_path):
    dynquant(*ELSEWHERE)
    assert loaded() == ["86"]
    dynquant(*ELSEWHERE, "--arch", "89", "--prefix", tmp_path / "other")
    assert loaded() == ["86", "89"]
    dynquant(*ELSEWHERE, "--arch", "90")
    assert loaded() == ["86", "90"]


def test_an_interrupted_run_leaves_the_previous_state(dynquant, tmp_path, monkeypatch):
    def interrupted(plan, tools, scratch):
        (scratch / "_cuda.abi3.so").write_text("half")
        raise KeyboardInterrupt

    dynquant(*ELSEWHERE)
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(install_cuda, "_build", interrupted)
    dynquant("install-cuda", "--cuda", "13.1", "--arch", "90", code=130)
    assert sorted(tmp_path.rglob("*")) == before
    assert loaded() == ["86"]


def test_a_build_of_other_sources_is_not_looked_for(dynquant, tmp_path, monkeypatch):
    module = Path(dynquant.json(*ELSEWHERE)["module"])
    assert module.parent in native.search_path()
    (newer := tmp_path / "newer/csrc/cuda").mkdir(parents=True)
    (newer / "module.cpp").write_text("// changed")
    monkeypatch.setattr(native, "sources", lambda: tmp_path / "newer")
    assert module.parent not in native.search_path()
