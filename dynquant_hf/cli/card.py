"""The model card of a quantized model."""

import os
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData, metadata_load
from transformers import PreTrainedModel
from yaml import YAMLError

from dynquant_hf.reporting.table import Report

# What quantizing leaves true. Scores and inference settings are not carried over.
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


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


def _public_name(source: str) -> str:
    """A local folder is named by its last component alone: the card may be published."""
    return _as_text(Path(source).resolve().name if os.path.isdir(source) else source)


def model_card(
    model: PreTrainedModel, summary: Report, source: str, inherited: dict[str, Any], adapter: str | None = None
) -> str:
    """`adapter` is the one that was merged into the model from `source`, if any."""
    name, relation = _public_name(source), "finetune" if adapter else "quantized"
    title = f"{name}, fine-tuned and quantized" if adapter else f"{name}, quantized"
    merged = f" The adapter {_public_name(adapter)} is merged into it." if adapter else ""
    lineage: dict[str, Any] = {} if os.path.isdir(source) else {"base_model": source, "base_model_relation": relation}
    metadata = ModelCardData(library_name="transformers", tags=["dynquant-hf", "quantized"], **inherited | lineage)
    layers = Counter(layer.bits for layer in summary.layers)
    widths = "\n".join(f"| {bits} | {count} |" for bits, count in sorted(layers.items()))
    encodings = f" The encoding is {summary._encodings()}." if summary._has_trellis() else ""
    loader, remote = type(model).__name__, ""
    if not type(model).__module__.startswith("transformers."):
        loader, remote = model._auto_class or "AutoModel", ", trust_remote_code=True"
    return f"""---
{metadata.to_yaml()}
---

# {title}

This is {name} with {len(summary.layers)} layers packed by dynquant-hf at {summary.bits_per_weight:.2f} bits per \
weight, scales included.{encodings}{merged} The whole model takes {summary.nbytes / 1e6:,.1f} MB. \
The original's licence and terms apply.

## Use

Install dynquant-hf, and import it before loading:

```python
import dynquant_hf
from transformers import {loader}

model = {loader}.from_pretrained("path or Hub name of this model"{remote})
```

Start a program that you cannot edit through `dynquant run`, which also covers its child processes:

```sh
dynquant run -- transformers serve PATH_OR_HUB_NAME
```

Without one of these, the load fails with a size mismatch. Do not pass `ignore_mismatched_sizes=True`, which would give
you random weights.

## Widths

| Bits | Layers |
|--:|--:|
{widths}

`dynquant inspect` lists every layer, and `dynquant eval` measures the loss on your own text. The options were:

```python
{model.config.quantization_config!r}
```
"""
