"""Old AutoGPTQ and AutoAWQ folders, which keep their settings beside config.json and may name their weights freely."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from dynquant_hf.checkpoint.reader import open_tensors

_SETTINGS = ("quantize_config.json", "quant_config.json")
_ENDINGS = (".safetensors", ".safetensors.index.json", ".bin", ".pt")
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "adapter_model")


def holds_foreign_codes(files: list[str]) -> bool:
    return any(key.endswith(".qweight") for key in open_tensors(files))


def fetch_settings(name: str, download: Mapping[str, Any]) -> dict[str, Any] | None:
    """From a folder or the Hub. A download lands beside the weights, where `settings_beside` finds it."""
    found = next(filter(None, (fetch(name, file, download) for file in _SETTINGS)), None)
    return None if found is None else _read(Path(found))


def settings_beside(files: list[str]) -> dict[str, Any]:
    for file in _SETTINGS:
        if (path := Path(files[0]).with_name(file)).is_file():
            return _read(path)
    raise ValueError(
        "The checkpoint holds qweight tensors, so it is already quantized, but config.json has no "
        f"quantization_config and there is no {_SETTINGS[0]}. Add the file that describes them."
    )


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}); download it again.") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a table of settings, not {settings!r:.80}.")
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
        files = [path.name for path in paths if holds_foreign_codes([str(path)])]
        if len(files) > 1:
            raise ValueError(f"{folder} holds the weights {files}; name one as model_file_base_name in {_SETTINGS[0]}.")
        if files:
            return files[0]
    return None


def fetch(name: str, file: str, download: Mapping[str, Any]) -> str | None:
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    keys = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision", "subfolder")
    options = {key: download[key] for key in keys if key in download}
    return cached_file(name, file, **options, **quiet, _commit_hash=download.get("commit_hash"))
