"""What a manifest records of the float checkpoint, and how that checkpoint's files are found again.

A saved config may be published, so it holds no local path. The user's cache remembers those, by the checksums.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import _get_resolved_checkpoint_files

from dynquant_hf.checkpoint.folders import INDEX_FILES, fetch, naming_damaged
from dynquant_hf.checkpoint.origin import Origin, origin_of
from dynquant_hf.checkpoint.reader import open_tensors
from dynquant_hf.checkpoint.rounded import first_rounded
from dynquant_hf.kernels.native import user_cache
from dynquant_hf.solve.balance import slab_rows

#: The source of a model whose weights no float checkpoint holds any more.
CHANGED = {"checksums": ""}


def checksums(weight: Tensor) -> dict[str, str]:
    """Two of `weight [out, in]`, by their keys in the manifest: of a few whole rows, and of a sum over every row.

    They are taken in bfloat16, so that a bfloat16 copy of a checkpoint is the same. Version 0.1.0 had only the first.
    """
    rows = weight[:: -(-len(weight) // 4)].to("cpu", torch.bfloat16).contiguous()
    exact = torch.int32 if weight.shape[1] <= 2**16 else torch.int64  # torch first copies a slab into this type
    sums = [slab.bfloat16().view(torch.int16).sum(1, dtype=exact) for slab in weight.split(slab_rows(weight))]
    return {"checksums": _crc(rows), "row_checksums": _crc(torch.cat(sums).cpu().long())}


def is_recorded(weight: Tensor, source: Mapping[str, str]) -> bool:
    """Whether some layer was made from `weight [out, in]`, which may have been cast to float16 as it was loaded."""
    return any(
        all(value in source[key].split() for key, value in checksums(weight.to(dtype)).items() if key in source)
        for dtype in (weight.dtype, torch.float16)
    )


def _crc(tensor: Tensor) -> str:
    return f"{zlib.crc32(tensor.view(torch.uint8).numpy().tobytes()):08x}"


def describe_source(model: PreTrainedModel, files: list[str], found: list[dict[str, str]]) -> dict[str, str]:
    """What the manifest records of the `files` that `model` is loaded from. `found` has each layer's checksums."""
    origin = origin_of(model)
    source = {
        "name": origin.name,
        "revision": origin.revision,
        "subfolder": origin.subfolder,
        "variant": origin.variant,
        "file": getattr(model.config, "transformers_weights", None),
        "format": "bin" if str(files[0]).endswith(".bin") else None,
        "key_mapping": origin.key_mapping and json.dumps(dict(origin.key_mapping)),
        **{key: " ".join(sorted({each[key] for each in found})) for key in ("checksums", "row_checksums")},
    }
    if os.path.isdir(origin.name):
        source |= {"name": str(Path(origin.name, origin.subfolder).resolve()), "subfolder": None}
    return {key: value for key, value in source.items() if value and isinstance(value, str)}


def key_mapping(source: Mapping[str, str]) -> dict[str, str] | None:
    return json.loads(source["key_mapping"]) if "key_mapping" in source else None


def remember_folder(source: Mapping[str, str]) -> None:
    """If the cache cannot be written, whoever looks for the folder later reports that it is unknown."""
    if os.path.isabs(folder := source.get("name", "")) and source.get("checksums"):
        with suppress(OSError):
            notes = _notes(source)
            notes.mkdir(parents=True, exist_ok=True)
            for note in notes.iterdir():
                if not os.path.exists(note.read_bytes()):
                    note.unlink()
            (notes / _digest(folder)).write_bytes(os.fsencode(folder))


def source_name(source: Mapping[str, str]) -> str | None:
    """The Hub name or the folder of `source`. Of several remembered copies, the latest that still exists."""
    if "name" in source or not source.get("checksums"):
        return source.get("name")
    try:
        notes = [(note.stat().st_mtime_ns, note.read_bytes()) for note in _notes(source).iterdir()]
    except OSError:
        return None
    folders = sorted((os.path.exists(folder), time, os.fsdecode(folder)) for time, folder in notes if folder)
    return folders[-1][2] if folders else None


def _notes(source: Mapping[str, str]) -> Path:
    return user_cache() / "originals" / _digest(source["checksums"])


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def weight_files(name: str, source: Mapping[str, str], origin: Origin) -> list[str]:
    """The files of the checkpoint `name`, which is either the one that `source` describes or a copy of it."""
    if os.path.isabs(name) and not os.path.exists(name):
        raise FileNotFoundError("there is no such folder")
    if name == source.get("name"):
        return _resolve(name, source, origin)
    # A copy may keep the recorded layout, or only the names of its files, or neither.
    subfolder = source.get("subfolder", "")
    if os.path.realpath(os.path.join(origin.name, origin.subfolder)) == source.get("name"):
        subfolder = origin.subfolder
    files = {key: source[key] for key in ("variant", "file", "format") if key in source}
    for layout in filter(None, (files | {"subfolder": subfolder} if subfolder else None, files)):
        with suppress(OSError):
            return _resolve(name, layout, origin)
    return _resolve(name, {}, origin)


def _resolve(name: str, layout: Mapping[str, str], origin: Origin) -> list[str]:
    download = {**origin.access, "revision": layout.get("revision"), "subfolder": layout.get("subfolder", "")}
    with naming_damaged(name, download, INDEX_FILES):
        files = _get_resolved_checkpoint_files(
            name,
            layout.get("variant"),
            gguf_file=None,
            use_safetensors=False if layout.get("format") == "bin" else None,
            user_agent=None,
            is_remote_code=True,  # keeps transformers from asking the Hub to convert a .bin checkpoint
            transformers_explicit_filename=layout.get("file"),
            download_kwargs=download,
        )[0]
    if not os.path.isdir(name) and first_rounded(open_tensors(files, disable_mmap=True)):
        fetch(name, "config.json", download)  # it lands beside the weights, and says how to decode them
    return files
