"""Which packed weights compressed-tensors holds exactly, and their tensors in its `pack-quantized` format."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dynquant_hf.format import PackedWeight, grid
from dynquant_hf.format.codes import unpack_codes
from dynquant_hf.format.layout import BLOCK
from dynquant_hf.interop.streams import pack_stream
from dynquant_hf.nn.experts import QuantExperts, bank_names
from dynquant_hf.nn.surgery import packed_modules

REMEDY = "Quantize the float model with DynQuantConfig(portable=True)."
_MAX_BITS = 8
# Layers beside one another that vLLM runs as one, with the first one's scheme.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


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


def choose_schemes(model: nn.Module, own: Mapping[str, Scheme]) -> dict[str, Scheme]:
    """Layers that a loader treats as one get one scheme. Smaller groups and wider codes change no weight."""
    schemes, modules = dict(own), packed_modules(model)

    def join(names: list[str], bits: int, symmetric: bool) -> None:
        sizes = {own[name].group_size for name in names} - {-1}
        size = math.gcd(*sizes, *(modules[name].layout.in_features for name in names)) if sizes else -1
        if 0 < size < BLOCK:
            raise ValueError(f"No group size divides the inputs of all of {names[:3]}, which need one. {REMEDY}")
        schemes.update(dict.fromkeys(names, Scheme(bits, size, symmetric)))

    # transformers reads every expert with one scheme, and no zero points. One more bit makes room to subtract them.
    banks = [name for name in own if isinstance(modules[name], QuantExperts)]
    width = max((own[name].bits + (not own[name].symmetric) for name in banks), default=0)
    if width > _MAX_BITS:
        _warn("This export is for vLLM only: stock transformers cannot read 8-bit experts with zero points.")
    elif banks:
        join(banks, width, symmetric=True)
        if any(own[name].bits != width for name in banks):
            _warn(
                f"The experts are exported at {width} bits, wider than they are now, because transformers reads them "
                "only with one width and no zero points. No weight changes."
            )
    for parent_name, parent in model.named_modules():
        children, prefix = dict(parent.named_children()), parent_name and f"{parent_name}."
        if bank_names(parent) and width <= _MAX_BITS:
            continue
        for leaves in [bank_names(parent)] if bank_names(parent) else _FUSED:
            names = [prefix + leaf for leaf in leaves if leaf in children]
            widths = {name: own[name].bits for name in names if name in own}
            if 0 < len(widths) < len(names):
                leaf = min(set(names) - widths.keys()).removeprefix(prefix)
                _warn(f"vLLM will refuse this export: it fuses {leaf}, which is float, with layers that are packed.")
            elif len(set(widths.values())) > 1 and names[0] not in banks:
                raise ValueError(f"vLLM runs these layers as one, but their widths differ: {widths}. {REMEDY}")
            elif widths:
                join(names, max(widths.values()), all(own[name].symmetric for name in names))
    return schemes


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def export_tensors(weight: PackedWeight, rows: Tensor, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
    """Some rows of the weight as one module. Scales take `dtype` if that changes none of them."""
    layout, columns = weight.layout, weight.layout.in_features
    part = PackedWeight(layout, weight.codes[rows], weight.groups[rows], weight.row_scale[rows])
    step = columns if scheme.group_size == -1 else scheme.group_size
    group = torch.arange(0, columns, step, device=weight.device) // layout.group_length
    scale, zero = (term[:, group] for term in _grid(part))
    exact = (each for each in (dtype, torch.float16, torch.float32) if torch.equal(scale.to(each).float(), scale))
    codes, zero = unpack_codes(part.codes, layout.bits, columns), zero.to(torch.uint8)
    if scheme.symmetric:  # uint8 wraps, and the sum is in range
        codes = codes + (2 ** (scheme.bits - 1) - zero).repeat_interleave(step, dim=1)
    tensors = {
        "weight_packed": pack_stream(codes, scheme.bits),
        "weight_scale": scale.to(next(exact)),
        "weight_shape": torch.tensor([len(rows), columns]),
    }
    if not scheme.symmetric:
        tensors["weight_zero_point"] = pack_stream(zero.T.contiguous(), scheme.bits).T
    return tensors


def _grid(weight: PackedWeight) -> tuple[Tensor, Tensor]:
    """Each group's whole scale and its zero point, which means nothing where the scale is 0."""
    layout = weight.layout
    scale, centre = grid.decode_groups(weight.groups, layout.bits, layout.wide)
    scale = scale * grid.decode_bfloat16(weight.row_scale)[:, None]
    return scale, torch.where(scale == 0, 0, centre) + 2 ** (layout.bits - 1)
