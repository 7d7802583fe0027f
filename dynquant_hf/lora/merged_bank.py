"""One bank's merge, a few experts at a time: the float weights that they should have, and their new packed ones."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.format import Layout
from dynquant_hf.kernels import ops
from dynquant_hf.lora.banks import bank_in, expert_hessians, some_experts
from dynquant_hf.lora.experts import active_updates
from dynquant_hf.lora.merged_layer import corrected, fit_merged
from dynquant_hf.refine.hessians import Inputs
from dynquant_hf.solve.feedback import fit_in_turns
from dynquant_hf.solve.fit import Fit


def merged_experts(wrapper: Any, original: Tensor | None, some: slice) -> Tensor:
    """float32 `[experts, N, K]`, with the adapters added. `original` is the whole float bank, if it is known."""
    bank = bank_in(wrapper)
    part, updates = some_experts(bank.packed, some), (*bank.merged, *active_updates(wrapper))
    packed = ops.dequantize(part, torch.float32, bank.backend_choice).unflatten(0, (part.layout.experts, -1))
    merged = packed.clone()
    for update in updates:
        update.add_to(merged, some)
    if not merged.isfinite().all():
        raise ValueError("its adapter holds NaN or infinity; load an earlier checkpoint of it.")
    if original is None:
        return merged
    return corrected(merged, packed, original[some].to(packed), [update.up[some].detach() for update in updates])


def fit_merged_bank(wrapper: Any, original: Tensor | None, inputs: Inputs | None) -> Fit:
    """In the encoding and the size that the bank has."""
    bank = bank_in(wrapper)

    def fit(some: slice, _: Layout) -> Fit:
        weight, hessians = (
            merged_experts(wrapper, original, some),
            None if inputs is None else expert_hessians(inputs, some),
        )
        return fit_merged(weight, hessians, some_experts(bank.packed, some), original is None, bank.backend_choice)

    return fit_in_turns(replace(bank.layout, has_perm=False), fit)
