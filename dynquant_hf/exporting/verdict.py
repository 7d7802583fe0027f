"""What an export cost: the float model's predictions, beside those of the packed model and of the export."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from dynquant_hf.calibrate.running import LOGITS_AT_ONCE, ProbeError, kl_divergence, predict
from dynquant_hf.calibrate.text import LENGTH, sample_text, vocabulary_size, writes_text
from dynquant_hf.exporting.wanted import Wanted
from dynquant_hf.lora.verdict import share_kept
from dynquant_hf.nn import QuantExperts
from dynquant_hf.plan.recipe import recipe_of
from dynquant_hf.plan.review import FAR_KL

# From this share up, the fine-tune counts as kept.
_KEPT = 0.8


@dataclass(frozen=True)
class ExportReport:
    """Divergences are in nats per position. They are None for an exact export, or if nothing could be measured."""

    #: Whether the export holds the model's packed weights unchanged.
    exact: bool
    nbytes: int
    #: The float checkpoint that the weights were fitted from; None if the export is exact or they were rounded twice.
    base: str | None = None
    #: KL(reference ‖ export). The reference is `base` with the fine-tune, or without a `base` the model itself.
    kl: float | None = None
    #: KL(reference ‖ the model that was exported), for comparison; None without a `base` or without text.
    model_kl: float | None = None
    #: How much of an adapter's effect the export shows, where 1 is all; None if the text cannot tell.
    kept: float | None = field(default=None, compare=False)
    #: For a model or tower whose outputs are not predictions, their relative error from the reference's.
    output_error: float | None = None

    def __str__(self) -> str:
        start = f"The export takes {self.nbytes / 1e6:,.1f} MB"
        if self.exact:
            return f"{start} and holds the model's weights exactly."
        if self.base:
            text = f"{start}. Its weights were fitted again from those of {self.base}."
        else:
            text = f"{start}. Its weights were fitted to the packed ones, so they are rounded twice."
        if self.output_error is not None:
            text += f" The relative error of outputs that are not predictions is {self.output_error:.3g}."
        if self.kl is None:
            return text if self.output_error is not None else f"{text} No input was at hand to measure what that cost."
        if self.model_kl is None:
            text += f" That cost a KL divergence of {self.kl:.3g} from the {'float' if self.base else 'packed'} model."
        else:
            text += (
                f" Its KL divergence from the float model is {self.kl:.3g}; the packed model's is {self.model_kl:.3g}."
            )
        return text if self.kept is None else f"{text} It shows about {max(self.kept, 0):.0%} of the adapter's effect."


def checked_tokens(model: PreTrainedModel) -> int:
    """Several sets of logits are held at once, so a large vocabulary is checked on fewer positions."""
    return max(2 * LENGTH, min(512, 2 * LOGITS_AT_ONCE // vocabulary_size(model)))


def own_check_text(model: PreTrainedModel) -> list[Tensor]:
    """The seed is not the probe's, so that nothing is fitted to this text."""
    if not writes_text(model):
        return []
    try:
        return list(sample_text(model, torch.Generator().manual_seed(1), checked_tokens(model) // LENGTH))
    except ProbeError:
        return []  # the report says that nothing was measured


def predictions(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return predict(model, ids.to(model.device)).cpu()


def _one_batch(text: list[Tensor], room: int) -> tuple[Tensor, Tensor]:
    """Each pass reads the whole float checkpoint, so there is only one: ids `[B, T]`, and which are not padding.

    Padding comes last, where a decoder's other positions cannot see it. The longest texts go if it needs the room.
    """
    text = sorted(text, key=len)
    while text[1:] and len(text) * len(text[-1]) > room:
        text.pop()
    masks = [torch.ones_like(ids, dtype=torch.bool) for ids in text]
    return pad_sequence(text, batch_first=True), pad_sequence(masks, batch_first=True).cpu()


def judge(wanted: Wanted, text: list[Tensor], exported: Callable[[Tensor], Tensor], nbytes: int) -> ExportReport:
    """`exported` gives the export's logits for token ids `[B, T]`. Warns if it is far off or lost the fine-tune."""
    base = wanted.original.name if wanted.original else None
    if not text:
        return ExportReport(False, nbytes, base)
    ids, real = _one_batch(text, 2 * checked_tokens(wanted.model))

    def run() -> list[Tensor]:
        return [predictions(wanted.model, ids)[real]]

    packed = reference = run()
    if base:
        with wanted.as_floats():
            reference = run()
    found, kept = [exported(ids)[real]], None
    if wanted.adapters:
        with wanted.without_adapters():
            kept = share_kept(run(), packed, found)
    model_kl = kl_divergence(reference, packed) if base else None
    kl = kl_divergence(reference, found) if all(each.isfinite().any(-1).all() for each in found) else torch.inf
    report = ExportReport(False, nbytes, base, kl, model_kl, kept)
    if not kl <= max(FAR_KL, 2 * (model_kl or 0)):
        warnings.warn(f"The export is far from the model; export it with more bits. {report}", stacklevel=1)
    elif kept is not None and kept < _KEPT:
        can_name = wanted.lack is not None and wanted.lack.can_be_named and not wanted.was_merged
        remedy = "more bits, or with base=FLOAT_CHECKPOINT" if can_name else "more bits"
        warnings.warn(f"The export lost part of the fine-tune; export it with {remedy}. {report}", stacklevel=1)
    return report


def with_own_trials(report: ExportReport, refitted: PreTrainedModel) -> ExportReport:
    """Adds what the load of the `refitted` model measured on held-out inputs, for parts that write no text."""
    recipe = recipe_of(refitted)
    if recipe is None or any(isinstance(each, QuantExperts) for each in refitted.modules()):  # they changed since
        return report
    trials = [each for each in recipe.measurements if not (each.is_kl and writes_text(refitted))]
    kl, error = (max((each.distance for each in trials if each.is_kl == kind), default=None) for kind in (True, False))
    return replace(report, kl=kl if report.kl is None else report.kl, output_error=error)
