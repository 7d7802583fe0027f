"""The backend over the compiled `_cpu` module."""

import torch

from dynquant_hf.kernels import native
from dynquant_hf.kernels.backend import Backend


class CpuBackend(Backend):
    name = "cpu"
    priority = 100
    device_types = ("cpu",)

    def refusal(self, device: torch.device) -> str | None:
        module = native.load("_cpu")
        return module if isinstance(module, str) else None
