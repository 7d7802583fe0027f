"""Lets the exports of DynQuant 0.5 load with no config argument."""

from types import SimpleNamespace
from typing import Any

from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from dynquant_hf.hf.config import DynQuantConfig
from dynquant_hf.hf.quantizer import DynQuantizer, register
from dynquant_hf.interop.dynquant05 import METHOD


class DynQuant05Config(SimpleNamespace, QuantizationConfigMixin):
    """Only carries the stored fields; the reader checks them."""


class DynQuant05Quantizer(DynQuantizer):
    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(DynQuantConfig(), **kwargs)
        self.foreign = quantization_config.to_dict()


def register_dynquant05() -> None:
    """Unless another package has taken the name."""
    tables = (AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING)
    if all(table[METHOD].__module__ == __name__ for table in tables if METHOD in table):
        register(METHOD, DynQuant05Config, DynQuant05Quantizer)
