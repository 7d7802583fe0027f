"""Merges an adapter into a packed model, which stays packed."""

import logging
import warnings
from dataclasses import replace
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from dynquant_hf.calibrate.isolation import at_rest
from dynquant_hf.calibrate.running import hold_out, kl_divergence
from dynquant_hf.calibrate.source import parse_source
from dynquant_hf.checkpoint.original import Base, Original, Unavailable
from dynquant_hf.checkpoint.source import CHANGED
from dynquant_hf.format import PackedWeight, grid
from dynquant_hf.format.manifest import manifest_of
from dynquant_hf.kernels import ops
from dynquant_hf.kernels.search import Search
from dynquant_hf.lora.adapted import adapted_layers, sample_sequences
from dynquant_hf.lora.undo import Undo
from dynquant_hf.lora.verdict import MergeReport, share_kept
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.surgery import unscaled
from dynquant_hf.refine.hessians import collect_hessians
from dynquant_hf.solve.balance import Balance, balance_columns, profile_weight
from dynquant_hf.solve.feedback import fit_with_feedback
from dynquant_hf.solve.fit import Fit, fit_weight, full_search

# A ninth of these are held out of the fit, to compare the two models on.
_TOKENS = 2304

logger = logging.getLogger("dynquant_hf")
# Above this cosine an adapter is taken to undo quantization error; by chance it is about 1 / sqrt(rank * inputs).
_COMPENSATING = 0.1


def merge_lora(
    peft_model: Any, *, base: Base = None, calibration: Any = "auto", tokenizer: Any = None
) -> PreTrainedModel:
    """Merge the active adapters and quantize the adapted layers afresh, at the widths that they had.

    Returns the transformers model inside `peft_model`, without adapters; its `merge_report` says whether the fine-tune
    was kept. If this raises or is interrupted, nothing has changed.

    Args:
        peft_model: A packed model with an adapter.
        base: The name or folder of the float checkpoint. By default, the one that the model records. With False, or
            if that cannot be read, the packed weights are used, which keeps less.
        calibration: "auto" for text that the model writes, None for weights only, or data as in `DynQuantConfig`.
        tokenizer: For texts, if not the model's own.
    """
    model, layers = adapted_layers(peft_model, "merge_lora")
    with unscaled(model):
        original = _find_original(model, layers, base)
    undo = Undo(peft_model)
    try:
        with unscaled(model):
            return _merge(peft_model, layers, original, calibration, tokenizer, undo)
    except BaseException:
        undo.restore()
        raise


def _merge(
    peft_model: Any, layers: dict[str, Any], original: Original | None, calibration: Any, tokenizer: Any, undo: Undo
) -> PreTrainedModel:
    model = peft_model.get_base_model()
    # Biases and float layers are changed in place.
    bases = [each.get_base_layer() for each in model.modules() if isinstance(each, BaseTunerLayer)]
    undo.keep(parameter for each in bases for parameter in each.parameters() if parameter.is_floating_point())
    if any(layer.merged for layer in layers.values()):
        peft_model.unmerge_adapter()
    with at_rest(model):
        sequences = sample_sequences(model, parse_source(calibration), _TOKENS, tokenizer)
        sequences, check = hold_out(sequences, first=max(1, len(sequences) // 9))
        unmerged = _predictions(model, check)
        with peft_model.disable_adapter():
            bare = _predictions(model, check)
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
    peft_model.merge_and_unload()  # adapters on float layers, and modules_to_save
    if manifest := manifest_of(model.config):
        # Merging a later adapter into the original would drop this one.
        manifest.source, manifest.last_saved = dict(CHANGED), None
    with at_rest(model):
        merged = _predictions(model, check)
    kl, adapter_kl = (kl_divergence(unmerged, other) if unmerged else None for other in (merged, bare))
    kept = share_kept(bare, unmerged, merged) if unmerged else None
    model.merge_report = MergeReport(original.name if original else None, kl, adapter_kl, kept)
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
        progress.update()
        return replace(fit, weight=fit.weight.to("cpu")), bias

    linears = {name: layer for name, layer in layers.items() if isinstance(layer.base_layer, nn.Linear)}
    with tqdm(total=len(layers), desc="Merging", leave=False) as progress:
        hessians = collect_hessians(model, linears, sequences) if sequences and linears else ()
        results = {name: merge(name, hessian) for name, hessian in hessians}
        return results | {name: merge(name, None) for name in layers if name not in results}


def _predictions(model: PreTrainedModel, sequences: list[Tensor]) -> list[Tensor]:
    """Logits on the CPU; none for a model that predicts a single number."""
    outputs = [model(input_ids=ids[None].to(model.device), use_cache=False).logits.cpu() for ids in sequences]
    return [logits for logits in outputs if logits.shape[-1] > 1]


def merged_weights(layer: Any) -> tuple[Tensor, Tensor | None]:
    """The float32 weight and bias that PEFT's own merge gives, whatever its method. `layer` is left as it was."""
    base = layer.base_layer
    weight = base.dequantize()
    if isinstance(base, nn.Embedding):
        stand_in: Any = nn.Embedding.from_pretrained(weight)
    else:
        stand_in = nn.Linear(base.in_features, base.out_features, bias=False, device="meta")
        stand_in.weight = nn.Parameter(weight, False)
        if base.bias is not None:
            stand_in.bias = nn.Parameter(base.bias.to(torch.float32, copy=True), False)
    layer.base_layer = stand_in
    try:
        layer.merge(safe_merge=True)
    finally:
        layer.base_layer = base
        layer.merged_adapters.clear()
    return stand_in.weight.data, getattr(stand_in, "bias", None)


def without_old_error(layer: Any, merged: Tensor, original: Tensor) -> Tensor:
    """`merged`, with the original weight in the place of the packed one.

    An adapter from `init_lora_from_residual` already undoes the error along its own output directions, and there it
    must not be undone twice. That is told from the adapter itself, so that it survives saving and loading.
    """
    packed = ops.dequantize(layer.base_layer.packed)
    error = original - packed
    active = [factor for name, factor in getattr(layer, "lora_B", {}).items() if name in layer.active_adapters]
    factors = [getattr(factor, "weight", factor) for factor in active]  # AdaLoRA's are bare parameters
    if factors:
        basis, sizes, _ = torch.linalg.svd(torch.cat(factors, dim=1).to(error), full_matrices=False)
        basis = basis[:, sizes > 1e-4 * sizes[0]]
        covered, update = basis.T @ error, basis.T @ (merged - packed)
        if (covered * update).sum() > _COMPENSATING * covered.norm() * update.norm():
            error.addmm_(basis, covered, alpha=-1)
    return error.add_(merged)


def fit_merged(weight: Tensor, hessian: Tensor | None, old: PackedWeight, near_old_grid: bool, backend: str) -> Fit:
    """Quantize `weight [N, K]` to the size of `old`. If that had integer zero points, as an export needs, so has this.

    A weight `near_old_grid` is packed values plus a small update. A search would find the old grid again, on which
    the update rounds away. Where levels fall at random, rounding adds noise but the update survives on average.
    """
    layout, generator = replace(old.layout, has_perm=False), torch.Generator().manual_seed(0)
    centres = grid.decode_groups(old.groups, layout.bits, layout.wide)[1]
    portable = not layout.has_col_scale and torch.equal(centres, centres.round())
    weight, search = weight[None], full_search(layout.bits, portable)
    energy = None if hessian is None else hessian.diagonal(dim1=1, dim2=2)
    balance = balance_columns(profile_weight(weight).col_rms, energy, layout.has_col_scale)
    if near_old_grid and balance.col_scale is not None:
        draw = torch.rand(balance.col_scale.shape, generator=generator, device="cpu").to(weight)
        draw *= 0.3 if layout.bits > 3 else 0.5  # enough to move a group's ends by more than a step
        scale = (balance.col_scale * (1 - draw)).clamp(*grid.COL_SCALE_RANGE).bfloat16().float()
        balance = Balance(scale, balance.importance * (scale / balance.col_scale).square())
        # One grid, a little inside the group's range, and no choice by which the old levels could be found.
        search = Search(((1 - 0.45 / (2**layout.bits - 1), 0.0),), rounds=1, integer_centre=portable)
    elif near_old_grid:  # with no column scale to move the levels, the values are spread, which costs more noise
        weight = weight + _steps(old) * (torch.rand(weight.shape, generator=generator, device="cpu").to(weight) - 0.5)
    if hessian is None:
        return fit_weight(weight, layout, balance, search, backend)
    return fit_with_feedback(weight, hessian, layout, balance, search, backend=backend)


def _steps(weight: PackedWeight) -> Tensor:
    """The distance between neighbouring levels, `[N, K]`."""
    ends = (weight.held | {"codes": torch.full_like(weight.codes, word)} for word in (-1, 0))
    highest, lowest = (ops.dequantize(replace(weight, held=held)) for held in ends)
    return (highest - lowest) / (2**weight.layout.bits - 1)
