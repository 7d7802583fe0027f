"""`dynquant quantize`."""

import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dynquant_hf.checkpoint.folders import fetch
from dynquant_hf.cli.card import inherited_metadata, model_card
from dynquant_hf.cli.models import load_model, load_preprocessor, read_config
from dynquant_hf.cli.outcome import Outcome, output_folder
from dynquant_hf.hf import DynQuantConfig
from dynquant_hf.reporting.table import report


def run(
    model: str,
    output: Path,
    calibration: str,
    overrides: list[str] | None,
    revision: str | None,
    device: str | None,
    dtype: str,
    trust_remote_code: bool,
    overwrite: bool,
    **options: Any,
) -> Outcome:
    config = DynQuantConfig(
        calibration=None if calibration.lower() == "none" else calibration,
        overrides=dict(map(_parse_override, overrides)) if overrides else None,
        **options,
    )
    hub: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    saved = getattr(read_config(model, **hub), "quantization_config", None) or {}
    if saved.get("quant_method") == config.quant_method:
        raise ValueError(f"{model} is already quantized by dynquant-hf; start from the float model.")
    with output_folder(output, model, overwrite) as folder:
        # First, because it is quick and may fail for want of a package.
        if preprocessor := load_preprocessor(model, **hub):
            preprocessor.save_pretrained(folder)
        else:
            warnings.warn(f"{model} has no tokenizer or processor, so none is saved.", stacklevel=1)
        inherited = inherited_metadata(fetch(model, "README.md", hub))
        quantized = load_model(model, device or ("cpu" if config.backend == "cpu" else None), dtype, config, **hub)
        quantized.save_pretrained(folder)
        summary = report(quantized)
        (folder / "README.md").write_text(model_card(quantized, summary, model, inherited), encoding="utf-8")
    return Outcome({"output": str(output), **asdict(summary)}, f"Saved {output}: {summary._summary()}.")


def _parse_override(text: str) -> tuple[str, int]:
    pattern, _, bits = text.rpartition("=")
    if not pattern or not bits.isdecimal():
        raise ValueError(f"--override {text} is not PATTERN=BITS, such as v_proj=6.")
    return pattern, int(bits)
