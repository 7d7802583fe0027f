"""What fitting an adapted bank needs: its float original and its inputs, a few experts at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.calibrate.running import batches, predict
from dynquant_hf.checkpoint.banks import OriginalBanks
from dynquant_hf.checkpoint.original import Original
from dynquant_hf.checkpoint.source import is_recorded
from dynquant_hf.format import PackedWeight
from dynquant_hf.format.manifest import manifest_of
from dynquant_hf.nn import QuantExperts
from dynquant_hf.nn.surgery import is_transposed
from dynquant_hf.refine.hessians import Inputs, record_inputs, up_to_head

# How many banks' inputs are held at once.
_BANKS_PER_PASS = 16
# The inputs of the whole bank count as this many of an expert's own.
_PRIOR_ROWS = 8


def original_bank(originals: OriginalBanks, name: str) -> Tensor:
    """`[experts, out, in]`, on the CPU and in its stored dtype. Do not write to it."""
    stored = originals.read(name)
    return stored.mT if is_transposed(originals.model, name) else stored


def verified_bank(originals: OriginalBanks, name: str) -> Tensor:
    """For an adapter that may be on banks alone, so that no other layer has shown this to be the very checkpoint."""
    weight, manifest = original_bank(originals, name), manifest_of(originals.model.config)
    if manifest and "checksums" in manifest.source and not is_recorded(weight[0], manifest.source):
        raise ValueError(
            f"{originals.name} is not the checkpoint that this model was quantized from: its {name} has other values. "
            "Name the right one with base=, or pass base=False to merge_lora to work from the packed weights."
        )
    return weight


def find_banks(model: PreTrainedModel, original: Original, wrappers: Mapping[str, Any]) -> OriginalBanks:
    return OriginalBanks(model, original, {name: bank_in(wrapper) for name, wrapper in wrappers.items()})


def bank_in(wrapper: Any) -> QuantExperts:
    return getattr(wrapper.get_base_layer(), wrapper.parameter_name)


def some_experts(weight: PackedWeight, some: slice) -> PackedWeight:
    count = weight.layout.experts
    tensors = {name: each.unflatten(0, (count, -1))[some].flatten(0, 1) for name, each in weight.tensors().items()}
    return PackedWeight(replace(weight.layout, experts=len(range(count)[some])), **tensors)


def bank_inputs(
    model: PreTrainedModel, wrappers: Mapping[str, Any], sequences: Sequence[Tensor]
) -> Iterator[tuple[str, Inputs | None]]:
    """Each bank's name, and what it was called with as `model` read `sequences`, if it was called."""

    def run() -> None:
        for ids in batches(sequences, 1024) if sequences else ():
            up_to_head(model, partial(predict, model, ids.to(model.device)))

    names = list(wrappers)
    for start in range(0, len(names), _BANKS_PER_PASS):
        banks: dict[str, nn.Module] = {name: bank_in(wrappers[name]) for name in names[start:][:_BANKS_PER_PASS]}
        inputs = record_inputs(banks, run)
        yield from ((name, inputs.pop(name, None)) for name in banks)


def expert_hessians(inputs: Inputs, some: slice) -> Tensor:
    """float32 `[experts, K, K]`. An expert sees few tokens, so its correlations count only as far as they show them.

    The diagonal of an expert with hardly any is that of the whole bank.
    """
    experts, k = range(inputs.experts)[some], inputs.rows[0].shape[1]
    picks = [inputs.picks(call, experts) for call in range(len(inputs.rows))]
    energy = sum(rows.float().square().sum(0) for rows in inputs.rows) / sum(map(len, inputs.rows))
    hessians = inputs.rows[0].new_zeros(len(experts), k, k).float()
    for hessian, picked in zip(hessians, zip(*picks, strict=True), strict=True):
        count = 0
        for rows, its in zip(inputs.rows, picked, strict=True):
            x = rows[its].float()
            hessian.addmm_(x.T, x)
            count += len(x)
        diagonal = hessian.diagonal() + _PRIOR_ROWS * energy
        hessian.mul_(count / (count + k / 2)).diagonal().copy_(diagonal)
    return hessians
