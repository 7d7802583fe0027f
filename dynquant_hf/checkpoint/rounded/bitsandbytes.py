"""The 4-bit and 8-bit formats of bitsandbytes. The tensors beside each weight describe it fully."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.checkpoint.rounded.scaled import fill_tiles
from dynquant_hf.checkpoint.rounded.tensor import (
    BYTES,
    DTYPES,
    FLOATS,
    SLAB,
    Rounded,
    checked,
    describe,
    dtype_of,
    float_dtype,
    look_up_nibbles,
    shape_of,
)
from dynquant_hf.format.layout import check_choice
from dynquant_hf.nn.naming import naming

_STATE, _ABSMAX, _ROW_MAXIMA = ".quant_state.bitsandbytes__", ".absmax", ".SCB"
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)


def is_state(key: str) -> bool:
    return _STATE in key or key.endswith(_ROW_MAXIMA)


def find(stored: Mapping[str, Any]) -> list[Rounded]:
    dtype = float_dtype(stored)
    weights = [
        _four_bit(key, stored) if _STATE in key else _eight_bit(key, stored, dtype) for key in stored if is_state(key)
    ]
    described = {weight.name for weight in weights}
    for key in stored:
        if key.endswith(_ABSMAX) and (name := key.removesuffix(_ABSMAX)) not in described:
            raise ValueError(f"The checkpoint lacks the tensor {name}{_STATE}nf4 or fp4; download the model again.")
    return weights


def _codes(name: str, stored: Mapping[str, Any]) -> Any:
    if name not in stored:
        raise ValueError(f"The checkpoint lacks the tensor {name}; download the model again.")
    return stored[name]


def _eight_bit(key: str, stored: Mapping[str, Any], dtype: torch.dtype) -> Rounded:
    module = key.removesuffix(_ROW_MAXIMA)
    name, order_key = f"{module}.weight", f"{module}.weight_format"
    codes = _codes(name, stored)
    shape = shape_of(codes)
    if dtype_of(codes) != "I8" or len(shape) != 2 or 0 in shape:
        raise ValueError(f"{describe(name, stored)}, but beside {key} it must be a matrix of I8. It is damaged.")
    maxima = checked(key, stored, FLOATS, shape[:1], f"a weight of shape {list(shape)}")
    order = stored.get(order_key, "row")  # the first versions stored a word, and later ones a number
    if (order := order if isinstance(order, str) else order[...].tolist()) not in ("row", 0):
        raise ValueError(
            f"{order_key} is {order!r:.40}, so the weight is in the tiled order of one kind of GPU, which is not "
            "supported. Quantize the float model instead."
        )

    def fill(weight: Tensor) -> None:
        fill_tiles(weight, codes[...], maxima[...].float() / 127, (1, shape[1]))

    parts = (name, key, order_key) if order_key in stored else (name, key)
    return Rounded(name, "INT8", parts, shape, dtype, fill, outputs_first=True)


def _four_bit(key: str, stored: Mapping[str, Any]) -> Rounded:
    """Blocks run through the flattened weight, so they may cross the end of a row."""
    name = key.partition(_STATE)[0]
    with naming(key):
        state = _read_state(stored[key])
    shape, size, codes = tuple(state["shape"]), state["blocksize"], _codes(name, stored)
    count, nested = math.prod(shape), "nested_offset" in state
    blocks, given = math.ceil(count / size), f"a weight of shape {list(shape)} in blocks of {size}"
    # For FSDP, the bytes may be stored under the name of a float type.
    storage = dtype_of(codes)
    if storage not in (*BYTES, *FLOATS) or math.prod(shape_of(codes)) * DTYPES[storage].itemsize != (count + 1) // 2:
        raise ValueError(
            f"{describe(name, stored)}, but {given} takes {(count + 1) // 2} bytes. The checkpoint is damaged, or it "
            "was cast to another dtype after it was rounded."
        )
    forms = {"absmax": (("U8",) if nested else FLOATS, blocks), "quant_map": (FLOATS, 16)}
    if nested:
        groups = math.ceil(blocks / state["nested_blocksize"])
        forms |= {"nested_absmax": (FLOATS, groups), "nested_quant_map": (FLOATS, 256)}
    unread = {part: checked(f"{name}.{part}", stored, dtypes, [n], given) for part, (dtypes, n) in forms.items()}

    def fill(weight: Tensor) -> None:
        maxima, values = unread["absmax"][...], unread["quant_map"][...].float()
        if nested:  # double quantization: the blocks' maxima are 8-bit codes themselves
            factors = unread["nested_absmax"][...].float().repeat_interleave(state["nested_blocksize"])[:blocks]
            maxima = unread["nested_quant_map"][...].float()[maxima.int()] * factors + state["nested_offset"]
        packed, in_order = codes[...].flatten().view(torch.uint8), weight.contiguous()
        for out, slab, its_maxima in zip(
            in_order.view(-1).split(SLAB), packed.split(SLAB // 2), maxima.split(SLAB // size), strict=True
        ):
            slab = torch.nn.functional.pad(slab, (0, -len(slab) % (size // 2))).view(-1, size // 2)
            out.copy_(look_up_nibbles(slab, values, high_first=True).mul_(its_maxima[:, None]).flatten()[: len(out)])
        weight.copy_(in_order)  # does nothing if they are one tensor

    parts = (name, *(f"{name}.{part}" for part in forms), key)
    dtype = getattr(torch, state["dtype"])
    return Rounded(name, state["quant_type"].upper(), parts, shape, dtype, fill, outputs_first=True)


def _read_state(unread: Any) -> dict[str, Any]:
    """It is JSON, stored as a tensor of bytes."""
    try:
        state = json.loads(unread[...].numpy().tobytes()) if dtype_of(unread) == "U8" else None
    except ValueError:
        state = None
    if not isinstance(state, dict):
        raise ValueError("it is not the table of settings that bitsandbytes writes; download the model again.")
    check_choice("quant_type", state.get("quant_type"), ("nf4", "fp4"))
    check_choice("blocksize", state.get("blocksize"), _BLOCK_SIZES)
    check_choice("dtype", state.get("dtype"), ("bfloat16", "float16", "float32"))
    shape = state.get("shape")
    if not isinstance(shape, list) or not shape or not all(type(size) is int and size > 0 for size in shape):
        raise ValueError(f"shape={shape!r:.80} must be a list of positive integers.")
    if "nested_offset" in state:
        check_choice("nested_blocksize", state.get("nested_blocksize"), _BLOCK_SIZES)
        if type(state["nested_offset"]) not in (int, float):
            raise ValueError(f"nested_offset={state['nested_offset']!r:.80} must be a number.")
    return state
