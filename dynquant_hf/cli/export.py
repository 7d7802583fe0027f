"""`dynquant export`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from dynquant_hf.calibrate.source import parse_source
from dynquant_hf.checkpoint.staging import staged
from dynquant_hf.cli.models import load_preprocessor, load_quantized
from dynquant_hf.cli.outcome import Outcome, output_folder
from dynquant_hf.exporting.run import choose_format, export


def run(
    model: str,
    output: Path,
    format: str | None,
    trust_remote_code: bool,
    overwrite: bool,
    bits: int | None = None,
    max_size: str | None = None,
    base: str | None = None,
    calibration: str = "auto",
) -> Outcome:
    format, data = choose_format(output, format), None if calibration.lower() == "none" else calibration
    parse_source(data)  # a missing file is refused before the load
    with _output_file(output, overwrite) if format == "gguf" else output_folder(output, model, overwrite) as path:
        loaded = load_quantized(model, trust_remote_code=trust_remote_code)
        report = export(
            loaded,
            path,
            format,
            bits=bits,
            max_size=max_size,
            base=False if base and base.lower() == "none" else base,
            calibration=data,
            tokenizer=load_preprocessor(model, trust_remote_code=trust_remote_code),
        )
    return Outcome({"output": str(output), "format": format, **asdict(report)}, f"Saved {output} as {format}.")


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
