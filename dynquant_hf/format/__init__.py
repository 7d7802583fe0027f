"""The packed weight and its bytes, as specified in docs/format.md."""

from dynquant_hf.format.layout import FORMAT_VERSION, GROUP_SIZES, TENSOR_NAMES, WIDTHS, Layout
from dynquant_hf.format.packed import PackedWeight

__all__ = ["FORMAT_VERSION", "GROUP_SIZES", "TENSOR_NAMES", "WIDTHS", "Layout", "PackedWeight"]
