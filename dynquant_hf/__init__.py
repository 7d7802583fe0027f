"""Mixed-width quantization for Hugging Face models. Importing the package registers it with transformers."""

import sys

# `python -m dynquant_hf` imports this file before __main__.py, and its `--help` must not wait for torch. While Python
# looks for the module, argv[0] is "-m", and the module's name comes just before the arguments.
if sys.argv[:1] != ["-m"] or sys.orig_argv[-len(sys.argv)].removeprefix("-m") != __name__:
    from dynquant_hf.calibrate.tracking import track_statistics
    from dynquant_hf.hf import DynQuantConfig
    from dynquant_hf.hf.callback import DynQuantCallback
    from dynquant_hf.interop.exporter import export
    from dynquant_hf.lora import init_lora_from_residual, merge_lora
    from dynquant_hf.nn import QuantEmbedding, QuantExperts, QuantLinear
    from dynquant_hf.reporting import evaluate, report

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
