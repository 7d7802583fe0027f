"""A GGUF export, in its order: refuse what cannot be written, measure, choose the types, write."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.calibrate.part import Part
from dynquant_hf.calibrate.probe import measure
from dynquant_hf.calibrate.running import ProbeError
from dynquant_hf.calibrate.statistics import Statistics
from dynquant_hf.calibrate.text import own_text
from dynquant_hf.checkpoint.folders import fetch, load_tokenizer
from dynquant_hf.checkpoint.origin import Origin, origin_of
from dynquant_hf.checkpoint.source import source_name
from dynquant_hf.exporting.wanted import Wanted
from dynquant_hf.format.manifest import manifest_of
from dynquant_hf.interop.gguf.agreement import agreeing_settings, model_name
from dynquant_hf.interop.gguf.architecture import describe
from dynquant_hf.interop.gguf.kinds import choose_kinds, nbytes, usual_bytes
from dynquant_hf.interop.gguf.tensors import Entry, list_entries
from dynquant_hf.interop.gguf.vocabulary import describe_vocabulary, stop_tokens
from dynquant_hf.interop.gguf.writer import other_bytes, write_model, write_vocabulary
from dynquant_hf.plan.recipe import recipe_of
from dynquant_hf.quantize import statistics_of

# llama.cpp's types have no column scale, and need about this many more bits per weight to be as accurate as ours.
_HEADROOM = 0.5


class GgufExport:
    def __init__(self, wanted: Wanted, tokenizer: Any, bits: int | None, max_bytes: int | None) -> None:
        """Raises if the model, its tokenizer or the size cannot be written. No weight is fitted yet."""
        model, self.wanted, self.bits, self.max_bytes = wanted.model, wanted, bits, max_bytes
        self.architecture = describe(model)
        decoder = next(name for name, module in wanted.modules.items() if module is self.architecture.decoder)
        self.table = f"{decoder}.embed_tokens"
        self.is_tied = wanted.is_tied(self.table, "lm_head")
        shapes = {key: each.shape for key, each in wanted.tensors.items()}
        self.entries = list_entries(self.architecture, shapes, decoder, None if self.is_tied else "lm_head")
        self.entries += [Entry(name, name, tuple(each.shape)) for name, each in self.architecture.factors.items()]
        self.matrices = [entry for entry in self.entries if entry.is_matrix]
        size = self.architecture.settings["vocab_size"] = shapes[f"{self.table}.weight"][0]
        self.tokenizer = own_tokenizer(model) if tokenizer is None else getattr(tokenizer, "tokenizer", tokenizer)
        stops = stop_tokens(self.tokenizer, model.generation_config, size)
        name = model_name(Path(origin_of(model).name).name or type(model).__name__, self.tokenizer)
        self.metadata = {"general.name": name} | describe_vocabulary(self.tokenizer, size, stops)
        with tempfile.TemporaryDirectory() as scratch:
            write_vocabulary(file := Path(scratch, "vocabulary.gguf"), self.architecture, self.metadata)
            self.rest = other_bytes(file, self.entries)
            if max_bytes is not None and max_bytes < (least := self.rest + usual_bytes(self.matrices, 2)):
                raise ValueError(
                    f"max_size={max_bytes} bytes cannot be met: the smallest possible is max_size={least} "
                    f"({least / 1e6:.1f}MB)."
                )
            self.metadata |= agreeing_settings(file, self.tokenizer, self.metadata, stops)
        self.architecture.warn()

    def plan(self, text: list[Tensor] | None) -> tuple[dict[str, str], Statistics]:
        """`text` is the user's. With an empty list the model writes its own, and with None nothing is measured."""
        try:
            statistics = {} if text is None else self._statistics(text)
        except ProbeError as error:
            raise ValueError(f"The model cannot be probed: {error}. Pass calibration=None to skip the probe.") from None
        return choose_kinds(self.matrices, self._read, statistics, self._budget()), statistics

    def write(self, path: Path, kinds: dict[str, str], statistics: Statistics) -> None:
        write_model(path, self.architecture, self.metadata, self.entries, kinds, self._read, statistics)

    def _read(self, entry: Entry) -> Tensor:
        factors = self.architecture.factors
        return entry.make(factors[entry.key] if entry.key in factors else self.wanted.tensors[entry.key].read())

    def _budget(self) -> int:
        """Bytes for the matrices."""
        if self.max_bytes is not None:
            return self.max_bytes - self.rest
        if self.bits is not None:
            return usual_bytes(self.matrices, self.bits)
        blocks = [entry for entry in self.matrices if not entry.is_vocabulary]
        bits = self.wanted.bits_needed({entry.layer for entry in blocks}) + _HEADROOM
        size = int(bits / 32 * sum(nbytes(entry, "F32") for entry in blocks))
        size += usual_bytes([entry for entry in self.matrices if entry.is_vocabulary], int(min(bits, 8)))
        return max(size, usual_bytes(self.matrices, 2))

    def _statistics(self, text: list[Tensor]) -> Statistics:
        """What the model's own load measured, and a probe for the rest, such as the vocabulary.

        The probe runs on the packed model itself, which needs no second model and includes any fine-tune.
        """
        model, recipe, known = self.wanted.model, recipe_of(self.wanted.model), {}
        if recipe and not text:
            on_text = {name for part in recipe.findings.parts if part.writes for name in part.names}
            known = {name: each for name, each in statistics_of(model).items() if name in on_text} if on_text else {}
        modules, generator = self.wanted.modules, torch.Generator().manual_seed(0)
        names = [entry.layer for entry in self.matrices if entry.layer in modules]
        # A table's rows may have been added to, and a tied pair may have come apart.
        layers: dict[str, nn.Module] = {name: modules[name] for name in (self.table, "lm_head")}
        layers |= {name: modules[name] for name in names if name not in known}
        found = known | measure(Part.reading(model, text or own_text(model, generator)), layers, generator)
        if self.is_tied:
            found[self.table] = found.pop("lm_head").merged(found[self.table])
        return found


def own_tokenizer(model: PreTrainedModel) -> Any:
    """From where the model was loaded, or else from its float checkpoint."""
    origin, manifest = origin_of(model), manifest_of(model.config)
    source = manifest.source if manifest else {}
    places = [origin]
    if (name := source_name(source)) and name != origin.name:
        places.append(Origin(name, origin.access, source.get("revision"), source.get("subfolder", "")))
    for place in places:
        try:
            tokenizer = load_tokenizer(place)
        except (OSError, ValueError, TypeError, ImportError):
            continue
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:  # transformers makes a blank one from no files
            _check_not_resized(model, place, len(tokenizer))
            return tokenizer
    raise ValueError(
        f"A GGUF file needs the tokenizer, and none loads from {origin.name!r}. Save it beside the model, or in Python "
        "pass it as tokenizer=."
    )


def _check_not_resized(model: PreTrainedModel, place: Origin, tokens: int) -> None:
    """Rows that were added since would be taken for padding, and the new tokens would be lost."""
    file, rows = fetch(place.name, "config.json", place.download), model.config.get_text_config().vocab_size
    stored = json.loads(Path(file).read_bytes()) if file else {}
    if rows > max(tokens, stored.get("text_config", stored).get("vocab_size", rows)):
        raise ValueError(
            f"The model has {rows} tokens, but the tokenizer of {place.name} has only {tokens}. Pass the one that you "
            "added tokens to as tokenizer=."
        )
