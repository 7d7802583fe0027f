"""The float checkpoint that a packed model was made from: recording it, finding it again, and checking it."""

import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import _get_resolved_checkpoint_files
from transformers.pytorch_utils import Conv1D

from dynquant_hf.checkpoint.reader import Checkpoint
from dynquant_hf.format.manifest import manifest_of
from dynquant_hf.nn.matrix import PackedMatrix

Base = str | os.PathLike[str] | bool | None

#: The source of a model whose weights no float checkpoint holds any more.
CHANGED = {"checksums": ""}
_VARIANT = re.compile(r"(?:pytorch_)?model\.([^.]+?)(?:-\d+-of-\d+)?\.(?:safetensors|bin)")
# Unrelated weights are about 1.4 away from the packed ones, and the original at 2 bits about 0.4.
_FARTHEST = 0.75
# The share of a layer's error that a factor for each row or column may explain, beyond chance. Rounding stays near 0.
_RESCALED = 0.2


def checksum(weight: Tensor) -> str:
    """Of a few rows of `weight [out, in]`. Taken in bfloat16, so that a bfloat16 copy of a checkpoint is the same."""
    rows = weight[:: -(-len(weight) // 4)].to("cpu", torch.bfloat16).contiguous()
    return f"{zlib.crc32(rows.view(torch.uint8).numpy().tobytes()):08x}"


def describe_source(name: str, files: list[str], checksums: Iterable[str]) -> dict[str, str]:
    """What the manifest records of the checkpoint `name`, whose weights are in `files`."""
    first, source = Path(files[0]), {"name": name, "checksums": " ".join(sorted(set(checksums)))}
    if Path(name).exists():
        source["name"] = str(first.parent.resolve())
    elif "snapshots" in (parts := first.parent.parts):
        source["revision"], *folders = parts[len(parts) - parts[::-1].index("snapshots") :]
        if folders:
            source["subfolder"] = "/".join(folders)
    if variant := _VARIANT.fullmatch(first.name):
        source["variant"] = variant[1]
    return source


class Unavailable(ValueError):
    """There is no original to read; the message says why."""

    def __init__(self, cause: str, can_be_named: bool = True) -> None:
        super().__init__(cause)
        self.can_be_named = can_be_named


class Original:
    """Streams the float weights of `layers`, which are given by their names in the model without adapters."""

    def __init__(self, model: PreTrainedModel, layers: Mapping[str, PackedMatrix], base: Base) -> None:
        """Raises `Unavailable` only if `base` names nothing. Every layer is checked now, before anything changes."""
        manifest = manifest_of(model.config)
        recorded = manifest.source if manifest else {}
        if base is False:
            raise Unavailable("base=False was given")
        if base is not None and not isinstance(base, str | os.PathLike):
            raise TypeError(f"base={base!r:.80} must be the name or folder of a float checkpoint, None or False.")
        replicated = any(
            getattr(each, "layer_replication", None) for each in getattr(model, "peft_config", {}).values()
        )
        if recorded == CHANGED or replicated:
            cause = "layer_replication has rearranged" if replicated else "an earlier merge has changed"
            if base is not None:
                raise ValueError(f"base={base!r} cannot be used: {cause} the model's layers. Leave base out.")
            raise Unavailable(f"{cause} the model's layers", can_be_named=False)
        if base is None and "name" not in recorded:
            raise Unavailable("the model does not record one")
        self.name = recorded["name"] if base is None else os.path.expanduser(base)
        try:
            files = _weight_files(self.name, recorded if self.name == recorded.get("name") else {})
        except (OSError, ValueError) as error:
            cause = f"{self.name} cannot be read: {str(error).splitlines()[0].rstrip('.')}"
            raise (Unavailable(cause) if base is None else ValueError(f"base={cause}.")) from None
        self.layers, ties = layers, model.all_tied_weights_keys.items()
        tied = [(target.rpartition(".")[0], source.rpartition(".")[0]) for target, source in ties]
        self.keys = {
            name: [f"{each}.weight" for each in (name, *(other for pair in tied if name in pair for other in pair))]
            for name in layers
        }
        expected = {key: torch.empty(0) for keys in self.keys.values() for key in keys}
        self.checkpoint = Checkpoint(model, files, get_model_conversion_mapping(model), expected)
        checksums = set(recorded["checksums"].split()) if "checksums" in recorded else None
        for name in layers:
            if fault := self._mismatch(name, checksums):
                raise ValueError(
                    f"{self.name} is not the checkpoint that this model was quantized from: its {name} {fault}. "
                    "Name the right one with base=, or pass base=False to merge_lora to work from the packed weights."
                )

    def read(self, name: str) -> Tensor:
        """float32 `[out, in]`, on the layer's device."""
        return self._stored(name).to(self.layers[name].packed.device, torch.float32, copy=True)

    def _stored(self, name: str) -> Tensor:
        stored = self.checkpoint.read(next(key for key in self.keys[name] if key in self.checkpoint))
        return stored.t() if issubclass(self.layers[name].float_class, Conv1D) else stored

    def _mismatch(self, name: str, checksums: set[str] | None) -> str | None:
        if not any(key in self.checkpoint for key in self.keys[name]):
            return "is missing"
        stored, packed = self._stored(name), self.layers[name].packed
        shape = [packed.layout.out_features, packed.layout.in_features]
        if list(stored.shape) != shape or not stored.is_floating_point():
            return f"is {stored.dtype} {list(stored.shape)}, not floats {shape}"
        if checksums is not None:  # the weight may have been cast to float16 as it was loaded
            return None if checksum(stored) in checksums or checksum(stored.half()) in checksums else "has other values"
        rows = torch.arange(0, shape[0], -(-shape[0] // 256))
        original, decoded = stored[rows].float(), packed.decode(rows.to(packed.device)).cpu()
        if _is_rescaled(original, decoded):
            return "differs by a factor for each row or column, which AWQ and the like move into neighbouring layers"
        return None if torch.dist(original, decoded) <= _FARTHEST * decoded.norm() else "has other values"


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


def _weight_files(name: str, recorded: Mapping[str, str]) -> list[str]:
    if os.path.isabs(name) and not os.path.isdir(name):
        raise FileNotFoundError("there is no such folder")
    where = {"revision": recorded.get("revision"), "subfolder": recorded.get("subfolder", "")}
    # `is_remote_code` keeps transformers from asking the Hub to convert a .bin checkpoint.
    plain = {"gguf_file": None, "use_safetensors": None, "user_agent": None, "is_remote_code": True}
    return _get_resolved_checkpoint_files(name, recorded.get("variant"), download_kwargs=where, **plain)[0]
