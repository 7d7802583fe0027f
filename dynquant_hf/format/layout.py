"""What a packed weight consists of, and how many bytes that takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any, Protocol

import torch

#: The newest version. A checkpoint is written in the oldest one that has all of its encodings.
FORMAT_VERSION = 2
BLOCK = 32
WIDTHS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128, -1)

# Far above real models, and low enough that a row or a column always fits a 32-bit index.
MAX_ROWS = 2**26
MAX_COLUMNS = 2**22
MAX_EXPERTS = 2**14

TensorSpecs = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Encoding(Protocol):
    """What the module of an encoding defines, as `affine.py` does. Every encoding has a tensor named `codes`."""

    #: The first version of the format that has it.
    FORMAT_VERSION: int
    TENSOR_NAMES: tuple[str, ...]

    def check_layout(self, layout: "Layout") -> None: ...

    # The specs come in the order of the names. `PackedWeight` describes the other two functions.
    def tensor_specs(self, layout: "Layout") -> TensorSpecs: ...
    def check_values(self, weight: Any) -> None: ...
    def decode(self, weight: Any, rows: torch.Tensor) -> torch.Tensor: ...


#: The module for each value of `Layout.encoding`. The package's `__init__.py` fills this table.
ENCODINGS: dict[str, Encoding] = {}


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Raise unless `value` is one of `choices`, type included: 4.0 and True are not widths."""
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name}={value!r} is not supported; use one of {', '.join(map(repr, choices))}.")


def _check_count(name: str, value: object, limit: int) -> None:
    if type(value) is not int or not 1 <= value <= limit:
        raise ValueError(f"{name}={value!r} is not supported; it must be an integer from 1 to {limit}.")


@dataclass(frozen=True)
class Layout:
    """The shape and storage scheme of one matrix, or of a bank of `experts` equal matrices."""

    out_features: int
    in_features: int
    bits: int
    group_size: int
    encoding: str = "compact"
    has_col_scale: bool = False
    has_perm: bool = False
    experts: int = 1
    #: All of the above as one value, which an operator's schema can carry and a compiler can check at once.
    signature: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        _check_count("experts", self.experts, MAX_EXPERTS)
        _check_count("out_features", self.out_features, MAX_ROWS // self.experts)
        _check_count("in_features", self.in_features, MAX_COLUMNS)
        check_choice("bits", self.bits, WIDTHS)
        check_choice("group_size", self.group_size, GROUP_SIZES)
        check_choice("encoding", self.encoding, list(ENCODINGS))
        check_choice("has_col_scale", self.has_col_scale, (False, True))
        check_choice("has_perm", self.has_perm, (False, True))
        ENCODINGS[self.encoding].check_layout(self)
        object.__setattr__(self, "signature", " ".join(map(str, self.to_dict().values())))

    @property
    def rows(self) -> int:
        return self.experts * self.out_features

    @property
    def numel(self) -> int:
        return self.rows * self.in_features

    @property
    def blocks(self) -> int:
        """Blocks of 32 codes in a row."""
        return -(-self.in_features // BLOCK)

    @property
    def group_length(self) -> int:
        """Columns in a full group."""
        return self.blocks * BLOCK if self.group_size == -1 else self.group_size

    @property
    def groups_per_row(self) -> int:
        return -(-self.in_features // self.group_length)

    @property
    def wide(self) -> bool:
        return self.encoding == "wide"

    def tensor_specs(self) -> TensorSpecs:
        """The shape and dtype of each stored tensor."""
        return ENCODINGS[self.encoding].tensor_specs(self)

    @property
    def nbytes(self) -> int:
        return sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in self.tensor_specs().values())

    def to_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.init}

    @classmethod
    def from_dict(cls, record: object) -> "Layout":
        """Read a saved record. Every field must be there: nothing is inferred or defaulted."""
        names = {each.name for each in fields(cls) if each.init}
        if not isinstance(record, dict):
            raise ValueError(f"expected the fields {sorted(names)}, got {record!r}.")
        if unknown := record.keys() - names:
            raise ValueError(f"unknown fields {sorted(map(str, unknown))}; a newer dynquant-hf may read them.")
        if missing := names - record.keys():
            raise ValueError(f"the fields {sorted(missing)} are missing.")
        return cls(**record)

    @staticmethod
    @lru_cache(maxsize=4096)
    def from_signature(signature: str) -> "Layout":
        n, k, bits, group_size, encoding, scaled, permuted, experts = signature.split()
        flags = scaled == "True", permuted == "True"
        return Layout(int(n), int(k), int(bits), int(group_size), encoding, *flags, int(experts))
