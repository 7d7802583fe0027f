"""What a checkpoint's `quantization_config` says about its rounded weights.

Settings for activations and for the KV cache are passed over: they do not change what a stored weight means.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from dynquant_hf.format.layout import check_choice

BITSANDBYTES, _COMPRESSED_TENSORS = "bitsandbytes", "compressed-tensors"
METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4", BITSANDBYTES)
#: In a tile's size, a whole dimension.
ALL = -1
_PACKED_INTEGERS, _MIXED = "pack-quantized", "mixed-precision"
_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized", "mxfp4-pack-quantized")

Codes = Literal["FP8", "MXFP4", "INT8"]
_CODES: dict[tuple[str, int], Codes] = {("float", 8): "FP8", ("float", 4): "MXFP4", ("int", 8): "INT8"}


@dataclass(frozen=True)
class Scheme:
    codes: Codes
    #: The rows and columns that share a scale. The last tiles of a matrix may be smaller.
    tile: tuple[int, int]
    #: Whether a bank of experts has its inputs first, and so a scale for each column in place of each row.
    banks_by_column: bool = False


_MXFP4 = Scheme("MXFP4", (1, 32))


def method_of(settings: Mapping[str, Any]) -> str:
    method = settings.get("quant_method")
    if method is None and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):  # the first ones name none
        return BITSANDBYTES
    return str(getattr(method, "value", method)).lower()


def is_rounded(settings: Mapping[str, Any]) -> bool:
    """Whether the checkpoint is for this package to read or refuse. Packed integers can be kept as they are."""
    if method_of(settings) != _COMPRESSED_TENSORS:
        return method_of(settings) in METHODS
    groups = settings.get("config_groups")
    tables = [settings, *groups.values()] if isinstance(groups, Mapping) else [settings]
    return not any(isinstance(table, Mapping) and table.get("format") == _PACKED_INTEGERS for table in tables)


def schemes_of(settings: Mapping[str, Any]) -> list[Scheme]:
    """All that the checkpoint may use. The shapes of a weight and its scales tell which one is theirs."""
    method = method_of(settings)
    if method == _COMPRESSED_TENSORS:
        return _compressed_tensors(settings)
    if method == "mxfp4":
        return [_MXFP4]
    if method == "fbgemm_fp8":
        return [Scheme("FP8", (1, ALL), banks_by_column=True)]
    block = settings.get("weight_block_size", (1, 32) if method == "mxfp8" else (128, 128))
    tiles = [(ALL, ALL), (1, ALL)] if block is None else [_tile("weight_block_size", block), (ALL, ALL), (1, ALL)]
    return [*(Scheme("FP8", tile) for tile in tiles), _MXFP4]  # DeepSeek-V4 has MXFP4 experts among FP8 layers


def _compressed_tensors(settings: Mapping[str, Any]) -> list[Scheme]:
    if settings.get("transform_config"):
        raise _unsupported("transform_config", settings["transform_config"], "the weights expect transformed inputs")
    sparsity = _table("sparsity_config", settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _unsupported("sparsity_config.format", sparsity, "the zeros of the weights are not stored")
    _check_format("format", settings.get("format"), _MIXED)
    schemes = []
    for label, group in _table("config_groups", settings.get("config_groups")).items():
        where = f"config_groups.{label}"
        if _table(where, group).get("weights") is not None:  # other groups are about activations alone
            _check_format(f"{where}.format", group.get("format") or settings["format"], _MIXED)
            schemes.append(_scheme(f"{where}.weights", _table(f"{where}.weights", group["weights"])))
    return schemes


def _check_format(field: str, value: object, *others: str) -> None:
    if value not in (*_FORMATS, *others):
        raise _unsupported(field, value, f"the formats that can be read are {', '.join((_PACKED_INTEGERS, *_FORMATS))}")


def _scheme(where: str, weights: Mapping[str, Any]) -> Scheme:
    kind, bits, strategy = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("strategy")
    codes = next((codes for key, codes in _CODES.items() if key == (kind, bits)), None)
    if codes is None:
        raise _unsupported(f"{where}.num_bits", bits, f"there is no reader for that width with type={kind!r}")
    if not weights.get("symmetric", True):
        raise _unsupported(f"{where}.symmetric", False, "only packed integers may have zero points")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise _unsupported(f"{where}.actorder", weights["actorder"], "only packed integers may be reordered")
    check_choice(f"quantization_config.{where}.strategy", strategy, ("tensor", "channel", "group", "block"))
    if strategy == "block":
        block = weights.get("block_structure")
        if isinstance(block, str) and all(size.isdecimal() for size in block.split("x")):  # as early versions wrote it
            block = [int(size) for size in block.split("x")]
        return Scheme(codes, _tile(f"{where}.block_structure", block))
    if strategy == "group":
        size = weights.get("group_size")
        if type(size) is not int or size < 1:
            raise ValueError(f"quantization_config.{where}.group_size must be a positive integer, not {size!r:.80}.")
        return Scheme(codes, (1, size))
    return Scheme(codes, (ALL, ALL) if strategy == "tensor" else (1, ALL))


def _tile(field: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, list | tuple) or len(value) != 2 or not all(type(n) is int and n > 0 for n in value):
        raise ValueError(f"quantization_config.{field} must be two positive integers, not {value!r:.80}.")
    return value[0], value[1]


def _table(field: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"quantization_config.{field} must be a table, not {value!r:.80}.")
    return value


def _unsupported(field: str, value: object, cause: str) -> ValueError:
    return ValueError(
        f"quantization_config.{field}={value!r:.120} is not supported: {cause}. Quantize the float model instead."
    )
