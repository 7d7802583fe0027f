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
from dynquant_hf.interop.reader import pack_stream
from dynquant_hf.nn.experts import QuantExperts
from dynquant_hf.nn.surgery import float_shape
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.select import fused_sets

REMEDY = "Quantize the float model with DynQuantConfig(portable=True)."
_MAX_BITS = 8


@dataclass(frozen=True)
class ExportScheme:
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


def scheme_of(name: str, weight: PackedWeight) -> ExportScheme:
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
    return ExportScheme(layout.bits, group_size, bool((zero == 2 ** (layout.bits - 1)).all()))


def choose_schemes(model: nn.Module, own: Mapping[str, ExportScheme]) -> dict[str, ExportScheme]:
    """Layers that a loader treats as one get one scheme. Smaller groups and wider codes change no weight."""
    layers = [
        Target(name, name if isinstance(module, QuantExperts) else f"{name}.weight", float_shape(model, name), False)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Linear | QuantExperts)
    ]
    schemes: dict[str, ExportScheme] = {}
    for fused in fused_sets(layers):
        packed = {layer.name: own[layer.name] for layer in fused if layer.name in own}
        if not packed:
            continue
        if floats := [layer.name.rpartition(".")[2] for layer in fused if layer.name not in own]:
            _warn(f"vLLM will refuse this export: it fuses {floats[0]}, which is float, with layers that are packed.")
        sizes = {scheme.group_size for scheme in packed.values()} - {-1}
        group_size = math.gcd(*sizes, *(layer.shape[2] for layer in fused)) if sizes else -1
        if 0 < group_size < BLOCK:
            raise ValueError(f"No group size divides the inputs of all of {list(packed)[:3]}, which need one. {REMEDY}")
        bits, symmetric = _experts_codes(packed) if fused[0].key == fused[0].name else _fused_codes(packed)
        schemes |= dict.fromkeys(packed, ExportScheme(bits, group_size, symmetric))
    return schemes


def _fused_codes(schemes: Mapping[str, ExportScheme]) -> tuple[int, bool]:
    widths = {name: scheme.bits for name, scheme in schemes.items()}
    if len(set(widths.values())) > 1:
        raise ValueError(f"vLLM runs these layers as one, but their widths differ: {widths}. {REMEDY}")
    return max(widths.values()), all(scheme.symmetric for scheme in schemes.values())


def _experts_codes(schemes: Mapping[str, ExportScheme]) -> tuple[int, bool]:
    """transformers reads no zero points of experts. One more bit makes room to subtract them from the codes."""
    bits = max(scheme.bits + (not scheme.symmetric) for scheme in schemes.values())
    if bits > _MAX_BITS:
        _warn("This export is for vLLM only: stock transformers cannot read 8-bit experts with zero points.")
        return _MAX_BITS, False
    if any(scheme.bits != bits for scheme in schemes.values()):
        _warn(
            f"The experts are exported at {bits} bits, wider than they are now, because transformers reads them only "
            "with one width and no zero points. No weight changes."
        )
    return bits, True


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def export_tensors(weight: PackedWeight, rows: Tensor, scheme: ExportScheme, dtype: torch.dtype) -> dict[str, Tensor]:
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
