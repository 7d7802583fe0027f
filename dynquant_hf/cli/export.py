"""`dynquant export`."""

from pathlib import Path

from dynquant_hf.cli.models import load_preprocessor, load_quantized
from dynquant_hf.cli.outcome import Outcome, output_folder
from dynquant_hf.interop.exporter import export


def run(model: str, output: Path, format: str, trust_remote_code: bool, overwrite: bool) -> Outcome:
    with output_folder(output, model, overwrite) as folder:
        export(load_quantized(model, trust_remote_code=trust_remote_code), folder, format=format)
        if preprocessor := load_preprocessor(model, trust_remote_code=trust_remote_code):
            preprocessor.save_pretrained(folder)
    return Outcome({"output": str(output), "format": format}, f"Saved {output} as {format}.")
