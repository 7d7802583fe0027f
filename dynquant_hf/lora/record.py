"""What an adapter's folder records of the packed base that it was trained on. PEFT's own files are left as they are."""

import json
import os
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from dynquant_hf.checkpoint.folders import fetch
from dynquant_hf.checkpoint.origin import origin_of
from dynquant_hf.lora.samples import Samples, difference, is_sample, notes_of
from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.plan import recipe as recipes

FILE_NAME = "dynquant_base.json"
FILES = (FILE_NAME, recipes.FILE_NAME)
VERSION = 1
#: How a base was made, for the kinds that can be made again: quantized on load, converted, or loaded as it was saved.
RECIPE, CONVERTED, SAVED = "recipe", "converted", "saved"
#: Why the other kinds cannot.
OBSTACLES = {
    "changed": "it was changed after it was loaded, as by a merge",
    "needs_data": "its weights were refined on calibration data, which is not kept",
    "unknown": "it was a part of another model, or was not loaded by from_pretrained",
}
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PLACE = {"name": str, "revision": str, "subfolder": str, "variant": str, "key_mapping": dict}


@dataclass(frozen=True)
class Record:
    packing: str
    #: The base's Hub name, if it has one, and the options that chose its files. Never a local path.
    place: dict[str, Any]
    #: The class of the base, and a classifier's labels.
    architecture: str
    labels: list[str]
    #: Whether the adapter started from the quantization error, so that it is wrong on any other base.
    residual: bool
    #: Of the adapter's weights. A program without this package may save another adapter over them.
    checksum: str
    samples: Samples


def write_record(model: PreTrainedModel, adapter: str, folder: Path) -> None:
    """Call this once the adapter of that name has been saved in `folder`."""
    weights = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if weights is None:  # it was saved as a variant or in shards, which no loader of adapters opens
        return
    notes, origin, packing = notes_of(model), origin_of(model), _packing(model)
    place = {key: getattr(origin, key) for key in _PLACE} | {"key_mapping": dict(origin.key_mapping or {})}
    if os.path.isabs(origin.name) or not origin.revision:  # only a Hub name has a commit
        place |= {"name": None, "revision": None}
    is_classifier = "Classification" in type(model).__name__
    record = Record(
        packing,
        {key: value for key, value in place.items() if value},
        type(model).__name__.removeprefix("FSDP"),
        [str(label) for _, label in sorted(model.config.id2label.items())] if is_classifier else [],
        adapter in notes.residual,
        _checksum(weights),
        notes.samples,
    )
    if packing == RECIPE and (recipe := recipes.recipe_of(model)):
        recipe.save(folder / recipes.FILE_NAME)
    fields = {"format_version": VERSION} | asdict(record)
    (folder / FILE_NAME).write_text(json.dumps(fields, separators=(",", ":")) + "\n", encoding="utf-8")
    named = json.loads((folder / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
    if packing in OBSTACLES and named == model.name_or_path:
        warnings.warn(
            f"The adapter's base cannot be rebuilt from the adapter's folder, because {OBSTACLES[packing]}. Keep a "
            "copy of that base from save_pretrained, and load the adapter onto it with PeftModel.from_pretrained.",
            stacklevel=1,
        )


def _packing(model: PreTrainedModel) -> str:
    recipe, quantizer = recipes.recipe_of(model), getattr(model, "hf_quantizer", None)
    if notes_of(model).is_changed:
        return "changed"
    if recipe is not None:
        return "needs_data" if recipe.needs_data else RECIPE
    if not getattr(quantizer, "pre_quantized", False):
        return "unknown"
    return CONVERTED if getattr(quantizer, "foreign", None) else SAVED


def _checksum(path: str | Path) -> str:
    value = 0
    with open(path, "rb") as file:
        for block in iter(partial(file.read, 2**20), b""):
            value = zlib.crc32(block, value)
    return f"{value:08x}"


def read_record(adapter: str, download: Mapping[str, Any]) -> Record | None:
    """From a folder or the Hub. None if `adapter` has none, as any model and an adapter of version 0.1.0 do."""
    try:
        path = fetch(adapter, FILE_NAME, download)
    except (OSError, ValueError):  # whoever reads the adapter itself reports what is wrong with its name
        return None
    if path is None:
        return None
    record = _parse(path)
    weights = next(filter(None, (fetch(adapter, name, download) for name in WEIGHT_FILES)), None)
    if weights is not None and _checksum(weights) != record.checksum:
        warnings.warn(
            f"The {FILE_NAME} of {adapter} was saved with other adapter weights, so it is ignored, and the base is "
            "neither rebuilt nor checked. If these weights were trained on another base, delete that file.",
            stacklevel=1,
        )
        return None
    return None if weights is None else record


def _parse(path: str) -> Record:
    try:
        fields = json.loads(Path(path).read_bytes())
        if (version := fields.pop("format_version")) == VERSION:
            record = Record(**fields)
            valid = {
                "packing": record.packing in (RECIPE, CONVERTED, SAVED, *OBSTACLES),
                "place": all(type(value) is _PLACE.get(key) for key, value in record.place.items()),
                "architecture": isinstance(record.architecture, str),
                "labels": isinstance(record.labels, list) and all(isinstance(each, str) for each in record.labels),
                "samples": all(map(is_sample, record.samples.values())),
            }
            if all(valid.values()):
                return record
            raise ValueError(f"{min(valid, key=valid.__getitem__)} is not valid")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{path} is damaged ({error!r:.120}). Download or save the adapter again, or delete that file to load "
            "the adapter without its record of the base."
        ) from None
    raise ValueError(f"{path} has format_version={version!r:.20}, but this dynquant-hf reads {VERSION}; upgrade it.")


def check_base(model: PreTrainedModel, name: str, adapter: str, download: Mapping[str, Any]) -> None:
    """Warn if `model`, which has just got `adapter` under that `name`, is not the base that it was trained on.

    A float base is a fair choice for an ordinary adapter, as it is after QLoRA.
    """
    if (record := read_record(adapter, download)) is None:
        return
    if packed_modules(model):
        fault = difference(record.samples, model)
        (notes_of(model).residual.add if record.residual else notes_of(model).residual.discard)(name)
    elif getattr(model, "is_quantized", False):
        fault = "it is quantized by another method"
    else:
        fault = "it is float" if record.residual else None
    if fault:
        effect = "started from its base's quantization error, so its results here are wrong"
        remedy = "Load it onto a saved copy of its own base"
        if record.packing in (RECIPE, CONVERTED):  # the folder of a saved base may hold another model by now
            remedy = (
                "To get its own base, open it with AutoPeftModelForCausalLM or the like, and no quantization_config"
            )
        if record.packing == RECIPE and (recipe := recipes.recipe_of(model)) and recipe.fed_back:
            remedy += (
                ". If you did, its error feedback has rounded differently here, as it can on another kind of device. "
                "In that case, use a copy of the base that was saved where the adapter was trained"
            )
        warnings.warn(
            f"This model is not the packed base that the adapter {adapter} was trained on: {fault}. The adapter "
            f"{effect if record.residual else 'may lose some of its effect'}. {remedy}.",
            stacklevel=1,
        )
