"""The integration with transformers. Importing it registers our config and quantizer."""

from transformers.quantizers.auto import (
    AUTO_QUANTIZATION_CONFIG_MAPPING,
    AUTO_QUANTIZER_MAPPING,
    register_quantization_config,
    register_quantizer,
)

from dynquant_hf.hf.config import QUANT_METHOD, DynQuantConfig
from dynquant_hf.hf.dynquant05 import register_dynquant05
from dynquant_hf.hf.quantizer import DynQuantizer
from dynquant_hf.patches import peft, torch
from dynquant_hf.patches.transformers import apply_patches

# A second import, as by a notebook's autoreload, replaces the classes of the first.
AUTO_QUANTIZATION_CONFIG_MAPPING.pop(QUANT_METHOD, None)
AUTO_QUANTIZER_MAPPING.pop(QUANT_METHOD, None)
register_quantization_config(QUANT_METHOD)(DynQuantConfig)
register_quantizer(QUANT_METHOD)(DynQuantizer)
register_dynquant05()
apply_patches()
peft.install()
torch.install()

__all__ = ["DynQuantConfig"]
