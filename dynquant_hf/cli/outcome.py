"""What a command produces: the result to be printed, and the folder that `-o` names."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynquant_hf.checkpoint.staging import staged


@dataclass(frozen=True)
class Outcome:
    #: Printed for `--json`, or if there is no text.
    data: dict[str, Any]
    text: str | None
    ok: bool = True


@contextmanager
def output_folder(output: Path, source: str, overwrite: bool, *more_sources: str) -> Iterator[Path]:
    """An empty folder that becomes `output` if the block ends well. A bad `output` is refused before the block."""
    output = output.expanduser().resolve()
    with staged(output, lambda: _check(output, (source, *more_sources), overwrite)) as folder:
        folder.mkdir()
        yield folder


def _check(output: Path, sources: tuple[str, ...], overwrite: bool) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        raise FileExistsError(f"{output} is a file; give -o a folder.")
    if any(os.path.isdir(source) and Path(source).resolve().is_relative_to(output) for source in sources):
        raise FileExistsError(f"{output} holds the model that is being read; give -o another folder.")
    if os.path.ismount(output) or Path.cwd().is_relative_to(output):
        raise FileExistsError(f"{output} is in use as a mount point or working directory; give -o a folder inside it.")
    if any(output.iterdir()):
        if not _holds_model(output):
            raise FileExistsError(f"{output} holds files but no model, so even --overwrite leaves it; give -o another.")
        if not overwrite:
            raise FileExistsError(f"{output} already holds a model; pass --overwrite to replace the whole folder.")


def _holds_model(folder: Path) -> bool:
    """Many projects have a config.json of their own."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return False
    has_weights = any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir())
    return has_weights and isinstance(config, dict) and "model_type" in config
