"""Which packed weights compressed-tensors holds exactly, and their tensors in its `pack-quantized` format."""

import logging
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.format import PackedWeight, grid, trellis
from dynquant_hf.format.codes import unpack_codes
from dynquant_hf.format.layout import BLOCK
from dynquant_hf.interop.reader import pack_stream
from dynquant_hf.nn.experts import QuantExperts
from dynquant_hf.nn.naming import matches
from dynquant_hf.nn.surgery import float_shape
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.select import fused_sets

_MAX_BITS = 8
# By model type, the parts that vLLM builds from float layers whatever the checkpoint says.
_FLOAT_PARTS = {"mistral3": ("patch_merger",), "gemma3n": ("vision_tower", "audio_tower")}

logger = logging.getLogger("dynquant_hf")


class Inexact(Exception):
    """The format cannot hold the model's weights as they are; the message says why."""


def served_as_floats(model: PreTrainedModel, name: str) -> bool:
    return any(matches(part, name) for part in _FLOAT_PARTS.get(model.config.model_type, ()))


@dataclass(frozen=True)
class ExportScheme:
    bits: int
    group_size: int
    symmetric: bool

    @property
    def runs_everywhere(self) -> bool:
        """SGLang takes only 4 and 8 bits, and Marlin takes zero points only at 4."""
        return self.bits == 4 or (self.bits == 8 and self.symmetric)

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
    if weight.layout.encoding == trellis.NAME:
        raise Inexact(f"{name} has the trellis encoding")
    layout, (_, zero) = weight.layout, grid_of(weight)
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
        raise Inexact(f"{name} {' and '.join(found)}")
    return ExportScheme(layout.bits, group_size, bool((zero == 2 ** (layout.bits - 1)).all()))


def choose_schemes(model: nn.Module, own: Mapping[str, ExportScheme], bits: int | None) -> dict[str, ExportScheme]:
    """Layers that a loader treats as one get one scheme. Smaller groups and wider codes change no weight."""
    schemes: dict[str, ExportScheme] = {}
    notes: dict[str, None] = {}  # said only once the export is known to be exact
    for fused in _fused_layers(model):
        packed = {layer.name: own[layer.name] for layer in fused if layer.name in own}
        if not packed:
            continue
        if floats := [layer.name.rpartition(".")[2] for layer in fused if layer.name not in own]:
            notes[f"vLLM will refuse this export: it fuses {floats[0]}, which is float, with packed layers."] = None
        sizes = {scheme.group_size for scheme in packed.values()} - {-1}
        group_size = math.gcd(*sizes, *(layer.shape[2] for layer in fused)) if sizes else -1
        if 0 < group_size < BLOCK:
            raise Inexact(f"no group size divides the inputs of all of {list(packed)[:3]}")
        # One more bit makes room to subtract the zero points from the codes.
        widest = max(scheme.bits for scheme in packed.values())
        centred = max(scheme.bits + (not scheme.symmetric) for scheme in packed.values())
        is_bank = fused[0].key == fused[0].name
        if bits is not None:
            if bits < (centred if is_bank or bits == _MAX_BITS else widest):
                raise Inexact(f"{next(iter(packed))} does not fit in {bits} bits")
            widest = bits
        elif is_bank and centred > _MAX_BITS:
            notes["This export is for vLLM only: stock transformers cannot read 8-bit experts with zero points."] = None
        elif is_bank and any(scheme.bits != centred for scheme in packed.values()):
            widest = centred
            note = f"The experts are exported at {widest} bits, wider than they are now, because transformers reads "
            notes[note + "them only with one width and no zero points. No weight changes."] = None
        schemes |= dict.fromkeys(packed, ExportScheme(widest, group_size, centred <= widest))
    for note in notes:
        warnings.warn(note, stacklevel=1)
    return schemes


def _fused_layers(model: nn.Module) -> list[list[Target]]:
    layers = [
        Target(name, name if isinstance(module, QuantExperts) else f"{name}.weight", float_shape(model, name), False)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Linear | QuantExperts)
    ]
    sets = {each[0].name: each for each in fused_sets(layers)}
    if getattr(model.config, "model_type", None) == "olmo_hybrid":  # vLLM runs its gate with q, k and v
        for name in [name for name in sets if name.endswith(".g_proj")]:
            sets[name.removesuffix("g_proj") + "q_proj"] += sets.pop(name)
    return list(sets.values())


def say_which_engines(schemes: Mapping[str, ExportScheme]) -> None:
    if rare := sorted({scheme.bits for scheme in schemes.values() if not scheme.runs_everywhere}):
        logger.warning(
            "This export has layers of %s bits that vLLM runs only with its Humming kernels, and that SGLang may "
            "refuse. For one that every engine runs, export with bits=4 or bits=8.",
            ", ".join(map(str, rare)),
        )


def export_tensors(weight: PackedWeight, rows: Tensor, scheme: ExportScheme, dtype: torch.dtype) -> dict[str, Tensor]:
    """Some rows of the weight as one module. Scales take `dtype` if that changes none of them."""
    layout, columns = weight.layout, weight.layout.in_features
    part = PackedWeight(layout, weight.codes[rows], weight.groups[rows], weight.row_scale[rows])
    step = columns if scheme.group_size == -1 else scheme.group_size
    group = torch.arange(0, columns, step, device=weight.device) // layout.group_length
    scale, zero = (term[:, group] for term in grid_of(part))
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


def grid_of(weight: PackedWeight) -> tuple[Tensor, Tensor]:
    """Each group's whole scale and its zero point, which means nothing where the scale is 0."""
    layout = weight.layout
    scale, centre = grid.decode_groups(weight.groups, layout.bits, layout.wide)
    scale = scale * grid.decode_bfloat16(weight.row_scale)[:, None]
    return scale, torch.where(scale == 0, 0, centre) + 2 ** (layout.bits - 1)
