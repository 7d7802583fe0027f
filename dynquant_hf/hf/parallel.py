"""Tensor parallelism from a saved checkpoint.

transformers splits every tensor of a layer along one dimension. That is right for the codes alone, so after loading
each rank's part is cut afresh from the checkpoint, along the dimension that the codes were given.
"""

import math
from dataclasses import replace

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers import PreTrainedModel

from dynquant_hf.format import PackedWeight, trellis
from dynquant_hf.format.layout import BLOCK
from dynquant_hf.nn import PackedModule, QuantExperts, QuantLinear

# The dimension of each tensor that is split with the outputs, and with the inputs; the others are replicated.
_SPLIT = ({"codes": 0, "groups": 0, "row_scale": 0}, {"codes": 1, "groups": 1, "col_scale": 0})
_UNSPLIT = "pass device_map='auto' in place of tp_plan or distributed_config"


def ranks(model: PreTrainedModel, *kinds: str) -> int:
    """Over how many ranks `distributed_config` splits the model in the given ways, such as "tp"."""
    distributed = getattr(model.config, "distributed_config", None)
    return math.prod(getattr(distributed, f"{kind}_size", None) or 1 for kind in kinds)


def refuse_splitting(model: PreTrainedModel) -> None:
    """For a load that packs as it goes: each rank would see, and pack, only its own part."""
    if ranks(model, "tp", "ep", "fsdp", "pp") > 1:
        raise ValueError(
            "A model cannot be quantized or converted while tp_plan or distributed_config splits it. Quantize it "
            "once, save it, and load the saved model in parallel."
        )


def allow_splitting(model: PreTrainedModel, name: str, module: PackedModule) -> None:
    # Splitting the inputs, as every plan does for some layers, would cut each row's stream and its transforms.
    if module.layout.encoding == trellis.NAME and ranks(model, "tp") > 1:
        raise ValueError(
            f"{name} has the trellis encoding, whose rows tensor parallelism cannot split. Quantize again with "
            f"encoding='affine', or {_UNSPLIT}."
        )
    if not isinstance(module, QuantLinear):
        is_bank = isinstance(module, QuantExperts)
        option = "'experts' in modules_to_not_convert" if is_bank else "quantize_embeddings=False"
        raise ValueError(
            f"{name} is a packed {type(module).__name__}, which tensor parallelism cannot split. Quantize again with "
            f"{option}, or {_UNSPLIT}."
        )
    module._hf_quantized_needs_local_tp = True


def keep_own_part(module: PackedModule, whole: PackedWeight) -> None:
    """Give a layer that transformers has split this rank's part of `whole`."""
    codes = module.codes
    if not isinstance(codes, DTensor):
        return
    mesh, (placement, *others) = codes.device_mesh, codes.placements
    if others or type(placement) is not Shard:
        raise ValueError(f"packed layers split only colwise or rowwise, not as {codes.placements}; change tp_plan.")
    count, by_inputs, layout = mesh.size(), placement.dim != 0, whole.layout
    if by_inputs:
        if layout.has_perm or layout.in_features % (BLOCK * count):
            cause = "are reordered" if layout.has_perm else f"do not divide into {count} runs of whole {BLOCK}s"
            raise ValueError(f"its {layout.in_features} inputs {cause}, so it cannot be split; {_UNSPLIT}.")
        whole = _regrouped(whole, math.gcd(layout.in_features // count, layout.group_length, 128))
        local = replace(whole.layout, in_features=layout.in_features // count)
    elif layout.out_features % count:
        raise ValueError(f"its {layout.out_features} outputs do not divide among {count} ranks; {_UNSPLIT}.")
    else:
        local = replace(layout, out_features=layout.out_features // count)
    for name, tensor in whole.tensors().items():
        dim = _SPLIT[by_inputs].get(name)
        part = tensor if dim is None else tensor.chunk(count, dim)[mesh.get_local_rank()]
        part = part.to(codes.device, copy=True, memory_format=torch.contiguous_format)
        split = DTensor.from_local(part, mesh, [Replicate() if dim is None else Shard(dim)], run_check=False)
        setattr(module, name, nn.Parameter(split, requires_grad=False))
    module.layout, module.local_layout = whole.layout, local


def _regrouped(weight: PackedWeight, group_size: int) -> PackedWeight:
    """The same values in smaller groups, so that no group straddles two ranks."""
    old, new = weight.layout, replace(weight.layout, group_size=group_size)
    source = torch.arange(new.groups_per_row) * group_size // old.group_length
    groups = weight.groups.unflatten(1, (old.groups_per_row, -1))[:, source].flatten(1)
    return PackedWeight(new, **weight.tensors() | {"groups": groups})
