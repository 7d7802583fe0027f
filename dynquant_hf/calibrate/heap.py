"""Gives freed memory back to the system."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """glibc keeps every freed page that lies below a live one, which after a probe is several times the model."""
    if _trim is not None:
        _trim(0)
