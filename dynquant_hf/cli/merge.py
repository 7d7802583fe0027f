"""`dynquant merge`."""

import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dynquant_hf.calibrate.source import parse_source
from dynquant_hf.checkpoint.folders import fetch
from dynquant_hf.cli.adapter import SavedAdapter
from dynquant_hf.cli.card import inherited_metadata, model_card
from dynquant_hf.cli.outcome import Outcome, output_folder
from dynquant_hf.lora import merge_lora
from dynquant_hf.reporting.table import report


def run(
    adapter: str,
    output: Path,
    model: str | None,
    base: str | None,
    calibration: str,
    revision: str | None,
    subfolder: str,
    device: str | None,
    dtype: str,
    trust_remote_code: bool,
    overwrite: bool,
) -> Outcome:
    data = None if calibration.lower() == "none" else calibration
    parse_source(data)  # a missing file is refused before the load
    original = False if base and base.lower() == "none" else base
    where = {"revision": revision, "subfolder": subfolder}
    saved = SavedAdapter(adapter, model, original, where, dtype, trust_remote_code)
    name = saved.base_name
    with output_folder(output, adapter, overwrite, *(each for each, _ in saved.sources)) as folder:
        if preprocessor := saved.preprocessor():
            preprocessor.save_pretrained(folder)
        else:
            warnings.warn(f"Neither {adapter} nor {name} has a tokenizer or processor, so none is saved.", stacklevel=1)
        tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
        inherited: dict[str, Any] = {}
        for each, hub in saved.sources:
            inherited = inherited_metadata(fetch(each, "README.md", hub)) | inherited
        merged = merge_lora(saved.load(device, tokenizer), base=original, calibration=data, tokenizer=tokenizer)
        if type(merged).__name__ not in (saved.config.architectures or ()):
            inherited.pop("pipeline_tag", None)
        merged.save_pretrained(folder)
        summary = report(merged)
        card = model_card(merged, summary, name, inherited, adapter)
        (folder / "README.md").write_text(card, encoding="utf-8")
    found = {"output": str(output), "merge": asdict(merged.merge_report), **asdict(summary)}
    return Outcome(found, f"Saved {output}: {summary._summary()}.")
