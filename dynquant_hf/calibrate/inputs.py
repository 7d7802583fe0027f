"""The user's batches of a model's own inputs, such as a processor returns them."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from dynquant_hf.calibrate.running import Batch
from dynquant_hf.calibrate.source import Batches, UserData

#: The inputs that are not text, with the fewest dimensions that a batch of each has.
SIGNALS = {"pixel_values": 4, "pixel_values_videos": 5, "input_features": 3, "input_values": 2}
# How many of the user's batches are read.
_BATCHES = 64


def classified(source: UserData, model: PreTrainedModel) -> UserData | Batches:
    """Whether the data is text or the model's own inputs shows only in its first item."""
    data = first = source.data
    is_whole = isinstance(data, str | bytes | Mapping | Tensor | np.ndarray) or hasattr(data, "iloc")
    if isinstance(data, Iterable) and not is_whole:
        first = next(rest := iter(data), None)
        if isinstance(data, Iterator) and first is not None:
            data = chain([first], rest)
    if isinstance(first, Mapping):
        answers = model.config.is_encoder_decoder and {"labels", "decoder_input_ids"} & first.keys()
        is_own = {*SIGNALS, model.main_input_name} - {"input_ids"} & first.keys() or (answers and "input_ids" in first)
    else:
        is_own = model.main_input_name != "input_ids" and isinstance(first, Tensor | np.ndarray)
    if not is_own:
        if model.main_input_name != "input_ids":
            raise ValueError(
                f"{type(model).__name__} reads {model.main_input_name}, and the calibration data has none. Pass what "
                "its processor returns, or a list of such batches, or calibration='auto'."
            )
        return UserData(data)
    return Batches([data] if data is first else data)


def examples(source: Batches, model: PreTrainedModel) -> list[Batch]:
    """Batches from all over the data. Each holds one example, unless its tensors cannot be split that way."""
    data: Any = source.batches
    if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        data = [data[index] for index in spread(len(data), _BATCHES)]
    found = []
    for index, given in enumerate(islice(data, _BATCHES)):
        try:
            found += _split(given if isinstance(given, Mapping) else {model.main_input_name: given})
        except ValueError as error:
            raise ValueError(f"Batch {index} of the calibration data: {error}") from None
    return found


def spread(total: int, count: int) -> list[int]:
    """At most `count` indices at even steps."""
    return [index * total // min(total, count) for index in range(min(total, count))]


def _split(given: Mapping[str, Any]) -> list[Batch]:
    batch = {}
    for name, value in given.items():
        try:
            batch[name] = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        except (TypeError, ValueError):  # a dataset's other columns hold names, files and the like
            if name in (*SIGNALS, "input_ids"):
                raise ValueError(f"{name} is not an array of numbers; call the processor with padding=True.") from None
    for name in batch.keys() & SIGNALS.keys():
        if not (batch[name].is_floating_point() and batch[name].numel() and batch[name].isfinite().all()):
            raise ValueError(f"{name} must hold finite floats, as the model's processor returns them.")
        if batch[name].dim() == 1 and name != "input_values":
            raise ValueError(f"{name} has one dimension. Pass what the model's processor returns, not raw sound.")
    ranks = {"input_ids": 2} if "input_ids" in batch else {} if "image_grid_thw" in batch else SIGNALS
    if any(batch[name].dim() < rank for name, rank in ranks.items() if name in batch):  # a dataset's row
        return [{name: value[None] for name, value in batch.items()}]
    if len(sizes := {value.shape[:1] for value in batch.values()}) > 1:
        return [batch]
    count = sizes.pop().numel() if sizes else 0
    return [{name: value[index : index + 1] for name, value in batch.items()} for index in range(count)]
