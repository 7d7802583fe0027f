"""Mixed-width quantization for Hugging Face models. Importing the package registers it with transformers."""

from dynquant_hf.calibrate.tracking import track_statistics
from dynquant_hf.hf import DynQuantConfig
from dynquant_hf.hf.callback import DynQuantCallback
from dynquant_hf.interop.exporter import export
from dynquant_hf.nn import QuantEmbedding, QuantExperts, QuantLinear
from dynquant_hf.report import evaluate, report

__version__ = "0.1.0"

__all__ = [
    "DynQuantCallback",
    "DynQuantConfig",
    "QuantEmbedding",
    "QuantExperts",
    "QuantLinear",
    "evaluate",
    "export",
    "report",
    "track_statistics",
]
