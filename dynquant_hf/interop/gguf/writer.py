"""Writes a GGUF file one tensor at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dynquant_hf.calibrate.progress import track
from dynquant_hf.calibrate.statistics import Statistics
from dynquant_hf.interop.gguf.architecture import Architecture
from dynquant_hf.interop.gguf.kinds import importance_of, nbytes
from dynquant_hf.interop.gguf.library import quantize, require, type_code
from dynquant_hf.interop.gguf.tensors import Entry
from dynquant_hf.interop.gguf.vocabulary import Metadata
from dynquant_hf.nn.naming import naming

# Tools show one label for a file. Its commonest type decides.
_LABELS = {"F32": "ALL_F32", "Q3_K": "MOSTLY_Q3_K_M", "Q4_K": "MOSTLY_Q4_K_M", "Q5_K": "MOSTLY_Q5_K_M"}
# The most that a tensor's description and padding take beside its name, and that the keys added last take.
_PER_TENSOR, _LATE_KEYS = 80, 256


@contextmanager
def _writing(path: Path, architecture: Architecture, metadata: Metadata) -> Iterator[Any]:
    settings = {f"{architecture.name}.{key}": value for key, value in architecture.settings.items()}
    with closing(require("gguf").GGUFWriter(path, architecture.name)) as writer:
        add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        for key, value in (settings | metadata).items():
            add.get(type(value), writer.add_array)(key, value)
        yield writer


def _write_header(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def write_vocabulary(path: Path, architecture: Architecture, metadata: Metadata) -> None:
    """A file without tensors, from which llama.cpp can load the tokenizer."""
    with _writing(path, architecture, metadata) as writer:
        _write_header(writer)


def other_bytes(vocabulary: Path, entries: list[Entry]) -> int:
    """A bound on all of the file but its matrices, from the file that `write_vocabulary` wrote."""
    floats = sum(nbytes(entry, "F32") for entry in entries if not entry.is_matrix)
    return vocabulary.stat().st_size + floats + sum(_PER_TENSOR + len(entry.name) for entry in entries) + _LATE_KEYS


def write_model(
    path: Path,
    architecture: Architecture,
    metadata: Metadata,
    entries: list[Entry],
    kinds: Mapping[str, str],
    read: Callable[[Entry], Tensor],
    statistics: Statistics,
) -> None:
    """`read` gives `[experts, rows, columns]`. A tensor that `kinds` does not name is written in float32."""
    gguf, sizes = require("gguf"), Counter[str]()
    with _writing(path, architecture, metadata) as writer:
        for entry in entries:
            kind = kinds.get(entry.name, "F32")
            sizes[kind] += nbytes(entry, kind) * (entry.is_matrix and not entry.is_vocabulary)
            writer.add_tensor_info(entry.name, entry.shape, np.float32, nbytes(entry, kind), type_code(kind))
        commonest = sizes.most_common(1)[0][0]
        writer.add_file_type(gguf.LlamaFileType[_LABELS.get(commonest, f"MOSTLY_{commonest}")])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _write_header(writer)
        for entry in track(entries, "writing the tensors"):
            with naming(entry.key):
                if entry.name in kinds:
                    importance = importance_of(statistics[entry.layer]) if entry.layer in statistics else None
                    parts = [
                        quantize(matrix, kinds[entry.name], None if importance is None else importance[expert])
                        for expert, matrix in enumerate(read(entry))
                    ]
                    writer.write_tensor_data(np.concatenate(parts))
                else:
                    writer.write_tensor_data(read(entry).float().cpu().contiguous().numpy())
