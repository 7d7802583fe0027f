"""Gives a base the number of tokens that a saved adapter was trained with."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel

from dynquant_hf.checkpoint.folders import fetch
from dynquant_hf.checkpoint.reader import open_tensors
from dynquant_hf.checkpoint.rounded.tensor import shape_of
from dynquant_hf.lora.record import WEIGHT_FILES


def stored_shapes(adapter: str, download: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    file = next(filter(None, (fetch(adapter, name, download) for name in WEIGHT_FILES)), None)
    if file is None:
        raise FileNotFoundError(f"{adapter} has no {WEIGHT_FILES[0]}; copy the adapter's whole folder.")
    return {key: shape_of(each) for key, each in open_tensors([file]).items()}


def grow_vocabulary(model: PreTrainedModel, shapes: dict[str, Any]) -> int | None:
    """An adapter that was trained with added tokens holds the whole table. Returns its rows, if they are more."""
    try:
        table = model.get_input_embeddings() if model.main_input_name == "input_ids" else None
    except NotImplementedError:
        return None
    prefix = next((f"base_model.model.{name}" for name, module in model.named_modules() if module is table), None)
    keys = (f"{prefix}{inside}.weight" for inside in ("", ".base_layer", ".token_adapter.base_layer"))
    rows = next((shapes[key][0] for key in keys if key in shapes), None)
    if table is None or not rows or rows == (before := table.weight.shape[0]):
        return None
    model.resize_token_embeddings(rows, mean_resizing=False)
    return rows if rows > before else None
