"""What a device does quickly."""

import torch


def has_fast_bfloat16(device: torch.device) -> bool:
    """Without instructions for it, torch multiplies bfloat16 several times more slowly than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
