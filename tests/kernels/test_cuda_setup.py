"""The parts of the CUDA backend that need no GPU: its refusals, its launch rule and its choice of architectures."""

import json
import os
import shutil
import subprocess
from array import array
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynquant_hf.kernels import native
from dynquant_hf.kernels.cuda import backend as cuda
from dynquant_hf.kernels.cuda import shapes

ARCHITECTURES = Path(__file__).parents[2] / "csrc/cuda/architectures.cmake"


@pytest.fixture
def refusal(monkeypatch):
    """The refusal on a made-up machine, where no kernel loads."""

    def ask(capability, built, driver=13000, toolkit=13000):
        def probe(address, index):
            facts[1:] = array("i", (driver, toolkit))
            raise RuntimeError("it failed")

        facts = array("i", (0, 0, 0))
        module = SimpleNamespace(BUILD=json.dumps({"architectures": built}), probe=probe)
        properties = SimpleNamespace(major=capability // 10, minor=capability % 10, name="card")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
        monkeypatch.setattr(native, "load", lambda name: module)
        monkeypatch.setattr(cuda, "array", lambda *_: facts)
        monkeypatch.setattr(cuda, "_open", getattr(cuda._open, "__wrapped__", cuda._open))
        return cuda.CudaBackend().refusal(torch.device("cuda", 0))

    return ask


def test_a_refusal_gives_the_cause_and_the_cure(refusal):
    assert "need sm_75 or newer, and the card is sm_70" in refusal(70, ["sm_75"])
    assert "built for sm_90a, but this GPU is sm_86" in refusal(86, ["sm_90a"])
    assert "DYNQUANT_CUDA_ARCHS=75" in refusal(75, ["sm_80", "compute_80"])
    assert "DYNQUANT_CUDA_ARCHS=120" in refusal(120, ["sm_80", "sm_90a"])
    assert "CUDA 13.0, but the driver supports only CUDA 12.4; update" in refusal(86, ["sm_80"], driver=12040)
    assert "CUDA 12.8, but the driver supports only CUDA 12.4" in refusal(90, ["compute_80"], 12040, 12080)
    assert "it failed" in refusal(80, ["sm_80"], 12040, 12080)


def test_rocm_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "ROCm" in cuda.CudaBackend().refusal(torch.device("cuda", 0))


@given(
    architecture=st.sampled_from([75, 80, 89, 90, 120]),
    multiprocessors=st.integers(1, 200),
    n=st.integers(1, 2**26),
    k=st.integers(1, 2**22),
    m=st.integers(1, 512),
)
def test_every_launch_shape_is_one_that_the_kernels_take(architecture, multiprocessors, n, k, m):
    gpu = shapes.Gpu(0, architecture, multiprocessors)
    for decode in (shapes.decode_shape(gpu, n, k), shapes.decode_shape(gpu, n, k, m)):
        assert min(decode.tiles, decode.splits) >= 1
        assert decode.tiles * decode.splits <= 16
    for tiled in (shapes.tiled_shape(gpu, n, k, m), shapes.routed_shape(gpu, 8 * m, 16)):
        assert tiled.tokens in ((32, 64, 128) if architecture == 90 else (32, 64))
        assert 1 <= tiled.warpgroups <= 4
        assert 1 <= tiled.splits <= shapes.ceil_div(k, 128)


@pytest.mark.skipif(not shutil.which("cmake") or os.name != "posix", reason="needs cmake and a shell")
@pytest.mark.parametrize(
    ("variables", "gpus", "expected"),
    [
        ({}, "", "sm_80;compute_80"),
        ({}, "8.6 9.0 8.6 6.1", "sm_86;sm_90a"),
        ({}, "12.0", "sm_80;compute_80"),
        ({"TORCH_CUDA_ARCH_LIST": "7.5 9.0a;8.9+PTX"}, "8.6", "sm_75;sm_90a;sm_89;compute_89"),
        ({"TORCH_CUDA_ARCH_LIST": "7.5", "DYNQUANT_CUDA_ARCHS": "sm_80,75-virtual"}, "", "sm_80;compute_75"),
        ({"DYNQUANT_CUDA_ARCHS": "release"}, "", "sm_75;sm_80;sm_86;sm_89;sm_90a;compute_90"),
        ({"DYNQUANT_CUDA_ARCHS": "80;70"}, "", 'architecture "70" in DYNQUANT_CUDA_ARCHS'),
        ({"TORCH_CUDA_ARCH_LIST": "12.0"}, "", 'architecture "12.0" in TORCH_CUDA_ARCH_LIST'),
    ],
)
def test_the_choice_of_architectures(tmp_path, variables, gpus, expected):
    for name, output in {"nvcc": "sm_70 sm_75 sm_80 sm_86 sm_89 sm_90", "nvidia-smi": gpus}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {output}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "run.cmake").write_text(f'cmake_minimum_required(VERSION 3.26)\ninclude("{ARCHITECTURES}")\n')
    command = ["cmake", f"-DCMAKE_CUDA_COMPILER={tmp_path / 'nvcc'}", "-P", tmp_path / "run.cmake"]
    environment = variables | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if expected.startswith("sm_"):
        assert result.stdout.split()[-1] == expected
    else:
        assert result.returncode != 0
        assert expected in " ".join(result.stderr.split())
