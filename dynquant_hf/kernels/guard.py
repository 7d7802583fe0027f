"""Every check between a tensor and a raw pointer. Native code trusts what passes here."""

import struct

import torch
from torch import Tensor

from dynquant_hf.format import Layout, PackedWeight

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # `Dtype` in csrc/include/format.h
ALIGNMENT = 16

_WEIGHT = struct.Struct("5Q8i")  # `Weight` in csrc/include/format.h
GROUP_SHIFTS = {32: 0, 64: 1, 128: 2, -1: 30}


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"Packed layers compute in float32, float16 or bfloat16, not {dtype}; cast to one of those.")


def check_device(what: str, tensor: Tensor, device: torch.device) -> None:
    """Also keeps meta weights from an operator, which would run its fake kernel and return garbage."""
    if tensor.device != device:
        raise RuntimeError(
            f"The {what} is on {tensor.device} but the packed weight is on {device}; move both to one device."
        )


def check_input(x: Tensor, features: int, device: torch.device) -> None:
    check_dtype(x.dtype)
    check_device("input", x, device)
    if x.dim() == 0 or x.shape[-1] != features:
        raise ValueError(f"The input has shape {list(x.shape)}, but its last dimension must be {features}.")


def check_bias(bias: Tensor, features: int, device: torch.device) -> None:
    check_device("bias", bias, device)
    if bias.shape != (features,):
        raise ValueError(f"The bias has shape {list(bias.shape)}, but the layer has {features} outputs.")


def check_indices(what: str, indices: Tensor, device: torch.device) -> None:
    check_device(what, indices, device)
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"The {what} must be int32 or int64, not {indices.dtype}.")


def contiguous(tensor: Tensor) -> Tensor:
    """The tensor itself, or a copy where it is strided, misaligned or lazily negated."""
    if tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT and not tensor.is_neg():
        return tensor
    return tensor.resolve_neg().clone(memory_format=torch.contiguous_format)


def is_addressable(weight: PackedWeight) -> bool:
    """Whether kernels can read the tensors in place. Files mapped into memory align only to a word."""
    alignment = 4 if weight.device.type == "cpu" else ALIGNMENT
    return all(t.is_contiguous() and not t.data_ptr() % alignment for t in weight.tensors().values())


def addressable(weight: PackedWeight) -> PackedWeight:
    """The checked weight, copied if kernels cannot read it in place."""
    weight.check_shapes()
    for name, tensor in weight.tensors().items():
        if not tensor.data_ptr():
            raise RuntimeError(
                f"The packed tensor {name} holds no data: it is offloaded or sharded. Call the module that owns it."
            )
    if is_addressable(weight):
        return weight
    return PackedWeight(weight.layout, **{name: contiguous(tensor) for name, tensor in weight.tensors().items()})


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def describe(weight: PackedWeight) -> bytes:
    """The native `Weight` for a result of `addressable`. It is valid while those tensors live."""
    layout: Layout = weight.layout
    return _WEIGHT.pack(
        *map(pointer, (weight.codes, weight.groups, weight.row_scale, weight.col_scale, weight.perm)),
        layout.experts,
        layout.out_features,
        layout.in_features,
        layout.bits,
        layout.blocks,
        layout.groups_per_row,
        GROUP_SHIFTS[layout.group_size],
        layout.wide,
    )
