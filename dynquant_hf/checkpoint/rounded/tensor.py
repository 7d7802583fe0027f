"""A rounded weight that is decoded when it is read, and the checks of its stored tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

#: By the names that safetensors gives them.
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
}
FLOATS = ("BF16", "F16", "F32")
FP8 = ("F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ")
BYTES = ("I8", "U8")
#: How many weights are held in float32 at once, as a weight is decoded.
SLAB = 2**20
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Rounded:
    """It is used like a slice of a safetensors file: index it with `[...]` to get the floats, on the CPU."""

    name: str
    format: str
    #: The stored tensors that it is made from. The codes come first and their scales second.
    parts: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Fills a tensor of that shape and dtype, which need not be contiguous.
    fill: Callable[[Tensor], None]
    #: Whether the float checkpoint has the last two dimensions the other way round.
    flipped: bool = False
    #: Whether a `Conv1D` is stored like a linear layer, and not as its float weight is.
    outputs_first: bool = False

    def __getitem__(self, index: Any) -> Tensor:
        weight = torch.empty(self.get_shape(), dtype=self.dtype, device="cpu")
        with torch.device("cpu"):
            self.fill(weight.mT if self.flipped else weight)
        if not all(bound.isfinite() for bound in weight.aminmax()):
            raise ValueError(
                f"{self.parts[0]} or its scales hold NaN or infinity; the checkpoint is damaged, so download it again."
            )
        return weight[index]

    def get_shape(self) -> list[int]:
        return [*self.shape[:-2], *self.shape[:-3:-1]] if self.flipped else list(self.shape)

    def get_dtype(self) -> str:
        return _NAMES[self.dtype]

    def as_conv1d(self) -> "Rounded":
        return replace(self, flipped=True, outputs_first=False) if self.outputs_first else self


def dtype_of(unread: Any) -> str:
    """Of an entry of `open_tensors`. A pickled checkpoint may hold things other than tensors."""
    if isinstance(unread, Tensor):
        return _NAMES.get(unread.dtype, str(unread.dtype))
    return unread.get_dtype() if hasattr(unread, "get_dtype") else type(unread).__name__


def shape_of(unread: Any) -> tuple[int, ...]:
    return tuple(unread.get_shape() if hasattr(unread, "get_shape") else getattr(unread, "shape", ()))


def describe(key: str, stored: Mapping[str, Any]) -> str:
    return f"{key} is {dtype_of(stored[key])} {list(shape_of(stored[key]))}"


def checked(key: str, stored: Mapping[str, Any], dtypes: Sequence[str], shape: Sequence[int], of: str) -> Any:
    """The unread tensor `key`, which the weight that `of` describes needs in this form."""
    if key not in stored:
        raise ValueError(f"The checkpoint lacks the tensor {key}; download the model again.")
    if dtype_of(stored[key]) not in dtypes or shape_of(stored[key]) != tuple(shape):
        raise ValueError(
            f"{describe(key, stored)}, but {of} needs {' or '.join(dtypes)} {list(shape)}. The checkpoint is damaged; "
            "download it again."
        )
    return stored[key]


def float_dtype(stored: Mapping[str, Any]) -> torch.dtype:
    """That of the largest weight that was not rounded. Decoding to it needs no more memory than the float model did."""
    weights = [each for key, each in stored.items() if key.endswith(".weight") and dtype_of(each) in FLOATS]
    largest = max(weights, key=lambda each: torch.Size(shape_of(each)).numel(), default=None)
    return torch.bfloat16 if largest is None else DTYPES[dtype_of(largest)]


def look_up_nibbles(packed: Tensor, values: Tensor, high_first: bool) -> Tensor:
    """Bytes `[..., n]` to float32 `[..., 2n]`, by a table of 16 `values`."""
    high, low = values.repeat_interleave(16), values.repeat(16)
    # One lookup of 64 bits fetches both values of a byte.
    pairs = torch.stack((high, low) if high_first else (low, high), dim=1).view(torch.int64).flatten()
    found = pairs.index_select(0, packed.view(torch.uint8).flatten().int())
    return found.view(torch.float32).view(*packed.shape[:-1], -1)
