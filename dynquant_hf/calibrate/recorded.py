"""Gets each layer's statistics from whatever the user gave as `calibration`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dynquant_hf.calibrate.probe import ProbeError, measure, sample_text
from dynquant_hf.calibrate.statistics import LayerStatistics
from dynquant_hf.calibrate.store import FILE_NAME, SKETCH_COLUMNS, SKETCH_ROWS, StoredStatistics
from dynquant_hf.plan.select import Target, is_repeated

#: How much of the user's data is used. More did not measure better.
USER_TOKENS = 2048
# The cache of this many sequences of this length takes 1.3 GB in an 8B model.
_SAMPLED_AT_ONCE, _LONG_LENGTH = 80, 128
# Fine-tuned and quantized weights stay above 0.9; independently trained ones are near 0.
_SAME_MODEL_COSINE = 0.5

Statistics = dict[str, LayerStatistics]


def is_auto(calibration: Any) -> bool:
    return isinstance(calibration, str) and calibration == "auto"


def statistics_folder(calibration: Any) -> Path | None:
    if is_auto(calibration) or not isinstance(calibration, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(calibration))
    return path.parent if path.name == FILE_NAME else path if os.path.isdir(path) and calibration else None


def own_text(model: PreTrainedModel, generator: torch.Generator, tokens: int | None = None) -> list[Tensor]:
    """Sequences that the draft `model` writes: at least `tokens` tokens, or else those of a quick probe."""
    with running_foreign_code():
        if tokens is None:
            return list(sample_text(model, generator))
        sequences: list[Tensor] = []
        while (left := tokens - sum(map(len, sequences))) > 0:
            sequences += sample_text(
                model, generator, min(_SAMPLED_AT_ONCE, -(-left // _LONG_LENGTH) + 7), _LONG_LENGTH
            )
        return sequences


def probe(
    model: PreTrainedModel, targets: list[Target], sequences: list[Tensor], generator: torch.Generator, coupled: bool
) -> Statistics:
    """Measure the draft `model` on the first `USER_TOKENS` or so of `sequences`."""
    layers = {name: model.get_submodule(name) for target in targets for name in (target.name, *target.tied)}
    count = sum(total < USER_TOKENS for total in accumulate(map(len, sequences))) + 1
    with running_foreign_code():
        return _by_target(measure(model, layers, sequences[:count], generator, coupled), targets)


@contextmanager
def running_foreign_code() -> Iterator[None]:
    try:
        yield
    except (ProbeError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # a model's own code can fail in any way on input that it was not made for
        raise ProbeError(f"running it on plain token ids raised {error!r}") from None


def recorded(
    folder: Path, model: PreTrainedModel, targets: list[Target], read: Callable[[Target], Tensor] | None
) -> Statistics:
    """The statistics that a fine-tune left in `folder`. Raises if they are of another model."""
    stored, prefix = StoredStatistics.load(folder), f"{model.base_model_prefix}."

    def refuse(cause: str) -> ValueError:
        return ValueError(f"The statistics in {folder} are of another model: {cause}. Record them on this one.")

    if stored.model_type != model.config.model_type:
        raise refuse(f"its type is {stored.model_type!r}, not {model.config.model_type!r}")
    # The fine-tune may have used another head, and with it another prefix.
    own = {name.removeprefix(prefix): name for name in (*dict(model.named_modules()), *(each.name for each in targets))}
    names = {saved: own.get(saved.removeprefix(prefix)) for saved in stored.layers}
    if strangers := [saved for saved, name in names.items() if name is None and is_repeated(saved)]:
        raise refuse(f"it has a layer {strangers[0]}")
    found = {name: stored.layers[saved] for saved, name in names.items() if name}
    sketches = {names[saved]: sketch for saved, sketch in stored.sketches.items()}
    cosines: list[float] = []
    for target in targets:
        experts, n, k = target.shape
        for name in found.keys() & {target.name, *target.tied}:
            if (found[name].inputs.shape, found[name].outputs.shape) != ((experts, k), (experts * n,)):
                raise refuse(
                    f"its {name} has {found[name].inputs.shape[-1]} inputs and {found[name].outputs.numel()} outputs"
                )
        if read and target.name in sketches and len(cosines) < 16:
            corner = read(target)[0, :SKETCH_ROWS, :SKETCH_COLUMNS].float()
            if corner.shape == sketches[target.name].shape and corner.any():
                cosines.append(float(torch.cosine_similarity(corner.flatten(), sketches[target.name].flatten(), 0)))
    if cosines and (cosine := sum(cosines) / len(cosines)) < _SAME_MODEL_COSINE:
        raise refuse(f"its weights are unrelated to these (cosine {cosine:.2f})")
    # A fused loss, such as TRL's, never calls the head. A table's own statistics would underrate one tied to it.
    head = model.get_output_embeddings()
    unseen = {name for name, module in model.named_modules() if module is head} - found.keys()
    if not (statistics := _by_target(found, [target for target in targets if unseen.isdisjoint(target.tied)])):
        raise refuse("it has none of this model's layers")
    return statistics


def filled_in(known: Statistics, probed: Statistics) -> Statistics:
    """`known`, and `probed` for the other layers, brought to one unit by the layers that both cover."""
    ratios = [(known[name].cost / probed[name].cost).log() for name in known if name in probed]
    if not ratios:
        return known or probed
    unit = torch.stack(ratios).mean().exp()
    both = {
        name: replace(probed[name], inputs=each.inputs, outputs=each.outputs)
        for name, each in known.items()
        if name in probed
    }
    return {name: replace(layer, outputs=layer.outputs * unit) for name, layer in probed.items()} | known | both


def _by_target(found: Statistics, targets: list[Target]) -> Statistics:
    uses = {target.name: [found[name] for name in (target.name, *target.tied) if name in found] for target in targets}
    return {name: reduce(LayerStatistics.merged, measured) for name, measured in uses.items() if measured}
