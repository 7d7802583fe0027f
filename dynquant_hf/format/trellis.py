"""The trellis encoding, in which each row is rotated and then coded as one stream of bits."""

import torch
from torch import Tensor

from dynquant_hf.format import grid, stream
from dynquant_hf.format.layout import Layout, TensorSpecs, check_choice
from dynquant_hf.format.packed import PackedWeight, require
from dynquant_hf.format.rotation import unrotate_

NAME = "trellis"
FORMAT_VERSION = 2
TENSOR_NAMES: tuple[str, ...] = ("codes", "row_scale", "col_scale")
WIDTHS = tuple(stream.MULTIPLIERS)


def layout_of(out_features: int, in_features: int, bits: int, experts: int = 1) -> Layout:
    return Layout(out_features, in_features, bits, -1, NAME, has_col_scale=True, experts=experts)


def check_layout(layout: Layout) -> None:
    check_choice("for the trellis encoding, bits", layout.bits, WIDTHS)
    check_choice("for the trellis encoding, group_size", layout.group_size, [-1])
    check_choice("for the trellis encoding, has_col_scale", layout.has_col_scale, [True])
    check_choice("for the trellis encoding, has_perm", layout.has_perm, [False])


def tensor_specs(layout: Layout) -> TensorSpecs:
    return {
        "codes": ((layout.rows, layout.blocks * layout.bits), torch.int32),
        "row_scale": ((layout.rows, 2), torch.uint8),
        "col_scale": ((layout.experts * layout.in_features, 2), torch.uint8),
    }


def check_values(weight: PackedWeight) -> None:
    """Any bit pattern is a valid stream, so only the scales are checked."""
    require(grid.decode_bfloat16(weight.row_scale).isfinite(), "row_scale must be finite")
    sizes, (low, high) = grid.decode_bfloat16(weight.col_scale).abs(), grid.COL_SCALE_RANGE
    require((sizes >= low) & (sizes <= high), f"col_scale must lie between {low} and {high} in magnitude")


def decode(weight: PackedWeight, rows: Tensor) -> Tensor:
    layout, columns = weight.layout, weight.layout.in_features
    windows = stream.unpack_windows(weight.codes.index_select(0, rows), layout.bits, columns)
    values = unrotate_(stream.levels(layout.bits, weight.device)[windows])
    values *= grid.decode_bfloat16(weight.col_scale).view(-1, columns)[rows // layout.out_features]
    return values.mul_(grid.decode_bfloat16(weight.row_scale.index_select(0, rows))[:, None])
