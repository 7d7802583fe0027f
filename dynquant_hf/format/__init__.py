"""The packed weight and its bytes, as specified in docs/format.md."""

from dynquant_hf.format import affine, trellis
from dynquant_hf.format.layout import ENCODINGS, FORMAT_VERSION, GROUP_SIZES, WIDTHS, Layout
from dynquant_hf.format.packed import PackedWeight

ENCODINGS.update(dict.fromkeys(affine.NAMES, affine), **{trellis.NAME: trellis})
TENSOR_NAMES = tuple(dict.fromkeys(name for encoding in ENCODINGS.values() for name in encoding.TENSOR_NAMES))

__all__ = ["ENCODINGS", "FORMAT_VERSION", "GROUP_SIZES", "TENSOR_NAMES", "WIDTHS", "Layout", "PackedWeight"]
