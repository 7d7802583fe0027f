"""Starts an adapter at the part of the quantization error that matters most."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from transformers import PreTrainedModel

from dynquant_hf.calibrate.isolation import at_rest
from dynquant_hf.calibrate.part import Part
from dynquant_hf.calibrate.probe import measure
from dynquant_hf.calibrate.source import parse_source
from dynquant_hf.checkpoint.original import Base, Original, Unavailable
from dynquant_hf.kernels import ops
from dynquant_hf.lora.adapted import adapted_layers, sample_sequences, tuner_of
from dynquant_hf.lora.banks import bank_in, bank_inputs, expert_hessians, find_banks, some_experts, verified_bank
from dynquant_hf.lora.experts import bank_of, updates_of
from dynquant_hf.lora.samples import notes_of
from dynquant_hf.lora.undo import Undo
from dynquant_hf.nn.surgery import unscaled
from dynquant_hf.refine.hessians import collect_hessians

_TOKENS = 4096
# Output gradients need a backward pass, and only their diagonal is estimated.
_GRADIENT_TOKENS = 512
# Other text has other correlations, so the Hessian is moved this far toward its diagonal.
_SHRINK = 0.2
# The length of B's columns. PEFT gives it to the rows of A, so the usual learning rates keep their effect.
_COLUMN_NORM = 3**-0.5


def init_lora_from_residual(
    peft_model: Any, *, base: Base = None, calibration: Any = "auto", tokenizer: Any = None
) -> Any:
    """Set a new LoRA or DoRA adapter so that it undoes as much of the quantization error as its rank allows.

    If this raises or is interrupted, nothing has changed.

    Args:
        peft_model: A packed model with one active, untrained adapter. It is changed in place, and returned.
        base: The name or folder of the float checkpoint. By default, the one that the model records.
        calibration: "auto" for text that the model writes, None for weights only, or data as in `DynQuantConfig`.
        tokenizer: For texts, if not the model's own.
    """
    model, layers, banks = adapted_layers(peft_model, "init_lora_from_residual")
    layers = {name: layer for name, layer in layers.items() if not isinstance(layer, lora.Embedding)}
    active = tuner_of(peft_model).active_adapters
    if not (layers or banks) or len(active) != 1:
        raise ValueError(
            "init_lora_from_residual needs exactly one active adapter, on packed linear layers or experts."
        )
    (adapter,) = active
    for name, layer in (layers | banks).items():
        _check_fresh(name, layer, adapter)
    try:
        with unscaled(model):
            original = Original(model, {name: layer.base_layer for name, layer in layers.items()}, base)
    except Unavailable as error:
        remedy = "Name it with base=" if error.can_be_named else "Use the adapter's default start"
        raise ValueError(f"The quantization error needs the float checkpoint, but {error}. {remedy}.") from None
    notes = notes_of(model)
    undo = Undo(peft_model)
    try:
        adapted = (layers | banks).values()
        undo.keep(each for layer in adapted for key, each in layer.named_parameters() if "lora_" in key)
        with unscaled(model):
            _initialise(model, layers, banks, adapter, original, calibration, tokenizer)
        notes.residual.add(adapter)
        return peft_model
    except BaseException:
        undo.restore()
        notes.residual.discard(adapter)
        raise


def _initialise(
    model: PreTrainedModel,
    layers: dict[str, Any],
    banks: dict[str, Any],
    adapter: str,
    original: Original,
    calibration: Any,
    tokenizer: Any,
) -> None:
    with at_rest(model):
        sequences = sample_sequences(model, parse_source(calibration), _TOKENS, tokenizer)
        few = sequences[: max(1, len(sequences) * _GRADIENT_TOKENS // max(1, sum(map(len, sequences))))]
        measured = bool(sequences and layers)
        statistics = measure(Part.reading(model, few), layers, torch.Generator().manual_seed(0)) if measured else {}

        def solve(name: str, hessian: Tensor | None) -> tuple[Tensor, Tensor]:
            error = original.read(name) - layers[name].base_layer.dequantize()
            outputs = statistics[name].outputs.to(error.device) if name in statistics else None
            if hessian is not None:
                hessian = torch.lerp(_finite(name, hessian[0]), hessian[0].diag().diag(), _SHRINK)
            return low_rank(error, layers[name].r[adapter], hessian, outputs)

        hessians = collect_hessians(model, layers, sequences) if measured else ()
        factors = {name: solve(name, hessian) for name, hessian in hessians}
        factors |= {name: solve(name, None) for name in layers if name not in factors}
        if banks:
            _initialise_banks(model, banks, adapter, original, sequences)
        for name, (left, right) in factors.items():
            _assign(layers[name], adapter, left, right)


def _initialise_banks(
    model: PreTrainedModel, banks: dict[str, Any], adapter: str, original: Original, sequences: list[Tensor]
) -> None:
    originals = find_banks(model, original, banks)
    for name, inputs in bank_inputs(model, banks, sequences):
        packed, stored = bank_in(banks[name]).packed, verified_bank(originals, name)
        ((down, up, scale),) = updates_of(banks[name], [adapter])
        for expert in range(len(stored)):
            one = slice(expert, expert + 1)
            error = stored[expert].to(packed.device, torch.float32) - ops.dequantize(some_experts(packed, one))
            hessian = None if inputs is None else _finite(name, expert_hessians(inputs, one)[0])
            left, right = low_rank(error, down.shape[1], hessian, None)
            up[expert, :, : len(right)] = left * _COLUMN_NORM
            down[expert, : len(right)] = right / (_COLUMN_NORM * scale)


def _finite(name: str, hessian: Tensor) -> Tensor:
    if not hessian.isfinite().all():
        raise ValueError(f"The inputs of {name} are not finite; try dtype=torch.bfloat16 or torch.float32.")
    return hessian


def low_rank(error: Tensor, rank: int, hessian: Tensor | None, outputs: Tensor | None) -> tuple[Tensor, Tensor]:
    """`left [N, r]`, with columns of length 1, and `right [r, K]`, whose product is nearest to `error [N, K]`.

    A difference `D` costs `Σ outputs[n] · D[n] @ hessian @ D[n]`.
    """
    weights = error.new_ones(len(error), 1)
    if outputs is not None:
        weights = (outputs / outputs.mean() + 0.1).sqrt()[:, None]
    error = error * weights

    def gram_times(basis: Tensor) -> Tensor:
        inputs = error.T @ basis
        return error @ (inputs if hessian is None else hessian @ inputs)

    width = min(len(error), 2 * rank + 8)
    basis = torch.randn(len(error), width, generator=torch.Generator().manual_seed(0), device="cpu").to(error)
    for _ in range(6):  # subspace iteration; the spectrum of rounding errors is flat, so it needs a few rounds
        basis = torch.linalg.qr(gram_times(basis)).Q
    basis = basis @ torch.linalg.eigh((basis.T @ gram_times(basis)).double()).eigenvectors.flip(1)[:, :rank].to(basis)
    left = basis / weights
    lengths = left.norm(dim=0)
    return left / lengths, lengths[:, None] * (basis.T @ error)


def _check_fresh(name: str, layer: Any, adapter: str) -> None:
    is_known = isinstance(layer, lora.Linear) or bank_of(layer) is not None
    if not is_known or (adapter in layer.lora_variant and not layer.use_dora[adapter]):
        raise ValueError(f"The adapter on {name} is not plain LoRA, rsLoRA or DoRA, which alone can be initialised.")
    if layer.merged or getattr(layer.base_layer, "dense", None) is not None or layer.lora_B[adapter].weight.any():
        raise ValueError(
            f"The adapter on {name} is already trained or initialised, and would be overwritten. "
            "Load the model again and add a new adapter, with init_lora_weights at its default."
        )


def _assign(layer: Any, adapter: str, left: Tensor, right: Tensor) -> None:
    rank = len(right)  # below the adapter's, in a layer with fewer outputs than that
    layer.lora_B[adapter].weight[:, :rank] = left * _COLUMN_NORM
    layer.lora_A[adapter].weight[:rank] = right / (_COLUMN_NORM * layer.scaling[adapter])
    if layer.use_dora[adapter]:
        magnitude = layer.lora_magnitude_vector[adapter]
        magnitude.weight.copy_(torch.addmm(layer.base_layer.dequantize(), left, right).norm(dim=1))
        magnitude.train()  # drops the norms that it cached while the model was sampled
