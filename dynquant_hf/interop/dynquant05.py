"""The packed exports of DynQuant 0.5."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from dynquant_hf.interop.reader import ForeignMatrix, Reader, Source, stream_words, unpack_stream

METHOD = "dynquant"


class DynQuant05Reader(Reader):
    title = "DynQuant 0.5"
    tensor_names = ("qweight", "scales", "offsets")
    outputs_first = False
    integer_zeros = False

    def check_config(self) -> None:
        config = self.config
        self.check_field("checkpoint_format", config.get("checkpoint_format"), ("dynquant-packed",))
        self.check_field("schema_version", config.get("schema_version"), (1,))
        self.records: dict[str, dict[str, Any]] = {}
        for name, record in self.check_table("modules", config.get("modules")).items():
            own = record if isinstance(record, Mapping) else {"bits": record}
            self.records[name] = {**config, **{field: value for field, value in own.items() if value is not None}}
            self.check_field(f"modules[{name!r}].bits", self.records[name].get("bits"), (2, 3, 4, 8))
            self.check_group_size(f"modules[{name!r}].group_size", self.records[name].get("group_size"))

    def read(self, source: Source) -> ForeignMatrix:
        name, columns, rows = source.name, source.columns, self.rows(source.name)
        if name not in self.records:
            raise ValueError(f"{name} is packed, but quantization_config.modules does not describe it.")
        record = self.records[name]
        self.check_field(f"modules[{name!r}].out_features", record.get("out_features", rows), (rows,))
        bits, group_size = record["bits"], record["group_size"]
        given, groups = f"bits={bits}, group_size={group_size}", source.groups(group_size)
        width = stream_words(columns if group_size == -1 else groups * group_size, bits)
        words = self.tensor(f"{name}.qweight", [torch.int32], (rows, width), given)
        has_offsets = f"{name}.offsets" in self.stored
        if not has_offsets and not record.get("symmetric"):
            warnings.warn(
                "quantization_config.symmetric is false, but modules lack their offsets, which are taken as zero. "
                "Check that the checkpoint is complete.",
                stacklevel=1,
            )
        return ForeignMatrix(
            bits,
            group_size,
            lambda run, device: unpack_stream(words[run].to(device), bits, columns),
            self.floats(f"{name}.scales", (rows, groups), given),
            offset=self.floats(f"{name}.offsets", (rows, groups), given) if has_offsets else None,
        )
