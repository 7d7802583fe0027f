"""The refusals of the CUDA backend, which need no GPU."""

import json
from array import array
from types import SimpleNamespace

import pytest
import torch

from dynquant_hf.kernels import native
from dynquant_hf.kernels.cuda import backend as cuda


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
