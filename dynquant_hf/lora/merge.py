"""Merges an adapter into a packed model, which stays packed."""

import logging
import warnings
from dataclasses import replace
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.calibrate.isolation import at_rest
from dynquant_hf.calibrate.progress import counting, restart_clock, say_result
from dynquant_hf.calibrate.running import hold_out, kl_divergence
from dynquant_hf.calibrate.source import parse_source
from dynquant_hf.checkpoint.original import Base, Original, Unavailable
from dynquant_hf.checkpoint.source import CHANGED
from dynquant_hf.format.manifest import manifest_of
from dynquant_hf.lora.adapted import adapted_layers, sample_sequences, tuner_of
from dynquant_hf.lora.banks import bank_in, bank_inputs, find_banks, verified_bank
from dynquant_hf.lora.experts import remove_wrappers
from dynquant_hf.lora.merged_bank import fit_merged_bank
from dynquant_hf.lora.merged_layer import fit_merged, merged_weights, without_old_error
from dynquant_hf.lora.undo import Undo
from dynquant_hf.lora.verdict import MergeReport, share_kept
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.surgery import install, unscaled
from dynquant_hf.refine.hessians import collect_hessians
from dynquant_hf.solve.fit import Fit

# A ninth of these are held out of the fit, to compare the two models on.
_TOKENS = 2304

logger = logging.getLogger("dynquant_hf")


def merge_lora(
    peft_model: Any, *, base: Base = None, calibration: Any = "auto", tokenizer: Any = None
) -> PreTrainedModel:
    """Merge the active adapters and quantize the adapted layers afresh, at the widths that they had.

    Returns the transformers model inside `peft_model`, without adapters; its `merge_report` says whether the fine-tune
    was kept. If this raises or is interrupted, nothing has changed.

    Args:
        peft_model: A packed model with an adapter, from PEFT or from transformers' `add_adapter` or `load_adapter`.
        base: The name or folder of the float checkpoint. By default, the one that the model records. With False, or
            if that cannot be read, the packed weights are used, which keeps less.
        calibration: "auto" for text that the model writes, None for weights only, or data as in `DynQuantConfig`.
        tokenizer: For texts, if not the model's own.
    """
    restart_clock()
    model, layers, banks = adapted_layers(peft_model, "merge_lora")
    with unscaled(model):
        original = _find_original(model, layers, base)
    undo = Undo(peft_model)
    try:
        with unscaled(model):
            return _merge(tuner_of(peft_model), layers, banks, original, calibration, tokenizer, undo)
    except BaseException:
        undo.restore()
        raise


def _merge(
    tuner: Any,
    layers: dict[str, Any],
    banks: dict[str, Any],
    original: Original | None,
    calibration: Any,
    tokenizer: Any,
    undo: Undo,
) -> PreTrainedModel:
    model = tuner.model
    # Biases and float layers are changed in place.
    bases = [each.get_base_layer() for each in model.modules() if isinstance(each, BaseTunerLayer)]
    undo.keep(parameter for each in bases for parameter in each.parameters() if parameter.is_floating_point())
    if any(layer.merged for layer in (layers | banks).values()):
        tuner.unmerge_adapter()
    with at_rest(model):
        sequences = sample_sequences(model, parse_source(calibration), _TOKENS, tokenizer)
        sequences, check = hold_out(sequences, first=max(1, len(sequences) // 9))
        unmerged = _predictions(model, check)
        tuner.disable_adapter_layers()
        bare = _predictions(model, check)
        tuner.enable_adapter_layers()
        bank_fits = _merge_banks(model, banks, original, sequences)
        results = _merge_layers(model, layers, original, sequences)
    with torch.no_grad():
        for name, (fit, bias) in results.items():
            layer = layers[name].base_layer
            device = layer.packed.device
            undo.set_aside(layer.packed.tensors().values())
            layer.take_over(layer, fit.weight.to(device)).fit_error = fit.error
            if bias is not None:
                layer.bias.copy_(bias)
            model.set_submodule(name, layer)
        for name, fit in bank_fits.items():
            old = bank_in(banks[name]).packed
            device = old.device
            undo.set_aside(old.tensors().values())
            install(model, name, fit.weight.to(device)).fit_error = fit.error
        remove_wrappers(model, banks.values())
    tuner.merge_and_unload()  # adapters on float layers, and modules_to_save
    model._hf_peft_config_loaded = False  # or transformers would try to save an adapter in place of the model
    if manifest := manifest_of(model.config):
        # Merging a later adapter into the original would drop this one.
        manifest.source, manifest.last_saved = dict(CHANGED), None
    with at_rest(model):
        merged = _predictions(model, check)
    kl, adapter_kl = (kl_divergence(unmerged, other) if unmerged else None for other in (merged, bare))
    kept = share_kept(bare, unmerged, merged) if unmerged else None
    model.merge_report = MergeReport(original.name if original else None, kl, adapter_kl, kept)
    (logger.warning if model.merge_report._is_lost else say_result)(model.merge_report)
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


def _merge_layers(
    model: PreTrainedModel, layers: dict[str, Any], original: Original | None, sequences: list[Tensor]
) -> dict[str, tuple[Fit, Tensor | None]]:
    """Each layer's new weight and bias. They wait on the CPU, because later layers are fitted to the unmerged model."""

    def merge(name: str, hessian: Tensor | None) -> tuple[Fit, Tensor | None]:
        layer = layers[name]
        with naming(name):
            weight, bias = merged_weights(layer)
            if original is not None:
                weight = without_old_error(layer, weight, original.read(name))
            fit = fit_merged(
                weight, hessian, layer.base_layer.packed, original is None, layer.base_layer.backend_choice
            )
        advance()
        return replace(fit, weight=fit.weight.to("cpu")), bias

    linears = {name: layer for name, layer in layers.items() if isinstance(layer.base_layer, nn.Linear)}
    with counting(len(layers), "merging the layers") as advance:
        hessians = collect_hessians(model, linears, sequences) if sequences and linears else ()
        results = {name: merge(name, hessian) for name, hessian in hessians}
        return results | {name: merge(name, None) for name in layers if name not in results}


def _merge_banks(
    model: PreTrainedModel, banks: dict[str, Any], original: Original | None, sequences: list[Tensor]
) -> dict[str, Fit]:
    """Each bank's new weight, on the CPU."""
    fits: dict[str, Fit] = {}
    if not banks:
        return fits
    originals = original and find_banks(model, original, banks)
    with counting(len(banks), "merging the experts") as advance:
        for name, inputs in bank_inputs(model, banks, sequences):
            stored = verified_bank(originals, name) if originals else None
            with naming(name):
                fit = fit_merged_bank(banks[name], stored, inputs)
            fits[name] = replace(fit, weight=fit.weight.to("cpu"))
            advance()
    return fits


def _predictions(model: PreTrainedModel, sequences: list[Tensor]) -> list[Tensor]:
    """Logits on the CPU; none for a model that predicts a single number."""
    outputs = [model(input_ids=ids[None].to(model.device), use_cache=False).logits.cpu() for ids in sequences]
    return [logits for logits in outputs if logits.shape[-1] > 1]
