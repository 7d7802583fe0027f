"""Layers that hold packed weights."""

from dynquant_hf.nn.embedding import QuantEmbedding
from dynquant_hf.nn.experts import QuantExperts
from dynquant_hf.nn.linear import QuantLinear
from dynquant_hf.nn.packed import PackedModule

__all__ = ["PackedModule", "QuantEmbedding", "QuantExperts", "QuantLinear"]
