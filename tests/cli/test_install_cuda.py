"""The plan and the handling of files. The download and the compiler are stood in for: a real run takes minutes."""

import json
import os
import sys
from pathlib import Path
from types import ModuleType

import pytest

from dynquant_hf.cli import install_cuda
from dynquant_hf.kernels import native

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the command is for Linux")
ELSEWHERE = ("install-cuda", "--cuda", "13.0", "--arch", "86")


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """No driver, an empty cache, and a build that writes its architectures into the module's file."""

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
        ((12, 4), ["--arch", "86", "--cuda", "13.0"], "12.4 at most"),
        (None, ["--arch", "86", "--cuda", "latest"], "not a version"),
        (None, ["--arch", "ampere", "--cuda", "13.0"], "--arch ampere"),
    ],
)
def test_refusals(dynquant, tmp_path, monkeypatch, driver, options, message):
    monkeypatch.setattr(install_cuda, "_driver_version", lambda: driver)
    assert message in dynquant.error("install-cuda", *options)
    assert not os.listdir(tmp_path)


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
