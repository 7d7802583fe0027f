"""Mixed-width quantization for Hugging Face models. Importing the package registers it with transformers."""

import sys

from dynquant_hf.calibrate.tracking import track_statistics
from dynquant_hf.exporting import export
from dynquant_hf.hf import DynQuantConfig
from dynquant_hf.hf.callback import DynQuantCallback
from dynquant_hf.lora import init_lora_from_residual, merge_lora
from dynquant_hf.nn import QuantEmbedding, QuantExperts, QuantLinear
from dynquant_hf.reporting import evaluate, report

# Former names of modules, which pickles and programs still use.
_MOVED = {
    "hf.manifest": "format.manifest",
    "report": "reporting",
    "report.evaluation": "reporting.evaluation",
    "report.plot": "reporting.plot",
    "report.table": "reporting.table",
}
sys.modules.update({f"{__name__}.{old}": sys.modules[f"{__name__}.{new}"] for old, new in _MOVED.items()})

__version__ = "0.1.0"

__all__ = [
    "DynQuantCallback",
    "DynQuantConfig",
    "QuantEmbedding",
    "QuantExperts",
    "QuantLinear",
    "evaluate",
    "export",
    "init_lora_from_residual",
    "merge_lora",
    "report",
    "track_statistics",
]
