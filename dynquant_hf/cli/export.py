"""`dynquant export`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dynquant_hf.checkpoint.folders import fetch
from dynquant_hf.checkpoint.staging import staged
from dynquant_hf.cli.adapter import SavedAdapter, float_original
from dynquant_hf.cli.models import load_preprocessor, load_quantized, parse_device, read_config
from dynquant_hf.cli.outcome import Outcome, output_folder
from dynquant_hf.exporting.run import check_request, choose_format, export


def run(
    folder: str,
    output: Path,
    format: str | None,
    bits: int | None,
    max_size: str | None,
    model: str | None,
    base: str | None,
    calibration: str,
    device: str,
    trust_remote_code: bool,
    overwrite: bool,
) -> Outcome:
    format, data = choose_format(output, format), None if calibration.lower() == "none" else calibration
    check_request(format, bits, max_size, data)  # before the load
    place, remote = parse_device(device), {"trust_remote_code": trust_remote_code}
    original, saved = False if base and base.lower() == "none" else base, None
    if _is_adapter(folder):
        saved = SavedAdapter(folder, model, original, {"subfolder": ""}, "auto", trust_remote_code)
        sources = saved.sources
    elif model:
        raise ValueError(
            f"--model names an adapter's base, but {folder} holds no adapter. The float original is --base."
        )
    else:
        sources = float_original(original, read_config(folder, **remote))
    read = (name for name, _ in sources)
    with (
        _output_file(output, overwrite) if format == "gguf" else output_folder(output, folder, overwrite, *read) as path
    ):
        if saved:
            preprocessor = saved.preprocessor()
            loaded: Any = saved.load(device, getattr(preprocessor, "tokenizer", preprocessor))
        else:
            loaded, preprocessor = load_quantized(folder, **remote).to(place), load_preprocessor(folder, **remote)
        report = export(
            loaded, path, format, bits=bits, max_size=max_size, base=original, calibration=data, tokenizer=preprocessor
        )
    return Outcome({"output": str(output), "format": format, **asdict(report)}, f"Saved {output} as {format}.")


def _is_adapter(name: str) -> bool:
    try:
        return fetch(name, "adapter_config.json", {}) is not None
    except (OSError, ValueError):  # loading it as a model says why it cannot be read
        return False


@contextmanager
def _output_file(output: Path, overwrite: bool) -> Iterator[Path]:
    output = output.expanduser().resolve()

    def check() -> None:
        if output.is_dir():
            raise FileExistsError(
                f"{output} is a folder; give -o a file, such as {os.path.join(output, 'model.gguf')}."
            )
        if output.exists():
            with open(output, "rb") as file:
                if file.read(4) != b"GGUF":
                    raise FileExistsError(
                        f"{output} is not a GGUF file, so even --overwrite leaves it; give -o another."
                    )
            if not overwrite:
                raise FileExistsError(f"{output} already holds a model; pass --overwrite to replace it.")

    with staged(output, check) as file:
        yield file
