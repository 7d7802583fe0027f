"""Every check between a tensor and a raw pointer. Native code trusts what passes here."""

import struct

import torch
from torch import Tensor

from dynquant_hf.format import PackedWeight, affine, trellis
from dynquant_hf.kernels.viterbi import MAX_COLUMNS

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


def activation(x: Tensor, features: int, device: torch.device) -> Tensor:
    """The checked `x [..., features]`, in a form that a kernel can read."""
    check_dtype(x.dtype)
    check_device("input", x, device)
    if not (shape := x.shape) or shape[-1] != features:
        raise ValueError(f"The input has shape {list(shape)}, but its last dimension must be {features}.")
    return contiguous(x)


def bias_for(x: Tensor, bias: Tensor, features: int) -> Tensor:
    check_device("bias", bias, x.device)
    if bias.shape != (features,):
        raise ValueError(f"The bias has shape {list(bias.shape)}, but the layer has {features} outputs.")
    return contiguous(bias if bias.dtype is x.dtype else bias.to(x.dtype))


def indices(what: str, tensor: Tensor, device: torch.device) -> Tensor:
    check_device(what, tensor, device)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"The {what} must be int32 or int64, not {tensor.dtype}.")
    return contiguous(tensor.long())


def fit_inputs(tensors: tuple[Tensor, Tensor, Tensor], k: int, device: torch.device) -> list[Tensor]:
    """The checked weight, importance and row scale of `Backend.fit`, in float32 on `device`."""
    rows, shapes = len(tensors[0]), [list(tensor.shape) for tensor in tensors]
    if shapes not in ([[rows, k], [1, k], [rows]], [[rows, k], [rows, k], [rows]]):
        raise ValueError(f"The weight, importance and row scale have shapes {shapes}, unfit for {k} columns.")
    return [contiguous(tensor.to(device, torch.float32)) for tensor in tensors]


def search_inputs(aim: Tensor, previous: Tensor, bits: int, keep: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The checked aims and windows of `Backend.search_trellis`, on `device`. Kernels mask the windows themselves."""
    fits = aim.dim() == 2 and previous.shape == aim.shape[:1] and len(aim) and 0 < keep <= aim.shape[1] <= MAX_COLUMNS
    if not fits or bits not in trellis.WIDTHS:
        raise ValueError(
            f"A search at {bits} bits cannot keep {keep} columns of {list(aim.shape)} aims after "
            f"{list(previous.shape)} windows."
        )
    return contiguous(aim.to(device, torch.float32)), contiguous(previous.to(device, torch.int32))


def contiguous(tensor: Tensor) -> Tensor:
    """The tensor itself, or a copy where it is strided, misaligned or lazily negated."""
    if tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT and not tensor.is_neg():
        return tensor
    return tensor.resolve_neg().clone(memory_format=torch.contiguous_format)


def addressable(weight: PackedWeight) -> PackedWeight:
    """The checked weight, copied if kernels cannot read it in place."""
    weight.check_shapes()
    tensors = weight.tensors()
    for name, tensor in tensors.items():
        if not tensor.data_ptr():
            raise RuntimeError(
                f"The packed tensor {name} holds no data: it is offloaded or sharded. Call the module that owns it."
            )
    alignment = 4 if weight.device.type == "cpu" else ALIGNMENT  # files mapped into memory align only to a word
    if all(tensor.is_contiguous() and not tensor.data_ptr() % alignment for tensor in tensors.values()):
        return weight
    return PackedWeight(weight.layout, **{name: contiguous(tensor) for name, tensor in tensors.items()})


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def describe(weight: PackedWeight) -> bytes:
    """The native `Weight` for a result of `addressable`. It is valid while those tensors live."""
    layout = weight.layout
    return _WEIGHT.pack(
        *map(pointer, map(weight.held.get, affine.TENSOR_NAMES)),
        layout.experts,
        layout.out_features,
        layout.in_features,
        layout.bits,
        layout.blocks,
        layout.groups_per_row,
        GROUP_SHIFTS[layout.group_size],
        layout.wide,
    )
