"""The affine encoding, in which each group of weights has its own evenly spaced grid."""

import torch
from torch import Tensor

from dynquant_hf.format import grid
from dynquant_hf.format.codes import unpack_codes
from dynquant_hf.format.layout import Layout, TensorSpecs
from dynquant_hf.format.packed import PackedWeight, require

#: The values of `Layout.encoding` that are affine. They store a group's grid in two bytes and in four.
NAMES = ("compact", "wide")
FORMAT_VERSION = 1
TENSOR_NAMES: tuple[str, ...] = ("codes", "groups", "row_scale", "col_scale", "perm")


def check_layout(layout: Layout) -> None:
    """Every combination of valid fields is valid."""


def tensor_specs(layout: Layout) -> TensorSpecs:
    """16-bit values are stored as bytes: casts would change a float tensor, and NCCL cannot send int16."""
    columns = layout.experts * layout.in_features
    specs: TensorSpecs = {
        "codes": ((layout.rows, layout.blocks * layout.bits), torch.int32),
        "groups": ((layout.rows, layout.groups_per_row * (4 if layout.wide else 2)), torch.uint8),
        "row_scale": ((layout.rows, 2), torch.uint8),
    }
    if layout.has_col_scale:
        specs["col_scale"] = ((columns, 2), torch.uint8)
    if layout.has_perm:
        specs["perm"] = ((columns,), torch.int32)
    return specs


def check_values(weight: PackedWeight) -> None:
    """Any bit pattern is a valid code, so only the other tensors are checked."""
    layout = weight.layout
    require(grid.decode_bfloat16(weight.row_scale).isfinite(), "row_scale must be finite")
    if layout.wide:
        scale, centre = grid.decode_groups(weight.groups, layout.bits, wide=True)
        require(scale.abs() <= grid.MAX_WIDE_SCALE, f"groups must hold scales within ±{grid.MAX_WIDE_SCALE}")
        require(centre.abs() <= grid.MAX_WIDE_CENTRE, f"groups must hold centres within ±{grid.MAX_WIDE_CENTRE}")
    if weight.col_scale is not None:
        values, (low, high) = grid.decode_bfloat16(weight.col_scale), grid.COL_SCALE_RANGE
        require((values >= low) & (values <= high), f"col_scale must lie between {low} and {high}")
    if weight.perm is not None:
        ordered = weight.perm.view(layout.experts, -1).sort(dim=1).values
        expected = torch.arange(layout.in_features, device=weight.device)
        require(ordered == expected, f"perm must be a permutation of 0 to {layout.in_features - 1}")


def decode(weight: PackedWeight, rows: Tensor) -> Tensor:
    layout, columns = weight.layout, weight.layout.in_features
    scale, centre = grid.decode_groups(weight.groups.index_select(0, rows), layout.bits, layout.wide)
    scale = scale * grid.decode_bfloat16(weight.row_scale.index_select(0, rows))[:, None]
    group = torch.arange(columns, device=weight.device) // layout.group_length
    codes = unpack_codes(weight.codes.index_select(0, rows), layout.bits, columns)
    values = (codes.float() - 2 ** (layout.bits - 1) - centre[:, group]) * scale[:, group]
    expert = rows // layout.out_features
    if weight.col_scale is not None:
        values *= grid.decode_bfloat16(weight.col_scale).view(-1, columns)[expert]
    if weight.perm is not None:
        values = torch.empty_like(values).scatter_(1, weight.perm.view(-1, columns).long()[expert], values)
    return values
