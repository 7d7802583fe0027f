"""A few decoded weights of each packed layer, which tell the base that an adapter was trained on from any other.

A checksum would not do: two kinds of device round a few weights differently, which makes no difference to an adapter.
"""

import re
from dataclasses import dataclass, field

import torch
from torch import nn

from dynquant_hf.format import PackedWeight
from dynquant_hf.format.manifest import manifest_of
from dynquant_hf.lora.adapted import tuner_layers
from dynquant_hf.nn.surgery import packed_modules

Samples = dict[str, list[float]]

_ATTRIBUTE = "dynquant_base"
# Which weights are sampled is part of the stored format.
_ROWS, _PER_ROW = 32, 2
# A weight has moved if it differs by this share of a typical step. Quantizing afresh moves most weights that far.
_MOVED = 0.05
# The share of all samples, and of one layer's, that may move in the same base.
_OVERALL, _IN_ONE_LAYER = 0.2, 0.6
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|_\w+_wrapped_module|_orig_mod)(?=\.|$)")


@dataclass
class BaseNotes:
    """Taken before the first adapter is added, because later the model may be sharded, or changed by the adapter."""

    samples: Samples = field(default_factory=dict)
    #: Whether a merge or a write has changed the model since it was loaded.
    is_changed: bool = False
    #: The adapters that started from the quantization error.
    residual: set[str] = field(default_factory=set)


def notes_of(model: nn.Module) -> BaseNotes:
    """Of a transformers model. They have no samples if it was sharded or offloaded from the start."""
    notes = getattr(model, _ATTRIBUTE, None)
    if notes is None or not tuner_layers(model):
        layers = packed_modules(model)
        is_readable = all(type(each.codes) is nn.Parameter and _is_whole(each.packed) for each in layers.values())
        manifest = manifest_of(getattr(model, "config", None))
        is_written = any(getattr(each, "dense", None) is not None for each in layers.values())
        notes = BaseNotes(
            {_WRAPPERS.sub("", name): _sample(each.packed) for name, each in layers.items() if is_readable},
            hasattr(model, "merge_report") or bool(manifest and manifest.unpacked) or is_written,
        )
        setattr(model, _ATTRIBUTE, notes)
    return notes


def _is_whole(weight: PackedWeight) -> bool:
    return weight.device.type != "meta" and weight.codes.shape == weight.layout.tensor_specs()["codes"][0]


def _sample(weight: PackedWeight) -> list[float]:
    layout, index = weight.layout, torch.arange(_ROWS * _PER_ROW, device=weight.device).view(_ROWS, _PER_ROW)
    rows = (2 * index[:, 0] + 1) * layout.rows // (2 * index.numel())
    columns = index * 7919 % layout.in_features
    return [float(f"{value:.6g}") for value in weight.decode(rows).gather(1, columns).flatten().tolist()]


def difference(trained_on: Samples, model: nn.Module) -> str | None:
    """How the packed layers of `model` differ from those that were sampled. None if hardly, or if that is unknown."""
    present = notes_of(model).samples
    if not trained_on or not present:
        return None
    if unmatched := trained_on.keys() ^ present.keys():
        return f"{min(unmatched)} is packed in only one of the two"
    widths = {_WRAPPERS.sub("", name): each.bits for name, each in packed_modules(model).items()}
    moved = {}
    for name, values in trained_on.items():
        then, now = torch.tensor([values, present[name]], dtype=torch.float64, device="cpu")
        step = then.square().mean().sqrt() * 2.0 ** (2 - widths.get(name, 4))
        moved[name] = float(((then - now).abs() > _MOVED * step).double().mean())
    share, worst = sum(moved.values()) / len(moved), max(moved, key=moved.__getitem__)
    if share > _OVERALL:
        return f"about {share:.0%} of its weights have other values"
    return f"most weights of {worst} have other values" if moved[worst] > _IN_ONE_LAYER else None


def is_sample(values: object) -> bool:
    return isinstance(values, list) and len(values) == _ROWS * _PER_ROW and all(type(each) is float for each in values)
