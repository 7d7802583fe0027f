"""What a device does quickly."""

import torch

from dynquant_hf.kernels.torch_private import has_avx512_bfloat16


def has_fast_bfloat16(device: torch.device) -> bool:
    """Without instructions for it, torch multiplies bfloat16 several times more slowly than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and has_avx512_bfloat16()
