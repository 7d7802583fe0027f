import pytest
import torch

from dynquant_hf.train import frozen
from tests.generate.conftest import device  # noqa: F401
from tests.kernels.training import InTorch

IN_TORCH = InTorch("cpu")


@pytest.fixture(params=["cpu", "cuda" if torch.cuda.is_available() else "cuda's steps in torch"])
def place(request, monkeypatch):
    """A device. Without a GPU, the stages that it would get run on the CPU."""
    if request.param in ("cpu", "cuda"):
        return request.param
    monkeypatch.setattr(frozen, "kernels_for", lambda *_: IN_TORCH)
    return "cpu"
