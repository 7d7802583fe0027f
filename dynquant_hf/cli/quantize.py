"""`dynquant quantize`, and the model card that it writes."""

import os
import re
import warnings
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData, metadata_load
from transformers import PreTrainedModel
from yaml import YAMLError

from dynquant_hf.checkpoint.folders import fetch
from dynquant_hf.cli.models import load_model, load_preprocessor, read_config
from dynquant_hf.cli.outcome import Outcome, output_folder
from dynquant_hf.hf import DynQuantConfig
from dynquant_hf.reporting.table import Report, report

# What quantizing leaves true. Scores and inference settings are not carried over.
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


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


def inherited_metadata(card: str | None) -> dict[str, Any]:
    try:
        original = (metadata_load(card) if card else None) or {}
    except (ValueError, YAMLError):
        warnings.warn(f"The header of {card} is unreadable, so its licence is not in the new card.", stacklevel=1)
        return {}
    return {key: original[key] for key in _INHERITED if key in original}


def _as_text(name: str) -> str:
    """On one line, with character references in the place of whatever Markdown or HTML could read as markup."""
    printable = "".join(character if character.isprintable() else " " for character in name)
    markup = r"[^\w ./-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\."  # an underscore inside a word is plain
    return re.sub(markup, lambda found: f"&#{ord(found[0])};", printable, flags=re.IGNORECASE)


def model_card(model: PreTrainedModel, summary: Report, source: str, inherited: dict[str, Any]) -> str:
    """A local source is named by its last component alone: the card may be published."""
    local = os.path.isdir(source)
    name = _as_text(Path(source).resolve().name if local else source)
    lineage: dict[str, Any] = {} if local else {"base_model": source, "base_model_relation": "quantized"}
    metadata = ModelCardData(library_name="transformers", tags=["dynquant-hf", "quantized"], **inherited | lineage)
    layers = Counter(layer.bits for layer in summary.layers)
    widths = "\n".join(f"| {bits} | {count} |" for bits, count in sorted(layers.items()))
    loader, remote = type(model).__name__, ""
    if not type(model).__module__.startswith("transformers."):
        loader, remote = model._auto_class or "AutoModel", ", trust_remote_code=True"
    return f"""---
{metadata.to_yaml()}
---

# {name}, quantized

This is {name} with {len(summary.layers)} layers packed by dynquant-hf at {summary.bits_per_weight:.2f} bits per \
weight, scales included. The whole model takes {summary.nbytes / 1e6:,.1f} MB. \
The original's licence and terms apply.

## Use

Install dynquant-hf, and import it before loading:

```python
import dynquant_hf
from transformers import {loader}

model = {loader}.from_pretrained("path or Hub name of this model"{remote})
```

## Widths

| Bits | Layers |
|--:|--:|
{widths}

`dynquant inspect` lists every layer, and `dynquant eval` measures the loss on your own text. The options were:

```python
{model.config.quantization_config!r}
```
"""
