"""The backend over the compiled `_cuda` module."""

import torch

from dynquant_hf.kernels import native
from dynquant_hf.kernels.backend import Backend


class CudaBackend(Backend):
    name = "cuda"
    priority = 100
    device_types = ("cuda",)

    def refusal(self, device: torch.device) -> str | None:
        module = native.load("_cuda")
        return module if isinstance(module, str) else None
