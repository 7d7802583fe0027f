"""GPTQ, as written by GPTQModel, AutoGPTQ and optimum."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.interop.reader import ForeignMatrix, Reader, Source, stream_words, unpack_stream

VERSION_FIELDS = ("checkpoint_format", "format")
_WIDTHS = (2, 3, 4, 8)
_WORDS = {"int8": torch.int8, "int16": torch.int16, "int32": torch.int32, "int64": torch.int64}
_WHERE = "Do so in the quantization_config of config.json and in quantize_config.json, in each that exists."


class GptqReader(Reader):
    title = "GPTQ"
    tensor_names = ("qweight", "scales", "qzeros", "g_idx")
    row_dim = 1

    def check_config(self) -> None:
        config = self.config
        labels = {field: config[field] for field in VERSION_FIELDS if config.get(field) is not None}
        for field, label in labels.items():
            self.check_field(field, label, ("gptq", "gptq_v2"))
        if len(set(labels.values())) > 1:
            raise ValueError(f"quantization_config contradicts itself: {labels}. Correct one of them in config.json.")
        self.label = next(iter(labels.values()), "gptq")
        self.check_unset("is_marlin_format", config.get("is_marlin_format"), "Marlin is another layout")
        self.check_unset("rotation", config.get("rotation"), "the weights expect rotated inputs")
        self.check_unset("adapter", config.get("adapter"), "the weights expect a correction that is stored elsewhere")
        word = config.get("pack_dtype") or "int32"
        self.check_field("pack_dtype", word, tuple(_WORDS))
        self.word = _WORDS[word]
        meta = self.check_table("meta", config.get("meta") or {})
        self.by_gptqmodel = "gptqmodel" in str(meta.get("quantizer")).lower()
        self.defaults = self._checked("", {"group_size": -1, **config})
        # Exclusions need no reading: an excluded module is stored as floats.
        self.overrides = []
        for pattern, rule in self.check_table("dynamic", config.get("dynamic") or {}).items():
            if not pattern.startswith("-:"):
                where, regex = f"dynamic[{pattern!r}]", self.compile_pattern("dynamic", pattern.removeprefix("+:"))
                settings = self._checked(f"{where}.", {**self.defaults, **self.check_table(where, rule)})
                self.overrides.append((regex, settings))

    def _checked(self, where: str, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        self.check_field(f"{where}bits", settings.get("bits"), _WIDTHS)
        self.check_group_size(f"{where}group_size", settings["group_size"])
        if settings["bits"] == 3:
            self.check_field("pack_dtype", settings.get("pack_dtype") or "int32", ("int32",))
        return settings

    def read(self, source: Source) -> ForeignMatrix:
        name, columns, rows = source.name, source.columns, self.rows(source.name)
        matching = (rule for each in (name, source.model_name) for regex, rule in self.overrides if regex.match(each))
        settings = next(matching, self.defaults)
        bits, group_size, word_bits = settings["bits"], settings["group_size"], 8 * self.word.itemsize
        given, groups = f"bits={bits}, group_size={group_size}", source.groups(group_size)
        words = self.tensor(f"{name}.qweight", [self.word], (stream_words(columns, bits, word_bits), rows), given)
        scale = self.floats(f"{name}.scales", (groups, rows), given)
        zeros = self.tensor(f"{name}.qzeros", [self.word], (groups, stream_words(rows, bits, word_bits)), given)
        zero = self._zero_points(f"{name}.qzeros", zeros, bits, rows)
        if settings.get("sym"):
            self._check_symmetric(f"{name}.qzeros", zero, bits)
        has_order = f"{name}.g_idx" in self.stored or (settings.get("desc_act") and groups > 1)
        return ForeignMatrix(
            bits,
            group_size,
            lambda run, device: unpack_stream(words[:, run].to(device).T, bits, columns),
            scale.T,
            zero=zero.T,
            order=self.column_order(f"{name}.g_idx", columns, group_size) if has_order else None,
        )

    def _zero_points(self, key: str, words: Tensor, bits: int, rows: int) -> Tensor:
        """Version 1 stores each less one, and its writers differ in what a zero point of 0 does to its neighbours."""
        if self.label == "gptq_v2":
            return unpack_stream(words, bits, rows)
        top, word_bits = 2**bits - 1, 8 * self.word.itemsize
        if self.by_gptqmodel and bits != 3:  # it subtracts from whole words, borrowing from the next field
            return unpack_stream(words + (2**word_bits - 1) // top, bits, rows)
        stored = unpack_stream(words, bits, rows)
        has_neighbour = torch.arange(1, rows + 1) * bits % word_bits != 0
        if not self.by_gptqmodel and (stored[:, has_neighbour] == top).any():
            raise ValueError(
                f"{key} holds a zero point of 0 in GPTQ's first format, where AutoGPTQ overwrites the zero points "
                "beside it beyond recovery. Quantize the float model instead. If GPTQModel wrote this checkpoint, "
                "set meta.quantizer to 'gptqmodel'. If it is in the second format, set checkpoint_format (and format, "
                f"if present) to 'gptq_v2'. {_WHERE}"
            )
        return (stored + 1) & top

    def _check_symmetric(self, key: str, zero: Tensor, bits: int) -> None:
        half = 2 ** (bits - 1)
        other, mislabelled = ("gptq_v2", half + 1) if self.label == "gptq" else ("gptq", half - 1)
        if (zero == mislabelled).all():
            raise ValueError(
                f"quantization_config.checkpoint_format is {self.label!r}, but the symmetric zero points in {key} are "
                f"those of {other!r}, so every weight would be one step off. Set checkpoint_format (and format, if "
                f"present) to {other!r}. {_WHERE}"
            )
        if (zero != half).any():
            warnings.warn(
                "quantization_config.sym is true, but qzeros holds asymmetric zero points. They are used as stored.",
                stacklevel=1,
            )
