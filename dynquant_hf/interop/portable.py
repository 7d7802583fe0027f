"""Which packed weights compressed-tensors holds exactly, and their tensors in its `pack-quantized` format."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.format import PackedWeight, grid
from dynquant_hf.format.codes import unpack_codes
from dynquant_hf.format.layout import BLOCK
from dynquant_hf.interop.streams import pack_stream

REMEDY = "Quantize the float model with DynQuantConfig(portable=True)."


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int
    symmetric: bool

    def to_dict(self) -> dict[str, Any]:
        """The `weights` of a config group."""
        by_row = self.group_size == -1
        return {
            "type": "int",
            "num_bits": self.bits,
            "symmetric": self.symmetric,
            "strategy": "channel" if by_row else "group",
            "group_size": None if by_row else self.group_size,
            "dynamic": False,
        }


def scheme_of(name: str, weight: PackedWeight) -> Scheme:
    """Raises unless the weight can be exported exactly."""
    layout, (_, zero) = weight.layout, _grid(weight)
    # The format has no short last group, so ours may have to be cut smaller.
    whole = layout.group_size == -1 or layout.in_features < layout.group_size
    group_size = -1 if whole else math.gcd(layout.group_size, layout.in_features)
    faults = {
        "has a scale for each column": layout.has_col_scale,
        "has its columns reordered (act-order)": layout.has_perm,
        "has zero points that are not integer codes": (zero != zero.round().clamp(0, 2**layout.bits - 1)).any(),
        f"has {layout.in_features} inputs, which no group size divides": 0 < group_size < BLOCK,
    }
    if found := [fault for fault, present in faults.items() if present]:
        raise ValueError(f"{name} {' and '.join(found)}, which compressed-tensors cannot hold. {REMEDY}")
    return Scheme(layout.bits, group_size, bool((zero == 2 ** (layout.bits - 1)).all()))


def joint_scheme(schemes: Mapping[str, Scheme]) -> Scheme:
    """For layers that vLLM fuses. Smaller groups and explicit zero points change no weight."""
    widths = {name: scheme.bits for name, scheme in schemes.items()}
    if len(set(widths.values())) > 1:
        raise ValueError(f"vLLM runs these layers as one, but their widths differ: {widths}. {REMEDY}")
    sizes = {scheme.group_size for scheme in schemes.values()} - {-1}
    symmetric = all(scheme.symmetric for scheme in schemes.values())
    return Scheme(max(widths.values()), min(sizes, default=-1), symmetric)


def export_tensors(weight: PackedWeight, rows: Tensor, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
    """Some rows of the weight as one module. Scales take `dtype` if that changes none of them."""
    layout, columns = weight.layout, weight.layout.in_features
    part = PackedWeight(layout, weight.codes[rows], weight.groups[rows], weight.row_scale[rows])
    step = columns if scheme.group_size == -1 else scheme.group_size
    group = torch.arange(0, columns, step, device=weight.device) // layout.group_length
    scale, zero = (term[:, group] for term in _grid(part))
    exact = (each for each in (dtype, torch.float16, torch.float32) if torch.equal(scale.to(each).float(), scale))
    tensors = {
        "weight_packed": pack_stream(unpack_codes(part.codes, layout.bits, columns), layout.bits),
        "weight_scale": scale.to(next(exact)),
        "weight_shape": torch.tensor([len(rows), columns]),
    }
    if not scheme.symmetric:
        tensors["weight_zero_point"] = pack_stream(zero.T.to(torch.uint8).contiguous(), layout.bits).T
    return tensors


def _grid(weight: PackedWeight) -> tuple[Tensor, Tensor]:
    """Each group's whole scale and its zero point, which means nothing where the scale is 0."""
    layout = weight.layout
    scale, centre = grid.decode_groups(weight.groups, layout.bits, layout.wide)
    scale = scale * grid.decode_bfloat16(weight.row_scale)[:, None]
    return scale, torch.where(scale == 0, 0, centre) + 2 ** (layout.bits - 1)
