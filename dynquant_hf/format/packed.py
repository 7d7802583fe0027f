"""A packed weight: its tensors, their validation, and the decoding that defines them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dynquant_hf.format import grid
from dynquant_hf.format.codes import unpack_codes
from dynquant_hf.format.layout import TENSOR_NAMES, Layout


@dataclass(frozen=True)
class PackedWeight:
    """The tensors of `layout.tensor_specs()`. Constructing one checks nothing; see the `check_*` methods."""

    layout: Layout
    codes: Tensor
    groups: Tensor
    row_scale: Tensor
    col_scale: Tensor | None = None
    perm: Tensor | None = None

    @classmethod
    def empty(cls, layout: Layout, device: torch.device | str) -> "PackedWeight":
        specs = layout.tensor_specs().items()
        return cls(layout, **{name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in specs})

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in TENSOR_NAMES if (tensor := getattr(self, name)) is not None}

    def to(self, device: torch.device | str) -> "PackedWeight":
        return PackedWeight(self.layout, **{name: tensor.to(device) for name, tensor in self.tensors().items()})

    def check_shapes(self) -> None:
        """Raise unless exactly the layout's tensors are here, with its shapes and dtypes, on one device."""
        specs, tensors = self.layout.tensor_specs(), self.tensors()
        if specs.keys() != tensors.keys():
            raise ValueError(f"the layout needs the tensors {list(specs)}, but there are {list(tensors)}.")
        for name, tensor in tensors.items():
            shape, dtype = specs[name]
            if tensor.shape != shape or tensor.dtype != dtype:
                raise ValueError(
                    f"{name} is {tensor.dtype} {list(tensor.shape)}, but {self.layout} needs {dtype} {list(shape)}."
                )
            if tensor.device != self.device:
                raise ValueError(f"{name} is on {tensor.device} and codes on {self.device}; move them together.")

    def check_values(self) -> None:
        """Raise for stored values outside the format's ranges. Any bit pattern is a valid code."""
        layout = self.layout
        _require(grid.decode_bfloat16(self.row_scale).isfinite(), "row_scale must be finite")
        if layout.wide:
            scale, centre = grid.decode_groups(self.groups, layout.bits, wide=True)
            _require(scale.abs() <= grid.MAX_WIDE_SCALE, f"groups must hold scales within ±{grid.MAX_WIDE_SCALE}")
            _require(centre.abs() <= grid.MAX_WIDE_CENTRE, f"groups must hold centres within ±{grid.MAX_WIDE_CENTRE}")
        if self.col_scale is not None:
            values, (low, high) = grid.decode_bfloat16(self.col_scale), grid.COL_SCALE_RANGE
            _require((values >= low) & (values <= high), f"col_scale must lie between {low} and {high}")
        if self.perm is not None:
            ordered = self.perm.view(layout.experts, -1).sort(dim=1).values
            expected = torch.arange(layout.in_features, device=self.device)
            _require(ordered == expected, f"perm must be a permutation of 0 to {layout.in_features - 1}")

    def decode(self, rows: Tensor) -> Tensor:
        """float32 `[len(rows), in_features]`: the given rows of the weight, by the format's definition."""
        layout, columns = self.layout, self.layout.in_features
        scale, centre = grid.decode_groups(self.groups.index_select(0, rows), layout.bits, layout.wide)
        scale = scale * grid.decode_bfloat16(self.row_scale.index_select(0, rows))[:, None]
        group = torch.arange(columns, device=self.device) // layout.group_length
        codes = unpack_codes(self.codes.index_select(0, rows), layout.bits, columns)
        weight = (codes.float() - 2 ** (layout.bits - 1) - centre[:, group]) * scale[:, group]
        expert = rows // layout.out_features
        if self.col_scale is not None:
            weight *= grid.decode_bfloat16(self.col_scale).view(-1, columns)[expert]
        if self.perm is not None:
            weight = torch.empty_like(weight).scatter_(1, self.perm.view(-1, columns).long()[expert], weight)
        return weight


def _require(holds: Tensor, rule: str) -> None:
    if not holds.all():
        first = int((~holds).flatten().nonzero()[0])
        raise ValueError(f"{rule}, which entry {first} breaks.")
