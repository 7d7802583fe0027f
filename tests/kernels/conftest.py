from dataclasses import dataclass

import pytest
import torch

from dynquant_hf.kernels import registry


@dataclass(frozen=True)
class Target:
    """A backend on a device, and the relative errors that it promises."""

    backend: str
    device: torch.device

    def tolerance(self, dtype, exact=True):
        if self.backend == "cpu" and not exact:
            return 0.015
        if self.backend == "cuda" and dtype == torch.float32 and not exact:
            return 0.006  # a few rows are multiplied in bfloat16
        return {torch.float32: 1e-5, torch.float16: 0.001, torch.bfloat16: 0.006}[dtype]


def targets():
    """The reference, and each backend on the devices it is meant for. One that refuses fails its tests."""
    devices = [torch.device("cpu")] + [torch.device("cuda", 0)] * torch.cuda.is_available()
    return [
        Target(name, device)
        for name, backend in registry.backends().items()
        for device in devices
        if registry.is_meant_for(backend, device)
    ]


@pytest.fixture(scope="session", params=targets(), ids=lambda target: f"{target.backend}_on_{target.device.type}")
def target(request):
    return request.param
