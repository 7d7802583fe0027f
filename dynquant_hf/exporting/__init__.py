"""`export`: works out which weights a model stands for, has them written, and measures what that cost."""

from dynquant_hf.exporting.run import export

__all__ = ["export"]
