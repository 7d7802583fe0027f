"""Writes a packed model as a compressed-tensors checkpoint."""

import copy
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from dynquant_hf.format import PackedWeight
from dynquant_hf.interop.pack_quantized import FORMAT
from dynquant_hf.interop.placement import moved_rows, stand_in
from dynquant_hf.interop.portable import (
    ExportScheme,
    Inexact,
    choose_schemes,
    export_tensors,
    say_which_engines,
    scheme_of,
    served_as_floats,
)
from dynquant_hf.kernels import ops
from dynquant_hf.nn import QuantEmbedding, QuantExperts
from dynquant_hf.nn.experts import bank_names
from dynquant_hf.nn.matrix import PackedMatrix
from dynquant_hf.nn.surgery import float_shape, is_transposed, packed_modules

_SHARD_BYTES = 2**32
# The version of compressed-tensors whose packing is written.
_VERSION = "0.21.0"
KEEP_FORMAT = "Keep the model in dynquant-hf's own format, which save_pretrained writes."


class Contents:
    """What the export of a model without adapters will hold. Making it raises `Inexact` if a weight would change."""

    def __init__(self, model: PreTrainedModel, bits: int | None = None) -> None:
        """With `bits`, every packed layer must be written at that width, in a scheme that all engines run."""
        self.model, self.modules = model, packed_modules(model)
        for name, module in self.modules.items():
            if isinstance(module, PackedMatrix) and module.dense is not None:
                raise Inexact(f"{name} was changed after quantization")
        ties = model.get_expanded_tied_weights_keys(all_submodels=True)
        self.copies = {key for key, source in ties.items() if self._shared(key, source)}
        self.untied = len(self.copies) < len(ties)
        # vLLM's packed embedding has no zero points, so a table is written as floats.
        self.decoded = [
            name
            for name, module in self.modules.items()
            if isinstance(module, QuantEmbedding) or served_as_floats(model, name)
        ]
        layers = [name for name in self.modules if name not in self.decoded and f"{name}.weight" not in self.copies]
        if not layers:
            raise Inexact("no layer that it can pack is packed")
        self.pieces = check_structure(model, layers)
        self.schemes = choose_schemes(model, {name: scheme_of(name, self._weight(name)) for name in layers}, bits)

    def write(self, folder: Path) -> None:
        """Into an empty folder."""
        say_which_engines(self.schemes)
        _write_shards(self.tensors(), folder)
        _write_configs(self.model, self, folder)

    def _shared(self, *keys: str) -> bool:
        """Offloading hides identity, so two offloaded tensors are taken to be still tied."""
        names = (key.removesuffix(".weight") for key in keys)
        first, second = (
            self.modules[name].packed.codes if name in self.modules else self.model.get_parameter_or_buffer(key)
            for name, key in zip(names, keys, strict=True)
        )
        return first is second or ((first.is_meta or second.is_meta) and first.shape == second.shape)

    def _tensor(self, key: str, tensor: Tensor) -> Tensor:
        return load_offloaded_parameter(self.model, key) if tensor.is_meta else tensor.detach()

    def _weight(self, name: str) -> PackedWeight:
        weight = self.modules[name].packed
        tensors = {key: self._tensor(f"{name}.{key}", tensor) for key, tensor in weight.tensors().items()}
        return PackedWeight(weight.layout, **tensors)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, pieces in self.pieces.items():
            weight = self._weight(name)
            for piece, rows in pieces.items():
                tensors = export_tensors(weight, rows.to(weight.device), self.schemes[name], self.model.dtype)
                yield from ((f"{piece}.{key}", tensor) for key, tensor in tensors.items())
        packed = {f"{name}.{key}" for name, module in self.modules.items() for key in module.layout.tensor_specs()}
        floats = {
            key: self._tensor(key, tensor)
            for key, tensor in self.model.state_dict().items()
            if key not in packed and key not in self.copies
        }
        for name in self.decoded:
            if f"{name}.weight" not in self.copies:
                floats[f"{name}.weight"] = ops.dequantize(self._weight(name), self.modules[name].float_dtype, "auto")
        yield from revert_weight_conversion(_published(self.model), floats).items()

    def quantization_config(self) -> dict[str, Any]:
        targets: dict[tuple[ExportScheme, bool], dict[str, None]] = {}
        for name, pieces in self.pieces.items():
            is_bank = isinstance(self.modules[name], QuantExperts)
            # transformers knows the experts' group by its patterns, and other layers by their names in the model.
            names = [_experts_pattern(piece) for piece in pieces] if is_bank else [name, *pieces]
            targets.setdefault((self.schemes[name], is_bank), {}).update(dict.fromkeys(names))
        groups = [
            {"targets": list(names), "weights": scheme.to_dict(), "format": FORMAT}
            for (scheme, _), names in targets.items()
        ]
        linears = (name for name, module in self.model.named_modules() if isinstance(module, nn.Linear))
        return {
            "quant_method": "compressed-tensors",
            "format": FORMAT,
            "quantization_status": "compressed",
            "version": _VERSION,
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": [name for name in linears if name not in self.pieces],
        }


def _experts_pattern(piece: str) -> str:
    """Covers the same projection of every expert of the layer."""
    return "re:" + re.sub(r"\\\.\d+(\\\.\w+)$", r"\\.\\d+\1", re.escape(piece)) + "$"


def _published(model: PreTrainedModel) -> PreTrainedModel:
    """We save under the model's own names; other tools expect those of its published checkpoints."""
    published = copy.copy(model)
    published._weight_conversions = None
    return published


def check_structure(model: PreTrainedModel, layers: list[str]) -> dict[str, dict[str, Tensor]]:
    """For each of `layers`, packed or not yet, the modules of the export that it becomes, each with its rows."""
    if not layers:
        raise ValueError(
            f"This {type(model).__name__} has no packed layer to export. Load it with "
            "quantization_config=DynQuantConfig()."
        )
    for name, module in model.named_modules():
        rebuilt = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__, {})
        if "compressed-tensors" in rebuilt.get("quantization_methods", ()):
            raise ValueError(
                f"{name} is a {type(module).__name__}, which transformers builds differently for compressed-tensors "
                f"and would fill at random. {KEEP_FORMAT}"
            )
    pieces = {name: _pieces(model, name) for name in layers}
    if refused := [name for name in layers if not pieces[name]]:
        # Each name from its block's number on, which covers the same layer of every block.
        patterns = sorted({re.sub(r"^.*?\.\d+\.", "", name) for name in refused})
        remedy = KEEP_FORMAT
        if len(refused) < len(layers):
            remedy += f" To export the other layers, quantize it again with modules_to_not_convert={patterns}."
        raise ValueError(
            f"{refused[0]} is not a plain linear layer in this model's published checkpoints (it is a Conv1D, or "
            f"fused), and compressed-tensors packs nothing else. {remedy}"
        )
    return pieces


def _pieces(model: PreTrainedModel, name: str) -> dict[str, Tensor]:
    """Nothing, if the layer is not a plain linear one in published checkpoints."""
    (experts, outputs, _), (owner, _, leaf) = float_shape(model, name), name.rpartition(".")
    is_bank = leaf in bank_names(model.get_submodule(owner))
    numbers = stand_in(range(experts * outputs)).view(*[experts] * is_bank, -1, 2)
    try:
        reverted = revert_weight_conversion(_published(model), {name if is_bank else f"{name}.weight": numbers})
    except (RuntimeError, ValueError, IndexError, KeyError):  # a converter that needs true shapes, or other layers
        reverted = {}
    pieces = {
        key.removesuffix(".weight"): rows
        for key, value in reverted.items()
        if key.endswith(".weight") and value.dim() == 2 and (rows := moved_rows(value)) is not None
    }
    # A layer may only be renamed; a converter would join it with others.
    renamed = any(value is numbers for value in reverted.values())
    whole = sum(map(len, pieces.values())) == experts * outputs and (is_bank or renamed)
    return pieces if whole and not is_transposed(model, name) else {}


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """No more than one shard is in memory."""
    shards: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    total = written = 0

    def flush() -> None:
        save_file(shard, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(shard))
        shard.clear()

    for key, tensor in tensors:
        if shard and total - written + tensor.nbytes > _SHARD_BYTES:
            flush()
            written = total
        shard[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        total += tensor.nbytes
    flush()
    files: dict[str, str] = {}
    for index, keys in enumerate(shards):
        number = f"-{index + 1:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        files |= dict.fromkeys(keys, (folder / str(index)).rename(folder / f"model{number}.safetensors").name)
    if len(shards) > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2), encoding="utf-8")


def _write_configs(model: PreTrainedModel, contents: Contents, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.quantization_config = contents.quantization_config()
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    if contents.untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
