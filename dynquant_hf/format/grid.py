"""A group's grid, `scale * (code - 2**(bits - 1) - centre)`, and the two ways to store it.

The `snap_*` functions give the nearest value that can be stored, so that a fit can search among
grids that will be stored exactly.
"""

import torch
from torch import Tensor

# These bounds keep a decoded weight, before its row scale, finite in float16.
MAX_WIDE_SCALE = 2.0
MAX_WIDE_CENTRE = 16384.0
# Applying a column scale to float16 activations can then not overflow, and is exact in float16.
COL_SCALE_RANGE = (2.0**-14, 1.0)

# A compact scale is a float32 cut to 3 exponent and 5 mantissa bits, from 2**-8 to 63/64.
_MINIFLOAT_SHIFT = 18
_MINIFLOAT_BIAS = (127 - 8) << 5


def _scale_to_byte(scale: Tensor) -> Tensor:
    pattern = scale.clamp(2.0**-8, 63 / 64).view(torch.int32)
    return ((pattern + (1 << (_MINIFLOAT_SHIFT - 1))) >> _MINIFLOAT_SHIFT) - _MINIFLOAT_BIAS


def _byte_to_scale(byte: Tensor) -> Tensor:
    return ((byte.to(torch.int32) + _MINIFLOAT_BIAS) << _MINIFLOAT_SHIFT).view(torch.float32)


def snap_scale(scale: Tensor, wide: bool) -> Tensor:
    """The nearest positive storable scale."""
    if wide:
        return scale.clamp(2.0**-24, 1.0).half().float()
    return _byte_to_scale(_scale_to_byte(scale))


def snap_centre(centre: Tensor, bits: int, wide: bool, integer: bool = False) -> Tensor:
    """The nearest storable centre; with `integer`, the nearest whose zero point is itself a code."""
    half = 2 ** (bits - 1)
    if integer:
        return centre.round().clamp(-half, half - 1)
    if wide:
        return centre.clamp(-MAX_WIDE_CENTRE, MAX_WIDE_CENTRE).half().float()
    return (centre * (128 / half)).round().clamp(-128, 127) * (half / 128)


def encode_groups(scale: Tensor, centre: Tensor, bits: int, wide: bool) -> Tensor:
    """float32 `[rows, groups]` twice, to the stored bytes."""
    if wide:
        return torch.stack([scale, centre], dim=-1).half().flatten(1).view(torch.uint8)
    steps = (centre * 2.0 ** (8 - bits)).round().clamp(-128, 127).to(torch.int8).view(torch.uint8)
    return torch.stack([_scale_to_byte(scale).to(torch.uint8), steps], dim=-1).flatten(1)


def decode_groups(groups: Tensor, bits: int, wide: bool) -> tuple[Tensor, Tensor]:
    """The stored bytes to scale and centre, each float32 `[rows, groups]`."""
    if wide:
        values = groups.contiguous().view(torch.float16).float()
        return values[:, 0::2], values[:, 1::2]
    return _byte_to_scale(groups[:, 0::2]), groups.view(torch.int8)[:, 1::2].float() * 2.0 ** (bits - 8)


def encode_bfloat16(values: Tensor) -> Tensor:
    """Float `[n]` to uint8 `[n, 2]`: how row and column scales are stored."""
    return values.to(torch.bfloat16).contiguous().view(torch.uint8).view(-1, 2)


def decode_bfloat16(stored: Tensor) -> Tensor:
    return stored.contiguous().view(torch.bfloat16).float().flatten()
