"""The integration with transformers. Importing it registers our config and quantizer."""

from dynquant_hf.hf.config import DynQuantConfig
from dynquant_hf.hf.dynquant05 import register_dynquant05
from dynquant_hf.hf.quantizer import DynQuantizer, register
from dynquant_hf.patches import accelerate, adapters, generation, opening, peft, torch, transformers

register(transformers.QUANT_METHOD, DynQuantConfig, DynQuantizer)
register_dynquant05()
for library in (transformers, generation, peft, adapters, opening, accelerate, torch):
    library.install()

__all__ = ["DynQuantConfig"]
