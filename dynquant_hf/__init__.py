"""Mixed-width quantization for Hugging Face models. Importing the package registers it with transformers."""

from dynquant_hf.hf import DynQuantConfig
from dynquant_hf.nn import QuantEmbedding, QuantExperts, QuantLinear

__version__ = "0.1.0"

__all__ = ["DynQuantConfig", "QuantEmbedding", "QuantExperts", "QuantLinear"]
