"""FP8, MXFP4 and INT8 codes, with one scale for each tile of a matrix. A weight is its code times that scale."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.checkpoint.rounded.settings import ALL, Codes, Scheme
from dynquant_hf.checkpoint.rounded.tensor import (
    BYTES,
    FLOATS,
    FP8,
    SLAB,
    Rounded,
    describe,
    dtype_of,
    float_dtype,
    look_up_nibbles,
    shape_of,
)

_STORED_AS: dict[Codes, Sequence[str]] = {"FP8": FP8, "MXFP4": BYTES, "INT8": ("I8",)}
_EXPONENTS = ("F8_E8M0", "U8")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# How the name of the codes ends, and how that of their scales then ends.
_ENDINGS = (
    ("", "_scale_inv"),  # despite its name, it multiplies
    ("", "_scale"),
    ("_packed", "_scale"),
    ("_blocks", "_scales"),
    (".weight", ".scale"),
    (".weight", ".qscale_weight"),
)


def _scale_key(key: str, stored: Mapping[str, Any]) -> str | None:
    names = (key.removesuffix(own) + other for own, other in _ENDINGS if key.endswith(own))
    return next((name for name in names if name in stored and len(shape_of(stored[key])) > 1), None)


def is_scaled(key: str, stored: Mapping[str, Any]) -> bool:
    return dtype_of(stored[key]) in (*FP8, *BYTES, "F4") and _scale_key(key, stored) is not None


def find(stored: Mapping[str, Any], schemes: Sequence[Scheme]) -> tuple[list[Rounded], set[str]]:
    """The rounded weights, and the scales that were left beside float ones."""
    weights, unused, dtype = [], set(), float_dtype(stored)
    for key in stored:
        if (scale := _scale_key(key, stored)) is None:
            continue
        if is_scaled(key, stored):
            weights.append(_weight(key, scale, stored, schemes, dtype))
        elif dtype_of(stored[key]) in FLOATS:
            _check_not_codes(key, scale, stored)
            if scale.endswith((".weight_scale", "_scale_inv")):  # the other names may be a model's own parameters
                unused.add(scale)
    return weights, unused


def _check_not_codes(key: str, scale: str, stored: Mapping[str, Any]) -> None:
    """transformers leaves a layer float if the block does not divide it, and still saves scales, which mean nothing.

    A model that was cast after it was rounded has the same names and dtypes, but there the scales matter.
    """
    sample = stored[key][...].flatten()[:SLAB].float()
    if sample.any() and any(
        torch.equal(sample, same) for same in (sample.round(), sample.to(torch.float8_e4m3fn).float())
    ):
        raise ValueError(
            f"{describe(key, stored)} but holds codes, which {scale} has not been applied to. The model was cast "
            "after it was rounded; load the checkpoint from before that cast."
        )


def _weight(key: str, scale: str, stored: Mapping[str, Any], schemes: Sequence[Scheme], dtype: torch.dtype) -> Rounded:
    shape, in_blocks = shape_of(stored[key]), key.endswith("_blocks")
    if dtype_of(stored[scale]) in FP8:
        raise ValueError(
            f"{describe(scale, stored)}. Scales in FP8, as NVFP4 has them, are not supported. Quantize the float model "
            "instead."
        )
    if in_blocks and len(shape) == 4:  # experts, outputs, groups, and the 16 bytes of a group
        shape = (*shape[:2], shape[2] * shape[3])
    fitting = _fitting(dtype_of(stored[key]), shape, shape_of(stored[scale]), schemes)
    if len(fitting) != 1 or dtype_of(stored[scale]) not in (*FLOATS, *_EXPONENTS):
        named = ", ".join(dict.fromkeys(f"{each.codes} {_in_words(each.tile)}" for each in schemes))
        cause = "could be more than one" if len(fitting) > 1 else "are none"
        raise ValueError(
            f"{describe(key, stored)} and {describe(scale, stored)}, which {cause} of the formats that "
            f"quantization_config allows: {named}. The checkpoint is damaged, or its config belongs to other weights."
        )
    ((codes, shape, tile),) = fitting
    name, parts = key.removesuffix("_blocks" if in_blocks else "_packed"), [key, scale]
    if (zero := f"{name}_zero_point") in stored:
        if stored[zero][...].float().any():
            raise ValueError(f"{zero} is not zero, and {codes} with zero points is not supported.")
        parts.append(zero)
    unread, unread_scales = stored[key], stored[scale]

    def fill(weight: Tensor) -> None:
        scales = unread_scales[...]
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        fill_tiles(weight, unread[...], scales, tile)

    # bfloat16 holds every MXFP4 value exactly. GPT-OSS's float experts have their inputs first.
    return Rounded(name, codes, tuple(parts), shape, torch.bfloat16 if codes == "MXFP4" else dtype, fill, in_blocks)


def _fitting(
    dtype: str, stored_shape: tuple[int, ...], scales: tuple[int, ...], schemes: Sequence[Scheme]
) -> set[tuple[Codes, tuple[int, ...], tuple[int, int]]]:
    """Each different way to read codes and scales of these shapes: the format, the weight's shape and the tile."""
    found: set[tuple[Codes, tuple[int, ...], tuple[int, int]]] = set()
    if len(stored_shape) not in (2, 3) or 0 in stored_shape:
        return found
    for scheme in (each for each in schemes if dtype in _STORED_AS[each.codes]):
        *experts, rows, columns = stored_shape
        columns *= 2 if scheme.codes == "MXFP4" else 1
        by_column = scheme.banks_by_column and experts
        height, width = scheme.tile[::-1] if by_column else scheme.tile
        tile = (rows if height == ALL else min(height, rows), columns if width == ALL else min(width, columns))
        grid = (*experts, math.ceil(rows / tile[0]), math.ceil(columns / tile[1]))
        # fbgemm stores the scales of columns as a row in one bank, and as a column in the other.
        if _trimmed(scales) == _trimmed(grid) or (by_column and scales == (*experts, columns, 1)):
            found.add((scheme.codes, (*experts, rows, columns), tile))
    return found


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Writers differ in whether they keep last dimensions of size 1."""
    return _trimmed(shape[:-1]) if shape[-1:] == (1,) else shape


def _in_words(tile: tuple[int, int]) -> str:
    return {(ALL, ALL): "by tensor", (1, ALL): "by channel"}.get(tile, f"in blocks of {tile[0]} x {tile[1]}")


def fill_tiles(weight: Tensor, codes: Tensor, scales: Tensor, tile: tuple[int, int]) -> None:
    """`weight` is `[rows, columns]` or `[experts, rows, columns]`. Half as many `codes` are MXFP4, two in a byte."""
    (rows, columns), (height, width) = weight.shape[-2:], tile
    matrices, groups = weight.view(-1, rows, columns), math.ceil(columns / width)
    codes, scales = codes.reshape(len(matrices), rows, -1), scales.reshape(len(matrices), -1, groups)
    e2m1 = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32)
    whole, step = columns // width, max(1, SLAB // columns)
    for matrix, its_codes, its_scales in zip(matrices, codes, scales, strict=True):
        factors = its_scales.float()
        for start in range(0, rows, step):
            slab = its_codes[start : start + step]
            values = slab.float() if slab.shape[1] == columns else look_up_nibbles(slab, e2m1, high_first=False)
            by_row = factors[torch.arange(start, start + len(slab)) // height]
            values[:, : whole * width].unflatten(1, (whole, width)).mul_(by_row[:, :whole, None])
            values[:, whole * width :].mul_(by_row[:, -1:])
            matrix[start : start + step] = values
