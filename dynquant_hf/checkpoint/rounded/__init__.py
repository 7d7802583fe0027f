"""Checkpoints in FP8, MXFP4 or a format of bitsandbytes, read as the float checkpoints that they stand for.

Their values lie on no affine grid, so they cannot be repacked as GPTQ's are. Each is decoded when it is asked for.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dynquant_hf.checkpoint.rounded import bitsandbytes, scaled
from dynquant_hf.checkpoint.rounded.settings import BITSANDBYTES, is_rounded, method_of, schemes_of
from dynquant_hf.checkpoint.rounded.tensor import Rounded
from dynquant_hf.checkpoint.tables import read_table

__all__ = ["Rounded", "as_floats", "first_rounded", "formats_in", "rounding_beside"]


def first_rounded(stored: Mapping[str, Any]) -> str | None:
    """The name of a tensor which shows that the checkpoint is rounded, whatever its config says."""
    return next((key for key in stored if bitsandbytes.is_state(key) or scaled.is_scaled(key, stored)), None)


def rounding_beside(files: list[str], stored: Mapping[str, Any]) -> dict[str, Any] | None:
    """The `quantization_config` for the tensors `stored` in `files`, or None if none of them is rounded."""
    if (key := first_rounded(stored)) is None:
        return None
    path = Path(files[0]).with_name("config.json")
    config = read_table(path) if path.is_file() else {}
    holders = [config, *(part for part in config.values() if isinstance(part, dict))]
    # The second name is that of the first compressed-tensors checkpoints.
    tables = (holder.get(name) for holder in holders for name in ("quantization_config", "compression_config"))
    settings = next((table for table in tables if isinstance(table, dict)), None)
    if settings is None or not is_rounded(settings):
        has = "no quantization_config" if settings is None else f"quant_method={method_of(settings)!r}"
        raise ValueError(
            f"The checkpoint is already quantized, as {key} shows, but config.json has {has}, so it cannot be "
            "decoded. Restore the config that it was saved with, or use the float model instead."
        )
    return settings


def as_floats(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """`stored`, with one `Rounded` in place of the tensors of each rounded weight. Their shapes are checked now.

    `settings` is the checkpoint's `quantization_config`.
    """
    unused: set[str] = set()
    if method_of(settings) == BITSANDBYTES:
        weights = bitsandbytes.find(stored)
    else:
        weights, unused = scaled.find(stored, schemes_of(settings))
    if not weights:
        raise ValueError(
            f"quantization_config.quant_method says {method_of(settings)!r}, but the checkpoint holds no weight in "
            "that format. If its weights have been converted to floats, remove quantization_config from config.json."
        )
    unused.update(part for weight in weights for part in weight.parts)
    floats = {key: tensor for key, tensor in stored.items() if key not in unused}
    if twice := [weight.name for weight in weights if weight.name in floats]:
        raise ValueError(f"The checkpoint holds {twice[0]} both rounded and as floats; it is damaged.")
    return floats | {weight.name: weight for weight in weights}


def formats_in(stored: Mapping[str, Any]) -> str:
    """What the result of `as_floats` was rounded to, in words. Empty for a float checkpoint."""
    return " and ".join(sorted({each.format for each in stored.values() if isinstance(each, Rounded)}))
