"""The files beside a model's weights, in a folder or on the Hub.

Old AutoGPTQ and AutoAWQ folders keep their settings beside config.json, and may name their weights freely.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import cached_file

from dynquant_hf.checkpoint.origin import Origin
from dynquant_hf.checkpoint.reader import open_tensors
from dynquant_hf.checkpoint.tables import read_table

TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
)
INDEX_FILES = ("*.index*.json",)
PREPROCESSOR_FILES = ("*token*.json", "vocab.json", "*processor*.json", "chat_template.json")
_SETTINGS = ("quantize_config.json", "quant_config.json")
_ENDINGS = (".safetensors", ".safetensors.index.json", ".bin", ".pt")
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "adapter_model")


def stored_names(files: list[str]) -> list[str]:
    return list(open_tensors(files, disable_mmap=True))


def holds_foreign_codes(names: Iterable[str]) -> bool:
    return any(key.endswith(".qweight") for key in names)


def fetch_settings(name: str, download: Mapping[str, Any]) -> dict[str, Any] | None:
    """From a folder or the Hub. A download lands beside the weights, where `settings_beside` finds it."""
    found = next(filter(None, (fetch(name, file, download) for file in _SETTINGS)), None)
    return None if found is None else _read(Path(found))


def find_settings_beside(files: list[str]) -> dict[str, Any] | None:
    path = _settings_file(Path(files[0]).parent)
    return _read(path) if path.is_file() else None


def _settings_file(folder: Path) -> Path:
    """The one that is read, or else the one to create. Creating the first would hide the settings in the second."""
    return next((path for file in _SETTINGS if (path := folder / file).is_file()), folder / _SETTINGS[0])


def settings_beside(files: list[str]) -> dict[str, Any]:
    if (settings := find_settings_beside(files)) is not None:
        return settings
    raise ValueError(
        "The checkpoint holds qweight tensors, so it is already quantized, but config.json has no "
        f"quantization_config and there is no {_SETTINGS[0]}. Add the file that describes them."
    )


def _read(path: Path) -> dict[str, Any]:
    settings = read_table(path)
    return settings if path.name != _SETTINGS[0] else {"quant_method": "gptq"} | settings


def find_weights(name: str, download: Mapping[str, Any]) -> str | None:
    """The name of the weight file: the one that the settings give, AutoGPTQ's default, or a folder's only one."""
    settings = fetch_settings(name, download)
    if settings is not None:
        default = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size', -1)}g"
        for base in filter(None, (settings.get("model_file_base_name"), default, "model")):
            for file in (Path(str(base)).name + ending for ending in _ENDINGS):
                if fetch(name, file, download):
                    return file
    folder = Path(name, download.get("subfolder") or "")
    for ending in (".safetensors", ".bin", ".pt"):
        paths = sorted(path for path in folder.glob(f"*{ending}") if path.stem not in _NOT_WEIGHTS)
        files = [path.name for path in paths if holds_foreign_codes(stored_names([str(path)]))]
        if len(files) > 1:
            choice = json.dumps({"model_file_base_name": files[0].removesuffix(ending)})
            place = _settings_file(folder).name
            raise ValueError(f"{folder} holds the weights {files}. Name one in {place}, as in {choice}.")
        if files:
            return files[0]
    return None


def fetch(name: str, file: str, download: Mapping[str, Any]) -> str | None:
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    keys = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision", "subfolder")
    options = {key: download[key] for key in keys if key in download}
    return cached_file(name, file, **options, **quiet, _commit_hash=download.get("commit_hash"))


def load_tokenizer(origin: Origin) -> Any:
    """From beside the weights, or from the top of a repository whose subfolders share one."""
    download = origin.download
    if origin.subfolder and not any(fetch(origin.name, file, download) for file in TOKENIZER_FILES):
        download["subfolder"] = ""
    with naming_damaged(origin.name, download, PREPROCESSOR_FILES):
        return AutoTokenizer.from_pretrained(origin.name, **download, trust_remote_code=origin.trust_remote_code)


@contextmanager
def naming_damaged(name: str, download: Mapping[str, Any], patterns: Iterable[str]) -> Iterator[None]:
    """transformers does not say which JSON file it failed to use. It is one of those that `patterns` match."""
    try:
        yield
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
        config = fetch(name, "config.json", {**download, "local_files_only": True, "force_download": False})
        if config is None:
            raise
        paths = sorted(path for pattern in patterns for path in Path(config).parent.glob(pattern))
        for path in paths:
            _read(path)
        if not paths:
            raise
        raise ValueError(f"{' or '.join(map(str, paths))} cannot be used ({error!r}); download it again.") from error
