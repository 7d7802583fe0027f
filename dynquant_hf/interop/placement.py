"""Which weight of the model each quantized module of a checkpoint belongs to."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from dynquant_hf.checkpoint.reader import Checkpoint
from dynquant_hf.interop.convert import Share
from dynquant_hf.interop.reader import ForeignMatrix, Reader, Source


def stand_in(rows: range) -> Tensor:
    """Two columns of row numbers. transformers' converters are run on it, to show where packed rows must move."""
    return torch.arange(2 * rows.start, 2 * rows.stop, device="cpu").view(-1, 2)


def moved_rows(converted: Tensor) -> Tensor | None:
    """The row numbers in a converted stand-in, flattened; None unless rows were moved whole."""
    if converted.shape[-1] != 2 or (converted[..., 0] % 2).any() or (converted.diff() != 1).any():
        return None
    return converted[..., 0].flatten() // 2


@dataclass(frozen=True)
class Placement:
    """The modules whose rows make up one float parameter."""

    reader: Reader
    shares: dict[Source, Share]
    #: The parameter's shape, with its last two sizes swapped if `flipped`.
    shape: torch.Size
    flipped: bool

    def parts(self) -> Iterator[tuple[ForeignMatrix, Share]]:
        return ((self.reader.read(source), share) for source, share in self.shares.items())


def find_placements(model: PreTrainedModel, reader: Reader, conversions: list[Any]) -> dict[str, Placement]:
    """By parameter name. Modules that this class of model lacks, such as the head, are left out."""
    spans, stand_ins, end = {}, {}, 0
    for name in reader.modules():
        span = range(end, end := end + reader.rows(name))
        for key in (f"{name}.weight", name):  # a bank is stored under the name of its parameter
            spans[key], stand_ins[key] = (name, span), _Lazy(span)
    checkpoint = Checkpoint(model, stand_ins, conversions)
    placements = {}
    for key, parameter in model.named_parameters(remove_duplicate=False):
        if key in checkpoint:
            sources = dict(spans[stored] for stored in checkpoint.sources(key))
            placements[key] = _place(model, reader, checkpoint, key, parameter.shape, sources)
    return placements


@dataclass
class _Lazy:
    rows: range

    def __getitem__(self, index: Any) -> Tensor:
        return stand_in(self.rows)[index]


def _place(
    model: PreTrainedModel, reader: Reader, checkpoint: Checkpoint, key: str, shape: torch.Size, spans: dict[str, range]
) -> Placement:
    owner_name = key.rpartition(".")[0]
    owner, first = model.get_submodule(owner_name), next(iter(spans))
    try:
        converted = checkpoint.read(key)
    except (RuntimeError, ValueError, IndexError, KeyError):  # a converter that needs true shapes, or all experts
        converted = torch.empty(0, 0)
    rows, flipped = moved_rows(converted), isinstance(owner, Conv1D) and reader.outputs_first
    if rows is None and converted.dim() == 3:
        rows, flipped = moved_rows(converted.mT), True
    if rows is None or len(shape) < 2:
        raise ValueError(
            f"{key} cannot be put together from {first} and the like: some of its parts are missing or float, or "
            "transformers rearranges more than their rows. Quantize the float model instead."
        )
    shape = torch.Size((*shape[:-2], shape[-1], shape[-2])) if flipped else shape
    if len(rows) != shape[:-1].numel():
        raise ValueError(
            f"{key} has {shape[:-1].numel()} rows, but {first}.{reader.tensor_names[0]}, its scales and any other "
            f"parts give {len(rows)}. The checkpoint is damaged, or it leaves some experts float."
        )
    ordered, placed = rows.sort()
    shares = {}
    for name, span in spans.items():
        start, stop = torch.searchsorted(ordered, torch.tensor([span.start, span.stop], device="cpu")).tolist()
        model_name = owner_name if key.endswith(".weight") else name
        source = Source(name, model_name, shape[-1], isinstance(owner, nn.Embedding))
        if start < stop:
            shares[source] = Share((ordered[start:stop] - span.start).int(), placed[start:stop].int())
    return Placement(reader, shares, shape, flipped)
