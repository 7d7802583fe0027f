"""The `pack-quantized` format of compressed-tensors."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.interop.reader import ForeignMatrix, Reader, Source, stream_words, unpack_stream

FORMAT = "pack-quantized"
# Earlier versions let no value cross a word, and padded each word instead.
_FIRST_STREAM_VERSION = (0, 18)


class PackQuantizedReader(Reader):
    title = "compressed-tensors"
    tensor_names = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")

    def check_config(self) -> None:
        config = self.config
        self.check_field("format", config.get("format"), (FORMAT, "mixed-precision"))
        self.check_unset("kv_cache_scheme", config.get("kv_cache_scheme"), "only weights can be quantized")
        self.check_unset("transform_config", config.get("transform_config"), "the weights expect transformed inputs")
        sparsity = self.check_table("sparsity_config", config.get("sparsity_config") or {})
        self.check_field("sparsity_config.format", sparsity.get("format", "dense"), ("dense",))
        self.schemes: dict[str, Mapping[str, Any]] = {}
        for label, group in self.check_table("config_groups", config.get("config_groups")).items():
            where = f"config_groups.{label}"
            weights = self._checked(where, self.check_table(where, group))
            targets = group.get("targets")
            if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
                raise ValueError(f"quantization_config.{where}.targets must be a list of names, not {targets!r:.80}.")
            self.schemes |= dict.fromkeys(targets, weights)
        patterns = sorted(target for target in self.schemes if target.startswith("re:"))
        self.patterns = {target: self.compile_pattern("config_groups", target[3:]) for target in patterns}

    def _checked(self, where: str, group: Mapping[str, Any]) -> Mapping[str, Any]:
        self.check_field(f"{where}.format", group.get("format") or self.config["format"], (FORMAT,))
        for field in ("input_activations", "output_activations"):
            self.check_unset(f"{where}.{field}", group.get(field), "only weights can be quantized")
        weights = self.check_table(f"{where}.weights", group.get("weights"))
        self.check_field(f"{where}.weights.type", weights.get("type", "int"), ("int",))
        self.check_field(f"{where}.weights.num_bits", weights.get("num_bits"), range(1, 9))
        self.check_field(f"{where}.weights.strategy", weights.get("strategy"), ("group", "channel", "tensor"))
        if weights["strategy"] == "group":
            self.check_group_size(f"{where}.weights.group_size", weights.get("group_size"))
        return weights

    def _scheme(self, source: Source) -> Mapping[str, Any]:
        """Exact names outrank patterns, which outrank class names."""
        names = (source.name, source.model_name)
        matching = (target for target, regex in self.patterns.items() if any(map(regex.match, names)))
        for target in (*names, *matching, "Embedding" if source.is_embedding else "Linear"):
            if target in self.schemes:
                return self.schemes[target]
        raise ValueError(f"{source.name} is packed, but no targets in quantization_config.config_groups cover it.")

    def rows(self, name: str) -> int:
        return len(self.tensor(f"{name}.weight_packed", [torch.int32], (None, None)))

    def read(self, source: Source) -> ForeignMatrix:
        name, columns, rows, scheme = source.name, source.columns, self.rows(source.name), self._scheme(source)
        bits, group_size = scheme["num_bits"], scheme["group_size"] if scheme["strategy"] == "group" else -1
        given = f"num_bits={bits}, strategy={scheme['strategy']!r}, group_size={group_size}"
        shape = self.tensor(f"{name}.weight_shape", (torch.int64, torch.int32), (2,)).tolist()
        if shape != [rows, columns]:
            raise ValueError(
                f"{name}.weight_shape is {shape}, but weight_packed and the model make it {[rows, columns]}."
            )
        padded = self._is_padded(self.stored[f"{name}.weight_packed"][...].shape[1], columns, bits)
        words = self.tensor(f"{name}.weight_packed", [torch.int32], (rows, _words(columns, bits, padded)), given)
        grid = (rows, source.groups(group_size))
        stored_grid = (1,) if scheme["strategy"] == "tensor" else grid
        scale = self.floats(f"{name}.weight_scale", stored_grid, given).expand(grid)

        key, zero = f"{name}.weight_zero_point", torch.full((1,), 2.0 ** (bits - 1))
        if key in self.stored and self.stored[key][...].dtype != torch.int32:  # early versions left them unpacked
            zero = zero + self.tensor(key, [torch.int8], stored_grid, given)
        elif key in self.stored or not scheme.get("symmetric", True):
            zeros = self.tensor(key, [torch.int32], (_words(rows, bits, padded), grid[1]), given)
            zero = _unpack(zeros.T, bits, rows, padded).T
        if scheme.get("symmetric", True) and (zero != 2 ** (bits - 1)).any():
            raise ValueError(f"{key} is not zero, but quantization_config says symmetric; it belongs to other weights.")

        key = f"{name}.weight_g_idx"
        has_order = key in self.stored or scheme.get("actorder") in ("group", "dynamic", True)
        return ForeignMatrix(
            bits,
            group_size,
            lambda run, device: _unpack(words[run].to(device), bits, columns, padded),
            scale,
            zero=zero.expand(grid),
            order=self.column_order(key, columns, group_size) if has_order else None,
        )

    def _is_padded(self, words: int, columns: int, bits: int) -> bool:
        """The shape tells the two packings apart, except in very short rows."""
        if 32 % bits == 0:
            return False
        if _words(columns, bits, True) != _words(columns, bits, False):
            return words == _words(columns, bits, True)
        version = re.match(r"(\d+)\.(\d+)", str(self.config.get("version")))
        return version is None or (int(version[1]), int(version[2])) < _FIRST_STREAM_VERSION


def _words(count: int, bits: int, padded: bool) -> int:
    return -(-count // (32 // bits)) if padded else stream_words(count, bits)


def _unpack(words: Tensor, bits: int, count: int, padded: bool) -> Tensor:
    if not padded:
        return unpack_stream(words, bits, count)
    shifts = torch.arange(32 // bits, dtype=torch.int32, device=words.device) * bits
    return ((words[..., None] >> shifts) & (2**bits - 1)).flatten(1)[:, :count].to(torch.uint8)
