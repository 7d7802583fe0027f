"""Merges an adapter into a packed model, which stays packed."""

import logging
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from dynquant_hf.checkpoint.original import CHANGED, Base, Original, Unavailable
from dynquant_hf.lora.adapted import adapted_layers, at_rest, sample_sequences
from dynquant_hf.lora.merged_layer import merged_weights, refit, without_old_error
from dynquant_hf.nn.naming import naming
from dynquant_hf.refine.hessians import collect_hessians
from dynquant_hf.solve.fit import Fit

_FIT_TOKENS = 2048
# Kept apart from the fit, to compare the two models on.
_CHECK_TOKENS = 256

logger = logging.getLogger("dynquant_hf")


@dataclass(frozen=True)
class MergeReport:
    """The divergences are in nats per position, and None if there was no text to measure them on."""

    #: The float checkpoint that was read; None if the merge worked from the packed weights.
    base: str | None
    #: KL(unmerged ‖ merged).
    kl: float | None
    #: KL(unmerged ‖ the model without its adapter): what losing the whole fine-tune would score.
    adapter_kl: float | None

    def __str__(self) -> str:
        start = f"The adapter was merged into {f'the weights of {self.base}' if self.base else 'the packed weights'}."
        if self.kl is None:
            return f"{start} No calibration text was at hand to compare the result with the unmerged model."
        return f"{start} KL from the unmerged model: {self.kl:.3g}, against {self.adapter_kl:.3g} without the adapter."


def merge_lora(
    peft_model: Any, *, base: Base = None, calibration: Any = "auto", tokenizer: Any = None
) -> PreTrainedModel:
    """Merge the active adapters and quantize the adapted layers afresh, at the widths that they had.

    Returns the transformers model inside `peft_model`, without adapters; its `merge_report` says how far it moved.
    If this raises, nothing has changed.

    Args:
        peft_model: A packed model with an adapter.
        base: The name or folder of the float checkpoint. By default, the one that the model records. With False, or
            if that cannot be read, the packed weights are used, which keeps less.
        calibration: "auto" for text that the model writes, None for weights only, or data as in `DynQuantConfig`.
        tokenizer: For texts, if not the model's own.
    """
    model, layers = adapted_layers(peft_model, "merge_lora")
    original = _find_original(model, layers, base)
    config = getattr(model.config, "quantization_config", None)
    if any(layer.merged for layer in layers.values()):
        peft_model.unmerge_adapter()
    with at_rest(model):
        check, sequences = _split(sample_sequences(model, calibration, _FIT_TOKENS + _CHECK_TOKENS, tokenizer))
        unmerged = _predictions(model, check)
        with peft_model.disable_adapter():
            adapter_kl = _divergence(unmerged, _predictions(model, check))
        results = _refit_layers(model, layers, original, sequences)
    with torch.no_grad():
        for name, (fit, bias) in results.items():
            layer = layers[name].base_layer
            layer.take_over(layer, fit.weight.to(layer.packed.device)).fit_error = fit.error
            if bias is not None:
                layer.bias.copy_(bias)
            model.set_submodule(name, layer)
    peft_model.merge_and_unload()  # adapters on float layers, and modules_to_save
    if manifest := getattr(config, "_manifest", None):
        manifest.source = dict(CHANGED)  # merging a later adapter into the original would drop this one
    with at_rest(model):
        kl = _divergence(unmerged, _predictions(model, check))
    model.merge_report = MergeReport(original.name if original else None, kl, adapter_kl)
    logger.warning("%s", model.merge_report)
    return model


def _find_original(model: PreTrainedModel, layers: dict[str, Any], base: Base) -> Original | None:
    try:
        return Original(model, {name: layer.base_layer for name, layer in layers.items()}, base)
    except Unavailable as error:
        if base is not False:
            remedy = "Name the checkpoint with base=, or pass" if error.can_be_named else "Pass"
            warnings.warn(
                f"merge_lora has no float checkpoint to read: {error}. It works from the packed weights, which are "
                f"then rounded twice. {remedy} base=False to ask for this.",
                stacklevel=3,
            )
        return None


def _refit_layers(
    model: PreTrainedModel, layers: dict[str, Any], original: Original | None, sequences: list[Tensor]
) -> dict[str, tuple[Fit, Tensor | None]]:
    """Each layer's new weight and bias. They wait on the CPU, so that a failure leaves the fine-tune whole."""

    def merge(name: str, hessian: Tensor | None) -> tuple[Fit, Tensor | None]:
        layer = layers[name]
        with naming(name):
            weight, bias = merged_weights(layer)
            if original is not None:
                weight = without_old_error(layer, weight, original.read(name))
            fit = refit(weight, hessian, layer.base_layer.packed, near_old_grid=original is None)
        progress.update()
        return replace(fit, weight=fit.weight.to("cpu")), bias

    linears = {name: layer for name, layer in layers.items() if isinstance(layer.base_layer, nn.Linear)}
    with tqdm(total=len(layers), desc="Merging", leave=False) as progress:
        hessians = collect_hessians(model, linears, sequences) if sequences and linears else ()
        results = {name: merge(name, hessian) for name, hessian in hessians}
        return results | {name: merge(name, None) for name in layers if name not in results}


def _split(sequences: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """A ninth of the sequences to check on, and the rest to fit on. A single one has to serve for both."""
    count = max(1, len(sequences) * _CHECK_TOKENS // (_FIT_TOKENS + _CHECK_TOKENS))
    return sequences[:count], sequences[count:] or sequences


def _predictions(model: PreTrainedModel, sequences: list[Tensor]) -> Tensor | None:
    """Log-probabilities `[positions, classes]` on the CPU; None for a model that predicts a single number."""
    outputs = [model(input_ids=ids[None].to(model.device), use_cache=False).logits for ids in sequences]
    if not outputs or outputs[0].shape[-1] == 1:
        return None
    return torch.cat([logits.flatten(0, -2).cpu() for logits in outputs]).float().log_softmax(-1)


def _divergence(reference: Tensor | None, other: Tensor | None) -> float | None:
    if reference is None or other is None:
        return None
    return float(torch.where(reference > -torch.inf, reference.exp() * (reference - other), 0).sum(1).mean())
