"""The float checkpoint that a packed model was made from, with each of its weights matched to a packed layer."""

import os
import warnings
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from dynquant_hf.checkpoint.origin import origin_of
from dynquant_hf.checkpoint.reader import Checkpoint, open_floats
from dynquant_hf.checkpoint.rounded import formats_in
from dynquant_hf.checkpoint.source import CHANGED, is_recorded, key_mapping, source_name, weight_files
from dynquant_hf.format.manifest import manifest_of
from dynquant_hf.nn.matrix import PackedMatrix

Base = str | os.PathLike[str] | bool | None

# Unrelated weights are about 1.4 away from the packed ones, and the original at 2 bits about 0.4.
_FARTHEST = 0.75
# The `_gap` between unrelated weights is about 1. Rounding reaches this value only with an error of 82%.
_UNRELATED = 0.5
# Another block's weight must be nearer than the layer's own by this factor. Closer calls are within rounding error.
_NEARER = 0.95
# The share of a layer's error that a factor for each row or column may explain, beyond chance. Rounding stays near 0.
_RESCALED = 0.2
# How many rows tell one block's weight from another's, and how many are checked.
_SKETCH_ROWS, _CHECKED_ROWS = 8, 256


class Unavailable(ValueError):
    """There is no original to read; the message says why."""

    def __init__(self, cause: str, can_be_named: bool = True) -> None:
        super().__init__(cause)
        self.can_be_named = can_be_named


class Original:
    """Streams the float weights of `layers`, which are given by their names in the model without adapters.

    Blocks may have been removed, moved or repeated since the model was quantized, so a name is only a first guess.
    """

    def __init__(self, model: PreTrainedModel, layers: Mapping[str, PackedMatrix], base: Base) -> None:
        """Raises `Unavailable` only if `base` names nothing. Every layer is checked now, before anything changes."""
        manifest, origin = manifest_of(model.config), origin_of(model)
        recorded = manifest.source if manifest else {}
        self.name, self.layers = _choose(model, recorded, base), layers
        try:
            files = weight_files(self.name, recorded, origin)
        except (OSError, ValueError) as error:
            cause = f"{self.name} cannot be read: {str(error).splitlines()[0].rstrip('.')}"
            raise (Unavailable(cause) if base is None else ValueError(f"base={cause}.")) from None
        stored = open_floats(files, origin)
        self._numbers = sorted({part for key in stored for part in key.split(".") if part.isdigit()})
        self._sketch, self._numbered = cache(self._read_sketch), cache(self._fill_in)
        # A converter that splits a fused tensor needs the names of all its outputs, adapted or not.
        matrices = [name for name, each in model.named_modules() if isinstance(each, nn.Linear | nn.Embedding | Conv1D)]
        names = {name.replace(".base_layer", "") for name in matrices if ".lora_" not in name} | layers.keys()
        twins = {name: _twins(model, name) for name in layers}
        keys = {key for name in names for key in (f"{name}.weight", *twins.get(name, ()), *self._siblings(name))}
        conversions = get_model_conversion_mapping(model, key_mapping(recorded))
        self.checkpoint = Checkpoint(model, stored, conversions, dict.fromkeys(keys, torch.empty(0)))
        self.keys = {name: self._find(name, twins[name]) for name in layers}
        for name in layers:
            if fault := self._mismatch(name, recorded):
                raise ValueError(
                    f"{self.name} is not the checkpoint that this model was quantized from: its {name} {fault}. "
                    "Name the right one with base=, or pass base=False to merge_lora to work from the packed weights."
                )
        # With checksums, the model was made from this very checkpoint, and its load said so.
        if "checksums" not in recorded and (formats := formats_in(stored)):
            warnings.warn(
                f"The weights of {self.name} were already rounded, to {formats}. If the model is also published in "
                "16 bits, name that with base= instead.",
                stacklevel=1,
            )

    def read(self, name: str) -> Tensor:
        """float32 `[out, in]`, on the layer's device."""
        return self._stored(name).to(self.layers[name].packed.device, torch.float32, copy=True)

    def _stored(self, name: str) -> Tensor:
        return self._matrix(self.keys[name], issubclass(self.layers[name].float_class, Conv1D))

    def _matrix(self, key: str, transposed: bool) -> Tensor:
        stored = self.checkpoint.read(key)
        return stored.transpose(0, -1) if transposed else stored

    def _siblings(self, name: str) -> list[str]:
        """The keys of the same layer in the other blocks."""
        parts = f"{name}.weight".split(".")
        places = [index for index, part in enumerate(parts) if part.isdigit()]
        return [key for index in places for key in self._numbered(tuple(parts[:index]), tuple(parts[index + 1 :]))]

    def _fill_in(self, before: tuple[str, ...], after: tuple[str, ...]) -> list[str]:
        return [".".join((*before, number, *after)) for number in self._numbers]

    def _read_sketch(self, key: str, transposed: bool) -> tuple[tuple[int, ...], Tensor]:
        stored = self._matrix(key, transposed)
        return tuple(stored.shape), stored[_rows(len(stored), _SKETCH_ROWS)].float()

    def _find(self, name: str, twins: list[str]) -> str:
        """The stored weight that the layer is nearest to, or else the one of its name."""
        layer = self.layers[name]
        shape, transposed = (layer.layout.out_features, layer.layout.in_features), issubclass(layer.float_class, Conv1D)
        own = next((key for key in twins if key in self.checkpoint), twins[0])
        decoded = layer.packed.decode(_rows(shape[0], _SKETCH_ROWS).to(layer.packed.device)).cpu()
        sketches = {key: self._sketch(key, transposed) for key in self._siblings(name) if key in self.checkpoint}
        gaps = {key: _gap(rows, decoded) for key, (its_shape, rows) in sketches.items() if its_shape == shape}
        limit = min(_UNRELATED, _NEARER * gaps.get(own, 1.0))
        return min((key for key in gaps if gaps[key] < limit), key=gaps.__getitem__, default=own)

    def _mismatch(self, name: str, recorded: Mapping[str, str]) -> str | None:
        if self.keys[name] not in self.checkpoint:
            return "is missing"
        stored, packed = self._stored(name), self.layers[name].packed
        shape = [packed.layout.out_features, packed.layout.in_features]
        if list(stored.shape) == [1]:  # the stand-in that a saved model has for each packed weight
            return "is quantized itself"
        if list(stored.shape) != shape or not stored.is_floating_point():
            return f"is {stored.dtype} {list(stored.shape)}, not floats {shape}"
        rows = _rows(shape[0], _CHECKED_ROWS)
        original, decoded = stored[rows].float(), packed.decode(rows.to(packed.device)).cpu()
        if "checksums" in recorded:
            if not is_recorded(stored, recorded):
                return "has other values"
            # The checksums say that some layer was made from this weight, but not which.
            return None if _gap(original, decoded) <= _UNRELATED else "is not what the packed layer was made from"
        if _is_rescaled(original, decoded):
            return "differs by a factor for each row or column, which AWQ and the like move into neighbouring layers"
        return None if torch.dist(original, decoded) <= _FARTHEST * decoded.norm() else "has other values"


def _choose(model: PreTrainedModel, recorded: Mapping[str, str], base: Base) -> str:
    """The name of the checkpoint to read."""
    if base is False:
        raise Unavailable("base=False was given")
    if base is not None and not isinstance(base, str | os.PathLike):
        raise TypeError(f"base={base!r:.80} must be the name or folder of a float checkpoint, None or False.")
    replicated = any(getattr(each, "layer_replication", None) for each in getattr(model, "peft_config", {}).values())
    if recorded == CHANGED or replicated:
        cause = "layer_replication has rearranged" if replicated else "an earlier merge has changed"
        if base is not None:
            raise ValueError(f"base={base!r} cannot be used: {cause} the model's layers. Leave base out.")
        raise Unavailable(f"{cause} the model's layers", can_be_named=False)
    name = source_name(recorded) if base is None else os.path.expanduser(base)
    if name is None:
        local = "it was a local folder, whose path only the machine that saved the model remembers"
        raise Unavailable(local if recorded else "the model does not record one")
    return name


def _twins(model: PreTrainedModel, name: str) -> list[str]:
    """The layer's own key, and those of the layers tied to it, which a checkpoint may hold in its place."""
    tied = [[key.rpartition(".")[0] for key in pair] for pair in model.all_tied_weights_keys.items()]
    return [f"{each}.weight" for each in (name, *(other for pair in tied if name in pair for other in pair))]


def _rows(total: int, count: int) -> Tensor:
    return torch.arange(0, total, -(-total // count), device="cpu")


def _gap(first: Tensor, second: Tensor) -> float:
    """The squared distance, as a share of what it would be between unrelated tensors of these sizes."""
    return float((first - second).square().sum() / (first.square().sum() + second.square().sum()).clamp(min=1e-30))


def _is_rescaled(original: Tensor, decoded: Tensor) -> bool:
    """Such an original is close to the packed weight, yet wrong beside the model's other tensors."""
    # A factor common to all is left out: clipping and coarse rounding shrink a whole matrix.
    error = decoded - original * (decoded * original).sum() / original.square().sum().clamp(min=1e-30)
    for dim in (0, 1):
        explained = (error * original).sum(dim).square() / original.square().sum(dim).clamp(min=1e-30)
        if (
            explained.sum()
            > (_RESCALED + 4 / original.shape[dim]) * error.square().sum() + 1e-6 * decoded.square().sum()
        ):
            return True
    return False
